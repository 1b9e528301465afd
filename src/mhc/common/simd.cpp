// The shared Sinkhorn iteration, with a matrix in each lane.
#include "mhc/common/simd.hpp"

#include "core/parallel.hpp"
#include "math/functions.hpp"
#include "mhc/common/params.hpp"
#include "simd/vector.hpp"

namespace hyperfuse::math {
using simd::HF_TARGET::exp;
using simd::HF_TARGET::max;
using simd::HF_TARGET::multiply_add;
using simd::HF_TARGET::reciprocal;
}  // namespace hyperfuse::math

HF_TARGET_BEGIN
// Included inside the target region, so that its templates may take vectors. Their instances have
// the vector types in their names, so they never replace the scalar ones.
#include "mhc/common/sinkhorn.hpp"

namespace hyperfuse::simd::HF_TARGET {

namespace {

// Spare lanes get zeros.
template <int kEntries>
void spread_over_lanes(const float* matrices, int count, Floats (&entries)[kEntries]) {
  for (int j = 0; j < kEntries; ++j) entries[j] = Floats{};
  for (int lane = 0; lane < count; ++lane) {
    for (int j = 0; j < kEntries; ++j) entries[j][lane] = matrices[lane * kEntries + j];
  }
}

struct alignas(64) SinkhornHistory {
  Floats divisors[mhc::history_size(mhc::kMaxStreams, mhc::kMaxSinkhornIters)];
};

template <int N>
void sinkhorn_lanes(const Matrices& job, int first) {
  const int count = smaller(job.count - first, kLanes);
  Floats logits[N * N];
  Floats results[N * N];
  spread_over_lanes(job.logits + first * N * N, count, logits);
  const auto logit = [&](int j) { return logits[j]; };
  const auto [iters, eps, eps_after_softmax] = job.iteration;
  const mhc::Iteration<Floats> iteration{iters, splat(eps), eps_after_softmax};
  if (job.grad_comb == nullptr) {
    mhc::run_sinkhorn<N>(results, logit, iteration);
  } else {
    spread_over_lanes(job.grad_comb + first * N * N, count, results);
    mhc::run_sinkhorn_backward<N>(results, logit, iteration,
                                  mhc::History<Floats>{thread_memory<SinkhornHistory>().divisors});
  }
  for (int lane = 0; lane < count; ++lane) {
    for (int j = 0; j < N * N; ++j) job.results[(first + lane) * N * N + j] = results[j][lane];
  }
}

void sinkhorn(const Matrices& job) {
  with_count<mhc::kMaxStreams>(job.streams, [&]<int N>() {
    for (int first = 0; first < job.count; first += kLanes) sinkhorn_lanes<N>(job, first);
  });
}

}  // namespace

constinit const MhcKernels kMhcKernels{.sinkhorn = sinkhorn};

}  // namespace hyperfuse::simd::HF_TARGET
HF_TARGET_END
