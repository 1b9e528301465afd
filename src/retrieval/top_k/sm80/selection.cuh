// The selection between two rounds: a block cuts one query's list of candidates down to about k.
#pragma once

#include "gpu/reduce.cuh"
#include "retrieval/top_k/sm80/search.cuh"

namespace hyperfuse::retrieval::sm80 {

struct SelectionParams {
  Scan scan;
  ExcludedSet excluded;
  int first_query;  // The scan's first, among those of the call.
  int k;
  int most;  // Any number from k to this may be kept, which seldom takes a second histogram.
};

// Declare it __shared__. Every thread of the block calls `run`.
class Selection {
 public:
  // Leaves the kept keys at the start of the list, in no order. Returns their number.
  HF_DEVICE int run(const SelectionParams& params, int query) {
    QueryState& state = params.scan.states[query];
    const QueryState before = state;
    Key* keys = params.scan.candidates_of(query);
    const auto count =
        static_cast<int>(min(before.count, static_cast<unsigned>(params.scan.capacity)));
    if (threadIdx.x == 0) {
      low_ = ~Key{0};
      high_ = 0;
      above_ = reached_ = kept_ = 0;
    }
    __syncthreads();
    drop_excluded(params, query, keys, static_cast<int>(before.kept), count);
    __syncthreads();
    while (reached_ > params.most) narrow(params.k, keys, count);
    const Key threshold = reached_ >= params.k ? max(low_, before.threshold) : before.threshold;
    compact(keys, count, max(threshold, Key{1}));
    if (threadIdx.x == 0) {
      state.threshold = threshold;
      state.count = state.kept = kept_;
      state.has_overflowed |= before.count > static_cast<unsigned>(count) ? 1 : 0;
    }
    const int kept = kept_;
    __syncthreads();
    return kept;
  }

 private:
  static constexpr int kDigitBits = 8;
  static constexpr int kBins = 1 << kDigitBits;
  static constexpr int kBatch = 4;  // The loads that a thread has in flight.

  // Calls body(i, key) for each key, and `between` after each batch's loads. Past the end it has 0.
  static HF_DEVICE void for_keys(const Key* keys, int count, const auto& between,
                                 const auto& body) {
    const auto threads = static_cast<int>(blockDim.x);
    HF_NO_UNROLL
    for (int first = 0; first < count; first += kBatch * threads) {
      const int own = first + static_cast<int>(threadIdx.x);
      Key batch[kBatch];
      HF_UNROLL
      for (int n = 0; n < kBatch; ++n)
        batch[n] = own + n * threads < count ? keys[own + n * threads] : 0;
      between();
      HF_UNROLL
      for (int n = 0; n < kBatch; ++n) body(own + n * threads, batch[n]);
    }
  }

  // Sets the new keys that are excluded to 0, and finds the others' number and range.
  HF_DEVICE void drop_excluded(const SelectionParams& params, int query, Key* keys, int first_new,
                               int count) {
    Key low = ~Key{0};
    Key high = 0;
    int valid = 0;
    for_keys(
        keys, count, [] {},
        [&](int i, Key key) {
          if (key == 0) return;
          if (i >= first_new && params.excluded.holds(params.first_query + query, item_of(key))) {
            keys[i] = 0;
            return;
          }
          low = min(low, key);
          high = max(high, key);
          ++valid;
        });
    HF_UNROLL
    for (int distance = 1; distance < gpu::kWarpSize; distance *= 2) {
      low = min(low, __shfl_xor_sync(gpu::kAllLanes, low, distance));
      high = max(high, __shfl_xor_sync(gpu::kAllLanes, high, distance));
    }
    valid = __reduce_add_sync(gpu::kAllLanes, valid);
    if (gpu::lane_index() > 0 || valid == 0) return;
    atomicMin(&low_, low);
    atomicMax(&high_, high);
    atomicAdd(&reached_, valid);
  }

  // Cuts the range into bins, and keeps the one that has the k-th key.
  HF_DEVICE void narrow(int k, const Key* keys, int count) {
    const Key low = low_;
    const Key high = high_;
    const int above = above_;
    const int shift = max(64 - __clzll(static_cast<long long>(high - low)) - kDigitBits, 0);
    for (unsigned bin = threadIdx.x; bin < kBins; bin += blockDim.x) histogram_[bin] = 0;
    __syncthreads();
    for_keys(
        keys, count, [] {},
        [&](int /*i*/, Key key) {
          if (key >= low && key <= high) atomicAdd(&histogram_[(key - low) >> shift], 1);
        });
    __syncthreads();
    if (threadIdx.x < gpu::kWarpSize) {
      // The lanes have the bins in falling order.
      constexpr int kLaneBins = kBins / gpu::kWarpSize;
      const int top = kBins - 1 - gpu::lane_index() * kLaneBins;
      int own = 0;
      for (int bin = top; bin > top - kLaneBins; --bin) own += histogram_[bin];
      int higher = above + gpu::inclusive_warp_sum(own) - own;
      for (int bin = top; bin > top - kLaneBins && higher < k; higher += histogram_[bin--]) {
        if (higher + histogram_[bin] < k) continue;
        low_ = low + (static_cast<Key>(bin) << shift);
        high_ = min(high, low_ + (Key{1} << shift) - 1);
        above_ = higher;
        reached_ = higher + histogram_[bin];
      }
    }
    __syncthreads();
  }

  // No key is written further on than the batches that have been read.
  HF_DEVICE void compact(Key* keys, int count, Key least) {
    for_keys(
        keys, count, [] { __syncthreads(); },
        [&](int /*i*/, Key key) {
          if (key >= least) keys[atomicAdd(&kept_, 1)] = key;
        });
    __syncthreads();
  }

  Key low_, high_;       // The k-th key is in this range.
  int above_, reached_;  // The keys above the range, and those from its start on.
  int kept_;
  int histogram_[kBins];
};

}  // namespace hyperfuse::retrieval::sm80
