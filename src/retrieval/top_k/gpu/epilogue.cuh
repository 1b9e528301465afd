// What a warp does with its 16 x kTileItems scores in a scan: about one instruction for each.
#pragma once

#include "gpu/accumulator.cuh"
#include "retrieval/top_k/gpu/scan.hpp"

namespace hyperfuse::retrieval {

inline constexpr int kLaneScores = kTileItems / 2;

// A query's threshold as scores. A query that does not exist has NaN, which no score reaches.
struct Threshold {
  float equal = NAN, above = NAN;
  int item = 0;

  Threshold() = default;

  HF_DEVICE explicit Threshold(Key key)
      : equal(score_of(key)),
        above(score_above(key)),
        item(static_cast<int>(min(item_of(key), unsigned{INT32_MAX}))) {}

  // For the items from this one on. An equal score comes too late if they are all after the key's.
  HF_DEVICE float from(int first_item) const { return first_item > item ? above : equal; }
};

// Lists the scores that reach their threshold. A lane queues them in shared memory, so that it
// seldom waits for an atomic.
template <int kThreads>
class Filter {
  static constexpr int kGroup = 8;  // Scores of one row, whose maximum is compared first.
  static constexpr int kDepth = 2 * kGroup;

  // The item's highest bit says which of the lane's two rows it is for.
  struct alignas(8) Hit {
    float score;
    std::uint32_t item;
  };

 public:
  using Storage = Hit[kDepth][kThreads];

  // The lane's rows are `query` and the eighth after it, as far as they are below `end`.
  HF_DEVICE Filter(const Scan& scan, Storage& storage, int query, int end)
      : scan_(scan), queue_(&storage[0][threadIdx.x]), query_(query) {
    HF_UNROLL
    for (int half = 0; half < 2; ++half) {
      if (query + 8 * half < end)
        thresholds_[half] = Threshold(scan.states[query + 8 * half].threshold);
    }
  }

  HF_DEVICE void add(const float (&scores)[kLaneScores], int first_item) {
    const std::uint32_t lane_item = first_item + gpu::first_lane_column();
    HF_UNROLL
    for (int group = 0; group < kLaneScores / kGroup; ++group) {
      const int half = group % 2;
      const auto element = [&](int n) {
        return group / 2 * 2 * kGroup + n / 2 * 4 + 2 * half + n % 2;
      };
      const float threshold = thresholds_[half].from(first_item);
      float largest = scores[element(0)];
      HF_UNROLL
      for (int n = 1; n < kGroup; ++n) largest = fmaxf(largest, scores[element(n)]);
      if (!gpu::warp_any(largest >= threshold)) continue;
      HF_UNROLL
      for (int n = 0; n < kGroup; ++n) {
        const float score = scores[element(n)];
        if (score >= threshold)
          queue_[kThreads * queued_++] = {score,
                                          lane_item + gpu::column_of(element(n)) + half * kSign};
      }
      if (gpu::warp_any(queued_ > kDepth - kGroup)) finish();
    }
  }

  // Moves the queue to the queries' lists. The last tile's rows past the table's end are dropped.
  HF_DEVICE void finish() {
    const auto items = static_cast<std::uint32_t>(scan_.embeddings.items);
    unsigned counts[2] = {};
    HF_NO_UNROLL
    for (int i = 0; i < queued_; ++i) {
      const std::uint32_t item = queue_[kThreads * i].item;
      counts[0] += item < items ? 1 : 0;
      counts[1] += (item ^ kSign) < items ? 1 : 0;
    }
    unsigned places[2] = {};
    HF_UNROLL
    for (int half = 0; half < 2; ++half) {
      if (counts[half] > 0)
        places[half] = atomicAdd(&scan_.states[query_ + 8 * half].count, counts[half]);
    }
    HF_NO_UNROLL
    for (int i = 0; i < queued_; ++i) {
      const Hit hit = queue_[kThreads * i];
      const bool is_second = hit.item >= kSign;
      if ((hit.item & ~kSign) >= items) continue;
      const unsigned place = is_second ? places[1] : places[0];
      places[0] += is_second ? 0 : 1;
      places[1] += is_second ? 1 : 0;
      if (place < static_cast<unsigned>(scan_.capacity))
        scan_.candidates_of(is_second ? query_ + 8 : query_)[place] =
            key_of(hit.score, hit.item & ~kSign);
    }
    queued_ = 0;
    __syncwarp();
  }

  HF_DEVICE void raise_first(Key threshold) { thresholds_[0] = Threshold(threshold); }

 private:
  const Scan& scan_;
  Hit* queue_;
  int query_, queued_ = 0;
  Threshold thresholds_[2];
};

// Counts the scores that beat the target's.
template <int kThreads>
class Counter {
 public:
  using Storage = std::byte;

  HF_DEVICE Counter(const Scan& scan, Storage& /*storage*/, int query, int end)
      : scan_(scan), query_(query) {
    HF_UNROLL
    for (int half = 0; half < 2; ++half) {
      const Key key = query + 8 * half < end ? scan.states[query + 8 * half].threshold : 0;
      if (key != 0) targets_[half] = Threshold(key);
    }
  }

  HF_DEVICE void add(const float (&scores)[kLaneScores], int first_item) {
    const int items_left = scan_.embeddings.items - first_item;
    const int places[2] = {targets_[0].item - first_item, targets_[1].item - first_item};
    const auto is_inside = [](int place) { return place >= 0 && place < kTileItems; };
    if (items_left < kTileItems || is_inside(places[0]) || is_inside(places[1])) [[unlikely]] {
      const int lane_column = gpu::unhoisted_lane_index() % 4 * 2;
      HF_UNROLL
      for (int i = 0; i < kLaneScores; ++i) {
        const int half = gpu::half_of(i);
        const int column = gpu::column_of(i);
        const float least =
            column < places[half] - lane_column ? targets_[half].equal : targets_[half].above;
        counts_[half] += column < items_left - lane_column && scores[i] >= least ? 1 : 0;
      }
    } else {
      const float least[2] = {targets_[0].from(first_item), targets_[1].from(first_item)};
      HF_UNROLL
      for (int i = 0; i < kLaneScores; ++i)
        counts_[gpu::half_of(i)] += scores[i] >= least[gpu::half_of(i)] ? 1 : 0;
    }
    __syncwarp();
  }

  HF_DEVICE void finish() const {
    HF_UNROLL
    for (int half = 0; half < 2; ++half) {
      if (counts_[half] > 0) atomicAdd(&scan_.states[query_ + 8 * half].count, counts_[half]);
    }
  }

 private:
  const Scan& scan_;
  int query_;
  unsigned counts_[2] = {};
  Threshold targets_[2];
};

// Calls body<Epilogue>() with the one that the scan needs.
template <int kThreads, class Body>
void with_epilogue(const Scan& scan, Body body) {
  if (scan.candidates != nullptr) return body.template operator()<Filter<kThreads>>();
  body.template operator()<Counter<kThreads>>();
}

}  // namespace hyperfuse::retrieval
