#include "jagged/common/sm80.cuh"

#include "jagged/concat/params.hpp"

namespace hyperfuse::jagged::sm80 {

void run(const ConcatParams& params, Call& call) { enqueue_copies(params, call); }
void run(const SplitParams& params, Call& call) { enqueue_copies(params, call); }

}  // namespace hyperfuse::jagged::sm80
