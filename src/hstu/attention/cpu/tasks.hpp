// Work partitioning and output stores, shared by the forward and the backward.
#pragma once

#include <vector>

#include "hstu/attention/cpu/tiles.hpp"

namespace hyperfuse::hstu::cpu {

// A range of one sequence's queries and keys. Each group of heads of it is one task.
struct WorkTile {
  Sequence sequence;
  Range queries, keys;
  Wanted wanted;
  std::int64_t first_part = -1;  // With split-KV, the index of its partial result.
  double cost = 0;               // Set by `sort_longest_first`.
};

inline Range queries_of(const Sequence& sequence) {
  return {sequence.first_query, sequence.length};
}

// The batch's non-empty sequences.
std::vector<Sequence> sequences_of(const Batch& batch);

// Estimates the number of visible pairs.
double cost_of(const AttentionParams& problem, const WorkTile& work);

void sort_longest_first(const AttentionParams& problem, std::vector<WorkTile>& work_tiles);

// A whole number of query blocks: enough to amortise packing the keys, and few enough to keep every
// thread busy.
int queries_per_work_tile(const Job& job, const std::vector<Sequence>& sequences);
inline constexpr int kMaxWorkTileQueries = 8 * kMaxBlockRows;

// An output of `width` values a head. Its rows are those of k if `by_keys`, and otherwise of q.
class Result {
 public:
  Result(const Job& job, OutputRows values, int width, bool by_keys)
      : job_(job), values_(values), width_(width), by_keys_(by_keys) {}

  void zero_rows_outside(const std::vector<Sequence>& sequences) const;
  // `sums` has the heads side by side.
  void store(Tile sums, const Sequence& sequence, Range heads, Range positions,
             float factor = 1) const;

 private:
  std::byte* at(std::int64_t row, int head) const;
  void zero_rows(Range64 rows) const;

  const Job& job_;
  OutputRows values_;
  int width_;
  bool by_keys_;
};

// The floats in a padded accumulator of `rows` by `width`.
constexpr std::int64_t padded_size(std::int64_t rows, int width) {
  return round_up(rows, simd::kPadding) * simd::pitch_for(width);
}

Tile zeros_in(float* buffer, int rows, int width);

}  // namespace hyperfuse::hstu::cpu
