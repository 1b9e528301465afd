// How a block of one producer and two consumer warpgroups hands tiles over.
#pragma once

#include "core/portable.hpp"
#include "ptx/barrier.cuh"

namespace hyperfuse::gpu::sm90 {

inline constexpr int kWarpgroupThreads = 128;
inline constexpr int kWarpgroupRows = 64;
inline constexpr int kConsumers = 2;
inline constexpr int kConsumerWarps = 4 * kConsumers;
inline constexpr int kBlockM = kConsumers * kWarpgroupRows;
inline constexpr int kThreads = (kConsumers + 1) * kWarpgroupThreads;

// The shared memory that one block may have.
inline constexpr int kMaxSharedBytes = 227 * 1024;
// What one thread of each of the three warpgroups may have together.
inline constexpr int kRegistersOfWarpgroups = 504;

// A tile's place in a ring of buffers, and the phase of that buffer's barriers.
template <int kCount>
struct Stages {
  static constexpr int kStages = kCount;

  static HF_DEVICE int stage_index(unsigned tile) { return static_cast<int>(tile % kStages); }
  static HF_DEVICE int phase(unsigned tile) { return static_cast<int>(tile / kStages); }
};

// The full and empty barriers of a multi-stage buffer. `number` counts the tiles from 0.
template <int kStages>
class Pipeline {
 public:
  HF_DEVICE void init(int loads) {
    ptx::init_all(full_, loads);
    ptx::init_all(empty_, kConsumerWarps * ptx::kWarpArrivals);
  }

  static HF_DEVICE unsigned stage(unsigned number) { return number % kStages; }

  HF_DEVICE ptx::Barrier& full_barrier(unsigned number) { return full_[stage(number)]; }
  HF_DEVICE void producer_acquire(unsigned number) {
    empty_[stage(number)].wait(number / kStages - 1);
  }
  HF_DEVICE void consumer_wait(unsigned number) { full_barrier(number).wait(number / kStages); }
  HF_DEVICE void consumer_release(unsigned number) { empty_[stage(number)].arrive_for_warp(); }

 private:
  ptx::Barrier full_[kStages], empty_[kStages];
};

}  // namespace hyperfuse::gpu::sm90
