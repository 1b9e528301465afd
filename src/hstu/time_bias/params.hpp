// Checked calls of the time bias's operators as the back ends see them, and what those offer.
#pragma once

#include <cstdint>
#include <type_traits>

#include "core/dispatch.hpp"
#include "core/dtype.hpp"
#include "hstu/common/bad_values.hpp"
#include "hstu/common/buckets.hpp"

namespace hyperfuse::hstu {

// The pairs of each sequence's events, [sequences, size, size], and where their buckets come from.
struct EventPairs {
  std::int64_t sequences;
  int size;
  int repeat;      // A pair covers this many rows and columns of the bias.
  bool are_given;  // If so `values` are the pairs' buckets, and otherwise the events' timestamps.
  const void* values;
  DType dtype;
  std::int64_t strides[3];
  ErrorSink errors = {};

  HF_HOST_DEVICE int side() const { return size * repeat; }

  template <class Time>
  using Wide = std::conditional_t<std::is_integral_v<Time>, std::int64_t, double>;

  template <class Time>
  HF_HOST_DEVICE Wide<Time> time(std::int64_t sequence, int event) const {
    return (static_cast<const Time*>(values) + sequence * strides[0])[event * strides[1]];
  }

  template <class Time>
  HF_HOST_DEVICE float time_between(std::int64_t sequence, int row, int column) const {
    return hstu::time_between(time<Time>(sequence, row), time<Time>(sequence, column));
  }

  template <class Int>
  HF_HOST_DEVICE std::int64_t given(std::int64_t sequence, int row, int column) const {
    return static_cast<std::int64_t>(static_cast<const Int*>(
        values)[sequence * strides[0] + row * strides[1] + column * strides[2]]);
  }
};

// Calls body<Time>() with the type of their `values`.
template <class Body>
void with_time_type(DType dtype, Body body) {
  switch (dtype) {
    case DType::int32:
      return body.template operator()<std::int32_t>();
    case DType::int64:
      return body.template operator()<std::int64_t>();
    case DType::float32:
      return body.template operator()<float>();
    case DType::float64:
      return body.template operator()<double>();
    case DType::bfloat16:
    case DType::float16:
    case DType::boolean:
    case DType::float8_e4m3fn:
      break;
  }
  unexpected_dtype(dtype);
}

// out[l, b, i, j] = weights[the pair's bucket, l]
struct BucketLookup {
  EventPairs pairs;
  DType dtype;
  int layers;
  const void* weights;  // If null, `out` gets the bucket itself.
  std::int64_t bucket_stride, layer_stride;
  OutputPtr out;
};

// sums[bucket, l] = the sum of terms[l, b, i, j] over the bucket's pairs
struct BucketSums {
  EventPairs pairs;
  DType dtype;
  int layers;
  const void* terms;
  std::int64_t strides[4];
  OutputPtr sums;
  DType sum_dtype;
  int bucket_stride, layer_stride;  // `sums` is contiguous, with either axis first.
};

// Each has at least one pair and one layer.
HF_DECLARE_BACKENDS(BucketLookup, const Buckets&)
HF_DECLARE_BACKENDS(BucketSums, const Buckets&)

}  // namespace hyperfuse::hstu
