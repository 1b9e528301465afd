// With a relative bias the producer's whole warpgroup goes through the tiles, and writes their Notes
// ahead of the consumers. Thread t has own row t, and fetches for streamed column t.
#pragma once

#include "hstu/sm90/block.cuh"

namespace hyperfuse::hstu::sm90 {

template <class C>
class Annotator {
  static constexpr bool kOwnsKeys = owns_keys(C::kPass);
  static constexpr int kChunks = C::Notes::kChunks;
  static_assert(kOwnRows == kWarpgroupThreads && C::kStreamedRows <= kWarpgroupThreads);

 public:
  HF_DEVICE Annotator(const Attention& problem, TimeTables& tables)
      : problem_(problem), tables_(tables) {
    // The first tile's barrier publishes these.
    for (int bucket = thread(); has_time() && bucket <= problem.tables.scale.last;
         bucket += kWarpgroupThreads) {
      tables.edges[bucket] = problem.tables.edges[bucket];
      tables.weights[bucket] = problem.tables.time_weights[bucket];
    }
  }

  // Starts the loads from global memory, which need no room in the notes yet.
  HF_DEVICE void fetch(const OwnTile& own, int first_streamed) {
    const int reach = problem_.relative.reach();
    HF_UNROLL
    for (int i = 0; i < 2; ++i) {
      const int distance = first_streamed - own.first + thread() + (i - 1) * kOwnRows;
      positions_[i] = problem_.tables.by_distance[kOwnsKeys][min(max(distance, -reach - 1), reach)];
    }
    if (!has_time()) return;
    const Clock<kOwnsKeys> clock(problem_.tables, own.sequence);
    const auto streamed = [&](int column) {
      return *clock.streamed(min(first_streamed + column, own.sequence.length - 1));
    };
    own_time_ = clock.own(own.first + thread());
    streamed_time_ = streamed(thread());
    time_before_ = streamed(max(thread() - 1, 0));
  }

  // Then the warpgroup must meet at a barrier.
  HF_DEVICE void share(typename C::Notes& notes) const {
    notes.positions[thread()] = positions_[0];
    notes.own_times[thread()] = own_time_;
    const bool in_order = __all_sync(gpu::kAllLanes, time_before_ <= streamed_time_) != 0;
    if (thread() >= C::kStreamedRows) return;
    notes.positions[kOwnRows + thread()] = positions_[1];
    notes.streamed_times[thread()] = streamed_time_;
    if (gpu::lane_index() == 0) notes.in_order[thread() / kChunkColumns] = in_order;
  }

  HF_DEVICE void write_stretches(typename C::Notes& notes) const {
    unsigned slow = 0;
    unsigned to_split = 0;
    if (has_time()) {
      find_buckets(notes, slow, to_split);
    } else {
      HF_UNROLL
      for (int chunk = 0; chunk < kChunks; ++chunk) notes.stretches[chunk][thread()] = {};
    }
    if (thread() % kWarpRows == 0) notes.slow_chunks[thread() / kWarpRows] = slow;
    // Most rows have at most one of these in a tile.
    for (; to_split != 0; to_split &= to_split - 1) split(notes, __ffs(static_cast<int>(to_split)) - 1);
    __syncwarp();
  }

 private:
  static HF_DEVICE int thread() { return static_cast<int>(threadIdx.x % kWarpgroupThreads); }
  HF_DEVICE bool has_time() const { return problem_.tables.edges != nullptr; }

  // A stretch is judged by its last column and the one before its first.
  HF_DEVICE void find_buckets(typename C::Notes& notes, unsigned& slow, unsigned& to_split) const {
    float between[kChunks + 1];
    int buckets[kChunks + 1];
    float weights[kChunks + 1];
    HF_UNROLL
    for (int i = 0; i <= kChunks; ++i) {
      between[i] = time_between(own_time_, notes.streamed_times[larger(i * kChunkColumns - 1, 0)]);
      const float gap = fabsf(between[i]);
      buckets[i] = problem_.tables.scale.bucket(tables_.edges, gap, ptx::log2(gap));
      weights[i] = tables_.weights[buckets[i]];
    }
    HF_UNROLL
    for (int i = 0; i < kChunks; ++i) {
      const bool is_simple = notes.in_order[i] & (between[i] * between[i + 1] >= 0) &
                             (abs(buckets[i] - buckets[i + 1]) <= 1);
      slow |= (is_simple ? 0U : 1U) << i;
      to_split |= (buckets[i] == buckets[i + 1] ? 0U : 1U) << i;
    }
    // A consumer's warp has the rows of half of this one.
    const int shift = gpu::lane_index() / kWarpRows * kChunks;
    slow = __reduce_or_sync(gpu::kAllLanes, slow << shift) >> shift & ((1U << kChunks) - 1);
    to_split &= ~slow;
    HF_UNROLL
    for (int i = 0; i < kChunks; ++i) {
      const bool is_slow = (slow >> i & 1U) != 0;
      notes.stretches[i][thread()] = {
          {is_slow ? 0 : weights[i], is_slow ? 0 : weights[i + 1]},
          0,
          {static_cast<std::int16_t>(buckets[i]), static_cast<std::int16_t>(buckets[i + 1])}};
    }
  }

  // By bisection.
  HF_DEVICE void split(typename C::Notes& notes, int chunk) const {
    Stretch& stretch = notes.stretches[chunk][thread()];
    const bool starts_below = stretch.buckets[0] < stretch.buckets[1];
    const float edge = tables_.edges[stretch.buckets[starts_below ? 1 : 0]];
    const std::int64_t* times = notes.streamed_times + chunk * kChunkColumns;
    int count = 0;
    HF_UNROLL
    for (int jump = kChunkColumns / 2; jump > 0; jump /= 2) {
      const float gap = fabsf(time_between(own_time_, times[count + jump - 1]));
      if ((gap < edge) == starts_below) count += jump;
    }
    stretch.split = count;
  }

  const Attention& problem_;
  const TimeTables& tables_;
  WeightPair positions_[2];
  std::int64_t own_time_ = 0;
  std::int64_t streamed_time_ = 0;
  std::int64_t time_before_ = 0;
};

}  // namespace hyperfuse::hstu::sm90
