// The relative bias of a tile of pairs, and its gradients.
#pragma once

#include <vector>

#include "hstu/attention/params.hpp"
#include "hstu/attention/simd.hpp"
#include "hstu/common/simd.hpp"

namespace hyperfuse::hstu::cpu {

inline constexpr int kKeyTile = simd::kMaxScoreColumns;
inline constexpr int kMaxBlockRows = 64;

// The time term's tables, shared by all threads.
struct TimeTable {
  explicit TimeTable(const RelativeBiasParams& relative);

  Buckets buckets;
  std::vector<float> weights;
};

// One thread group's partial gradients of the two weight tables.
struct RelativeSums {
  // No two positions are further apart than `longest`.
  RelativeSums(const RelativeBiasParams& relative, int longest);

  std::vector<simd::BucketSum> by_bucket;
  int first_position;  // The index of the weight that `by_position` starts at.
  std::vector<double> by_position;
};

// Adds the parts up in order.
void write_gradients(const RelativeBiasParams& relative, const std::vector<RelativeSums>& parts);

class RelativeTile {
 public:
  void set_keys(const AttentionParams& problem, const Sequence& sequence, Range keys);

  // Writes the bias of `queries` by the first `columns` keys into padded rows.
  void write_terms(const simd::Machine& machine, const RelativeBiasParams& relative,
                   const TimeTable& table, const Sequence& sequence, Range queries, int columns,
                   simd::Tile terms);

  // For the same tile as the last `write_terms`.
  void add_gradients(const simd::Machine& machine, const RelativeBiasParams& relative,
                     simd::Tile grad_scores, RelativeSums& sums);

 private:
  // The tile's diagonals, from the lower left corner on.
  int diagonal_count() const { return rows_ + columns_ - 1; }
  int weight_of(const RelativeBiasParams& relative, int diagonal) const {
    return relative.position_index(first_distance_ + diagonal);
  }
  simd::Tile diagonals_by_row() { return {diagonals_ + rows_ - 1, -1}; }

  // Rows and columns after the first target's repeat its distances.
  bool repeats_positions() const { return last_row_ < rows_ - 1 || last_column_ < columns_ - 1; }
  float* diagonals_of(int row) { return diagonals_by_row()[smaller(row, last_row_)]; }
  int distinct_columns() const { return smaller(last_column_, columns_ - 1) + 1; }

  // Among groups of targets, a diagonal has several distances.
  bool is_grouped(const RelativeBiasParams& relative) const {
    return relative.has_target_groups() &&
           larger(first_query_ + rows_, first_key_ + columns_) - 1 > last_;
  }

  // Calls body(row, column, the index of its position weight).
  void for_each_pair(const RelativeBiasParams& relative, auto body) const {
    for (int row = 0; row < rows_; ++row) {
      const int query = relative.position_of(first_query_ + row, last_);
      for (int column = 0; column < columns_; ++column) {
        const int key = relative.position_of(first_key_ + column, last_);
        body(row, column, relative.position_index(key - query));
      }
    }
  }

  alignas(64) std::int64_t key_times_[kKeyTile];
  alignas(64) std::int32_t buckets_[kMaxBlockRows][kKeyTile];
  float diagonals_[kMaxBlockRows + kKeyTile];
  int first_key_, first_query_, last_, rows_, columns_, first_distance_, last_row_, last_column_;
};

}  // namespace hyperfuse::hstu::cpu
