// What the kernels that find the gradient of `fn` on the tensor cores have in common.
#pragma once

#include "mhc/pre/gpu/backward.hpp"
#include "mhc/pre/gpu/projection.cuh"

namespace hyperfuse::mhc {

// Lane 4 g + t has token g of a tile, and this many pairs of columns of a chunk.
inline constexpr int kPairs = kLaneColumns / 2;
// Tensor cores truncate their sums, so a chain over more tiles of tokens would be biased.
inline constexpr int kMaxChainTiles = 128;

HF_DEVICE int lane_g() { return gpu::lane_index() / 4; }
HF_DEVICE int lane_t() { return gpu::lane_index() % 4; }

// The block's part of the gradient of `fn`, if that is wanted.
HF_DEVICE float* fn_part(const StreamGradientParams& params, int token_split) {
  const PreParams& pre = params.backward.forward;
  if (params.fn_parts == nullptr) return nullptr;
  return params.fn_parts + token_split * (pre.rows() * pre.streams * pre.width);
}

}  // namespace hyperfuse::mhc
