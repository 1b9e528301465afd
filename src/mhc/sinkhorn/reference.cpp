
#include <array>

#include "mhc/common/reference.hpp"
#include "mhc/sinkhorn/params.hpp"

namespace hyperfuse::mhc::reference {

void run(const SinkhornParams& problem, Call& call) {
  call.enqueue([problem, &call](void* /*stream*/) {
    with_streams(problem.streams, [&]<int N>() {
      const auto one_matrix = problem.dtype == DType::float64 ? sinkhorn_matrix<N, double, double>
                                                              : sinkhorn_matrix<N, float, double>;
      std::array<double, history_size(N, kMaxSinkhornIters)> history;
      for_each_token(problem.matrices, call,
                     [&](std::int64_t i) { one_matrix(problem, i, {history.data()}); });
    });
  });
}

}  // namespace hyperfuse::mhc::reference
