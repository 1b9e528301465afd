// A running sum, which also serves the vectorised back ends.
#include "jagged/lengths_to_offsets/params.hpp"

namespace hyperfuse::jagged {

void reference::run(const OffsetsParams& params, Call& call) {
  call.enqueue([params](void* /*stream*/) {
    for (const bool writes : {false, true}) {  // A bad value throws before any write.
      BadValue found;
      std::int64_t sum = 0;
      for (int index = 0; index <= params.sequences; ++index) {
        const std::int64_t offset = params.narrowed(index, sum, found);
        sum += params.length(index, found);
        if (found) reject_length(found);
        if (writes) params.write(index, offset);
      }
    }
  });
}

void cpu::run(const OffsetsParams& params, Call& call) { reference::run(params, call); }

}  // namespace hyperfuse::jagged
