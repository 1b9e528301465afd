#include "jagged/common/reference.hpp"

#include "jagged/padded/params.hpp"

namespace hyperfuse::jagged::reference {

void run(const PaddedParams& params, Call& call) { enqueue_copies(params, call); }

}  // namespace hyperfuse::jagged::reference
