// Shared negatives on the CPU: their scores are GEMMs, a tile of queries by a tile of negatives.
#pragma once

#include <vector>

#include "core/range.hpp"
#include "retrieval/common/cpu.hpp"
#include "retrieval/loss/params.hpp"
#include "retrieval/loss/simd.hpp"

namespace hyperfuse::retrieval::cpu {

// A thread's tiles.
class SharedNegatives {
 public:
  SharedNegatives(const LossParams& params, const simd::Machine& machine, int most_queries);

  // Loads at most kSharedTile negatives, from this one on.
  void load_negatives(std::int64_t first);
  // A row of weight 0 becomes zeros.
  void load_queries(Range rows);
  // Fills `scores`, with -inf for a negative that is left out.
  void score();

  int count = 0;                   // Of the loaded negatives.
  float scales[kSharedTile] = {};  // From their dot products to their scores.
  Buffer queries, negatives, scores;

 private:
  const LossParams& params_;
  const simd::Machine& machine_;
  Range rows_;
  Buffer transposed_;
  float log_q_[kSharedTile] = {};
  std::int64_t ids_[kSharedTile] = {};
};

}  // namespace hyperfuse::retrieval::cpu
