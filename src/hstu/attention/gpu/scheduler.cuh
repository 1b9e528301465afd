// The two jobs of a scheduling kernel. Block 0 sorts the sequences by tile count, with a counting
// sort. The other blocks write the result rows that get no tile: zeros for padding and for queries
// without keys, and NaN for a bad sequence.
#pragma once

#include "gpu/reduce.cuh"
#include "hstu/attention/gpu/scheduler.hpp"

namespace hyperfuse::hstu::scheduler {

inline constexpr int kThreads = 1024;
inline constexpr int kBins = kThreads;  // Bin 0 holds all sequences of `kBins` tiles or more.
inline constexpr int kPaddingBlocks = 64;

HF_DEVICE int bin_of(int tiles) { return max(kBins - tiles, 0); }

HF_DEVICE int inclusive_block_sum(int value) {
  static_assert(kThreads == gpu::kWarpSize * gpu::kWarpSize);
  __shared__ int warp_totals[gpu::kWarpSize];
  const int warp = gpu::warp_index();
  const int lane = gpu::lane_index();
  value = gpu::inclusive_warp_sum(value);
  if (lane == gpu::kWarpSize - 1) warp_totals[warp] = value;
  __syncthreads();
  return value + __reduce_add_sync(gpu::kAllLanes, lane < warp ? warp_totals[lane] : 0);
}

// A thread's sequence in one round of kThreads sequences. Few sequences may have many tiles, so
// then several lanes share each.
template <bool kIsPaged>
struct ThreadSequence {
  int lanes, lane;
  Sequence sequence = {};
  int tiles = 0;
  bool is_short = false, has_bad_offsets = false;

  HF_DEVICE explicit ThreadSequence(int sequences) {
    constexpr int kSharingThreads = 256;  // More warps would wait for issue slots.
    lanes = 1 << (31 - __clz(min(max(kSharingThreads / max(sequences, 1), 1), gpu::kWarpSize)));
    lane = static_cast<int>(threadIdx.x) & (lanes - 1);
  }

  HF_DEVICE void read(const Batch& batch, const auto& tiling, ShortSequences short_sequences,
                      int round) {
    const int index = round * kThreads + static_cast<int>(threadIdx.x >> (__ffs(lanes) - 1));
    tiles = 0;
    is_short = false;
    if (index >= batch.sequences) return;
    const SequenceError error = batch.read_as<kIsPaged>(index, sequence);
    has_bad_offsets |= error == SequenceError::offsets;
    if (error != SequenceError::none) return;
    is_short = short_sequences.holds(sequence);
    if (!is_short) tiles = tiling.count(sequence);
  }
};

// Adds each sequence's tiles to its bin, and its rows to `total_rows`: the long sequences', then
// the short ones'. Leaves round 0 in `own`. Returns whether the offsets are valid, once the whole
// block has finished.
HF_DEVICE bool count_tiles(const Batch& batch, const auto& tiling, ShortSequences short_sequences,
                           auto& own, int* bin_tiles, unsigned* total_rows) {
  unsigned rows[2] = {};
  HF_NO_UNROLL
  for (int round = ceil_div(batch.sequences, kThreads) - 1; round >= 0; --round) {
    own.read(batch, tiling, short_sequences, round);
    if (own.lane > 0) continue;
    if (own.is_short) rows[1] += own.sequence.length;
    if (own.tiles == 0) continue;
    rows[0] += own.sequence.length;
    atomicAdd(&bin_tiles[bin_of(own.tiles)], own.tiles);
  }
  HF_UNROLL
  for (int kind = 0; kind < 2; ++kind) {
    const unsigned of_warp = __reduce_add_sync(gpu::kAllLanes, rows[kind]);
    if (gpu::lane_index() == 0 && of_warp > 0) atomicAdd(&total_rows[kind], of_warp);
  }
  return __syncthreads_or(own.has_bad_offsets ? 1 : 0) == 0;
}

// `tiling` has the `count` and `tile` of Tiling. Short sequences get no tiles.
template <bool kIsPaged>
HF_DEVICE void list_tiles(const Batch& batch, const auto& tiling, const Schedule& schedule,
                          ShortSequences short_sequences, int interleaved_tiles) {
  __shared__ int bin_tiles[kBins];
  __shared__ int bin_start[kBins];
  __shared__ int bin_filled[kBins];
  __shared__ unsigned total_rows[2];
  const int thread = static_cast<int>(threadIdx.x);
  bin_tiles[thread] = bin_filled[thread] = 0;
  if (thread < 2) total_rows[thread] = 0;
  __syncthreads();

  ThreadSequence<kIsPaged> own(batch.sequences);
  const bool valid = count_tiles(batch, tiling, short_sequences, own, bin_tiles, total_rows);
  if (thread == 0 && short_sequences.state != nullptr) {
    *short_sequences.state = {.short_rows = valid ? static_cast<int>(total_rows[1]) : 0,
                              .long_rows = valid ? static_cast<int>(total_rows[0]) : 0,
                              .work_tiles_taken = 0};
  }
  const int bin_end = inclusive_block_sum(valid ? bin_tiles[thread] : 0);
  if (thread == kThreads - 1) *schedule.state = {.tiles = bin_end, .work_tiles_taken = 0};
  bin_start[thread] = bin_end - bin_tiles[thread];
  if (__syncthreads_or(bin_end) == 0) return;

  HF_NO_UNROLL
  for (int round = 0; round * kThreads < batch.sequences; ++round) {
    if (round > 0) own.read(batch, tiling, short_sequences, round);
    const int tiles = own.tiles;
    const int bin = bin_of(tiles);
    const int taken = tiles > 0 && own.lane == 0 ? atomicAdd(&bin_filled[bin], tiles) : 0;
    const int filled = __shfl_sync(gpu::kAllLanes, taken, 0, own.lanes);
    if (tiles == 0) continue;
    // Bin 0's sequences differ in length, so each is a run of its own.
    MTile* run = schedule.tiles + bin_start[bin] + (bin == 0 ? filled : 0);
    const int rank = bin == 0 ? 0 : filled / tiles;
    const int count = bin == 0 ? 1 : bin_tiles[bin] / tiles;
    const int interleaved = ceil_div(interleaved_tiles, tiles);
    HF_NO_UNROLL
    for (int tile = own.lane; tile < tiles; tile += own.lanes) {
      run[tile_order(rank, tile, count, tiles, interleaved)] =
          tiling.tile(own.sequence, tile, tiles);
    }
  }
}

// Every floating-point type reads all ones as NaN.
enum class Filling : std::uint32_t { zero = 0, nan = ~0U };

// By one warp.
template <class Unit>
HF_DEVICE void fill_row(const PaddedResult& result, std::int64_t row, Unit unit) {
  const std::int64_t row_units = result.row_bytes / std::int64_t{sizeof(Unit)};
  auto* units = reinterpret_cast<Unit*>(result.rows.at<std::byte>(row));
  HF_NO_UNROLL
  for (std::int64_t i = gpu::lane_index(); i < row_units; i += gpu::kWarpSize) units[i] = unit;
}

// The padding blocks share the work, a row for each warp.
template <class Unit>
HF_DEVICE void fill_units(const PaddedResult& result, std::int64_t begin, std::int64_t end,
                          Unit unit) {
  constexpr int kWarps = kThreads / gpu::kWarpSize;
  for (std::int64_t row = begin + (blockIdx.x - 1) * kWarps + threadIdx.x / gpu::kWarpSize;
       row < end; row += kPaddingBlocks * kWarps) {
    fill_row(result, row, unit);
  }
}

HF_DEVICE void fill_rows(const PaddedResult& result, std::int64_t begin, std::int64_t end,
                         Filling filling) {
  const auto bits = static_cast<std::uint32_t>(filling);
  if (result.row_bytes % sizeof(uint4) == 0 && result.rows.is_aligned_to(sizeof(uint4), 1)) {
    return fill_units(result, begin, end, uint4{bits, bits, bits, bits});
  }
  fill_units(result, begin, end, static_cast<std::uint16_t>(bits));
}

// By one block. As on the CPU, offsets come before all else, and then the first sequence.
HF_DEVICE void report_bad_sequence(const Batch& batch, const auto& error_of, ErrorSink errors) {
  __shared__ unsigned first;
  if (threadIdx.x == 0) first = UINT_MAX;
  __syncthreads();
  HF_NO_UNROLL
  for (auto index = static_cast<int>(threadIdx.x); index < batch.sequences; index += kThreads) {
    const SequenceError error = error_of(index);
    if (error != SequenceError::none)
      atomicMin(&first, index + (error == SequenceError::offsets ? 0 : kMaxCount));
  }
  __syncthreads();
  Sequence sequence{};
  if (threadIdx.x == 0 && first != UINT_MAX)
    errors.report(bad_sequence(batch, static_cast<int>(first % kMaxCount), sequence));
}

// Each padding block reads every sequence for itself, so that none waits for another.
template <bool kIsPaged>
HF_DEVICE void fill_rows_without_tiles(const Batch& batch, bool is_kv_pass, ErrorSink errors,
                                       const auto&... results) {
  const Integers offsets = is_kv_pass ? batch.seq_offsets : batch.query_offsets();
  const int rows = is_kv_pass ? batch.key_rows : batch.query_rows;
  const auto fill = [&](std::int64_t begin, std::int64_t end, Filling filling) {
    if (begin >= end) return;
    (fill_rows(results, begin, end, filling), ...);
  };
  bool has_no_keys = false;  // Whether the sequence last read has queries alone.
  const auto error_of = [&](int index) {
    Sequence sequence{};
    const SequenceError error =
        index < batch.sequences ? batch.read_as<kIsPaged>(index, sequence) : SequenceError::none;
    has_no_keys = !is_kv_pass && sequence.length == 0 && sequence.first_query < 0;
    return error;
  };
  const int thread = static_cast<int>(threadIdx.x);
  const std::int64_t used_from = offsets[0];
  const std::int64_t used_until = offsets[batch.sequences];
  bool has_error = false;
  bool has_bad_offsets = false;
  for (int index = thread; index < batch.sequences; index += kThreads) {
    const SequenceError error = error_of(index);
    has_error |= error != SequenceError::none || has_no_keys;
    has_bad_offsets |= error == SequenceError::offsets;
  }
  has_error = __syncthreads_or(has_error ? 1 : 0) != 0;
  if (has_error && blockIdx.x == 1) [[unlikely]]
    report_bad_sequence(batch, error_of, errors);
  if (has_error && __syncthreads_or(has_bad_offsets ? 1 : 0) != 0) {
    return fill(0, rows, Filling::nan);
  }
  fill(0, used_from, Filling::zero);
  fill(used_until, rows, Filling::zero);
  for (int first = 0; has_error && first < batch.sequences; first += gpu::kWarpSize) {
    const bool is_bad = error_of(first + gpu::lane_index()) != SequenceError::none;
    const unsigned bad_lanes = gpu::ballot(is_bad);
    for (unsigned left = gpu::ballot(is_bad || has_no_keys); left != 0; left &= left - 1) {
      const int lane = __ffs(static_cast<int>(left)) - 1;
      fill(offsets[first + lane], offsets[first + lane + 1],
           (bad_lanes >> lane & 1U) != 0 ? Filling::nan : Filling::zero);
    }
  }
}

}  // namespace hyperfuse::hstu::scheduler
