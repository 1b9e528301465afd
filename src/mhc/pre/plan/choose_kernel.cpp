#include "mhc/pre/plan/choose_kernel.hpp"

#include "core/dtype.hpp"
#include "mhc/pre/gpu/split_k.hpp"

namespace hyperfuse::mhc {
namespace {

// Below this the two-pass kernels are faster: they spread `fn` over more SMs. Both give the same
// bits, so the choice may depend on the batch.
constexpr std::int64_t kMinOnePassElements = 640 * 4096;
constexpr std::int64_t kMaxOnePassTokens = 1 << 28;  // It counts rows in 32 bits.

// Empty if the sm90 kernel serves the shape.
std::string_view why_not_one_pass(const ProblemShape& shape) {
  if (shape.streams != 4) return "the one-pass kernel needs 4 streams";
  // st.async is undefined in a cluster of one block.
  const int groups = SplitK(shape.width, size_of(shape.dtype), shape.streams).groups;
  if (shape.width % 8 != 0 || groups < 2 || groups > kMaxCluster) {
    return "the one-pass kernel needs d to be a multiple of 8 from 72 to 8192 (4096 in float32)";
  }
  if (shape.tokens > kMaxOnePassTokens) return "the one-pass kernel takes at most 2^28 tokens";
  return {};
}

template <class Kernel>
Chosen<Kernel> choose_for_cpu(std::string_view name, DType dtype, BackendLimit limit) {
  const KernelChoice choice = choose_general_kernel(name, dtype, limit);
  return {choice, choice.backend == Backend::reference ? Kernel::reference : Kernel::simd};
}

}  // namespace

Chosen<Forward> choose_pre_kernel(const ProblemShape& shape, bool with_post, BackendLimit limit,
                                  bool cluster_fits) {
  if (!is_for_gpu(limit.backend))
    return choose_for_cpu<Forward>(with_post ? "post_pre" : "pre", shape.dtype, limit);
  const auto two_pass = [&](std::string_view reason) -> Chosen<Forward> {
    if (with_post && !sm80::fuses_post(shape))
      return {{Backend::cuda, "post + pre_two_pass", reason}, Forward::post_then_two_pass};
    return {{Backend::cuda, with_post ? "post_pre_two_pass" : "pre_two_pass", reason},
            Forward::two_pass};
  };
  if (const std::string_view reason = why_not_one_pass(shape); !reason.empty())
    return two_pass(reason);
  if (shape.tokens * shape.width < kMinOnePassElements) return two_pass({});
  if (limit.backend != Backend::sm90) return two_pass(limit.reason);
  if (!cluster_fits) return two_pass("this part of the GPU has no room for a cluster");
  return {{Backend::sm90, with_post ? "post_pre_one_pass" : "pre_one_pass"}, Forward::one_pass};
}

// On a GPU it is the second of the two passes.
Chosen<Forward> choose_collapse_kernel(DType dtype, BackendLimit limit) {
  if (!is_for_gpu(limit.backend)) return choose_for_cpu<Forward>("collapse_norm", dtype, limit);
  return {{Backend::cuda, "collapse_norm"}, Forward::two_pass};
}

Chosen<Backward> choose_pre_backward_kernel(const PreParams& pre, BackendLimit limit) {
  if (!is_for_gpu(limit.backend)) return choose_for_cpu<Backward>("pre_backward", pre.dtype, limit);
  if (!sm80::fuses_backward(pre)) {
    return {{Backend::cuda, "pre_backward",
             "the fused kernel needs d a multiple of 8 up to 2^20, at most 2^28 tokens, and in "
             "float32 at most 4 streams"},
            Backward::unfused};
  }
  const auto fused = [](std::string_view reason) -> Chosen<Backward> {
    return {{Backend::cuda, "pre_backward_fused", reason}, Backward::fused};
  };
  if (pre.dtype == DType::float32 || pre.streams != 4 ||
      pre.width > std::int64_t{sm90::kMaxBackwardTiles} * sm90::kBackwardColumns) {
    return fused("the one-pass kernel needs a 16-bit type, 4 streams and d up to 8192");
  }
  if (limit.backend != Backend::sm90) return fused(limit.reason);
  return {{Backend::sm90, "pre_backward_one_pass"}, Backward::one_pass};
}

}  // namespace hyperfuse::mhc
