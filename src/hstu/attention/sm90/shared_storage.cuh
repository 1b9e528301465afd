// What a block's producer and consumers share: the tile shapes and the shared memory.
#pragma once

#include <type_traits>

#include "hstu/attention/gpu/block_range.hpp"
#include "hstu/attention/sm90/bias_tile.cuh"
#include "hstu/attention/sm90/work_tile.cuh"

namespace hyperfuse::hstu::sm90 {

// Named barriers. Each consumer has one for ping-pong.
inline constexpr int kPingpongBarrier = 1;
inline constexpr int kBiasProducerBarrier = kPingpongBarrier + kConsumers;

struct TileShape {
  int block_n;
  int k_stages, v_stages;
  int q_stages;
  bool q_in_registers = false;
  // The activation of one tile overlaps the PV GEMM of the one before. Costs registers and stages.
  bool intra_wg_overlap = false;
  bool pingpong = false;  // The two consumers take turns at the tensor cores.
};

constexpr TileShape no_bias_shape(Pass pass, int head_size) {
  if (!has_ds_gemm(pass)) {
    if (head_size <= 64) return {128, 4, 4, 2, true, true};
    if (head_size == 128) return {128, 2, 3, 1, true, true};
    return {64, 2, pass == Pass::out ? 2 : 3, 1, false, true};
  }
  if (head_size <= 64) return {128, 4, 4, 2};
  if (head_size == 128) return {64, 3, 3, 2, false, pass == Pass::grad_q};
  return pass == Pass::grad_kv ? TileShape{64, 3, 2, 1}
                               : TileShape{64, 2, 1, 1, false, false, true};
}

// Each K stage also holds a BiasTile.
constexpr TileShape relative_shape(Pass pass, int head_size) {
  if (head_size <= 64)
    return pass == Pass::grad_kv ? TileShape{64, 4, 4, 2}
                                 : TileShape{128, pass == Pass::out ? 4 : 3, 3, 2};
  if (head_size == 128) return has_ds_gemm(pass) ? TileShape{64, 4, 3, 1} : TileShape{128, 2, 2, 2};
  return {has_ds_gemm(pass) ? 32 : 64, 2, 2, 1};
}

// Loading dense values takes registers, so the tiles are narrower.
constexpr TileShape dense_shape(int head_size) {
  if (head_size <= 64) return {64, 4, 4, 2};
  return head_size == 128 ? TileShape{64, 3, 3, 2} : TileShape{32, 3, 3, 1};
}

constexpr TileShape tile_shape(Pass pass, int head_size, BiasMode bias_mode) {
  if (bias_mode == BiasMode::none) return no_bias_shape(pass, head_size);
  return bias_mode == BiasMode::relative ? relative_shape(pass, head_size) : dense_shape(head_size);
}

template <class Element, Pass kWhich, int kHeadDimension, BiasMode kGiven>
struct Config {
  using T = Element;
  static constexpr Pass kPass = kWhich;
  static constexpr int kHeadDim = kHeadDimension;
  static constexpr int kHeads = 1;  // In a work tile.
  static constexpr BiasMode kBiasMode = kGiven;
  static constexpr TileShape kShape = tile_shape(kPass, kHeadDim, kBiasMode);
  // Where one consumer's registers cannot hold both dK and dV, the two have the same rows and one
  // gradient each. A pass for each gradient would read the inputs twice.
  static constexpr bool kSharesRows =
      kPass == Pass::grad_kv && !fuses_dk_dv(Backend::sm90, kHeadDim, kBiasMode);
  static constexpr int kBlockM = kSharesRows ? kWarpgroupRows : gpu::sm90::kBlockM;
  static constexpr int kBlockN = kShape.block_n;
  static constexpr int kMOperands = has_ds_gemm(kPass) ? 2 : 1;

  // A TMA store stalls the warp less, but only the unbiased forward has the shared memory for it.
  static constexpr bool kUsesTmaStore = kPass == Pass::out && kBiasMode == BiasMode::none;
  static constexpr bool kHasBiasTile = kBiasMode == BiasMode::relative;

  using BiasTile = sm90::BiasTile<kBlockM, kBlockN, kPass == Pass::grad_q>;
  using QTile = Tile<kBlockM, kHeadDim>;
  using KvTile = Tile<kBlockN, kHeadDim>;
  using OutTile = Tile<kWarpRows, smaller(kHeadDim, 128)>;  // Some columns of a warp's `out`.
  using Scratch = std::byte;                                // For the consumers' own use.
};

template <class C>
struct SharedBiasTiles {
  typename C::BiasTile bias_tile[C::kShape.k_stages];
  BiasTables tables;
  int next_works[2];  // Broadcasts the next work tile within the producer warpgroup.
};

template <class C>
struct SharedStorage {
  // Tile descriptions are read after their stages are released, so they have more entries than
  // stages.
  static constexpr int kWorkTiles = 8;
  static constexpr int kNTiles = 8;
  static_assert(C::kShape.q_stages + 3 <= kWorkTiles && C::kShape.k_stages + 2 <= kNTiles);

  typename C::QTile q_stages[C::kShape.q_stages][C::kMOperands];
  typename C::KvTile k_stages[C::kShape.k_stages];
  typename C::KvTile v_stages[C::kShape.v_stages];
  std::conditional_t<C::kUsesTmaStore, typename C::OutTile, std::byte> out[kConsumerWarps];
  std::conditional_t<C::kHasBiasTile, SharedBiasTiles<C>, std::byte> relative;
  typename C::Scratch scratch;
  WorkTile work_tiles[kWorkTiles];  // Published by pipeline_q.
  NTile n_tiles[kNTiles];           // Published by pipeline_k.
  Pipeline<C::kShape.q_stages> pipeline_q;
  Pipeline<C::kShape.k_stages> pipeline_k;
  Pipeline<C::kShape.v_stages> pipeline_v;

  HF_DEVICE WorkTile& work_tile(unsigned number) { return work_tiles[number % kWorkTiles]; }
  HF_DEVICE NTile& n_tile(unsigned number) { return n_tiles[number % kNTiles]; }
  HF_DEVICE auto& q(unsigned number) { return q_stages[pipeline_q.stage(number)]; }
  HF_DEVICE auto& k(unsigned number) { return k_stages[pipeline_k.stage(number)]; }
  HF_DEVICE auto& bias_tile(unsigned number) {
    return relative.bias_tile[pipeline_k.stage(number)];
  }
  HF_DEVICE auto& v(unsigned number) { return v_stages[pipeline_v.stage(number)]; }
};

struct Params {
  CUtensorMap tma_m[2], tma_n[2], tma_out;
  MainloopParams mainloop;
  FastDivmod head_groups;  // The work tiles of an M tile.
  bool has_out_map;        // TMA needs rows that are a multiple of 16 bytes.
  bool waits_first;        // For the kernel before it. See `enqueue_passes`.
};

}  // namespace hyperfuse::hstu::sm90
