// The queries and the table of a checked call, and the bad values that retrieval knows.
#pragma once

#include "core/call.hpp"
#include "core/offsets.hpp"
#include "hyperfuse/retrieval.hpp"

namespace hyperfuse::retrieval {

// Rows of `width` values; null if the call has none.
struct Matrix : InputRows {
  DType dtype = DType::float32;
};

inline constexpr int kNoItem = -1;

struct Embeddings {
  Matrix query, table;
  int queries, items, width;  // T, V and D
  DType result_dtype;         // float32, or float64 for such inputs.
  bool allows_tf32;

  HF_HOST_DEVICE bool is_item(std::int64_t row) const { return row >= 0 && row < items; }
};

// Checks both, and starts the call.
Embeddings embeddings_of(const Input& query, const Input& table, Call& call);

enum class Bad : std::uint8_t { target = 1, sampled, exclude, exclude_offsets };

// For all but the offsets, `index` counts the tensor's elements and `limit` is V.
[[noreturn]] void reject_value(const BadValue& found);

}  // namespace hyperfuse::retrieval
