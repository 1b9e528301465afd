// The shapes of the 16-bit kernel's tiles, and its shared memory.
#pragma once

#include <algorithm>

#include "gpu/sm80/interleaved_tile.cuh"
#include "hstu/attention/gpu/fragment.cuh"

namespace hyperfuse::hstu::sm80 {

struct TileShape {
  int warps;
  int warp_rows;  // Of M: 16 or 32. With 32, each fragment of N that is read serves twice.
  int block_n;
  int step_n;          // The columns of S that a warp has in registers at once.
  int m_in_registers;  // How many of M's operands. The others stay in shared memory.
  int blocks;          // On a multiprocessor, as far as the registers go.
};

// For long sequences without a bias. Shared memory's bandwidth is the limit, so a warp has as many
// rows as its accumulators allow.
constexpr TileShape long_shape(Pass pass, int head_dim) {
  if (!has_ds_gemm(pass)) {
    if (head_dim == 32) return {4, 32, 128, 32, 1, 3};
    if (head_dim == 256) return {8, 16, 32, 32, 1, 1};
    return head_dim == 64 ? TileShape{4, 32, 64, 16, 1, 3} : TileShape{4, 32, 64, 32, 0, 2};
  }
  if (head_dim == 256) return {4, 16, 32, 16, 1, 2};
  if (pass == Pass::grad_q)
    return head_dim == 128 ? TileShape{4, 32, 32, 32, 0, 2} : TileShape{4, 32, 64, 32, 2, 2};
  if (head_dim == 32) return {4, 32, 64, 16, 1, 3};
  return head_dim == 64 ? TileShape{4, 32, 64, 16, 0, 2} : TileShape{4, 16, 64, 16, 2, 2};
}

// For biases, which take registers, and for few rows, which need many small blocks.
constexpr TileShape general_shape(Pass pass, int head_dim) {
  if (head_dim == 256)
    return {4, 16, has_ds_gemm(pass) ? 16 : 32, has_ds_gemm(pass) ? 16 : 32, 0, 2};
  if (head_dim == 128)
    return {4, 16, 32, pass == Pass::grad_kv ? 16 : 32, 0, has_ds_gemm(pass) ? 2 : 3};
  if (!has_ds_gemm(pass)) return {4, 16, 64, 32, 1, head_dim == 32 ? 4 : 3};
  return {4, 16, 64, pass == Pass::grad_kv && head_dim == 64 ? 16 : 32, 0, 3};
}

template <class Element, Pass kWhich, int kHeadDimension, bool kMayHaveBias,
          TileShape kTileShape = kMayHaveBias ? general_shape(kWhich, kHeadDimension)
                                              : long_shape(kWhich, kHeadDimension)>
struct Config {
  using T = Element;
  static constexpr Pass kPass = kWhich;
  static constexpr int kHeadDim = kHeadDimension;
  static constexpr bool kHasBias = kMayHaveBias;
  static constexpr TileShape kShape = kTileShape;
  static constexpr int kMOperands = has_ds_gemm(kPass) ? 2 : 1;
  static constexpr int kThreads = kShape.warps * gpu::kWarpSize;
  static constexpr int kBlockM = kShape.warps * kShape.warp_rows;

  using MRows = gpu::sm80::InterleavedTile<T, kBlockM, kHeadDim>;
  using NRows = gpu::sm80::InterleavedTile<T, kShape.block_n, kHeadDim>;
  using Blocks = BlockRange<is_kv_pass(kPass), kBlockM, kShape.block_n>;
};

template <class C>
struct SharedStorage {
  using MRows = typename C::MRows;
  using Stage = typename C::NRows[2];
  static constexpr int kNTiles = 4;
  static constexpr int kInRegisters = C::kShape.m_in_registers;
  // The operands that move to registers pass through the memory of the second stage.
  static constexpr std::size_t kStagesBytes =
      sizeof(Stage) + std::max(sizeof(Stage), kInRegisters * sizeof(MRows));

  alignas(kAlignment) std::byte rows[kStagesBytes + (C::kMOperands - kInRegisters) * sizeof(MRows)];
  // The rest spares registers. One thread lists the N tiles ahead of the others.
  MTile m_tile;
  int head;
  const BlockMask* block_mask;
  typename C::Blocks blocks;
  NTile n_tiles[kNTiles];

  HF_DEVICE Stage& stage(unsigned number) { return reinterpret_cast<Stage*>(rows)[number % 2]; }
  HF_DEVICE NTile& n_tile(unsigned number) { return n_tiles[number % kNTiles]; }

  HF_DEVICE MRows& m_rows(int operand) {
    const bool stays = operand >= kInRegisters;
    auto* first = reinterpret_cast<MRows*>(rows + (stays ? kStagesBytes : sizeof(Stage)));
    return first[stays ? operand - kInRegisters : operand];
  }
};

}  // namespace hyperfuse::hstu::sm80
