#include "mhc/plan/choose_kernel.hpp"

#include "core/dtype.hpp"
#include "mhc/backends.hpp"
#include "mhc/gpu/split_k.hpp"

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

}  // namespace

KernelChoice choose_pre_kernel(const ProblemShape& shape, bool with_post, BackendLimit limit,
                               bool cluster_fits) {
  if (!is_for_gpu(limit.backend)) {
    return choose_general_kernel(with_post ? "post_pre" : "pre", shape.dtype, limit);
  }
  std::string_view two_pass = "pre_two_pass";
  if (with_post) two_pass = sm80::fuses_post(shape) ? "post_pre_two_pass" : "post + pre_two_pass";
  if (const std::string_view reason = why_not_one_pass(shape); !reason.empty()) {
    return {Backend::cuda, two_pass, reason};
  }
  if (shape.tokens * shape.width < kMinOnePassElements) return {Backend::cuda, two_pass};
  if (limit.backend != Backend::sm90) return {Backend::cuda, two_pass, limit.reason};
  if (!cluster_fits)
    return {Backend::cuda, two_pass, "this part of the GPU has no room for a cluster"};
  return {Backend::sm90, with_post ? "post_pre_one_pass" : "pre_one_pass"};
}

KernelChoice choose_pre_backward_kernel(const PreParams& pre, BackendLimit limit) {
  if (!is_for_gpu(limit.backend)) return choose_general_kernel("pre_backward", pre.dtype, limit);
  if (!sm80::fuses_backward(pre)) {
    return {Backend::cuda, "pre_backward",
            "the fused kernel needs d a multiple of 8 up to 2^20, at most 2^28 tokens, and in "
            "float32 at most 4 streams"};
  }
  constexpr std::string_view kFused = "pre_backward_fused";
  if (pre.dtype == DType::float32 || pre.streams != 4 ||
      pre.width > std::int64_t{sm90::kMaxBackwardTiles} * sm90::kBackwardColumns) {
    return {Backend::cuda, kFused,
            "the one-pass kernel needs a 16-bit type, 4 streams and d up to 8192"};
  }
  if (limit.backend != Backend::sm90) return {Backend::cuda, kFused, limit.reason};
  return {Backend::sm90, pre.norm_weight ? "pre_backward_two_pass" : "pre_backward_one_pass"};
}

}  // namespace hyperfuse::mhc
