// The attention mainloop (mainloop.hpp) for fp32 that may be rounded to tf32.
//
// A block takes an M tile of as many heads as have 64 columns, 16 rows a warp. The heads share each
// tile's mask and bias, and the reduction of the bias's gradients. One kernel runs both passes of
// the backward.
//
// A back end gives the shared memory `S`, with the pipeline and the GEMMs. The tensor cores would
// truncate, so each thread rounds what it has loaded, in place. For that it need only wait for its
// own copies.
#pragma once

#include "gpu/sm80/tile.cuh"
#include "hstu/attention/gpu/epilogue.cuh"
#include "hstu/attention/gpu/relative_bias_bwd.cuh"

namespace hyperfuse::hstu::tf32 {

inline constexpr int kBlockN = 32;
inline constexpr int kElements = kBlockN / 2;          // A lane's share of a tile.
inline constexpr int kStep = 8;                        // The K extent of one matrix instruction.
inline constexpr int kUnit = gpu::kFullVector<float>;  // The values in one copy.

template <int kHeadDimension, bool kBackward, int kRows>
struct Shape {
  static constexpr int kHeadDim = kHeadDimension;
  static constexpr bool kIsBackward = kBackward;
  static constexpr int kBlockM = kRows;
  static constexpr int kThreads = kBlockM / kWarpRows * gpu::kWarpSize;  // Of the consumers.
  static constexpr int kHeads = larger(64 / kHeadDim, 1);
  static constexpr int kColumns = kHeads * kHeadDim;
  static constexpr int kUnits = kColumns / kUnit;  // Of a row.
  static constexpr int kSteps = kHeadDim / kStep;  // Of a head's QK GEMM.
  static constexpr int kMOperands = kIsBackward ? 2 : 1;
};

// The rows of a tile in global memory. Those past `rows` and columns past `width` are zeros.
struct Source {
  HeadRows tensor;
  std::int64_t first_row;
  int rows, width;
  Range heads;

  // Issues the copies of one unit of kCount rows, `step` apart, to target_of(row).
  template <int kHeadDim, int kCount>
  HF_DEVICE void load(int unit, int row, int step, const auto& target_of) const {
    const int head = heads.begin + unit * kUnit / kHeadDim;
    const int column = unit * kUnit % kHeadDim;
    const int count = head < heads.end ? min(max(width - column, 0), kUnit) : 0;
    const auto* first = tensor.at<float>(first_row, heads.begin);
    const auto* from = tensor.at<float>(first_row + row, head) + column;
    const bool is_aligned =
        InputRows{{first}, tensor.row_stride | tensor.head_stride}.is_aligned_to(kAlignment,
                                                                                 sizeof(float));
    if (is_aligned && count == kUnit && row + (kCount - 1) * step < rows) [[likely]] {
      HF_UNROLL
      for (int i = 0; i < kCount; ++i, from += step * tensor.row_stride)
        ptx::cp_async(kAlignment, target_of(row + i * step), from);
      return;
    }
    const auto for_rows = [&](auto copy) {
#pragma unroll 2
      for (int i = 0; i < kCount; ++i, row += step, from += step * tensor.row_stride)
        copy(static_cast<float*>(target_of(row)), row < rows ? count : 0);
    };
    if (!is_aligned)
      return for_rows([&](float* to, int values) { gpu::sm80::load_unaligned(to, from, values); });
    for_rows([&](float* to, int values) {
      ptx::cp_async(values * sizeof(float), to, values > 0 ? from : first);
    });
  }
};

HF_DEVICE uint4 rounded_unit(const void* unit) {
  const float4 values = *static_cast<const float4*>(unit);
  return {ptx::to_tf32(values.x), ptx::to_tf32(values.y), ptx::to_tf32(values.z),
          ptx::to_tf32(values.w)};
}

// The block's threads take a tile's units in turn.
template <class S, int kRows>
struct InTurn {
  static constexpr int kRowsAtOnce = S::kThreads / S::kUnits;

  unsigned thread = gpu::unhoisted_thread_index();
  int row = static_cast<int>(thread / S::kUnits), unit = static_cast<int>(thread % S::kUnits);

  HF_DEVICE void load(auto& tile, const Source& source) const {
    source.load<S::kHeadDim, kRows / kRowsAtOnce>(unit, row, kRowsAtOnce,
                                                  [&](int i) { return tile.unit(i, unit); });
  }

  HF_DEVICE void round(auto& tile) const {
    HF_UNROLL
    for (int i = 0; i < kRows; i += kRowsAtOnce) {
      void* own = tile.unit(i + row, unit);
      *static_cast<uint4*>(own) = rounded_unit(own);
    }
  }
};

// The A operand of one step of a PV GEMM. A lane's two neighbouring factors become columns t and
// t + 4 of the K axis, so the step's even rows of B come first.
HF_DEVICE void round_factors(std::uint32_t (&a)[4], const float (&factors)[kElements], int step) {
  HF_UNROLL
  for (int i = 0; i < 4; ++i) a[i] = ptx::to_tf32(factors[4 * step + i % 2 * 2 + i / 2]);
}

HF_DEVICE int warp_row() {
  return static_cast<int>(gpu::unhoisted_thread_index() / gpu::kWarpSize) * kWarpRows;
}

// A block's work.
template <Pass kWhich>
struct WorkTile {
  static constexpr Pass kPass = kWhich;

  const GpuAttentionParams& problem;
  const Sequence& sequence;
  int first, first_head;

  template <int kBlockM>
  HF_DEVICE auto block_range() const {
    return BlockRange<is_kv_pass(kPass), kBlockM, kBlockN>(problem.masks,
                                                           {sequence, first, MTile::kNoSplit});
  }

  HF_DEVICE Source m_source(int operand) const { return source(is_kv_pass(kPass), operand, first); }
  HF_DEVICE Source n_source(int operand, NTile tile) const {
    return source(!is_kv_pass(kPass), operand, tile.first);
  }

  HF_DEVICE Source source(bool of_keys, int operand, int position) const {
    const HeadRows& of_queries = operand == 0 ? problem.q : problem.grad_out;
    const HeadRows& keys_or_values = operand == 0 ? problem.k : problem.v;
    return {of_keys ? keys_or_values : of_queries,
            sequence.k_row_offset + position,
            sequence.length - position,
            operand == 0 ? problem.qk_size : problem.v_size,
            {first_head, problem.heads}};
  }
};

// A warp's share of that. `Gemms` has gemm_qk and gemm_pv for one head of the current N tile.
template <class S, Pass kPass>
class Consumer {
  static constexpr bool kIsKvPass = is_kv_pass(kPass);

 public:
  HF_DEVICE explicit Consumer(const WorkTile<kPass>& work)
      : problem_(work.problem),
        sequence_(work.sequence),
        first_(work.first),
        first_head_(work.first_head),
        length_(work.sequence.length) {}

  // Whether any row of the warp's GEMMs may meet any of the tile's.
  HF_DEVICE bool is_seen(NTile tile) const {
    const int first = first_ + warp_row() / S::kGemmRows * S::kGemmRows;
    const bool is_past_diagonal =
        kIsKvPass ? tile.first + kBlockN <= first : tile.first >= first + S::kGemmRows;
    return gpu::warp_any(first < length_ &&
                         (tile.mask_mode != MaskMode::causal || !is_past_diagonal));
  }

  HF_DEVICE void add_tile(NTile tile, const auto& gemms) {
    const FragmentCoord coord(first_ + warp_row(), tile.first);
    const Fragment fragment{sequence_, 0, coord, static_cast<bool>(problem_.relative),
                            tile.mask_mode};
    const GenericBias<kIsKvPass> bias(problem_, fragment);

    // The arguments that a score of 0 would have.
    float terms[kElements] = {};
    int buckets[kElements] = {};
    if (bias.generic_chunks() != 0) {
      bias.times().find_buckets(buckets, 0);
      HF_UNROLL
      for (int i = 0; i < kElements; ++i)
        terms[i] = __ldg(problem_.tables.time_weights + buckets[i]);
    }
    bias.add_generic_positions(terms);
    MaskBits mask = MaskBits::all();
    if (tile.mask_mode != MaskMode::none)
      mask =
          MaskBits::of<kIsKvPass, kBlockN>(problem_, {sequence_, 0, coord, false, tile.mask_mode});

    float ds_of_heads[kElements] = {};
    HF_UNROLL
    for (int head = 0; head < S::kHeads; ++head) {
      if (head > 0 && first_head_ + head >= problem_.heads) break;
      float products[S::kMOperands][kElements] = {};
      float (&s)[kElements] = products[0];
      gemms.gemm_qk(products, head);
      HF_UNROLL
      for (int i = 0; i < kElements; ++i) s[i] = fmaf(s[i], problem_.alpha.as<float>(), terms[i]);
      if (tile.mask_mode != MaskMode::none) {
        HF_UNROLL
        for (int i = 0; i < kElements; ++i) s[i] = mask[i] ? s[i] : kMaskedScore;
      }
      float ds[kElements];
      HF_UNROLL
      for (int i = 0; i < kElements; ++i) {
        const Silu<float> silu(s[i], products[S::kMOperands - 1][i]);
        s[i] = silu.value;
        ds[i] = silu.ds;
        ds_of_heads[i] = head == 0 ? silu.ds : ds_of_heads[i] + silu.ds;
      }
      gemms.gemm_pv(sums_[head], s, ds, head);
    }
    if constexpr (kPass == Pass::grad_q) {
      if (problem_.tables.time_sums)
        time_gradients_.add_to_buckets(problem_.tables, buckets, ds_of_heads);
      add_relative_gradients(problem_, fragment, bias, 0, ds_of_heads, time_gradients_);
    }
  }

  HF_DEVICE void finish() {
    if constexpr (kPass == Pass::grad_q) time_gradients_.finish(problem_.tables);
    const int position = first_ + warp_row() + first_lane_row();
    const int row = sequence_.k_row_offset + position;
    const int rows_left = length_ - position;
    const float late = GradientFactors<float>(problem_).late;
    const RowScales scales(problem_.scale, row, rows_left);
    HF_UNROLL
    for (int head = 0; head < S::kHeads; ++head) {
      if (first_head_ + head >= problem_.heads) break;
      const auto store = [&](const auto& sums, const float (&factors)[2], OutputRows result,
                             int width) {
        S::store(sums, factors,
                 {AttentionParams::row_of<float>(result, width, row, first_head_ + head),
                  8 * result.stride, rows_left, width},
                 result);
      };
      if constexpr (has_pv_gemm(kPass))
        store(sums_[head].pv, scales.values, pv_result(problem_, kPass), problem_.v_size);
      if constexpr (has_ds_gemm(kPass))
        store(sums_[head].dqk, {late, late}, dqk_result(problem_, kPass), problem_.qk_size);
    }
  }

 private:
  const GpuAttentionParams& problem_;
  const Sequence& sequence_;
  int first_, first_head_, length_;
  Accumulators<float, kPass, S::kHeadDim> sums_[S::kHeads] = {};
  TimeGradients<kElements> time_gradients_;
};

// The group of heads changes fastest, then the pass, then the tile.
template <class S>
__global__ void __launch_bounds__(S::kBlockThreads, S::kResidentBlocks)
    attention_kernel(const __grid_constant__ GpuAttentionParams problem, const Schedule schedule) {
  extern __shared__ __align__(alignof(S)) std::byte memory[];
  S& shared = *reinterpret_cast<S*>(memory);
  const unsigned groups = ceil_div(problem.heads, S::kHeads);
  const auto first_head = static_cast<int>(blockIdx.x % groups * S::kHeads);
  const auto number = static_cast<int>(blockIdx.x / groups / S::kMOperands);
  ptx::pdl_wait_and_trigger();
  if (gpu::warp_any(number >= schedule.state->tiles)) return;
  const MTile& tile = schedule.tiles[number];
  if constexpr (!S::kIsBackward) {
    shared.run(WorkTile<Pass::out>{problem, tile.sequence, tile.first, first_head});
  } else if (blockIdx.x / groups % 2 == 0) {
    shared.run(WorkTile<Pass::grad_q>{problem, tile.sequence, tile.first, first_head});
  } else {
    // The first keys have as much work as the last queries.
    const int mirrored = round_up(tile.sequence.length, S::kBlockM) - S::kBlockM - tile.first;
    shared.run(WorkTile<Pass::grad_kv>{problem, tile.sequence, mirrored, first_head});
  }
}

// Takes the least head size from kHeadDim on that holds the call's.
template <template <int, bool> class Storage, int kHeadDim>
void attend(const AttentionParams& checked, Call& call) {
  if constexpr (kHeadDim < kMaxTf32HeadSize) {
    if (larger(checked.qk_size, checked.v_size) > kHeadDim)
      return attend<Storage, 2 * kHeadDim>(checked, call);
  }
  GpuAttentionParams problem{checked};
  const auto enqueue = [&]<class S>() {
    static_assert(sizeof(S) <= S::kMostBytes);
    const int groups = ceil_div(problem.heads, S::kHeads);
    const Schedule schedule = prepare_tf32(problem, S::kBlockM, groups, call);
    gpu::Launch{.blocks = std::int64_t{schedule.capacity} * S::kMOperands * groups,
                .threads = S::kBlockThreads,
                .shared_bytes = sizeof(S)}
        .enqueue(call, attention_kernel<S>, problem, schedule);
  };
  if (!problem.is_backward) return enqueue.template operator()<Storage<kHeadDim, false>>();
  enqueue.template operator()<Storage<kHeadDim, true>>();
  write_relative_gradients(problem, call);
}

}  // namespace hyperfuse::hstu::tf32
