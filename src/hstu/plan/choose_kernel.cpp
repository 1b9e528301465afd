#include "hstu/plan/choose_kernel.hpp"

#include "hstu/gpu/split_kv.hpp"

namespace hyperfuse::hstu {
namespace {

struct KernelNames {
  std::string_view forward, split_kv, backward;
};

KernelNames kernel_names(BiasMode bias_mode) {
  switch (bias_mode) {
    case BiasMode::relative:
      return {"attention_relative", "attention_relative_split_kv", "attention_relative_backward"};
    case BiasMode::dense:
      return {"attention_dense", "attention_dense_split_kv", "attention_dense_backward"};
    case BiasMode::none:
      break;
  }
  return {"attention", "attention_split_kv", "attention_backward"};
}

}  // namespace

KernelChoice choose_attention_kernel(const AttentionParams& problem, BackendLimit limit) {
  const BiasMode bias_mode = bias_mode_of(problem);
  const KernelNames names = kernel_names(bias_mode);
  std::string_view kernel = problem.is_backward ? names.backward : names.forward;
  if (problem.batch.page_table) kernel = "paged_attention";
  if (!is_for_gpu(limit.backend)) return choose_general_kernel(kernel, problem.dtype, limit);

  if (may_split_kv(problem)) kernel = names.split_kv;
  if (problem.dtype != DType::bfloat16 && problem.dtype != DType::float16) {
    return {Backend::cuda, kernel, "the sm90 kernels need bfloat16 or float16"};
  }
  if (problem.batch.page_table) return {limit.backend, kernel, limit.reason};
  if (limit.backend == Backend::sm90 && bias_mode == BiasMode::dense) {
    if (!problem.bias && problem.relative.has_target_groups()) {
      return {Backend::sm90, kernel, "only this kernel has position weights for groups of targets"};
    }
    if (loads_bias_by_tma(problem)) {
      return {Backend::sm90,
              problem.is_backward ? "attention_dense_tma_backward" : "attention_dense_tma"};
    }
    return {Backend::sm90, kernel,
            "TMA loads only a bias of q's type with aligned rows, up to head size 128, and without "
            "mask, key_ranges, fewer key heads, relative bias, q_offsets or a backward's scale for "
            "each row"};
  }
  if (limit.backend == Backend::sm90 && shares_relative_bias(problem)) {
    return {Backend::sm90,
            problem.is_backward ? "attention_head_groups_backward" : "attention_head_groups"};
  }
  return {limit.backend, kernel, limit.reason};
}

}  // namespace hyperfuse::hstu
