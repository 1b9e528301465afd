// Copies a row at a time, on several threads.
#include <cstring>
#include <vector>

#include "core/parallel.hpp"
#include "jagged/padded/params.hpp"

namespace hyperfuse::jagged::cpu {

void run(const PaddedParams& params, Call& call) {
  const std::int64_t bytes = params.row_bytes;
  if (bytes == 0 || params.result_rows() == 0) return;
  call.enqueue_threaded([params, bytes](ThreadPool& threads) {
    std::vector<std::byte> filled(bytes);
    for (std::int64_t at = 0; params.fill != nullptr && at < bytes; at += params.fill_bytes)
      std::memcpy(&filled[at], params.fill, params.fill_bytes);
    parallel_for(threads, params.result_rows(), bytes / 4 + 8, [&](Range64 rows) {
      for (std::int64_t row = rows.begin; row < rows.end; ++row) {
        const std::int64_t source = params.source_of(row);
        std::memcpy(params.result + row * bytes,
                    source != PaddedParams::kNoSource ? params.source + source : filled.data(),
                    bytes);
      }
    });
  });
}

}  // namespace hyperfuse::jagged::cpu
