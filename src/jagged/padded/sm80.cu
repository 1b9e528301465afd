#include "jagged/common/sm80.cuh"

#include "jagged/padded/params.hpp"

namespace hyperfuse::jagged::sm80 {

void run(const PaddedParams& params, Call& call) { enqueue_copies(params, call); }

}  // namespace hyperfuse::jagged::sm80
