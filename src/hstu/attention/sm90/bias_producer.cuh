// With a relative bias, the whole producer warpgroup writes each N tile's BiasTile ahead of the
// consumers. Thread t handles row t of M, and loads the timestamp of column t of N.
#pragma once

#include "hstu/attention/gpu/relative_bias_bwd.cuh"
#include "hstu/attention/sm90/shared_storage.cuh"

namespace hyperfuse::hstu::sm90 {

template <class C>
class BiasProducer {
  static constexpr bool kIsKvPass = is_kv_pass(C::kPass);
  static constexpr int kChunks = C::BiasTile::kChunks;
  static_assert(kBlockM == kWarpgroupThreads && C::kBlockN <= kWarpgroupThreads);

 public:
  HF_DEVICE BiasProducer(const GpuAttentionParams& problem, BiasTables& tables)
      : problem_(problem), tables_(tables) {
    // The first N tile's named barrier makes these visible.
    for (int first = 0; first < problem.relative.time.count; first += kWarpgroupThreads) {
      const int bucket = first + thread();
      if (bucket >= problem.relative.time.count) continue;
      tables.edges[bucket] = problem.tables.edges[bucket];
      tables.weights[bucket] = problem.tables.time_weights[bucket];
    }
    tables.no_positions[thread()] = {};
    if (thread() < 8) tables.no_positions[kWarpgroupThreads + thread()] = {};
    __syncwarp();
  }

  HF_DEVICE void begin_work_tile(const MTile& m_tile) {
    first_m_ = m_tile.first;
    last_ = m_tile.sequence.length - 1;
    last_position_ = problem_.relative.last_position(m_tile.sequence);
    if (!has_time()) return;
    const Timestamps<kIsKvPass> timestamps(problem_.tables, m_tile.sequence);
    m_time_ = timestamps.m_time(m_tile.first + thread());
    n_times_ = timestamps.n_times(0);
  }

  // Loads into registers, so it can start before the stage is free.
  HF_DEVICE void fetch(int first_n) {
    const int reach = problem_.relative.reach();
    HF_UNROLL
    for (int i = 0; i < 2; ++i) {
      const int distance = min(first_n, last_position_) - min(first_m_, last_position_) + thread() +
                           (i - 1) * kBlockM;
      positions_[i] = problem_.tables.by_distance[kIsKvPass][min(max(distance, -reach - 1), reach)];
    }
    const auto time = [&](int column) {
      return has_time() ? n_times_[min(first_n + column, last_)] : 0;
    };
    n_time_ = time(thread());
    time_before_ = time(max(thread() - 1, 0));
    if (has_time()) ptx::prefetch_l1(n_times_ + min(first_n + C::kBlockN + thread(), last_));
  }

  // Call it after the consumers have released this stage.
  HF_DEVICE void add_position_gradients(const typename C::BiasTile& bias_tile) const {
    if constexpr (C::kPass == Pass::grad_q) {
      if (!problem_.tables.position_sums) return;
      constexpr int kDiagonals = 32 * diagonal_groups(C::kBlockN);
      float sums[2] = {};  // The diagonals thread() - kBlockM and thread().
#pragma unroll 2
      for (int warp = 0; warp < kConsumerWarps; ++warp) {
        const int at = thread() + (warp + 1) * kWarpRows;
        if (at >= kBlockM && at - kBlockM < kDiagonals)
          sums[0] += bias_tile.diagonals[warp][at - kBlockM];
        if (at < kDiagonals) sums[1] += bias_tile.diagonals[warp][at];
      }
      const int lane = gpu::lane_index();
      add_diagonals(problem_, bias_tile.corner_distance - kBlockM + thread() - lane, lane, kBlockM,
                    sums);
    }
  }

  // The warpgroup must synchronise before `write_segments`.
  HF_DEVICE void store_inputs(typename C::BiasTile& bias_tile) const {
    bias_tile.positions[thread()] = positions_[0];
    bias_tile.m_times[thread()] = m_time_;
    const bool in_order = !gpu::warp_any(n_time_ < time_before_);
    if (thread() >= C::kBlockN) return;
    bias_tile.positions[kBlockM + thread()] = positions_[1];
    bias_tile.n_times[thread()] = n_time_;
    if (gpu::lane_index() == 0) bias_tile.in_order[thread() / kChunkColumns] = in_order;
  }

  HF_DEVICE void write_segments(typename C::BiasTile& bias_tile, int first_n) const {
    if (thread() == 0) {
      bias_tile.corner_distance = first_n - first_m_;
      bias_tile.last_row = max(last_position_ - first_m_, 0);
      bias_tile.last_column = max(last_position_ - first_n, 0);
    }
    const int last_of_warp = max(first_m_ + thread() + kWarpRows, first_n + C::kBlockN) - 1;
    const unsigned positions_kind = last_of_warp > last_position_ ? kRepeatsPositions : 0;
    if (!has_time()) {
      HF_UNROLL
      for (int chunk = 0; chunk < kChunks; ++chunk) bias_tile.segments[chunk][thread()] = {};
      if (thread() % kWarpRows == 0) bias_tile.kinds[thread() / kWarpRows] = positions_kind;
      return;
    }
    unsigned with_boundary = find_buckets(bias_tile, positions_kind);
    // Most rows have at most one boundary in a tile.
    for (; with_boundary != 0; with_boundary &= with_boundary - 1)
      find_boundary(bias_tile, __ffs(static_cast<int>(with_boundary)) - 1);
    __syncwarp();
  }

 private:
  static HF_DEVICE int thread() { return static_cast<int>(threadIdx.x % kWarpgroupThreads); }
  HF_DEVICE bool has_time() const { return problem_.tables.edges != nullptr; }

  // Classifies each segment by the buckets of its last column and of the column before its first.
  // Returns the chunks in which this row has a boundary to find.
  HF_DEVICE unsigned find_buckets(typename C::BiasTile& bias_tile, unsigned positions_kind) const {
    float between[kChunks + 1];
    int buckets[kChunks + 1];
    HF_UNROLL
    for (int i = 0; i <= kChunks; ++i) {
      between[i] = time_between(m_time_, bias_tile.n_times[larger(i * kChunkColumns - 1, 0)]);
      buckets[i] = bucket_at(problem_.tables.scale, tables_.edges, between[i]);
    }
    unsigned kinds = 0;
    HF_UNROLL
    for (int i = 0; i < kChunks; ++i) {
      const int edges = abs(buckets[i] - buckets[i + 1]);
      if (!bias_tile.in_order[i] | (between[i] * between[i + 1] < 0) | (edges > 1))
        kinds |= 1U << i;
      if (edges > 0) kinds |= 1U << (kChunks + i);
    }
    // This warp's 32 rows belong to two consumer warps.
    const int shift = gpu::lane_index() / kWarpRows * 8;
    const unsigned of_warp = __reduce_or_sync(gpu::kAllLanes, kinds << shift) >> shift;
    const unsigned generic = of_warp & ((1U << kChunks) - 1);
    if (thread() % kWarpRows == 0)
      bias_tile.kinds[thread() / kWarpRows] =
          (of_warp & ~(generic << kChunks) & 0xFFU) | positions_kind;
    float weights[kChunks + 1];
    HF_UNROLL
    for (int i = 0; i <= kChunks; ++i) weights[i] = tables_.weights[buckets[i]];
    HF_UNROLL
    for (int i = 0; i < kChunks; ++i) {
      bias_tile.segments[i][thread()] = {.weight = (generic >> i & 1U) != 0 ? 0 : weights[i + 1],
                                         .step = weights[i] - weights[i + 1],
                                         .boundary = 0,
                                         .buckets = {static_cast<std::int16_t>(buckets[i]),
                                                     static_cast<std::int16_t>(buckets[i + 1])}};
    }
    return kinds >> kChunks & ~generic;
  }

  // Finds the first column of the second bucket, by binary search.
  HF_DEVICE void find_boundary(typename C::BiasTile& bias_tile, int chunk) const {
    BucketSegment& segment = bias_tile.segments[chunk][thread()];
    const bool starts_below = segment.buckets[0] < segment.buckets[1];
    const float edge = tables_.edges[segment.buckets[starts_below ? 1 : 0]];
    const std::int64_t* times = bias_tile.n_times + chunk * kChunkColumns;
    int count = 0;
    HF_UNROLL
    for (int jump = kChunkColumns / 2; jump > 0; jump /= 2) {
      const float gap = fabsf(time_between<false>(m_time_, times[count + jump - 1]));
      if ((gap < edge) == starts_below) count += jump;
    }
    segment.boundary = count;
  }

  const GpuAttentionParams& problem_;
  const BiasTables& tables_;
  // For the work tile.
  int first_m_, last_, last_position_;
  std::int64_t m_time_ = 0;
  const std::int64_t* n_times_ = nullptr;
  // For the N tile.
  WeightPair positions_[2];
  std::int64_t n_time_, time_before_;
};

}  // namespace hyperfuse::hstu::sm90
