// How the GPU divides a paged call.
//
// A work tile belongs to one key head. Its M rows are packed: each query has a row for every head
// that shares the key head, so a key is read once for them all. A sequence with few rows is also
// split by its keys. That depends on the sequence alone, and so do its bits.
#pragma once

#include "hstu/attention/gpu/scheduler.hpp"

namespace hyperfuse::hstu {

// For the scheduler. An MTile's `first` counts packed rows.
struct PagedTiling {
  static constexpr int kMaxSplits = 16;
  static constexpr int kMaxPartialRows = 1024;
  static constexpr int kMaxSplitWarps = kMaxPartialRows / 2 / 16;
  static constexpr int kSplitGranule = 128;  // No N tile is wider.

  int rows;  // Of an M tile.
  int sharers;
  int split_keys;    // A sequence gets a split for each run of this many cached items.
  int partial_rows;  // The most in all the splits of one sequence together.

  HF_HOST_DEVICE int packed_rows(const Sequence& sequence) const {
    return (sequence.length - sequence.first_query) * sharers;
  }

  HF_HOST_DEVICE int splits(const Sequence& sequence) const {
    const int most = smaller(partial_rows / larger(packed_rows(sequence), 1), kMaxSplits);
    return larger(smaller(ceil_div(sequence.first_query, split_keys), most), 1);
  }

  HF_HOST_DEVICE int count(const Sequence& sequence) const {
    return ceil_div(packed_rows(sequence), rows) * splits(sequence);
  }

  HF_HOST_DEVICE MTile tile(const Sequence& sequence, int number, int /*count*/) const {
    const int count = splits(sequence);
    return {sequence, number / count * rows, number % count};
  }

  // The last split has all the new rows. Masks and biases cost most there, so it is the shortest.
  HF_HOST_DEVICE Range keys_of(const MTile& tile) const {
    const Sequence& sequence = tile.sequence;
    const int count = splits(sequence);
    const auto start = [&](int split) {
      const int granule = ceil_div(sequence.length / kSplitGranule * split, count);
      return smaller(granule, sequence.first_query / kSplitGranule) * kSplitGranule;
    };
    return {start(tile.split), tile.split + 1 < count ? start(tile.split + 1) : sequence.length};
  }
};

// The splits' partial results: [kv_heads, rows, padded head size]. A sequence's rows are [splits,
// packed rows].
struct PagedPartials {
  float* values = nullptr;
  std::int64_t rows = 0;
  // A sequence's rows start at this times its first row of q. If 0, each has
  // `rows_per_sequence`.
  int rows_per_query = 0, rows_per_sequence = 0;
  // [sequences, kv_heads, kMaxSplitWarps]: how many splits each warp's rows have finished.
  int* arrivals = nullptr;

  HF_HOST_DEVICE float* of(const Sequence& sequence, int kv_head, int width) const {
    const std::int64_t first =
        rows_per_query > 0
            ? std::int64_t{sequence.q_row_offset + sequence.first_query} * rows_per_query
            : std::int64_t{sequence.index} * rows_per_sequence;
    return values + (kv_head * rows + first) * width;
  }

  static HF_HOST_DEVICE std::int64_t first_arrival(int index, int kv_heads, int kv_head = 0) {
    return (std::int64_t{index} * kv_heads + kv_head) * PagedTiling::kMaxSplitWarps;
  }
};

struct PagedParams {
  GpuAttentionParams problem;
  FastDivmod kv_heads;  // The work tiles of an M tile.
  PagedTiling tiling;
  Schedule schedule;
  PagedPartials partials;
  std::int64_t entry_stride;  // Between a sequence's page numbers, in bytes.
  bool* is_bad;               // By sequence: a page number or a timestamp is, so its rows are NaN.
  // Whether the pages can be copied in units of 16 bytes, and their strides in bytes fit 32 bits.
  bool has_aligned_pages;
  ErrorSink errors;
};

// Queues the one kernel that comes before the mainloop. It schedules, checks the values, and writes
// the tables and the rows of `out` that get no work tile.
PagedParams plan_paged(const AttentionParams& checked, int block_m, int head_dim, Call& call);

}  // namespace hyperfuse::hstu
