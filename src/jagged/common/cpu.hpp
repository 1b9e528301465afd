// Copies a row at a time, on several threads.
#pragma once

#include <cstring>
#include <vector>

#include "core/parallel.hpp"
#include "jagged/common/params.hpp"

namespace hyperfuse::jagged::cpu {

void enqueue_copies(const auto& params, Call& call) {
  const std::int64_t bytes = params.row_bytes;
  if (bytes == 0 || params.result_rows() == 0) return;
  call.enqueue_threaded([params, bytes](ThreadPool& threads) {
    std::vector<std::byte> filled(bytes);
    for (std::int64_t at = 0; params.fill != nullptr && at < bytes; at += params.fill_bytes)
      std::memcpy(&filled[at], params.fill, params.fill_bytes);
    parallel_for(threads, params.result_rows(), bytes / 4 + 8, [&](Range64 rows) {
      for (std::int64_t row = rows.begin; row < rows.end; ++row) {
        const RowCopy copy = params.copy_of(row);
        std::memcpy(copy.target, copy.source != nullptr ? copy.source : filled.data(), bytes);
      }
    });
  });
}

}  // namespace hyperfuse::jagged::cpu
