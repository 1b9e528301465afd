// With a relative bias the producer's whole warpgroup goes through the tiles, and writes their
// Notes ahead of the consumers. Thread t has own row t, and fetches for streamed column t.
#pragma once

#include "hstu/gpu/relative_bias_bwd.cuh"
#include "hstu/sm90/shared_storage.cuh"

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
    for (int first = 0; first < problem.relative.time.count; first += kWarpgroupThreads) {
      const int bucket = first + thread();
      if (bucket >= problem.relative.time.count) continue;
      tables.edges[bucket] = problem.tables.edges[bucket];
      tables.weights[bucket] = problem.tables.time_weights[bucket];
    }
    __syncwarp();
  }

  HF_DEVICE void begin_item(const OwnTile& own) {
    first_own_ = own.first;
    last_ = own.sequence.length - 1;
    if (!has_time()) return;
    const Clock<kOwnsKeys> clock(problem_.tables, own.sequence);
    own_time_ = clock.own(own.first + thread());
    streamed_times_ = clock.streamed(0);
  }

  // Starts the loads from global memory, which need no room in the notes yet.
  HF_DEVICE void fetch(int first_streamed) {
    const int reach = problem_.relative.reach();
    HF_UNROLL
    for (int i = 0; i < 2; ++i) {
      const int distance = first_streamed - first_own_ + thread() + (i - 1) * kOwnRows;
      positions_[i] = problem_.tables.by_distance[kOwnsKeys][min(max(distance, -reach - 1), reach)];
    }
    const auto time = [&](int column) {
      return has_time() ? streamed_times_[min(first_streamed + column, last_)] : 0;
    };
    streamed_time_ = time(thread());
    time_before_ = time(max(thread() - 1, 0));
    if (has_time())
      gpu::prefetch_near(streamed_times_ +
                         min(first_streamed + C::kStreamedRows + thread(), last_));
  }

  // For notes that the consumers have done with.
  HF_DEVICE void add_position_gradients(const typename C::Notes& notes) const {
    if constexpr (C::kPass == Pass::grad_q) {
      if (!problem_.tables.position_sums) return;
      constexpr int kDiagonals = 32 * diagonal_groups(C::kStreamedRows);
      float sums[2] = {};  // At thread() - kOwnRows from the corner, and at thread().
#pragma unroll 2
      for (int warp = 0; warp < kConsumerWarps; ++warp) {
        const int at = thread() + (warp + 1) * kWarpRows;
        if (at >= kOwnRows && at - kOwnRows < kDiagonals)
          sums[0] += notes.diagonals[warp][at - kOwnRows];
        if (at < kDiagonals) sums[1] += notes.diagonals[warp][at];
      }
      const int lane = gpu::lane_index();
      add_diagonals(problem_, notes.corner_distance - kOwnRows + thread() - lane, lane, kOwnRows,
                    sums);
    }
  }

  // Then the warpgroup must meet at a barrier.
  HF_DEVICE void share(typename C::Notes& notes) const {
    notes.positions[thread()] = positions_[0];
    notes.own_times[thread()] = own_time_;
    const bool in_order = !gpu::in_any_lane(streamed_time_ < time_before_);
    if (thread() >= C::kStreamedRows) return;
    notes.positions[kOwnRows + thread()] = positions_[1];
    notes.streamed_times[thread()] = streamed_time_;
    if (gpu::lane_index() == 0) notes.in_order[thread() / kChunkColumns] = in_order;
  }

  HF_DEVICE void write_stretches(typename C::Notes& notes, int first_streamed) const {
    if (thread() == 0) notes.corner_distance = first_streamed - first_own_;
    if (!has_time()) {
      HF_UNROLL
      for (int chunk = 0; chunk < kChunks; ++chunk) notes.stretches[chunk][thread()] = {};
      if (thread() % kWarpRows == 0) notes.kinds[thread() / kWarpRows] = 0;
      return;
    }
    unsigned to_split = find_buckets(notes);
    // Most rows have at most one of these in a tile.
    for (; to_split != 0; to_split &= to_split - 1)
      split(notes, __ffs(static_cast<int>(to_split)) - 1);
    __syncwarp();
  }

 private:
  static HF_DEVICE int thread() { return static_cast<int>(threadIdx.x % kWarpgroupThreads); }
  HF_DEVICE bool has_time() const { return problem_.tables.edges != nullptr; }

  // A stretch is judged by its last column and the one before its first. Returns the chunks in
  // which the row's split is still to be found.
  HF_DEVICE unsigned find_buckets(typename C::Notes& notes) const {
    float between[kChunks + 1];
    int buckets[kChunks + 1];
    float weights[kChunks + 1];
    HF_UNROLL
    for (int i = 0; i <= kChunks; ++i) {
      between[i] = time_between(own_time_, notes.streamed_times[larger(i * kChunkColumns - 1, 0)]);
      buckets[i] = bucket_at(problem_.tables.scale, tables_.edges, between[i]);
      weights[i] = tables_.weights[buckets[i]];
    }
    unsigned kinds = 0;
    HF_UNROLL
    for (int i = 0; i < kChunks; ++i) {
      const int edges = abs(buckets[i] - buckets[i + 1]);
      if (!notes.in_order[i] | (between[i] * between[i + 1] < 0) | (edges > 1)) kinds |= 1U << i;
      if (edges > 0) kinds |= 1U << (kChunks + i);
    }
    // A consumer's warp has the rows of half of this one.
    const int shift = gpu::lane_index() / kWarpRows * 8;
    const unsigned of_warp = __reduce_or_sync(gpu::kAllLanes, kinds << shift) >> shift;
    const unsigned slow = of_warp & ((1U << kChunks) - 1);
    if (thread() % kWarpRows == 0) notes.kinds[thread() / kWarpRows] = of_warp & ~(slow << kChunks);
    HF_UNROLL
    for (int i = 0; i < kChunks; ++i) {
      notes.stretches[i][thread()] = {.weight = (slow >> i & 1U) != 0 ? 0 : weights[i + 1],
                                      .step = weights[i] - weights[i + 1],
                                      .split = 0,
                                      .buckets = {static_cast<std::int16_t>(buckets[i]),
                                                  static_cast<std::int16_t>(buckets[i + 1])}};
    }
    return kinds >> kChunks & ~slow;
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
  // The item's:
  int first_own_, last_;
  std::int64_t own_time_ = 0;
  const std::int64_t* streamed_times_ = nullptr;
  // The tile's:
  WeightPair positions_[2];
  std::int64_t streamed_time_, time_before_;
};

}  // namespace hyperfuse::hstu::sm90
