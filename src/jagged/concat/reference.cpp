#include "jagged/common/reference.hpp"

#include "jagged/concat/params.hpp"

namespace hyperfuse::jagged::reference {

void run(const ConcatParams& params, Call& call) { enqueue_copies(params, call); }
void run(const SplitParams& params, Call& call) { enqueue_copies(params, call); }

}  // namespace hyperfuse::jagged::reference
