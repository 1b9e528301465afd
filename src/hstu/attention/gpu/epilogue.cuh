// The epilogue: scales a warp's accumulators and stores them to global memory.
#pragma once

#include "hstu/attention/gpu/fragment.cuh"
#include "hstu/attention/gpu/silu.cuh"

namespace hyperfuse::hstu {

// 4 x 4 transpose within a quad: lane t's word w becomes lane w's word t.
HF_DEVICE void transpose_in_fours(std::uint32_t (&words)[4]) {
  HF_UNROLL
  for (int distance = 1; distance < 4; distance *= 2) {
    const bool upper = (gpu::lane_index() & distance) != 0;
    HF_UNROLL
    for (int low = 0; low < 4; ++low) {
      if ((low & distance) != 0) continue;
      const int high = low + distance;
      const std::uint32_t taken =
          __shfl_xor_sync(gpu::kAllLanes, upper ? words[low] : words[high], distance);
      words[low] = upper ? taken : words[low];
      words[high] = upper ? words[high] : taken;
    }
  }
}

// The destination of a lane's two rows, which are 8 rows apart.
template <class T>
struct LaneRows {
  T* first;
  std::int64_t to_second;
  int rows_left;  // Counted from the lane's first row.
  int width;
};

template <class T, int kCount>
HF_DEVICE void store_elements(const float (&sums)[kCount], const float (&factors)[2],
                              const LaneRows<T>& rows) {
  HF_UNROLL
  for (int i = 0; i < kCount; ++i) {
    const int column = first_lane_column() + column_of(i);
    if (8 * half_of(i) < rows.rows_left && column < rows.width) {
      rows.first[half_of(i) * rows.to_second + column] =
          static_cast<T>(factors[half_of(i)] * sums[i]);
    }
  }
}

// The neighbouring columns that a lane stores at once.
template <class T>
inline constexpr int kRun = sizeof(T) == 4 ? 2 : 8;

// Vectorised stores, for a width that is a multiple of kRun. Every lane must call it.
template <class T, int kCount>
HF_DEVICE void store_runs(const float (&sums)[kCount], const float (&factors)[2],
                          const LaneRows<T>& rows) {
  const int lane_column = gpu::lane_index() % 4 * kRun<T>;
  HF_UNROLL
  for (int half = 0; half < 2; ++half) {
    T* row = rows.first + half * rows.to_second + lane_column;
    const int columns_left = 8 * half < rows.rows_left ? rows.width - lane_column : 0;
    HF_UNROLL
    for (int column = 0; column < 2 * kCount; column += 4 * kRun<T>) {
      float values[kRun<T>];
      HF_UNROLL
      for (int i = 0; i < kRun<T>; ++i) {
        values[i] = factors[half] * sums[column / 2 + i / 2 * 4 + 2 * half + i % 2];
      }
      // NOLINTNEXTLINE(misc-const-correctness): 16-bit runs are transposed.
      auto run = gpu::Vector<T, kRun<T>>::rounded(values);
      if constexpr (sizeof(T) == 2) transpose_in_fours(run.words);
      gpu::store_if(column < columns_left, row + column, run);
    }
  }
}

// `result` is what the rows belong to.
template <class T, int kCount>
HF_DEVICE void store_rows(const float (&sums)[kCount], const float (&factors)[2],
                          const LaneRows<T>& rows, OutputRows result) {
  if (rows.width % kRun<T> != 0 || !result.is_aligned_to(kRun<T> * sizeof(T), sizeof(T)))
      [[unlikely]]
    return store_elements(sums, factors, rows);
  store_runs(sums, factors, rows);
}

// Brings up to 16 rows into L2.
template <class T, int kHeadDim>
HF_DEVICE void prefetch_rows(InputRows x, int rows, int width) {
  constexpr int kLine = 128 / sizeof(T);
  const int lane = gpu::unhoisted_lane_index();
  HF_UNROLL
  for (int first = 0; first < kHeadDim; first += 2 * kLine) {
    const int column = first + lane % 2 * kLine;
    if (lane / 2 < rows && column < width) ptx::prefetch_l2(x.at<T>(lane / 2) + column);
  }
}

// Multiplies the gradient that the warp has just stored by SiLU's derivative at `x`. Both start at
// the warp's first row and the head's first column. Reading the gradient back from L2 keeps this a
// short loop that needs few registers.
template <class T, int kHeadDim>
HF_DEVICE void multiply_by_silu_derivative(OutputRows grad, InputRows x, int rows, int width) {
  constexpr int kRowLanes = kHeadDim / kRun<gpu::bf16>;
  constexpr int kRowsAtOnce = gpu::kWarpSize / kRowLanes;
  constexpr int kBatch = smaller(kWarpRows / kRowsAtOnce, 4);
  const int lane = gpu::unhoisted_lane_index();
  const int column = lane % kRowLanes * kRun<T>;
  const int end = column < width ? min(rows, kWarpRows) : 0;
  __syncwarp();
  HF_NO_UNROLL
  for (int first = lane / kRowLanes; first < end; first += kBatch * kRowsAtOnce) {
    gpu::Vector<T, kRun<T>> inputs[kBatch];
    gpu::Vector<T, kRun<T>> grads[kBatch];
    HF_UNROLL
    for (int i = 0; i < kBatch; ++i) {
      const int row = first + i * kRowsAtOnce;
      inputs[i] = gpu::load_if<kRun<T>>(row < end, x.at<T>(row) + column);
      grads[i] = gpu::load_if<kRun<T>>(row < end, grad.at<T>(row) + column);
    }
    HF_UNROLL
    for (int i = 0; i < kBatch; ++i) {
      const int row = first + i * kRowsAtOnce;
      float values[kRun<T>];
      HF_UNROLL
      for (int j = 0; j < kRun<T>; ++j) values[j] = Silu<float>(inputs[i][j], grads[i][j]).ds;
      gpu::store_if(row < end, grad.at<T>(row) + column, gpu::Vector<T, kRun<T>>::rounded(values));
    }
  }
  __syncwarp();
}

// One head of a gradient from some row on, and the same of the input of the SiLU before attention.
struct GradientRows {
  OutputRows grad;
  InputRows before_silu;
  int width;

  // `pass` is grad_q, grad_k or grad_v.
  template <class T>
  static HF_DEVICE GradientRows of(const AttentionParams& problem, Pass pass, int row, int head) {
    const bool is_of_v = pass == Pass::grad_v;
    const OutputRows grad = is_of_v ? problem.grad_v : dqk_result(problem, pass);
    const InputRows of_qk = pass == Pass::grad_q ? problem.q_before_silu : problem.k_before_silu;
    const InputRows x = is_of_v ? problem.v_before_silu : of_qk;
    const int width = is_of_v ? problem.v_size : problem.qk_size;
    return {{{grad.at<T>(row) + head * width}, grad.stride},
            {{x.at<T>(row) + head * width}, x.stride},
            width};
  }
};

// `scale` for a lane's two rows of `out`.
struct RowScales {
  float values[2];  // NOLINT(modernize-use-default-member-init): they come from the arguments.

  HF_DEVICE RowScales(const Scale& scale, int row, int rows_left)
      : values{scale.at<float>(rows_left > 0 ? row : 0),
               scale.at<float>(rows_left > 8 ? row + 8 : 0)} {}
};

// `pv` accumulates O or dV, and `dqk` dQ or dK. kHeadDim is the padded head size.
template <class T, Pass kPass, int kHeadDim>
struct Accumulators {
  float pv[has_pv_gemm(kPass) ? kHeadDim / 2 : 1];
  float dqk[has_ds_gemm(kPass) ? kHeadDim / 2 : 1];

  // The warp's rows start `warp_row` into the tile. Unless kAppliesSilu, any derivative of SiLU is
  // left to the caller.
  template <bool kAppliesSilu = sizeof(T) == 2>
  HF_DEVICE void store(const GpuAttentionParams& problem, const SplitKvPartials& splits,
                       const MTile& tile, int head, int warp_row) const {
    const Sequence& sequence = tile.sequence;
    const int position = tile.first + warp_row + first_lane_row();
    const int rows_left = sequence.length - position;
    const int row = (is_kv_pass(kPass) ? sequence.k_row_offset : sequence.q_row_offset) + position;
    const auto store = [&](const auto& sums, const float (&factors)[2], OutputRows result,
                           int width) {
      const LaneRows<T> rows{AttentionParams::row_of<T>(result, width, row, head),
                             8 * result.stride, rows_left, width};
      store_rows(sums, factors, rows, result);
    };

    if constexpr (kPass == Pass::out) {
      const RowScales scales(problem.scale, row, rows_left);
      if (tile.split != MTile::kNoSplit) [[unlikely]] {
        float* part = splits.at(sequence, tile.split, head, problem.heads) +
                      (position - tile.first) * splits.width;
        return store_runs(pv, scales.values,
                          LaneRows<float>{part, 8 * splits.width, rows_left, splits.width});
      }
      store(pv, scales.values, problem.out, problem.v_size);
    } else {
      const GradientFactors<T> factors(problem);
      const int first = row - first_lane_row();
      const int warp_rows = rows_left + first_lane_row();
      if constexpr (kAppliesSilu) {
        for_activated(problem, first, head, [&](const GradientRows& at) {
          prefetch_rows<T, kHeadDim>(at.before_silu, warp_rows, at.width);
        });
      }
      if constexpr (has_pv_gemm(kPass)) {
        store(pv, {factors.scale, factors.scale}, problem.grad_v, problem.v_size);
      }
      if constexpr (has_ds_gemm(kPass)) {
        store(dqk, {factors.late, factors.late}, dqk_result(problem, kPass), problem.qk_size);
      }
      if constexpr (kAppliesSilu) {
        for_activated(problem, first, head, [&](const GradientRows& at) {
          multiply_by_silu_derivative<T, kHeadDim>(at.grad, at.before_silu, warp_rows, at.width);
        });
      }
    }
  }

 private:
  // Calls `body` for each result, if a SiLU came before attention.
  static HF_DEVICE void for_activated(const AttentionParams& problem, int row, int head,
                                      auto body) {
    if (!problem.q_before_silu) [[likely]]
      return;
    if (has_pv_gemm(kPass)) body(GradientRows::of<T>(problem, Pass::grad_v, row, head));
    if (has_ds_gemm(kPass))
      body(GradientRows::of<T>(problem, is_kv_pass(kPass) ? Pass::grad_k : kPass, row, head));
  }
};

}  // namespace hyperfuse::hstu
