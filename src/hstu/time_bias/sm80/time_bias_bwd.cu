// The time bias's backward, at a speed that does not depend on the distribution of buckets. A lane
// takes one pair for all layers of its group. Lanes with equal buckets reduce by shuffles, and the
// first adds the result to its warp's private table, so the loop has no atomics.
#include <algorithm>

#include "core/layout.hpp"
#include "gpu/exact_sums.hpp"
#include "gpu/vector.cuh"
#include "hstu/time_bias/sm80/time_bias.cuh"

namespace hyperfuse::hstu::sm80 {
namespace {

constexpr int kMostWarps = 8;
constexpr int kBlocksPerMultiprocessor = 4;
constexpr int kNoBucket = -1;

struct alignas(kAlignment) Layers {
  float sums[kGroupLayers];
};

// For repeat = 2, where a pair's two columns are one aligned load.
template <class T>
HF_DEVICE Layers load_square(const T* first, const std::int64_t (&strides)[4], int layers) {
  gpu::Vector<T, 2> rows[kGroupLayers][2];
  HF_UNROLL
  for (int i = 0; i < 2 * kGroupLayers; ++i) {
    rows[i / 2][i % 2] = gpu::load_if<2>(i / 2 < layers, first + i % 2 * strides[2]);
    if (i % 2 == 1) first += strides[0];
  }
  Layers found;
  HF_UNROLL
  for (int i = 0; i < kGroupLayers; ++i) {
    found.sums[i] = (rows[i][0][0] + rows[i][0][1]) + (rows[i][1][0] + rows[i][1][1]);
  }
  return found;
}

template <class T>
HF_DEVICE Layers load_any(const T* first, const std::int64_t (&strides)[4], int layers,
                          int repeat) {
  Layers found{};
  for (int row = 0; row < repeat; ++row) {
    HF_NO_UNROLL
    for (int column = 0; column < repeat; ++column) {
      const T* term = first + row * strides[2] + column * strides[3];
      HF_UNROLL
      for (int i = 0; i < kGroupLayers; ++i) {
        found.sums[i] += gpu::load_if<1>(i < layers, term + i * strides[0])[0];
      }
    }
  }
  return found;
}

HF_DEVICE void add_to_table(Layers* table, int bucket, Layers terms) {
  const int lane = gpu::lane_index();
  const unsigned peers = __match_any_sync(gpu::kAllLanes, bucket);
  // Pointer jumping: each lane adds its next peer's sum, then links to that peer's next.
  int next = __ffs(static_cast<int>(peers & (~1U << lane))) - 1;
  while (gpu::warp_any(next >= 0)) {
    HF_UNROLL
    for (int i = 0; i < kGroupLayers; ++i) {
      const float theirs = __shfl_sync(gpu::kAllLanes, terms.sums[i], next);
      if (next >= 0) terms.sums[i] += theirs;
    }
    const int after = __shfl_sync(gpu::kAllLanes, next, next);
    if (next >= 0) next = after;
  }
  if (bucket != kNoBucket && __ffs(static_cast<int>(peers)) - 1 == lane) {
    Layers total = table[bucket];
    HF_UNROLL
    for (int i = 0; i < kGroupLayers; ++i) total.sums[i] += terms.sums[i];
    table[bucket] = total;
  }
  __syncwarp();
}

// A warp's 32 consecutive pairs. `advance` is a grid-stride step with no division.
struct Run {
  std::int64_t sequence;
  int row, column;

  HF_HOST_DEVICE static Run numbered(unsigned number, int size) {
    const unsigned runs = ceil_div(size, gpu::kWarpSize);
    return {number / runs / size, static_cast<int>(number / runs % size),
            static_cast<int>(number % runs * gpu::kWarpSize)};
  }

  HF_DEVICE void advance(const Run& step, int size) {
    column += step.column;
    const bool wraps_row = column >= size;
    if (wraps_row) column -= round_up(size, gpu::kWarpSize);
    row += step.row + (wraps_row ? 1 : 0);
    sequence += step.sequence + (row >= size ? 1 : 0);
    if (row >= size) row -= size;
  }
};

struct Plan {
  gpu::ExactSums sums;
  int blocks_per_group;
  Run step;
  bool loads_squares;
};

template <class Time, class T>
__global__ void __launch_bounds__(kMostWarps* gpu::kWarpSize, kBlocksPerMultiprocessor)
    sums_kernel(const __grid_constant__ BucketSums problem, const __grid_constant__ Buckets buckets,
                const __grid_constant__ Plan plan) {
  extern __shared__ Layers tables[];  // [warps, count], and then the edges.
  const int count = buckets.scale.last + 1;
  const auto warps = static_cast<int>(blockDim.x / gpu::kWarpSize);
  auto* edges = reinterpret_cast<float*>(tables + warps * count);
  copy_edges(edges, buckets);
  for (auto i = static_cast<int>(threadIdx.x); i < warps * count; i += blockDim.x) tables[i] = {};
  __syncthreads();
  ptx::pdl_wait_and_trigger();

  const EventPairs& pairs = problem.pairs;
  const auto& strides = problem.strides;
  const int first_layer = static_cast<int>(blockIdx.x) / plan.blocks_per_group * kGroupLayers;
  const int layers = min(problem.layers - first_layer, kGroupLayers);
  const int warp = gpu::warp_index();
  for (Run run = Run::numbered(blockIdx.x % plan.blocks_per_group * warps + warp, pairs.size);
       run.sequence < pairs.sequences; run.advance(plan.step, pairs.size)) {
    const int column = min(run.column + gpu::lane_index(), pairs.size - 1);
    const T* first = static_cast<const T*>(problem.terms) + first_layer * strides[0] +
                     run.sequence * strides[1] + run.row * pairs.repeat * strides[2] +
                     column * pairs.repeat * strides[3];
    const std::int64_t bucket = pairs.are_given ? pairs.given<Time>(run.sequence, run.row, column)
                                                : bucket_of<Time>(pairs, buckets.scale, edges,
                                                                  run.sequence, run.row, column);
    if (pairs.are_given && (bucket < 0 || bucket >= count)) [[unlikely]] {
      const std::int64_t element = (run.sequence * pairs.size + run.row) * pairs.size + column;
      pairs.errors.report(bad(Bad::bucket, element, bucket, count - 1));
    }
    const bool counts =
        run.column + gpu::lane_index() < pairs.size && bucket >= 0 && bucket < count;
    add_to_table(tables + warp * count, counts ? static_cast<int>(bucket) : kNoBucket,
                 plan.loads_squares ? load_square(first, strides, layers)
                                    : load_any(first, strides, layers, pairs.repeat));
  }

  __syncthreads();
  for (auto i = static_cast<int>(threadIdx.x); i < count * kGroupLayers; i += blockDim.x) {
    const int bucket = i / kGroupLayers;
    const int layer = i % kGroupLayers;
    float total = 0;
    for (int from = 0; from < warps; ++from) total += tables[from * count + bucket].sums[layer];
    if (layer >= layers || total == 0) continue;
    plan.sums.add(bucket * problem.bucket_stride + (first_layer + layer) * problem.layer_stride,
                  total);
  }
}

template <class T>
bool has_aligned_squares(const BucketSums& problem) {
  const auto& strides = problem.strides;
  return problem.pairs.repeat == 2 && strides[3] == 1 &&
         (strides[0] | strides[1] | strides[2]) % 2 == 0 &&
         reinterpret_cast<std::uintptr_t>(problem.terms) % (2 * sizeof(T)) == 0;
}

}  // namespace

void run(const BucketSums& problem, const Buckets& buckets, Call& call) {
  const EventPairs& pairs = problem.pairs;
  const int count = buckets.scale.last + 1;
  const int table_bytes = count * static_cast<int>(sizeof(Layers));
  const int warps = std::min(44 * 1024 / table_bytes, kMostWarps);
  const int groups = ceil_div(problem.layers, kGroupLayers);
  const std::int64_t runs = pairs.sequences * pairs.size * ceil_div(pairs.size, gpu::kWarpSize);
  const auto blocks_per_group = static_cast<int>(std::clamp<std::int64_t>(
      kBlocksPerMultiprocessor * gpu::multiprocessors(call.device()) / groups, 1,
      ceil_div(runs, warps)));
  const gpu::ExactSums sums = gpu::plan_exact_sums(count * problem.layers, call);
  call.enqueue_zeros({sums.bins}, sums.size(), DType::float64);
  const gpu::Launch launch{
      .blocks = blocks_per_group * groups,
      .threads = warps * gpu::kWarpSize,
      .shared_bytes = warps * table_bytes + count * static_cast<int>(sizeof(float))};
  with_time_type(pairs.dtype, [&]<class Time>() {
    gpu::with_device_type(problem.dtype, [&]<class T>() {
      const Plan plan{sums, blocks_per_group, Run::numbered(blocks_per_group * warps, pairs.size),
                      has_aligned_squares<T>(problem)};
      launch.enqueue(call, sums_kernel<Time, T>, problem, buckets, plan);
    });
  });
  gpu::write_exact_sums({sums, problem.sums, problem.sum_dtype}, {}, {}, call);
}

}  // namespace hyperfuse::hstu::sm80
