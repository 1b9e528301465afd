// The relative bias of a tile of pairs, and its gradients.
#pragma once

#include <vector>

#include "hstu/params.hpp"
#include "simd/machine.hpp"

namespace hyperfuse::hstu::cpu {

inline constexpr int kKeyTile = simd::kMaxScoreColumns;
inline constexpr int kMaxBlockRows = 64;

// What all of a call's threads read.
struct TimeTable {
  explicit TimeTable(const Relative& relative);

  Buckets buckets;
  std::vector<float> weights;
};

// The weights' gradients from some of a call's pairs.
struct RelativeSums {
  // No two positions are further apart than `longest`.
  RelativeSums(const Relative& relative, int longest);

  std::vector<simd::BucketSum> by_bucket;
  int first_position;  // The index of the weight that `by_position` starts at.
  std::vector<double> by_position;
};

// Adds the parts up in order.
void write_gradients(const Relative& relative, const std::vector<RelativeSums>& parts);

class RelativeTile {
 public:
  void set_keys(const Relative& relative, const Sequence& sequence, Range keys);

  // For the first `columns` keys, into padded rows.
  void write_terms(const simd::Machine& machine, const Relative& relative, const TimeTable& table,
                   const Sequence& sequence, Range queries, int columns, simd::Tile terms);

  // Of the pairs that `write_terms` last had.
  void add_gradients(const simd::Machine& machine, const Relative& relative, simd::Tile grad_scores,
                     RelativeSums& sums);

 private:
  // The tile's diagonals, from the lower left corner on.
  int diagonal_count() const { return rows_ + columns_ - 1; }
  int weight_of(const Relative& relative, int diagonal) const {
    return relative.position_index(first_distance_ + diagonal);
  }
  simd::Tile diagonals_by_row() { return {diagonals_ + rows_ - 1, -1}; }

  alignas(64) std::int64_t key_times_[kKeyTile];
  alignas(64) std::int32_t buckets_[kMaxBlockRows][kKeyTile];
  float diagonals_[kMaxBlockRows + kKeyTile];
  int first_key_, rows_, columns_, first_distance_;
};

}  // namespace hyperfuse::hstu::cpu
