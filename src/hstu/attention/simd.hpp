// Attention's activation, between its products. simd.cpp is compiled for each instruction set.
#pragma once

#include <array>

#include "simd/machine.hpp"

namespace hyperfuse::simd {

inline constexpr int kMaxScoreColumns = 128;
using ColumnBits = std::array<std::uint64_t, kMaxScoreColumns / 64>;

// With s = alpha scores + terms and f = scales[row] mask, where a column is visible:
//   scores = f silu(s)      dp = f silu'(s) dp
// and both zero elsewhere. The tiles have the pitch of `scores`.
struct Activation {
  Tile scores;
  int rows, columns;
  float alpha;
  const float* scales;
  // Each may be null.
  float* dp = nullptr;
  const float* terms = nullptr;
  const float* mask = nullptr;
  const ColumnBits* seen = nullptr;
};

using Activate = void (*)(const Activation&);
HF_DECLARE_SIMD_TABLE(Activate, kActivate)

inline void activate(Backend backend, const Activation& job) {
  HF_SIMD_TABLE(backend, kActivate)(job);
}

}  // namespace hyperfuse::simd
