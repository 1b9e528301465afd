// Rows as doubles, for the reference back end.
#pragma once

#include <numeric>
#include <vector>

#include "core/dtype.hpp"
#include "retrieval/common/params.hpp"

namespace hyperfuse::retrieval::reference {

using Row = std::vector<double>;

inline Row read_row(const Matrix& matrix, std::int64_t row, int width) {
  Row values(width);
  with_host_type(matrix.dtype, [&]<class T>() {
    for (int i = 0; i < width; ++i) values[i] = static_cast<double>(matrix.at<T>(row)[i]);
  });
  return values;
}

inline double dot(const Row& a, const Row& b) {
  return std::inner_product(a.begin(), a.end(), b.begin(), 0.0);
}

}  // namespace hyperfuse::retrieval::reference
