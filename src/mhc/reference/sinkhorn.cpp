#include "mhc/formulas/sinkhorn.hpp"

#include <array>

#include "mhc/backends.hpp"

namespace hyperfuse::mhc::reference {

void run(const SinkhornParams& problem, Call& call) {
  call.enqueue([problem](void* /*stream*/) {
    with_streams(problem.streams, [&]<int N>() {
      const auto one_matrix = problem.dtype == DType::float64 ? sinkhorn_matrix<N, double, double>
                                                              : sinkhorn_matrix<N, float, double>;
      std::array<double, history_size(N, kMaxSinkhornIters)> history;
      for (std::int64_t i = 0; i < problem.matrices; ++i) one_matrix(problem, i, {history.data()});
    });
  });
}

}  // namespace hyperfuse::mhc::reference
