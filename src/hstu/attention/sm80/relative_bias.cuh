// The relative bias of a warp's 16 rows by at most 32 columns.
//
// Away from the diagonal of a sorted history, each row mostly has one time bucket for all of those
// columns. One bucket for each lane shows that, where the generic path finds one for each element.
#pragma once

#include "hstu/attention/gpu/relative_bias_bwd.cuh"

namespace hyperfuse::hstu::sm80 {

template <bool kIsKvPass, int kColumns>
class RowBias : public GenericBias<kIsKvPass> {
  static_assert(kColumns <= kChunkColumns);

 public:
  static constexpr bool kAddsTerms = true;

  // `fragment.is_generic` must be set if the call has a bias.
  HF_DEVICE RowBias(const GpuAttentionParams& problem, const Fragment& fragment)
      : GenericBias<kIsKvPass>(problem, fragment),
        chunks_(GenericBias<kIsKvPass>::generic_chunks()) {
    if (chunks_ == 0) return;
    const RelativeTables& tables = problem.tables;
    const Timestamps<kIsKvPass> times(tables, fragment.sequence);
    const int lane = gpu::lane_index();
    const std::int64_t* columns = times.n_times(fragment.coord.n - first_lane_column());
    const int column = lane % kColumns;
    const bool is_sorted = columns[column] >= columns[max(column - 1, 0)];
    // Each half of the warp has the 16 rows, against the first column or the last.
    const std::int64_t row = times.m_time(fragment.coord.m - first_lane_row() + lane % kWarpRows);
    const std::int64_t end = columns[lane < kWarpRows ? 0 : kColumns - 1];
    const int bucket = bucket_at(tables.scale, tables.edges, time_between<false>(row, end));
    // The gap is monotonic only on one side of the row's time.
    const int signed_bucket = row < end ? ~bucket : bucket;
    const bool is_constant =
        signed_bucket == __shfl_xor_sync(gpu::kAllLanes, signed_bucket, kWarpRows);
    if (gpu::warp_any(!is_sorted || !is_constant)) return;
    chunks_ = 0;
    HF_UNROLL
    for (int half = 0; half < 2; ++half) {
      buckets_[half] = __shfl_sync(gpu::kAllLanes, bucket, first_lane_row() + 8 * half);
      terms_[half] = tables.time_weights[buckets_[half]];
    }
  }

  HF_DEVICE unsigned generic_chunks() const { return chunks_; }

  template <int kCount, class Body>
  HF_DEVICE void for_arguments(float (&products)[kCount], float alpha, Body body) const {
    HF_UNROLL
    for (int i = 0; i < kCount; ++i) body(i, fmaf(products[i], alpha, terms_[half_of(i)]));
  }

  // For `TimeGradients::add`.
  template <int kCount>
  friend HF_DEVICE void add_precomputed_chunks(TimeGradients<kCount>& time,
                                               const RelativeTables& tables, const RowBias& bias,
                                               const float (&gradients)[kCount]) {
    if (bias.chunks_ != 0) return;
    float sums[2] = {};
    HF_UNROLL
    for (int i = 0; i < kCount; ++i) sums[half_of(i)] += gradients[i];
    // Two lanes of each quad keep a row each, so that their buckets seldom change.
    const int lane = gpu::lane_index() % 4;
    const float first = gpu::warp_reduce_sum<4>(sums[0]);
    const float second = gpu::warp_reduce_sum<4>(sums[1]);
    if (lane < 2)
      time.add_to_bucket(tables, lane == 0 ? bias.buckets_[0] : bias.buckets_[1],
                         lane == 0 ? first : second);
  }

 private:
  unsigned chunks_;
  int buckets_[2] = {};
  float terms_[2] = {};
};

}  // namespace hyperfuse::hstu::sm80
