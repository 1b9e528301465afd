// Compares a tile of scores with each query's threshold. simd.cpp is compiled for each instruction
// set.
#pragma once

#include "simd/machine.hpp"

namespace hyperfuse::simd {

// A row for each item, and a column for each query. The thresholds are padded with NaN.
struct ScoreTile {
  Tile scores;
  int items, queries;
  const float* thresholds;
};

struct Hit {
  std::uint16_t item, query;
};

struct SearchKernels {
  // Lists the scores that reach their threshold, and returns how many.
  int (*filter)(const ScoreTile&, Hit* hits);
  // Writes the number of each query's, padded.
  void (*count)(const ScoreTile&, std::int32_t* counts);
};

HF_DECLARE_SIMD_TABLE(SearchKernels, kSearchKernels)

inline SearchKernels search_kernels(Backend backend) {
  return HF_SIMD_TABLE(backend, kSearchKernels);
}

}  // namespace hyperfuse::simd
