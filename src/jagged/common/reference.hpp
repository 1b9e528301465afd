// Copies a byte at a time.
#pragma once

#include "jagged/common/params.hpp"

namespace hyperfuse::jagged::reference {

void enqueue_copies(const auto& params, Call& call) {
  call.enqueue([params](void* /*stream*/) {
    for (std::int64_t row = 0; params.row_bytes > 0 && row < params.result_rows(); ++row) {
      const RowCopy copy = params.copy_of(row);
      for (std::int64_t i = 0; i < params.row_bytes; ++i) {
        const std::byte fill =
            params.fill != nullptr ? params.fill[i % params.fill_bytes] : std::byte{};
        copy.target[i] = copy.source != nullptr ? copy.source[i] : fill;
      }
    }
  });
}

}  // namespace hyperfuse::jagged::reference
