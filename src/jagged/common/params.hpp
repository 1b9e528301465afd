// What the operators that copy whole rows share. Each one's params derive from `CopyRows`, and have
//   result_rows(), the rows to write;
//   copy_of(row), which must be safe for any offsets;
//   visit_offset(index), which is called from 0 to `sequences` and returns any bad value.
#pragma once

#include <cstddef>
#include <string_view>

#include "core/call.hpp"
#include "core/dispatch.hpp"
#include "core/offsets.hpp"

namespace hyperfuse::jagged {

inline constexpr std::int64_t kMaxRows = std::int64_t{1} << 40U;

struct RowCopy {
  const std::byte* source;  // Null for the fill.
  std::byte* target;
};

struct CopyRows {
  int sequences = 0;
  std::int64_t row_bytes = 0;
  std::uint64_t places = 0;         // The bitwise or of the sources' addresses and strides.
  const std::byte* fill = nullptr;  // Null for zeros. A row repeats it.
  std::int64_t fill_bytes = 0;
  RejectValue reject = nullptr;
};

// Checks a source whose first `axes` number its rows, and notes it in `params`. Returns it, or a
// queued copy if its rows are not contiguous or a stride is negative.
Input source_rows(std::string_view argument, Input source, int axes, CopyRows& params, Call& call);

void copy_rows(const auto& params, Call& call) {
  if (!call.on_gpu()) {
    call.enqueue([params](void* /*stream*/) {
      for (int index = 0; index <= params.sequences; ++index) {
        if (const BadValue found = params.visit_offset(index)) params.reject(found);
      }
    });
  }
  // Any type is only bytes here.
  choose_and_dispatch("copy_rows", params, DType::boolean, call);
  call.enqueue_gpu_check();
}

}  // namespace hyperfuse::jagged
