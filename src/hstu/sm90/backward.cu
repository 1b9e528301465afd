#include "hstu/backends.hpp"
#include "hstu/sm90/kernel.cuh"

namespace hyperfuse::hstu::sm90 {
namespace {

template <int kSize, bool kDense>
void enqueue_passes(const Attention& problem, Call& call) {
  for_backward_passes<(kSize <= (kDense ? 64 : 128))>(
      [&]<Pass kPass>() { enqueue_sweep<kPass, kSize, kDense>(problem, call); });
}

}  // namespace

void backward(const Attention& problem, Call& call) {
  with_padded_size(problem, [&]<int kSize>() {
    if (is_dense(problem)) return enqueue_passes<kSize, true>(problem, call);
    enqueue_passes<kSize, false>(problem, call);
  });
}

}  // namespace hyperfuse::hstu::sm90
