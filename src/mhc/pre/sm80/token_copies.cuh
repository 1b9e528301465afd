// The cp.async copies that bring one token into shared memory. They are the same for every token,
// so a block lists them once, and its mainloop needs neither index arithmetic nor registers for
// them.
#pragma once

#include <cstddef>

#include "gpu/launch.cuh"
#include "mhc/pre/params.hpp"
#include "ptx/async_copy.cuh"
#include "ptx/cache_policy.cuh"
#include "ptx/memory.cuh"

namespace hyperfuse::mhc::sm80 {

struct alignas(kAlignment) TokenCopy {
  const std::byte* source = nullptr;  // Token 0's.
  unsigned token_bytes = 0;           // 0 for no copy.
  unsigned target_bytes = 0;

  // From element `first` of each token of `array [tokens, count]`, to element `target`.
  template <class T>
  static HF_DEVICE TokenCopy of(InputPtr array, std::int64_t count, std::int64_t first,
                                int target) {
    if (!array) return {};
    return {array.as<std::byte>() + first * sizeof(T), static_cast<unsigned>(count * sizeof(T)),
            target * unsigned{sizeof(T)}};
  }
};

// A lane's copies, of `kBytes` each. A whole warp calls these functions.
template <int kBytes, int kRounds>
struct LaneCopies {
  TokenCopy copies[kRounds];

  HF_DEVICE void start(void* target, std::uint64_t token) const {
    const auto first = static_cast<std::uint32_t>(__cvta_generic_to_shared(target));
    HF_UNROLL
    for (const TokenCopy& copy : copies) {
      ptx::cp_async_if<kBytes>(copy.token_bytes != 0, first + copy.target_bytes,
                               copy.source + token * copy.token_bytes);
    }
  }

  // The same for rows that nothing reads again, which L2 should not keep.
  HF_DEVICE void start_last_use(void* target, std::uint64_t token) const {
    static_assert(kBytes == kAlignment);
    const auto first = static_cast<std::uint32_t>(__cvta_generic_to_shared(target));
    const ptx::CachePolicy policy = ptx::evict_first();
    HF_UNROLL
    for (const TokenCopy& copy : copies) {
      ptx::cp_async_if(copy.token_bytes != 0, first + copy.target_bytes,
                       copy.source + token * copy.token_bytes, policy);
    }
  }

  HF_DEVICE void prefetch(std::uint64_t token) const {
    HF_UNROLL
    for (const TokenCopy& copy : copies) {
      if (copy.token_bytes != 0) ptx::prefetch_l2(copy.source + token * copy.token_bytes);
    }
  }
};

// Keep it in shared memory.
template <int kBytes, int kCopies>
class TokenCopies {
  static constexpr int kRounds = ceil_div(kCopies, gpu::kWarpSize);

 public:
  // The whole block calls this, and must then synchronise. `describe(i)` gives copy i.
  HF_DEVICE void plan(auto describe) {
    HF_NO_UNROLL
    for (unsigned i = threadIdx.x; i < kRounds * gpu::kWarpSize; i += blockDim.x)
      copies_[i] = i < kCopies ? describe(static_cast<int>(i)) : TokenCopy{};
  }

  // Read every list before starting any: no load moves past a cp.async.
  HF_DEVICE LaneCopies<kBytes, kRounds> read() const {
    LaneCopies<kBytes, kRounds> own;
    const int lane = gpu::unhoisted_lane_index();
    HF_UNROLL
    for (int i = 0; i < kRounds; ++i) own.copies[i] = copies_[i * gpu::kWarpSize + lane];
    return own;
  }

 private:
  TokenCopy copies_[kRounds * gpu::kWarpSize];
};

// Entry `i` of a token's `post` and `comb`, padded to [N + 1, N], as word `first + i` of the
// target.
template <int N>
HF_DEVICE TokenCopy post_weight_copy(const PostParams& params, int i, int first = 0) {
  const int n = params.streams;
  const int row = i / N - 1;
  if (row >= n || i % N >= n) return {};
  return row < 0 ? TokenCopy::of<float>(params.post, n, i, first + i)
                 : TokenCopy::of<float>(params.comb, n * n, row * n + i % N, first + i);
}

}  // namespace hyperfuse::mhc::sm80
