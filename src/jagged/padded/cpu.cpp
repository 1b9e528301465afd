#include "jagged/common/cpu.hpp"

#include "jagged/padded/params.hpp"

namespace hyperfuse::jagged::cpu {

void run(const PaddedParams& params, Call& call) { enqueue_copies(params, call); }

}  // namespace hyperfuse::jagged::cpu
