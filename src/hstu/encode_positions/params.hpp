// Checked calls of `encode_positions` and its backward, as the back ends see them.
#pragma once

#include "core/dispatch.hpp"
#include "hstu/encode_positions/formulas.hpp"
#include "math/dropout.hpp"

namespace hyperfuse::hstu {

[[noreturn]] void reject_position(const BadValue& found);

// result = dropout(alpha x + the tables' rows). Without tables, that is the gradient of x.
struct EncodeParams {
  Positions positions;
  int width = 0;
  DType dtype = DType::float32;
  Scalar alpha = {};
  Dropout dropout = {};
  InputRows x = {};
  OutputRows result = {};
  // Contiguous, and of x's type or float32. The reference has them in float64.
  DType table_dtype = DType::float32;
  InputPtr position_weights = {}, time_weights = {};
};

// The tables' gradients, without atomics. Each row of `x` is a *term* of one row of each table, and
// a term's *key* numbers the rows of both tables together. The terms are sorted by key and cut into
// chunks. A chunk's terms of one key are summed into the *slot* chunk + key, which no other sum
// has, and then each key's slots are added in order.
struct TableGradientsParams {
  static constexpr int kChunk = 64;

  EncodeParams rows;  // Its `x` is the result's gradient, and its `table_dtype` the gradients'.
  OutputPtr grad_position_weights = {}, grad_time_weights = {};

  HF_HOST_DEVICE int position_keys() const {
    return grad_position_weights ? rows.positions.positions : 0;
  }
  HF_HOST_DEVICE int keys() const {
    return position_keys() + (grad_time_weights ? rows.positions.buckets : 0);
  }
  HF_HOST_DEVICE int tables() const { return grad_position_weights && grad_time_weights ? 2 : 1; }
  HF_HOST_DEVICE std::int64_t terms() const { return tables() * rows.positions.rows; }
  HF_HOST_DEVICE std::int64_t slots() const { return ceil_div(terms(), kChunk) + keys(); }

  // For a `table` below `tables()`. A row that adds to none has the key `keys()`.
  HF_HOST_DEVICE int key_of(TableRows found, int table) const {
    if (!found.exist()) return keys();
    return table == 0 && grad_position_weights ? found.position : position_keys() + found.bucket;
  }

  template <class T>
  HF_HOST_DEVICE T* gradient_of(int key) const {
    const std::int64_t width = rows.width;
    return key < position_keys() ? grad_position_weights.as<T>() + key * width
                                 : grad_time_weights.as<T>() + (key - position_keys()) * width;
  }
};

HF_DECLARE_BACKENDS(EncodeParams)
HF_DECLARE_BACKENDS(TableGradientsParams)

}  // namespace hyperfuse::hstu
