#include "mhc/common/gpu/sinkhorn_history.cuh"
#include "mhc/sinkhorn/params.hpp"

namespace hyperfuse::mhc::sm80 {
namespace {

template <int N>
__global__ void __launch_bounds__(kMaxHistoryThreads, 1)
    sinkhorn_kernel(const __grid_constant__ SinkhornParams problem) {
  ptx::pdl_wait_and_trigger();
  if (thread_matrix() < problem.matrices)
    sinkhorn_matrix<N, float>(problem, thread_matrix(), thread_history());
}

}  // namespace

void run(const SinkhornParams& problem, Call& call) {
  // The forward records nothing.
  const gpu::Launch launch =
      history_launch(problem.matrices, problem.streams, problem.grad_comb ? problem.iters : 1);
  with_streams(problem.streams,
               [&]<int N>() { launch.enqueue(call, sinkhorn_kernel<N>, problem); });
}

}  // namespace hyperfuse::mhc::sm80
