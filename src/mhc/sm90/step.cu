// The step in one pass over the streams, for n = 4. docs/kernels.md explains the schedule.
//
// A cluster takes tiles of 8 tokens, and each of its blocks one group of columns. In a block, 8
// *projector* warps hold that group of `fn` in registers. 4 *mover* warps do all else, a half-warp
// a token: they load it, exchange its sums with the other blocks, and collapse it.
#include <algorithm>
#include <array>
#include <atomic>
#include <vector>

#include "core/number.hpp"
#include "mhc/backends.hpp"
#include "mhc/columns.cuh"
#include "mhc/projection.cuh"
#include "ptx/tma.cuh"

namespace hyperfuse::mhc::sm90 {
namespace {

constexpr int kStreams = 4;
constexpr int kMaxCluster = 16;
constexpr int kStages = 5;
constexpr int kRowTiles = mix_count(kStreams) / kRowsPerTile;
constexpr int kProjectors = 2 * kStreams;
constexpr int kMovers = kTokensPerTile / 2;
constexpr int kProjectorThreads = kProjectors * gpu::kWarpSize;
constexpr int kThreads = (kProjectors + kMovers) * gpu::kWarpSize;
constexpr int kHalfWarp = gpu::kWarpSize / 2;
constexpr int kProjectorRegisters = 224;  // 192 of them are weights.
constexpr int kMoverRegisters = 56;
constexpr int kSumsWritten = 1;  // A named barrier.

// A token's sums as float4s: the gate's, five for `post` and `comb`, and the squares.
constexpr int kQuads = sums_stride(kStreams) / 4;
constexpr int kGateQuad = 0;
constexpr int kSquaresQuad = kQuads - 1;

// Below this the two short kernels of the portable step win: they spread `fn` more thinly.
#ifndef HF_MIN_TOKENS
#define HF_MIN_TOKENS 128
#endif
constexpr std::int64_t kMinElements = HF_MIN_TOKENS * 4096;

template <class T>
struct Shared {
  // The padding puts neighbouring tokens, which a projector reads together, in different banks.
  T x[kStages][kTokensPerTile][kStreams * kMaxGroupColumns + kChunkColumns];
  // These and the last three barriers alternate between even and odd tiles.
  float4 slice_sums[2][kProjectors][kTokensPerTile][kQuads];
  float4 group_sums[2][kMaxCluster][kTokensPerTile][kQuads];
  ptx::Barrier loaded[kStages][kMovers];
  ptx::Barrier ready[2];
  ptx::Barrier projected[2];
  ptx::Barrier exchanged[2][kMovers];
};

template <class T>
struct Params : GpuStep<T> {
  Slicing slicing;
  int clusters;
  float* sums;  // [tokens, kQuads] float4s.
};

// This block's part of the work. Its tiles are numbered from 0.
template <class T>
struct Block {
  const Params<T>& params;
  Shared<T>& shared;
  int rank, cluster, tiles;
  int first_column, columns;

  HF_DEVICE Block(const Params<T>& params, Shared<T>& shared)
      : params(params),
        shared(shared),
        rank(static_cast<int>(blockIdx.x % params.slicing.groups)),
        cluster(static_cast<int>(blockIdx.x / params.slicing.groups)),
        tiles(ceil_div(ceil_div(static_cast<int>(params.tokens), kTokensPerTile) - cluster,
                       params.clusters)),
        first_column(static_cast<int>(params.slicing.first_column(rank))),
        columns(
            min(static_cast<int>(params.width) - first_column, 2 * params.slicing.slice_columns)) {}

  HF_DEVICE int token(int tile, int place) const {
    return (tile * params.clusters + cluster) * kTokensPerTile + place;
  }

  HF_DEVICE bool exists(int token) const { return token < static_cast<int>(params.tokens); }
};

// One block finishes `post` and `comb` for each place in a tile.
HF_DEVICE int owner_of(int place, int groups) { return place % groups; }

template <class T>
HF_DEVICE void project_tiles(const Block<T>& block, int slice) {
  const Params<T>& params = block.params;
  const int g = gpu::lane_index() / 4;
  const int t = gpu::lane_index() % 4;
  const int slice_columns = params.slicing.slice_columns;
  const int column = slice % 2 * slice_columns + t * kLaneColumns;
  const int columns_left = min(block.columns - column, slice_columns - t * kLaneColumns);

  ChunkWeights<T, kRowTiles> weights[kMaxSliceChunks];
  HF_UNROLL
  for (int rows = 0; rows < kRowTiles; ++rows) {
    const float* row = params.fn +
                       ((rows * kRowsPerTile + g) * kStreams + slice / 2) * params.width +
                       block.first_column + column;
    HF_UNROLL
    for (int chunk = 0; chunk < kMaxSliceChunks; ++chunk) {
      const int skip = chunk * kChunkColumns;
      weights[chunk].set(rows, load_lane_chunk<true>(row + skip, columns_left - skip));
    }
  }

  for (int tile = 0; tile < block.tiles; ++tile) {
    const T* x = &block.shared.x[tile % kStages][g][slice / 2 * kMaxGroupColumns + column];
    float dots[kRowTiles][4] = {};
    float squares = 0;
    block.shared.ready[tile % 2].wait(tile / 2);
    HF_UNROLL
    for (int chunk = 0; chunk < kMaxSliceChunks; ++chunk) {
      if (chunk * kChunkColumns >= slice_columns) break;
      const LaneChunk<T> values = gpu::load<kLaneColumns>(x + chunk * kChunkColumns);
      add_squares(squares, values);
      weights[chunk].multiply_into(dots, values);
    }

    auto& sums = block.shared.slice_sums[tile % 2][slice];
    HF_UNROLL
    for (int rows = 0; rows < kRowTiles; ++rows) {
      reinterpret_cast<float*>(sums[2 * t])[rows * kRowsPerTile + g] = slice_dot(dots[rows], 0);
      reinterpret_cast<float*>(sums[2 * t + 1])[rows * kRowsPerTile + g] = slice_dot(dots[rows], 1);
    }
    reinterpret_cast<float*>(&sums[g][kSquaresQuad])[t] = slice_squares(squares);
    __syncwarp();
    if (gpu::lane_index() == 0) block.shared.projected[tile % 2].arrive();
  }
}

// Sinkhorn is a long chain, so it waits for the end and then runs a thread a token.
template <class T>
HF_DEVICE void finish_owned_tokens(const Block<T>& block) {
  const int groups = block.params.slicing.groups;
  const int owned_places = ceil_div(kTokensPerTile - block.rank, groups);
  for (int i = static_cast<int>(threadIdx.x); i < block.tiles * owned_places;
       i += kProjectorThreads) {
    const int token = block.token(i / owned_places, block.rank + i % owned_places * groups);
    if (!block.exists(token)) continue;
    float sums[sums_stride(kStreams)];
    gpu::load_floats<4>(sums, block.params.sums + std::int64_t{token} * sums_stride(kStreams));
    write_coefficients<kStreams>(block.params, token, sums);
  }
}

template <class T>
class Mover {
 public:
  HF_DEVICE Mover(const Block<T>& block, int warp)
      : block_(block),
        warp_(warp),
        lane_(gpu::lane_index() % kHalfWarp),
        place_(2 * warp + gpu::lane_index() / kHalfWarp),
        owner_(owner_of(place_, block.params.slicing.groups)) {}

  HF_DEVICE void run() const {
    for (int tile = 0; tile < min(kStages, block_.tiles); ++tile) load(tile);
    const float scale = block_.params.scale[0];
    const float base = block_.params.base[lane_ % kStreams];
    hand_to_projectors(0);
    // Tile i + 1 is projected, and tile i's sums cross the cluster, while tile i - 1 is collapsed.
    for (int tile = 0; tile <= block_.tiles; ++tile) {
      float gate[kStreams];
      if (tile + 1 < block_.tiles) hand_to_projectors(tile + 1);
      if (tile > 0) receive_sums(tile - 1, scale, base, gate);
      if (tile < block_.tiles) {
        send_sums(tile);
      } else {
        ptx::named_arrive(kSumsWritten, kThreads);
      }
      if (tile > 0) {
        collapse(tile - 1, gate);
        if (tile - 1 + kStages < block_.tiles) load(tile - 1 + kStages);
      }
    }
  }

 private:
  static constexpr int kCount = gpu::kFullVector<T>;

  HF_DEVICE void load(int tile) const {
    const Params<T>& params = block_.params;
    const int first = block_.token(tile, 2 * warp_);
    const int tokens = block_.exists(first) + block_.exists(first + 1);
    const int bytes = block_.columns * static_cast<int>(sizeof(T));
    const T* source =
        params.x + std::int64_t{first} * kStreams * params.width + block_.first_column;
    ptx::Barrier& loaded = block_.shared.loaded[tile % kStages][warp_];
    __syncwarp();
    if (ptx::elect_one()) {
      loaded.arrive_expecting(tokens * kStreams * bytes);
      HF_UNROLL
      for (int row = 0; row < 2 * kStreams; ++row) {
        if (row / kStreams >= tokens) break;
        T* token = block_.shared.x[tile % kStages][2 * warp_ + row / kStreams];
        ptx::load_bytes(token + row % kStreams * kMaxGroupColumns, source + row * params.width,
                        bytes, loaded);
      }
    }
    __syncwarp();
  }

  HF_DEVICE void hand_to_projectors(int tile) const {
    block_.shared.loaded[tile % kStages][warp_].wait(tile / kStages);
    __syncwarp();
    if (gpu::lane_index() == 0) block_.shared.ready[tile % 2].arrive();
  }

  // Lane q < 7 of the half-warp adds up quad q.
  HF_DEVICE int quad() const { return min(lane_, kSquaresQuad); }

  static HF_DEVICE float from_lane(float value, int lane) {
    return __shfl_sync(gpu::kAllLanes, value, lane, kHalfWarp);
  }

  // Every block needs the gate and the squares; only the token's owner needs the rest.
  HF_DEVICE void send_sums(int tile) const {
    Shared<T>& shared = block_.shared;
    const int groups = block_.params.slicing.groups;
    ptx::Barrier& exchanged = shared.exchanged[tile % 2][warp_];
    const int owned = __popc(__ballot_sync(gpu::kAllLanes, lane_ == 0 && owner_ == block_.rank));
    if (gpu::lane_index() == 0) {
      exchanged.arrive_expecting(groups * (2 * 2 + owned * (kQuads - 2)) * sizeof(float4));
    }

    shared.projected[tile % 2].wait(tile / 2);
    const float4 sum = add_in_order<4>(&shared.slice_sums[tile % 2][0][place_][quad()], kProjectors,
                                       kTokensPerTile * kQuads);
    const float4 gate_dots = {from_lane(sum.x, kGateQuad), from_lane(sum.y, kGateQuad),
                              from_lane(sum.z, kGateQuad), from_lane(sum.w, kGateQuad)};
    const float4 squares = {from_lane(sum.x, kSquaresQuad), 0, 0, 0};
    float4* target = shared.group_sums[tile % 2][block_.rank][place_];
    if (lane_ < groups) {
      ptx::send(lane_, target + kGateQuad, gate_dots, exchanged);
      ptx::send(lane_, target + kSquaresQuad, squares, exchanged);
    }
    if (lane_ > kGateQuad && lane_ < kSquaresQuad)
      ptx::send(owner_, target + lane_, sum, exchanged);
  }

  HF_DEVICE void receive_sums(int tile, float scale, float base, float (&gate)[kStreams]) const {
    const Params<T>& params = block_.params;
    block_.shared.exchanged[tile % 2][warp_].wait(tile / 2);
    const float4 sum = add_in_order<4>(&block_.shared.group_sums[tile % 2][0][place_][quad()],
                                       params.slicing.groups, kTokensPerTile * kQuads);
    const int token = block_.token(tile, place_);
    if (owner_ == block_.rank && lane_ < kQuads && block_.exists(token)) {
      reinterpret_cast<float4*>(params.sums)[std::int64_t{token} * kQuads + lane_] = sum;
    }

    // Lane i < 4 computes stream i's gate.
    const float dots[kStreams] = {from_lane(sum.x, kGateQuad), from_lane(sum.y, kGateQuad),
                                  from_lane(sum.z, kGateQuad), from_lane(sum.w, kGateQuad)};
    float dot = dots[0];
    HF_UNROLL
    for (int i = 1; i < kStreams; ++i) dot = lane_ == i ? dots[i] : dot;
    const float factor = inverse_rms(from_lane(sum.x, kSquaresQuad), kStreams * params.width,
                                     params.settings.norm_eps);
    const float own_gate = gate_of(logit(dot, factor, scale, base), params.settings.eps);
    HF_UNROLL
    for (int i = 0; i < kStreams; ++i) gate[i] = from_lane(own_gate, i);
  }

  HF_DEVICE void collapse(int tile, const float (&gate)[kStreams]) const {
    const int token = block_.token(tile, place_);
    if (!block_.exists(token)) return;
    const T* x = block_.shared.x[tile % kStages][place_];
    T* y = block_.params.y + token * block_.params.width + block_.first_column;
    HF_UNROLL
    for (int first = 0; first < kMaxGroupColumns; first += kHalfWarp * kCount) {
      const int column = first + lane_ * kCount;
      const auto result =
          StreamVectors<kStreams, T, kCount>(x + column, kMaxGroupColumns).collapse(gate);
      if (column < block_.columns) gpu::store(y + column, result);
    }
  }

  const Block<T>& block_;
  int warp_, lane_, place_, owner_;
};

template <class T>
HF_DEVICE void initialise(const Block<T>& block) {
  Shared<T>& shared = block.shared;
  const int thread = static_cast<int>(threadIdx.x);
  if (gpu::warp_index() == kProjectors && ptx::elect_one()) {
    for (auto& stage : shared.loaded) ptx::init_all(stage, 1);
    for (auto& parity : shared.exchanged) ptx::init_all(parity, 1);
    ptx::init_all(shared.ready, kMovers);
    ptx::init_all(shared.projected, kProjectors);
  }
  // No load ever writes the last group's missing columns, and 0 times a stale NaN is not 0.
  if (thread < kStages * kTokensPerTile * kStreams) {
    const int token = thread / kStreams;
    T* row = &shared.x[token / kTokensPerTile][token % kTokensPerTile]
                      [thread % kStreams * kMaxGroupColumns];
    for (int column = block.columns; column < 2 * block.params.slicing.slice_columns;
         column += kLaneColumns) {
      *reinterpret_cast<uint4*>(row + column) = {};
    }
  }
  ptx::fence_barrier_init();
  ptx::cluster_sync();
}

template <class T>
__global__ void __launch_bounds__(kThreads, 1)
    step_kernel(const __grid_constant__ Params<T> params) {
  extern __shared__ __align__(128) std::byte memory[];
  const Block<T> block(params, *reinterpret_cast<Shared<T>*>(memory));
  initialise(block);
  gpu::await_previous_kernel();

  const int warp = gpu::warp_index();
  if (warp < kProjectors) {
    ptx::grow_registers<kProjectorRegisters>();
    project_tiles(block, warp);
    ptx::named_wait(kSumsWritten, kThreads);
    finish_owned_tokens(block);
  } else {
    ptx::shrink_registers<kMoverRegisters>();
    Mover<T>(block, warp - kProjectors).run();
  }
}

gpu::Launch launch_of(int clusters, int groups, void* stream) {
  return {.blocks = std::int64_t{clusters} * groups,
          .threads = kThreads,
          .stream = stream,
          .shared_bytes = sizeof(Shared<gpu::bf16>),
          .cluster_blocks = groups};
}

// A property of the device, and too slow to ask for on every call. 0 on a small partition of one.
int resident_clusters(int device, int groups) {
  static std::vector<std::array<std::atomic<int>, kMaxCluster>> known(gpu::devices().size());
  std::atomic<int>& clusters_plus_one = known[device][groups - 1];
  if (clusters_plus_one == 0) {
    const gpu::DeviceGuard guard({.kind = DeviceKind::cuda, .index = device});
    clusters_plus_one = 1 + launch_of(1, groups, nullptr).resident_clusters(step_kernel<gpu::bf16>);
  }
  return clusters_plus_one - 1;
}

}  // namespace

bool suits_step(const Extent& extent, int device) {
  const int groups = Slicing(extent.width).groups;
  return size_of(extent.dtype) == 2 && extent.streams == kStreams &&
         extent.width % kLaneColumns == 0 && groups <= kMaxCluster &&
         extent.tokens * extent.width >= kMinElements && extent.tokens <= INT32_MAX / 2 &&
         resident_clusters(device, groups) > 0;
}

std::int64_t step_scratch_floats(const Extent& extent) {
  return extent.tokens * sums_stride(kStreams);
}

void step(const Step<>& step, float* scratch, void* stream) {
  const Slicing slicing(step.width);
  const int clusters = std::min(resident_clusters(gpu::current_device(), slicing.groups),
                                ceil_div(static_cast<int>(step.tokens), kTokensPerTile));
  gpu::with_16_bit_type(step.dtype, [&]<class T>() {
    launch_of(clusters, slicing.groups, stream)(
        step_kernel<T>, Params<T>{step.as<T, float, float>(), slicing, clusters, scratch});
  });
}

}  // namespace hyperfuse::mhc::sm90
