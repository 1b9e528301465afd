// Copies a byte at a time.
#include "jagged/padded/params.hpp"

namespace hyperfuse::jagged::reference {

void run(const PaddedParams& params, Call& call) {
  call.enqueue([params](void* /*stream*/) {
    for (std::int64_t row = 0; params.row_bytes > 0 && row < params.result_rows(); ++row) {
      const std::int64_t source = params.source_of(row);
      for (std::int64_t i = 0; i < params.row_bytes; ++i) {
        const std::byte fill =
            params.fill != nullptr ? params.fill[i % params.fill_bytes] : std::byte{};
        params.result[row * params.row_bytes + i] =
            source != PaddedParams::kNoSource ? params.source[source + i] : fill;
      }
    }
  });
}

}  // namespace hyperfuse::jagged::reference
