// A warp's 16 packed rows of a paged work tile: their activation and their epilogue.
#pragma once

#include "hstu/attention/gpu/epilogue.cuh"
#include "hstu/attention/gpu/relative_bias.cuh"
#include "hstu/attention/paged/gpu/params.hpp"

namespace hyperfuse::hstu {

// The positions of the queries that have some of `count` packed rows from `first`.
HF_DEVICE Range queries_of_rows(const AttentionParams& problem, const Sequence& sequence, int first,
                                int count) {
  const auto query = [&](int row) {
    return sequence.first_query + problem.heads_per_kv_head.quotient(row);
  };
  return {query(first), min(query(first + count - 1) + 1, sequence.length)};
}

template <class T, int kColumns>
class PackedRows {
  static constexpr int kCount = kColumns / 2;

 public:
  HF_DEVICE PackedRows(const PagedParams& params, const MTile& tile, int warp)
      : params_(params),
        problem_(params.problem),
        tile_(tile),
        first_(tile.first + warp * kWarpRows) {
    const Range queries = queries_of_rows(problem_, tile.sequence, first_, kWarpRows);
    exist_ = gpu::warp_any(queries.size() > 0);
    if (exist_ && !problem_.key_ranges)
      unmasked_ = problem_.visibility(tile.sequence).keys_seen_by_all(queries);
  }

  HF_DEVICE bool exist() const { return exist_; }

  // Turns S into P. `keys` are the tile's columns that exist, and `times` their timestamps.
  HF_DEVICE void activate(float (&s)[kCount], float alpha, Range keys,
                          const std::int64_t* times) const {
    const bool is_masked = !unmasked_.holds(keys);
    if (is_masked || problem_.relative) {
      HF_UNROLL
      for (int i = 0; i < kCount; ++i) s[i] *= alpha;
      alpha = 1;
      const int queries[2] = {query(0), query(1)};
      const int n = keys.begin + first_lane_column();
      if (problem_.relative.position.values) add_positions(s, queries, keys.begin);
      if (problem_.tables.edges != nullptr) add_times(s, queries, times);
      if (is_masked) {
        MaskBits mask =
            MaskBits::general<false, kColumns>(problem_.masks, tile_.sequence, queries, n);
        if (problem_.key_ranges) mask.apply_key_ranges(problem_, tile_.sequence, queries, n);
        HF_UNROLL
        for (int i = 0; i < kCount; ++i) s[i] = mask[i] ? s[i] : kMaskedScore;
      }
    }
    HF_UNROLL
    for (int i = 0; i < kCount; ++i) s[i] = Silu<T>(s[i] * alpha, 0).value;
  }

  template <int kSums>
  HF_DEVICE void store(float (&sums)[kSums], int kv_head) const {
    const Sequence& sequence = tile_.sequence;
    const int rows_left = params_.tiling.packed_rows(sequence) - (first_ + first_lane_row());
    const int splits = params_.tiling.splits(sequence);
    if (splits > 1 && !add_splits(sums, kv_head, splits, rows_left)) return;
    const FastDivmod& sharers = problem_.heads_per_kv_head;
    T* targets[2];
    float scales[2];
    HF_UNROLL
    for (int half = 0; half < 2; ++half) {
      const int row = sequence.q_row_offset + query(half);
      const int head = kv_head * sharers.divisor() + sharers.remainder(packed_row(half));
      targets[half] = AttentionParams::row_of<T>(problem_.out, problem_.v_size, row, head);
      scales[half] = problem_.scale.at<float>(row);
    }
    store_rows(sums, scales,
               LaneRows<T>{targets[0], targets[1] - targets[0], rows_left, problem_.v_size},
               problem_.out);
  }

 private:
  HF_DEVICE int packed_row(int half) const { return first_ + first_lane_row() + 8 * half; }

  // Rows past the end repeat the last query.
  HF_DEVICE int query(int half) const {
    const Sequence& sequence = tile_.sequence;
    return min(sequence.first_query + problem_.heads_per_kv_head.quotient(packed_row(half)),
               sequence.length - 1);
  }

  HF_DEVICE void add_positions(float (&s)[kCount], const int (&queries)[2], int first_key) const {
    const RelativeBiasParams& relative = problem_.relative;
    const int last = relative.last_position(tile_.sequence);
    const int n = first_key + first_lane_column();
    if (first_key + kColumns - 1 > last)
      return add_position_terms<false>(problem_, last, queries, n, s);
    HF_UNROLL
    for (int half = 0; half < 2; ++half) {
      // Beyond these clamps the whole row has the outermost weight.
      const int distance = n - relative.position_of(queries[half], last);
      const WeightPair* row = problem_.tables.by_distance[0] +
                              min(max(distance, -relative.reach() - kColumns), relative.reach());
      // The next tile's weights.
      if (distance + 2 * kColumns < relative.reach()) ptx::prefetch_l1(row + 2 * kColumns - 8);
      HF_UNROLL
      for (int block = 0; block < kCount / 4; ++block) {
        const WeightPair pair = row[8 * block];
        s[4 * block + 2 * half] += pair.first;
        s[4 * block + 2 * half + 1] += pair.second;
      }
    }
  }

  HF_DEVICE void add_times(float (&s)[kCount], const int (&queries)[2],
                           const std::int64_t* times) const {
    const RelativeTables& tables = problem_.tables;
    const Timestamps<false> timestamps(tables, tile_.sequence);
    const FragmentTimes lane{{timestamps.m_time(queries[0]), timestamps.m_time(queries[1])},
                             times + first_lane_column(),
                             tables.scale,
                             tables.edges,
                             tables.time_weights};
    // In a sorted history, most tiles lie in one bucket of each row.
    bool is_uniform = true;
    for (int i = gpu::lane_index(); i < kColumns - 1; i += gpu::kWarpSize)
      is_uniform &= times[i] <= times[i + 1];
    int buckets[2];
    HF_UNROLL
    for (int half = 0; half < 2; ++half) {
      const float oldest = time_between(lane.m_time[half], times[0]);
      const float newest = time_between(lane.m_time[half], times[kColumns - 1]);
      buckets[half] = bucket_at(tables.scale, tables.edges, oldest);
      is_uniform &=
          oldest * newest >= 0 && buckets[half] == bucket_at(tables.scale, tables.edges, newest);
    }
    if (gpu::warp_any(!is_uniform)) return lane.add_terms(s, kAllChunks);
    const float weights[2] = {tables.time_weights[buckets[0]], tables.time_weights[buckets[1]]};
    HF_UNROLL
    for (int i = 0; i < kCount; ++i) s[i] += weights[half_of(i)];
  }

  // Stores this split's sums. The warp that is the last to do so for these rows adds all the splits
  // up in order, and returns true.
  template <int kSums>
  HF_DEVICE bool add_splits(float (&sums)[kSums], int kv_head, int splits, int rows_left) const {
    const PagedPartials& partials = params_.partials;
    const Sequence& sequence = tile_.sequence;
    constexpr int kWidth = 2 * kSums;
    constexpr int kVectors =
        kSums / 8;  // A lane's, in one row. Vector j has its elements 4 j and on.
    const int packed_rows = params_.tiling.packed_rows(sequence);
    // Rows past the end read the last one, so that no branch comes between the loads.
    const auto vector = [&](int split, int half, int j) {
      float* row = partials.of(sequence, kv_head, kWidth) +
                   (split * packed_rows + min(packed_row(half), packed_rows - 1)) * kWidth;
      return reinterpret_cast<float4*>(row) + gpu::lane_index() % 4 + 4 * j;
    };
    HF_UNROLL
    for (int half = 0; half < 2; ++half) {
      if (8 * half >= rows_left) continue;
      HF_UNROLL
      for (int j = 0; j < kVectors; ++j) {
        const float* own = &sums[8 * j + 2 * half];
        *vector(tile_.split, half, j) = {own[0], own[1], own[4], own[5]};
      }
    }
    __threadfence();
    __syncwarp();
    int* arrivals = partials.arrivals +
                    PagedPartials::first_arrival(sequence.index, problem_.kv_heads, kv_head) +
                    first_ / kWarpRows;
    if (!gpu::warp_any(gpu::lane_index() == 0 && atomicAdd(arrivals, 1) == splits - 1))
      return false;
    __threadfence();
    HF_UNROLL
    for (int i = 0; i < kSums; ++i) sums[i] = 0;
    HF_NO_UNROLL
    for (int split = 0; split < splits; ++split) {
      HF_UNROLL
      for (int i = 0; i < 2 * kVectors; ++i) {
        const float4 part = __ldcg(vector(split, i / kVectors, i % kVectors));
        float* own = &sums[i % kVectors * 8 + i / kVectors * 2];
        own[0] += part.x;
        own[1] += part.y;
        own[4] += part.z;
        own[5] += part.w;
      }
    }
    return true;
  }

  const PagedParams& params_;
  const GpuAttentionParams& problem_;
  const MTile& tile_;
  int first_;
  bool exist_;
  Range unmasked_;
};

}  // namespace hyperfuse::hstu
