#include "hstu/attention/plan/choose_kernel.hpp"

#include <array>

#include "hstu/attention/gpu/split_kv.hpp"

namespace hyperfuse::hstu {
namespace {

struct Names {
  std::string_view forward, backward, split_kv, forward_and_short, backward_and_short;
};

#define HF_NAMES(name) \
  Names{name, name "_backward", name "_split_kv", name " + short", name "_backward + short"}
// In the order of Kernel.
constexpr std::array kNames{
    HF_NAMES("attention"),           HF_NAMES("attention_relative"),    HF_NAMES("attention_dense"),
    HF_NAMES("attention_dense_tma"), HF_NAMES("attention_head_groups"), HF_NAMES("attention_long"),
    HF_NAMES("attention_tf32"),      HF_NAMES("paged_attention")};

std::string_view name_of(const AttentionKernel& chosen, const AttentionParams& problem) {
  const Names& names = kNames.at(static_cast<int>(chosen.id));
  if (chosen.longest_short > 0)
    return problem.is_backward ? names.backward_and_short : names.forward_and_short;
  if (is_for_gpu(chosen.backend) && may_split_kv(problem)) return names.split_kv;
  return problem.is_backward ? names.backward : names.forward;
}

// The lengths are on the device, so their mean decides.
bool fills_large_tiles(const Batch& batch) {
  constexpr std::int64_t kLeastMeanQueries = 96;
  return batch.query_rows >= kLeastMeanQueries * batch.sequences;
}

// Replaces the general kernel, where Hopper has a better one.
void specialise(AttentionKernel& chosen, const AttentionParams& problem) {
  if (chosen.id != Kernel::dense_bias) {
    if (shares_relative_bias(problem)) chosen.id = Kernel::head_groups;
    if (problem.batch.q_offsets || has_ranges_or_shared_keys(problem)) return;
    // Instruction fetches limit the short kernel, so it has no code for SiLU's derivative.
    if (problem.q_before_silu) return;
    chosen.longest_short =
        longest_short_sequence(larger(problem.qk_size, problem.v_size), problem.is_backward,
                               static_cast<bool>(problem.relative));
  } else if (loads_bias_by_tma(problem)) {
    chosen.id = Kernel::dense_tma;
  } else if (!problem.bias && problem.relative.has_target_groups()) {
    chosen.reason = "only this kernel has position weights for groups of targets";
  } else {
    chosen.reason =
        "TMA loads only a bias of q's type with aligned rows, up to head size 128, and without "
        "mask, key_ranges, fewer key heads, relative bias, q_offsets or a backward's scale for "
        "each row";
  }
}

}  // namespace

AttentionKernel choose_attention_kernel(const AttentionParams& problem, BackendLimit limit) {
  KernelChoice general{limit.backend, {}, limit.reason};
  if (!is_for_gpu(limit.backend)) {
    general = choose_general_kernel({}, problem.dtype, limit);
  } else if (problem.dtype != DType::bfloat16 && problem.dtype != DType::float16) {
    general = {Backend::cuda, {}, why_not_tf32(problem)};
  }
  AttentionKernel chosen{{general, problem.batch.page_table
                                       ? Kernel::paged
                                       : static_cast<Kernel>(bias_mode_of(problem))}};
  if (problem.dtype == DType::float32 && is_for_gpu(chosen.backend) && chosen.reason.empty()) {
    chosen.id = Kernel::tf32;
    // With smaller heads the activation sets the time, and mma.sync has more warps for it.
    if (larger(problem.qk_size, problem.v_size) > (problem.is_backward ? 16 : 32))
      chosen.backend = limit.backend;
  } else if (chosen.backend == Backend::sm90 && chosen.id != Kernel::paged) {
    specialise(chosen, problem);
  } else if (chosen.backend == Backend::cuda && chosen.id == Kernel::no_bias &&
             problem.dtype != DType::float32 && fills_large_tiles(problem.batch)) {
    chosen.id = Kernel::long_sequences;
  }
  chosen.kernel = name_of(chosen, problem);
  return chosen;
}

}  // namespace hyperfuse::hstu
