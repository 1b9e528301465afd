// The shapes and the shared memory of attention_short.cu.
#pragma once

#include "hstu/attention/sm90/work_tile.cuh"

namespace hyperfuse::hstu::sm90::short_kernel {

inline constexpr int kWorkTiles = 32;            // The most in the ring at once.
inline constexpr int kElements = kWarpRows / 2;  // A lane's share of a 16 x 16 tile.

enum Operand : std::uint8_t { kK, kV, kQ, kGradOut };

template <class Element, int kHeadDimension, bool kBackward, bool kRelative>
struct Config {
  using T = Element;
  static constexpr int kHeadDim = kHeadDimension;
  static constexpr bool kIsBackward = kBackward;
  static constexpr bool kHasBias = kRelative;
  // A group's heads share each tile's mask and bias.
  static constexpr int kHeads = kHeadDim == 32 ? 2 : 1;
  // Whether this fragment of M stays in registers. The bias's gradients need them all, and two
  // heads' backward one fragment's.
  static HF_HOST_DEVICE constexpr bool keeps_m(int fragment) {
    return !kIsBackward || (!kHasBias && (kHeads == 1 || fragment > 0));
  }
  static constexpr int kOperands = kIsBackward ? 4 : 3;
  // As many as the registers allow.
  static constexpr int kWarps = (kHeadDim >= 128 ? 12 : 16) - (kIsBackward ? 4 : 0);
  static constexpr int kConsumerWarps = kWarps - 1;
  static constexpr bool kFusesDkDv = fuses_dk_dv(Backend::sm90, kHeadDim, BiasMode::none);
  static constexpr int kBackwardTasks = kFusesDkDv ? 2 : 3;
  static constexpr int kSlotTasks = kIsBackward ? kBackwardTasks : 1;

  using Rows = Tile<kWarpRows, kHeadDim>;
  using Slot = Rows[kOperands][kHeads];
  static constexpr int kSlots = (kHasBias ? 216 : 224) * 1024 / sizeof(Slot);
  static constexpr int kLongest = longest_short_sequence(kHeadDim, kIsBackward, kHasBias);
  static_assert(kLongest <= kSlots * kWarpRows);
};

struct WorkTile {
  Sequence sequence;
  int first_head;
  int first_slot;
  int slots;  // 0 marks the end of the work.
  int tasks_taken;
};

template <class C>
struct SharedStorage {
  typename C::Slot ring[C::kSlots];
  WorkTile work_tiles[kWorkTiles];
  ptx::Barrier full[kWorkTiles], empty[kWorkTiles];
  float edges[C::kHasBias ? kMaxLastBucket + 1 : 1],
      time_weights[C::kHasBias ? kMaxLastBucket + 1 : 1];

  HF_DEVICE const typename C::Slot& slot(int first_slot, int position) const {
    const int index = first_slot + position / kWarpRows;
    return ring[index < C::kSlots ? index : index - C::kSlots];
  }
};

}  // namespace hyperfuse::hstu::sm90::short_kernel
