// What a block's producer and consumers share: the tile shapes and the shared memory.
#pragma once

#include <type_traits>

#include "hstu/gpu/block_range.hpp"
#include "hstu/sm90/bias_tile.cuh"
#include "hstu/sm90/tiles.cuh"

namespace hyperfuse::hstu::sm90 {

inline constexpr int kWarpgroupThreads = 128;
inline constexpr int kWarpgroupRows = 64;
inline constexpr int kConsumers = 2;
inline constexpr int kConsumerWarps = 4 * kConsumers;
inline constexpr int kOwnRows = kConsumers * kWarpgroupRows;
inline constexpr int kProductDepth = 16;  // The values that one wgmma sums over.

// Named barriers. Each consumer has one to wait for its turn.
inline constexpr int kFirstTurnBarrier = 1;
inline constexpr int kAnnotatorBarrier = kFirstTurnBarrier + kConsumers;

struct TileShape {
  int streamed_rows;
  int first_slots, second_slots;  // For each of the streamed operands.
  int own_slots;
  bool own_in_registers = false;
  // A warpgroup sums one tile while it activates the next. Otherwise it does one thing at a time,
  // which takes fewer registers and slots.
  bool overlaps = false;
  bool takes_turns = false;  // With the other warpgroup, at the tensor cores.
};

constexpr TileShape plain_shape(Pass pass, int head_size) {
  if (!has_gradient(pass)) {
    if (head_size <= 64) return {128, 4, 4, 2, true, true};
    if (head_size == 128) return {128, 2, 3, 1, true, true};
    return {64, 2, pass == Pass::out ? 2 : 3, 1, false, true};
  }
  if (head_size <= 64) return {128, 4, 4, 2};
  if (head_size == 128) return {64, 3, 3, 2, false, pass == Pass::grad_q};
  return {64, 2, 1, 1, false, false, true};
}

// Each first slot has its Notes too.
constexpr TileShape relative_shape(Pass pass, int head_size) {
  if (head_size <= 64)
    return pass == Pass::grad_kv ? TileShape{64, 4, 4, 2}
                                 : TileShape{128, pass == Pass::out ? 4 : 3, 3, 2};
  if (head_size == 128)
    return has_gradient(pass) ? TileShape{64, 4, 3, 1} : TileShape{128, 2, 2, 2};
  return {has_gradient(pass) ? 32 : 64, 2, 2, 1};
}

// The pairs' own values need registers on their way in.
constexpr TileShape dense_shape(int head_size) {
  if (head_size <= 64) return {64, 4, 4, 2};
  return head_size == 128 ? TileShape{64, 3, 3, 2} : TileShape{32, 3, 3, 1};
}

constexpr TileShape tile_shape(Pass pass, int head_size, Extras extras) {
  if (extras == Extras::none) return plain_shape(pass, head_size);
  return extras == Extras::relative ? relative_shape(pass, head_size) : dense_shape(head_size);
}

template <class Element, Pass kWhich, int kHeadSize, Extras kGiven>
struct Config {
  using T = Element;
  static constexpr Pass kPass = kWhich;
  static constexpr int kSize = kHeadSize;
  static constexpr Extras kExtras = kGiven;
  static constexpr TileShape kShape = tile_shape(kPass, kSize, kExtras);
  static constexpr int kStreamedRows = kShape.streamed_rows;
  static constexpr int kOwnOperands = has_gradient(kPass) ? 2 : 1;

  // Stores by the copy engine hold a warp up less, but only the plain forward has room for them.
  static constexpr bool kStagesOut = kPass == Pass::out && kExtras == Extras::none;
  static constexpr bool kTakesNotes = kExtras == Extras::relative;

  using Notes = sm90::Notes<kOwnRows, kStreamedRows, kPass == Pass::grad_q>;
  using Own = Tile<kOwnRows, kSize>;
  using Streamed = Tile<kStreamedRows, kSize>;
  using Staged = Tile<kWarpRows, smaller(kSize, 128)>;  // Some columns of a warp's `out`.
};

// One head of an own tile.
struct Item {
  static constexpr int kNoHead = -1;  // The schedule is used up.

  OwnTile tile;
  int head;
};

// Guards a ring of buffers. Producer and consumers number what goes through it from 0.
template <int kSlots>
class RingBarriers {
 public:
  HF_DEVICE void init(int loads) {
    ptx::init_all(loaded_, loads);
    ptx::init_all(free_, kConsumerWarps * ptx::kWarpArrivals);
  }

  static HF_DEVICE unsigned slot(unsigned number) { return number % kSlots; }

  HF_DEVICE ptx::Barrier& loaded(unsigned number) { return loaded_[slot(number)]; }
  HF_DEVICE void await_free(unsigned number) { free_[slot(number)].wait(number / kSlots - 1); }
  HF_DEVICE void await_loaded(unsigned number) { loaded(number).wait(number / kSlots); }
  HF_DEVICE void release(unsigned number) { free_[slot(number)].arrive_for_warp(); }

 private:
  ptx::Barrier loaded_[kSlots], free_[kSlots];
};

template <class C>
struct SharedRelative {
  typename C::Notes notes[C::kShape.first_slots];
  TimeTables tables;
  int next_items[2];  // From one annotator to the others.
};

template <class C>
struct Shared {
  // These outlive their buffers, so their rings are longer.
  static constexpr int kItems = 8;
  static constexpr int kTiles = 8;
  static_assert(C::kShape.own_slots + 3 <= kItems && C::kShape.first_slots + 2 <= kTiles);

  typename C::Own own[C::kShape.own_slots][C::kOwnOperands];
  typename C::Streamed firsts[C::kShape.first_slots];
  typename C::Streamed seconds[C::kShape.second_slots];
  std::conditional_t<C::kStagesOut, typename C::Staged, std::byte> staged[kConsumerWarps];
  std::conditional_t<C::kTakesNotes, SharedRelative<C>, std::byte> relative;
  Item items[kItems];          // Each arrives with its own rows,
  StreamedTile tiles[kTiles];  // and each of these with its first operand.
  RingBarriers<C::kShape.own_slots> own_ring;
  RingBarriers<C::kShape.first_slots> first_ring;
  RingBarriers<C::kShape.second_slots> second_ring;

  HF_DEVICE Item& item(unsigned number) { return items[number % kItems]; }
  HF_DEVICE StreamedTile& tile(unsigned number) { return tiles[number % kTiles]; }
  HF_DEVICE auto& own_rows(unsigned number) { return own[own_ring.slot(number)]; }
  HF_DEVICE auto& first(unsigned number) { return firsts[first_ring.slot(number)]; }
  HF_DEVICE auto& notes(unsigned number) { return relative.notes[first_ring.slot(number)]; }
  HF_DEVICE auto& second(unsigned number) { return seconds[second_ring.slot(number)]; }
};

struct Params {
  CUtensorMap own[2], streamed[2], out;
  Sweep sweep;
  bool has_out_map;  // Only rows of whole 16-byte units can have one.
};

}  // namespace hyperfuse::hstu::sm90
