// The portable forward, in fp32 arithmetic: any type, head size and alignment. A block takes a tile
// of queries of one head, 8 lanes a query, and lane l of those the columns l, l + 8, ...
#include "core/math.hpp"
#include "gpu/launch.cuh"
#include "gpu/vector.cuh"
#include "hstu/backends.hpp"
#include "hstu/schedule.hpp"

namespace hyperfuse::hstu::cuda {
namespace {

constexpr int kQueriesPerTile = 32;
constexpr int kLanesPerQuery = 8;
constexpr int kThreads = kQueriesPerTile * kLanesPerQuery;
constexpr int kKeysPerTile = 16;

// Zeros past `rows` and `width`.
template <class T, int kSize>
HF_DEVICE void load_tile(float (&tile)[kKeysPerTile][kSize], const HeadRows& source, int first_row,
                         int rows, int head, int width) {
  for (int i = static_cast<int>(threadIdx.x); i < kKeysPerTile * kSize; i += kThreads) {
    const int row = i / kSize;
    const int column = i % kSize;
    const bool exists = row < rows && column < width;
    tile[row][column] =
        exists ? static_cast<float>(source.at<T>(first_row + row, head)[column]) : 0;
  }
}

template <class T, int kSize>
__global__ void __launch_bounds__(kThreads)
    forward_kernel(const Attention problem, const Schedule schedule) {
  constexpr int kColumns = kSize / kLanesPerQuery;
  __shared__ float k[kKeysPerTile][kSize];
  __shared__ float v[kKeysPerTile][kSize];
  gpu::await_previous_kernel();

  const int item = static_cast<int>(blockIdx.x);
  if (item / problem.heads >= schedule.state->tiles) return;
  const QueryTile tile = schedule.tiles[item / problem.heads];
  const int head = item % problem.heads;
  const int query = tile.first_query + static_cast<int>(threadIdx.x / kLanesPerQuery);
  const int lane = static_cast<int>(threadIdx.x % kLanesPerQuery);
  const auto alpha = static_cast<float>(problem.alpha);

  float q[kColumns];
  HF_UNROLL
  for (int i = 0; i < kColumns; ++i) {
    const int column = i * kLanesPerQuery + lane;
    const bool exists = query < tile.length && column < problem.qk_size;
    q[i] = exists ? static_cast<float>(problem.q.at<T>(tile.first_row + query, head)[column]) : 0;
  }

  float sum[kColumns] = {};
  const Range keys = problem.visibility.visible_key_range(
      {tile.first_query, tile.first_query + kQueriesPerTile}, tile.length);
  for (int first_key = keys.begin; first_key < keys.end; first_key += kKeysPerTile) {
    const int count = min(keys.end - first_key, kKeysPerTile);
    __syncthreads();
    load_tile<T>(k, problem.k, tile.first_row + first_key, count, head, problem.qk_size);
    load_tile<T>(v, problem.v, tile.first_row + first_key, count, head, problem.v_size);
    __syncthreads();
    for (int key = 0; key < count; ++key) {
      float dot = 0;
      HF_UNROLL
      for (int i = 0; i < kColumns; ++i) dot = fmaf(q[i], k[key][i * kLanesPerQuery + lane], dot);
      HF_UNROLL
      for (int distance = 1; distance < kLanesPerQuery; distance *= 2) {
        dot += __shfl_xor_sync(gpu::kAllLanes, dot, distance);
      }
      if (!problem.visibility(query, first_key + key)) continue;
      const float weight = math::silu(alpha * dot);
      HF_UNROLL
      for (int i = 0; i < kColumns; ++i) {
        sum[i] = fmaf(weight, v[key][i * kLanesPerQuery + lane], sum[i]);
      }
    }
  }

  if (query >= tile.length) return;
  const auto scale = static_cast<float>(problem.scale);
  T* out = problem.out_at<T>(tile.first_row + query, head);
  HF_UNROLL
  for (int i = 0; i < kColumns; ++i) {
    const int column = i * kLanesPerQuery + lane;
    if (column < problem.v_size) out[column] = static_cast<T>(scale * sum[i]);
  }
}

}  // namespace

void run(const Attention& problem, Call& call) {
  const Schedule schedule = plan_schedule(problem, kQueriesPerTile, call);
  const gpu::Launch launch{.blocks = std::int64_t{schedule.capacity} * problem.heads,
                           .threads = kThreads};
  gpu::with_device_type(problem.dtype, [&]<class T>() {
    with_padded_size(problem, [&]<int kSize>() {
      launch.enqueue(call, forward_kernel<T, kSize>, problem, schedule);
    });
  });
}

}  // namespace hyperfuse::hstu::cuda
