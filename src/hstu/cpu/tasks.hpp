// What the forward and the backward share in handing out a batch's work.
#pragma once

#include <vector>

#include "hstu/cpu/tiles.hpp"

namespace hyperfuse::hstu::cpu {

// Some of a sequence's pairs. Each head of it is a task.
struct Piece {
  Sequence sequence;
  Range queries, keys;
  Wanted wanted;
  std::int64_t first_part = -1;  // If its sums are only part of their total, where they go.
  double cost = 0;               // Set by `sort_longest_first`.
};

inline Range queries_of(const Sequence& sequence) {
  return {sequence.first_query, sequence.length};
}

// Those that are not empty.
std::vector<Sequence> sequences_of(const Batch& batch);

// About how many pairs it works out.
double cost_of(const Attention& problem, const Piece& piece);

void sort_longest_first(const Attention& problem, std::vector<Piece>& pieces);

// Whole blocks: enough to repay laying out the keys, but few enough to give each thread some.
int queries_per_piece(const Job& job, const std::vector<Sequence>& sequences);
inline constexpr int kMaxPieceQueries = 8 * kMaxBlockRows;

// A result with `width` values a head, and a row for each key or else each query.
class Result {
 public:
  Result(const Job& job, Out values, int width, bool by_keys)
      : job_(job), values_(values), width_(width), by_keys_(by_keys) {}

  void zero_rows_outside(const std::vector<Sequence>& sequences) const;
  void store(Tile sums, const Sequence& sequence, int head, Range positions,
             float factor = 1) const;

 private:
  std::byte* at(std::int64_t row, int head) const;

  const Job& job_;
  Out values_;
  int width_;
  bool by_keys_;
};

// Room for `rows` rows of sums, as the products write them.
constexpr std::int64_t room_for(std::int64_t rows, int width) {
  return round_up(rows, simd::kPadding) * simd::pitch_for(width);
}

Tile zeros_in(float* room, int rows, int width);

}  // namespace hyperfuse::hstu::cpu
