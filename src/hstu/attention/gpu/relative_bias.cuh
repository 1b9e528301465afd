// The generic path of the relative bias: any timestamps, at about a dozen instructions an element.
// A back end may precompute most of it for sorted timestamps, behind GenericBias's interface.
#pragma once

#include "hstu/attention/gpu/fragment.cuh"
#include "hstu/common/gpu/buckets.cuh"

namespace hyperfuse::hstu {

// The time term is handled in chunks of this many columns.
inline constexpr int kChunkColumns = 32;
inline constexpr int kChunkElements = kChunkColumns / 2;  // A lane's elements in a chunk.
inline constexpr unsigned kAllChunks = ~0U;

// A warp's diagonals, in groups of 32 that start kWarpRows before its first element.
HF_HOST_DEVICE constexpr int diagonal_groups(int columns) {
  return ceil_div(kWarpRows + columns, 32);
}

// One sequence's timestamps, by position.
template <bool kIsKvPass>
class Timestamps {
 public:
  HF_DEVICE Timestamps(const RelativeTables& tables, const Sequence& sequence)
      : rows_{kIsKvPass ? 0 : sequence.first_query, sequence.length} {
    const std::int64_t* keys = tables.key_times + sequence.k_row_offset;
    const std::int64_t* queries =
        tables.query_times == nullptr ? keys : tables.query_times + sequence.q_row_offset;
    m_times_ = kIsKvPass ? keys : queries;
    n_times_ = kIsKvPass ? queries : keys;
  }

  // Rows outside the sequence are clamped to its ends.
  HF_DEVICE std::int64_t m_time(int position) const {
    return m_times_[min(max(position, rows_.begin), rows_.end - 1)];
  }

  // May be read up to a tile past the end, where the operands are zeros.
  HF_DEVICE const std::int64_t* n_times(int position) const { return n_times_ + position; }

 private:
  Range rows_;
  const std::int64_t* m_times_;
  const std::int64_t* n_times_;
};

// Calls body(i, n) for element i of the fragment, which is element n of the chunk. Registers cannot
// be indexed dynamically, so it tests every chunk.
template <int kCount, class Body>
HF_DEVICE void for_elements_of(unsigned chunk, Body body) {
  constexpr int kElements = smaller(kChunkElements, kCount);
  HF_UNROLL
  for (int first = 0; first < kCount; first += kElements) {
    if ((chunk >> first / kElements & 1U) == 0) continue;
    HF_UNROLL
    for (int n = 0; n < kElements; ++n) body(first + n, n);
  }
}

// The timestamps and tables for a lane's time terms.
struct FragmentTimes {
  std::int64_t m_time[2];
  const std::int64_t* n_times;  // From the lane's first column.
  BucketScale scale;
  const float* edges;
  const float* weights;

  template <int kElements>
  HF_DEVICE void find_buckets(int (&buckets)[kElements], int chunk) const {
    const std::int64_t* times = n_times + chunk * kChunkColumns;
    HF_UNROLL
    for (int i = 0; i < kElements; ++i) {
      buckets[i] =
          bucket_at(scale, edges, time_between<false>(m_time[half_of(i)], times[column_of(i)]));
    }
  }

  // Calls body(the chunk's bit, its elements' buckets) for each chunk in `chunks`. Not unrolled, to
  // fit the instruction cache.
  template <int kCount, class Body>
  HF_DEVICE void for_chunks(unsigned chunks, Body body) const {
    constexpr int kElements = smaller(kChunkElements, kCount);
    chunks &= (1U << kCount / kElements) - 1;
    HF_NO_UNROLL
    for (; chunks != 0; chunks &= chunks - 1) {
      const int chunk = kCount == kElements ? 0 : __ffs(static_cast<int>(chunks)) - 1;
      int buckets[kElements];
      find_buckets(buckets, chunk);
      body(chunks & -chunks, buckets);
    }
  }

  template <int kCount>
  HF_DEVICE void add_terms(float (&arguments)[kCount], unsigned chunks) const {
    for_chunks<kCount>(chunks, [&]<int kElements>(unsigned chunk, const int (&buckets)[kElements]) {
      float terms[kElements];
      HF_UNROLL
      for (int n = 0; n < kElements; ++n) terms[n] = weights[buckets[n]];
      for_elements_of<kCount>(chunk, [&](int i, int n) { arguments[i] += terms[n]; });
    });
  }
};

// Element i's position term. A lane's second row repeats the weights of its first, 8 columns later.
HF_DEVICE float position_term(const WeightPair* at_corner, int i) {
  const WeightPair pair = at_corner[8 * (i / 4 - half_of(i))];
  return i % 2 == 0 ? pair.first : pair.second;
}

// Adds the position terms of a lane's two rows `m`, and its columns from `n`, wherever targets lie.
template <bool kIsKvPass, int kCount>
HF_DEVICE void add_position_terms(const GpuAttentionParams& problem, int last, const int (&m)[2],
                                  int n, float (&arguments)[kCount]) {
  const RelativeBiasParams& relative = problem.relative;
  const WeightPair* weights = problem.tables.by_distance[kIsKvPass] - relative.reach();
  const int rows[2] = {relative.position_of(m[0], last), relative.position_of(m[1], last)};
  HF_UNROLL
  for (int i = 0; i < kCount; ++i) {
    const int distance = relative.position_of(n + column_of(i), last) - rows[half_of(i)];
    arguments[i] += weights[relative.position_index(distance)].first;
  }
}

// Computes a fragment's relative bias element by element, from global memory.
template <bool kIsKvPass>
class GenericBias {
 public:
  // Whether `for_arguments` adds anything to the scaled products.
  static constexpr bool kAddsTerms = false;
  static constexpr bool kHasTargetGroups = true;

  HF_DEVICE GenericBias(const GpuAttentionParams& problem, const Fragment& fragment)
      : problem_(problem), fragment_(fragment) {}

  HF_DEVICE unsigned generic_chunks() const {
    return fragment_.is_generic && problem_.tables.edges != nullptr ? kAllChunks : 0;
  }

  HF_DEVICE bool has_generic_positions() const { return fragment_.is_generic; }

  // Whether the warp has a row or a column after the first target's.
  template <int kCount>
  HF_DEVICE bool repeats_positions() const {
    const FragmentCoord coord = fragment_.coord;
    return gpu::warp_any(max(coord.m + 8, coord.n + column_of(kCount - 1)) > last_position());
  }

  HF_DEVICE FragmentTimes times() const {
    const RelativeTables& tables = problem_.tables;
    const Timestamps<kIsKvPass> timestamps(tables, fragment_.sequence);
    const FragmentCoord coord = fragment_.coord;
    return {{timestamps.m_time(coord.m), timestamps.m_time(coord.m + 8)},
            timestamps.n_times(coord.n),
            tables.scale,
            tables.edges,
            tables.time_weights};
  }

  template <int kCount>
  HF_DEVICE void add_generic_positions(float (&arguments)[kCount]) const {
    if (!fragment_.is_generic || !problem_.relative.position.values) return;
    const FragmentCoord coord = fragment_.coord;
    if (repeats_positions<kCount>()) [[unlikely]] {
      return add_position_terms<kIsKvPass>(problem_, last_position(), {coord.m, coord.m + 8},
                                           coord.n, arguments);
    }
    // Beyond these clamps a whole row of the fragment has the outermost weight.
    const int reach = problem_.relative.reach();
    const WeightPair* at_corner = problem_.tables.by_distance[kIsKvPass] +
                                  min(max(coord.n - coord.m, -reach - 2 * kCount), reach + 8);
    HF_UNROLL
    for (int i = 0; i < kCount; ++i) arguments[i] += position_term(at_corner, i);
  }

  // Calls body(i, alpha products[i] + the terms that are still to be added).
  template <int kCount, class Body>
  static HF_DEVICE void for_arguments(float (&products)[kCount], float alpha, Body body) {
    HF_UNROLL
    for (int i = 0; i < kCount; ++i) body(i, products[i] * alpha);
  }

 private:
  HF_DEVICE int last_position() const {
    return problem_.relative.last_position(fragment_.sequence);
  }

  const GpuAttentionParams& problem_;
  const Fragment& fragment_;
};

}  // namespace hyperfuse::hstu
