#pragma once

#include <array>
#include <cstdint>
#include <numeric>

namespace hyperfuse {

// term(0) + ... + term(count - 1) in a fixed order, as running sums that the compiler can
// vectorise.
template <class Term>
double sum_of(std::int64_t count, Term term) {
  constexpr int kLanes = 16;
  std::array<double, kLanes> sums{};
  std::int64_t i = 0;
  for (; i + kLanes <= count; i += kLanes) {
    for (int lane = 0; lane < kLanes; ++lane) sums[lane] += term(i + lane);
  }
  for (; i < count; ++i) sums[0] += term(i);
  return std::accumulate(sums.begin(), sums.end(), 0.0);
}

}  // namespace hyperfuse
