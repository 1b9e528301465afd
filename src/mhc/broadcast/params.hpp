// A checked call of `collapse`, `distribute`, `broadcast` or their gradients.
#pragma once

#include "mhc/common/params.hpp"

namespace hyperfuse::mhc {

// Weighted broadcast and reduction between a token's `row` and its `streams`. Each result is
// optional.
struct BroadcastParams {
  DType row_dtype, streams_dtype;
  std::int64_t tokens, count, width;
  InputPtr weights;             // [tokens, count]
  bool shared_weights = false;  // Then they and `dots` have no token axis.
  InputPtr row = {};            // [tokens, width]
  InputPtr streams = {};        // [tokens, count, width]
  OutputPtr copies = {};        // weights[j] row
  OutputPtr sum = {};           // The sum over j of weights[j] streams[j].
  OutputPtr dots = {};          // streams[j] . row
};

HF_DECLARE_BACKENDS(BroadcastParams)

}  // namespace hyperfuse::mhc
