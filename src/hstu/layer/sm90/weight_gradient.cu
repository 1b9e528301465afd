// The gradients of a product's weight and bias from one read of the result's gradient. A block has
// one tile of the weight and one split of the rows, and `sum_parts` adds the splits in order.
#include "gpu/accumulator.cuh"
#include "gpu/rows.cuh"
#include "gpu/sm90/gemm_mainloop.cuh"
#include "gpu/sum_parts.hpp"
#include "hstu/layer/params.hpp"

namespace hyperfuse::hstu::sm90 {
namespace {

using namespace gpu::sm90;
using gpu::GemmTile, gpu::kRun;

constexpr int kGroupWarps = kWarpgroupThreads / gpu::kWarpSize;
constexpr int kRowLanes = kWarpgroupRows / kRun;

template <class T>
using Mainloop = GemmMainloop<T, true, true>;

struct Partials {
  float* weight;  // [splits, width, depth]
  float* bias;    // [splits, tiles across, kGroupWarps, width]
};

// A thread adds up one run of every sixteenth row.
template <class T>
HF_DEVICE void add_rows(float (&sums)[kRun], typename Mainloop<T>::Box& rows) {
  const auto thread = static_cast<int>(threadIdx.x % kWarpgroupThreads);
  HF_UNROLL
  for (int row = 0; row < GemmTile::kK; row += kWarpgroupThreads / kRowLanes) {
    const auto run = gpu::load<kRun>(
        static_cast<const T*>(rows.unit(row + thread / kRowLanes, thread % kRowLanes)));
    HF_UNROLL
    for (int i = 0; i < kRun; ++i) sums[i] += run[i];
  }
}

// `left` counts the columns from `target` on.
HF_DEVICE void store_warp_sums(float (&sums)[kRun], float* target, int left) {
  HF_UNROLL
  for (int i = 0; i < kRun; ++i) {
    HF_UNROLL
    for (int distance = kRowLanes; distance < gpu::kWarpSize; distance *= 2)
      sums[i] += __shfl_xor_sync(gpu::kAllLanes, sums[i], distance);
  }
  const int column = gpu::lane_index() * kRun;
  gpu::store_run<true>(target + column, min(left, kWarpgroupRows) - column, sums);
}

template <class T>
__global__ void __launch_bounds__(kThreads, 1)
    weight_gradient_kernel(const __grid_constant__ GemmOperands operands,
                           const __grid_constant__ WeightGradientParams params,
                           const Partials partials) {
  extern __shared__ __align__(1024) std::byte memory[];
  auto& mainloop = *reinterpret_cast<Mainloop<T>*>(memory);
  const int across = ceil_div(params.depth, GemmTile::kN);
  const int tile = ptx::cluster_index() / params.splits;
  const int split = ptx::cluster_index() % params.splits;
  const int m = (tile / across * GemmTile::kCluster + ptx::rank_in_cluster()) * GemmTile::kM;
  const int n = tile % across * GemmTile::kN;
  // The splits take the steps in turn, so each has at least one.
  const int steps = ceil_div(ceil_div(params.rows, GemmTile::kK) - split, params.splits);
  const auto producer = [&] {
    HF_NO_UNROLL
    for (int step = 0; step < steps; ++step)
      mainloop.load(step, operands, m, n, (step * params.splits + split) * GemmTile::kK);
  };
  mainloop.run(producer, [&](int warp) {
    const int warpgroup = warp / kGroupWarps;
    float sums[GemmTile::kN / 2] = {};
    ptx::fence_operand(sums);
    float of_bias[kRun] = {};
    // The blocks that load the same gradients take turns at adding them up.
    int next_turn = tile % across;
    HF_NO_UNROLL
    for (int step = 0; step < steps; ++step) {
      mainloop.multiply(step, sums, warpgroup, step == 0);
      if (step != next_turn) continue;
      add_rows<T>(of_bias, mainloop.a(step, warpgroup));
      next_turn += across;
    }
    mainloop.finish(steps - 1, sums);

    const int first = m + warpgroup * kWarpgroupRows;
    const std::int64_t part = (split * across + tile % across) * kGroupWarps + warp % kGroupWarps;
    store_warp_sums(of_bias, partials.bias + part * params.width + first, params.width - first);
    HF_UNROLL
    for (int i = 0; i < GemmTile::kN / 2; i += 2) {
      const int row = m + warp * gpu::kWarpRows + gpu::first_lane_row() + 8 * gpu::half_of(i);
      const int column = n + gpu::first_lane_column() + gpu::column_of(i);
      const std::int64_t at = (std::int64_t{split} * params.width + row) * params.depth + column;
      gpu::store_if(row < params.width && column < params.depth, partials.weight + at,
                    gpu::Vector<float, 2>::rounded({sums[i], sums[i + 1]}));
    }
  });
}

}  // namespace

void run(const WeightGradientParams& params, Call& call) {
  const std::int64_t count = std::int64_t{params.width} * params.depth;
  const int bias_parts = params.splits * ceil_div(params.depth, GemmTile::kN) * kGroupWarps;
  const Partials partials{call.scratch<float>(params.splits * count),
                          call.scratch<float>(std::int64_t{bias_parts} * params.width)};
  gpu::with_16_bit_type(params.dtype, [&]<class T>() {
    call.enqueue([params, partials](void* stream) {
      const GemmOperands operands{
          gpu::make_matrix_map(params.grad, params.rows, params.width, GemmTile::kK),
          gpu::make_matrix_map(params.x, params.rows, params.depth, GemmTile::kK)};
      const std::int64_t clusters = GemmTile::count(params.width, params.depth) * params.splits;
      gpu::Launch{.blocks = clusters * GemmTile::kCluster,
                  .threads = kThreads,
                  .shared_bytes = sizeof(Mainloop<T>),
                  .cluster_blocks = GemmTile::kCluster}
          .now(stream, weight_gradient_kernel<T>, operands, params, partials);
    });
  });
  gpu::sum_parts_in_order({partials.weight, 1, params.splits, count}, params.grad_weight,
                          params.dtype, call);
  gpu::sum_parts({partials.bias, 1, bias_parts, params.width}, {params.grad_bias, 0, params.width},
                 {}, call, params.dtype);
}

}  // namespace hyperfuse::hstu::sm90
