// The relative bias's gradients for a BiasTile: the overloads that relative_bias_bwd.cuh calls.
#pragma once

#include "hstu/attention/gpu/relative_bias_bwd.cuh"
#include "hstu/attention/sm90/bias_tile.cuh"

namespace hyperfuse::hstu::sm90 {

// Adds the two sums of each segment to their buckets.
template <int kCount, int kRows, int kColumns>
HF_DEVICE void add_precomputed_chunks(TimeGradients<kCount>& time, const RelativeTables& tables,
                                      const TiledBias<kRows, kColumns, true>& bias,
                                      const float (&gradients)[kCount]) {
  // Each lane of a quad takes the totals of one row in every other chunk.
  constexpr int kChunks = kCount / kChunkElements;
  constexpr int kRounds = ceil_div(kChunks, 2);
  float sums[2][4 * kRounds];  // Before and after the bucket boundary.
  HF_UNROLL
  for (int i = 0; i < 8 * kRounds; ++i) sums[i % 2][i / 2] = -0.0F;
  HF_UNROLL
  for (int i = 0; i < kCount; ++i) sums[1][i / kChunkElements * 2 + half_of(i)] += gradients[i];
  bias.for_boundary_chunks([&](int i, const auto& /*segment*/, bool is_first) {
    if (is_first) sums[0][i / kChunkElements * 2 + half_of(i)] += gradients[i];
  });
  HF_UNROLL
  for (int i = 0; i < 2 * kChunks; ++i) sums[1][i] -= sums[0][i];
  const int lane = gpu::lane_index();
  const unsigned skipped = bias.generic_chunks() | kAllChunks << kChunks;
  float totals[2 * kRounds];
  int buckets[2 * kRounds];
  HF_UNROLL
  for (int i = 0; i < 2 * kRounds; ++i) {
    totals[i] = gpu::quad_reduce_scatter(sums[i % 2] + i / 2 * 4);
    // In round i / 2, lane t of a quad got row t % 2 of the round's chunk t / 2.
    buckets[i] = bias.segment((i / 2 * 2 + lane / 2 % 2) % kChunks, lane % 2).buckets[i % 2];
  }
  HF_UNROLL
  for (int i = 0; i < 2 * kRounds; ++i) {
    const bool counts = (skipped >> (i / 2 * 2 + lane / 2 % 2) & 1U) == 0;
    time.add_to_bucket(tables, counts ? buckets[i] : time.bucket(), counts ? totals[i] : 0);
  }
}

// The BiasProducer adds them up over the warps.
template <int kCount, int kRows, int kColumns>
HF_DEVICE void reduce_diagonals(const GpuAttentionParams& /*problem*/,
                                const TiledBias<kRows, kColumns, true>& bias,
                                const DiagonalSums<kCount>& sums) {
  bias.store_diagonals(sums.diagonal_in_group(), sums.groups);
}

}  // namespace hyperfuse::hstu::sm90
