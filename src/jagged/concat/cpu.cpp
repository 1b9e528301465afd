#include "jagged/common/cpu.hpp"

#include "jagged/concat/params.hpp"

namespace hyperfuse::jagged::cpu {

void run(const ConcatParams& params, Call& call) { enqueue_copies(params, call); }
void run(const SplitParams& params, Call& call) { enqueue_copies(params, call); }

}  // namespace hyperfuse::jagged::cpu
