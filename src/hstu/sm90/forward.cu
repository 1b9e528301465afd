#include "hstu/backends.hpp"
#include "hstu/sm90/kernel.cuh"

namespace hyperfuse::hstu::sm90 {

void forward(const Attention& problem, Call& call) {
  with_padded_size(problem, [&]<int kSize>() {
    if (is_dense(problem)) return enqueue_sweep<Pass::out, kSize, true>(problem, call);
    enqueue_sweep<Pass::out, kSize, false>(problem, call);
  });
}

}  // namespace hyperfuse::hstu::sm90
