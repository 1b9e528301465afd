#include "hstu/attention/simd.hpp"

#include "simd/vector.hpp"

HF_TARGET_BEGIN
namespace hyperfuse::simd::HF_TARGET {
namespace {

template <bool kIsBackward, bool kIsUnmasked>
HF_INLINE void activate_vector(const Activation& job, int row, int column, float scale) {
  const std::int64_t at = row * job.scores.pitch + column;
  const Floats product = load(job.scores.data + at) * job.alpha;
  const Floats score =
      kIsUnmasked || job.terms == nullptr ? product : product + load(job.terms + at);
  const Floats factor =
      kIsUnmasked || job.mask == nullptr ? splat(scale) : scale * load(job.mask + at);
  const unsigned seen =
      kIsUnmasked || job.seen == nullptr ? kAllLanes : job.seen[row][column / 64] >> column % 64;
  const Floats gate = reciprocal(1 + exp(-score));
  const Floats value = score * gate;
  store(job.scores.data + at, zero_unless(seen, factor * value));
  if constexpr (kIsBackward) {
    const Floats gradient = multiply_add(value, 1 - gate, gate) * factor * load(job.dp + at);
    store(job.dp + at, zero_unless(seen, gradient));
  }
}

// `job` is copied, so that the compiler need not reload it after each store.
template <bool kIsBackward, bool kIsUnmasked>
void activate_rows(const Activation job) {
  for (int row = 0; row < job.rows; ++row) {
    const float scale = job.scales[row];
    for (int column = 0; column < job.columns; column += kLanes) {
      activate_vector<kIsBackward, kIsUnmasked>(job, row, column, scale);
    }
  }
}

void activate(const Activation& job) {
  const bool is_plain = job.terms == nullptr && job.mask == nullptr && job.seen == nullptr;
  if (job.dp == nullptr) {
    return (is_plain ? activate_rows<false, true> : activate_rows<false, false>)(job);
  }
  (is_plain ? activate_rows<true, true> : activate_rows<true, false>)(job);
}

}  // namespace

constinit const Activate kActivate = activate;

}  // namespace hyperfuse::simd::HF_TARGET
HF_TARGET_END
