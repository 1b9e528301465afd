// The output norm: a block a token, a half-warp a group. The squares are added in the order of the
// one-pass kernel, which makes the bits the same.
#include "gpu/reduce.cuh"
#include "mhc/gpu/columns.cuh"
#include "mhc/gpu/split_k.hpp"
#include "mhc/sm80/pre.hpp"

namespace hyperfuse::mhc::sm80 {
namespace {

constexpr int kLanes = gpu::kWarpSize / 2;
constexpr int kGroupsAtOnce = 16;

template <class T, int kCount>
__global__ void __launch_bounds__(kGroupsAtOnce* kLanes)
    normalise_kernel(const __grid_constant__ PreParams pre, const SplitK split_k) {
  __shared__ float group_squares[kGroupsAtOnce];
  const int half_warp = static_cast<int>(threadIdx.x / kLanes);
  const int half_warps = static_cast<int>(blockDim.x / kLanes);
  T* y = pre.y.as<T>() + blockIdx.x * pre.width;
  // Calls body(column, y there) for this lane's vectors of a group.
  const auto for_vectors = [&](int group, auto body) {
    constexpr int kRounds = kMaxGroupColumns / (kLanes * kCount);
    constexpr int kBatch = 4;
    const std::int64_t begin = split_k.first_column(group) + threadIdx.x % kLanes * kCount;
    const std::int64_t end = min(split_k.first_column(group + 1), pre.width);
    HF_NO_UNROLL
    for (int round = 0; round < kRounds; round += kBatch) {
      const auto column = [&](int i) { return begin + (round + i) * kLanes * kCount; };
      gpu::Vector<T, kCount> batch[kBatch];
      HF_UNROLL
      for (int i = 0; i < kBatch; ++i)
        batch[i] = gpu::load_if<kCount>(column(i) < end, y + column(i));
      HF_UNROLL
      for (int i = 0; i < kBatch; ++i) {
        if (column(i) < end) body(column(i), batch[i]);
      }
    }
  };
  const std::int64_t weight_bytes =
      pre.width * (pre.norm_weight_is_narrow ? sizeof(T) : sizeof(float));
  for (std::int64_t at = threadIdx.x * 64; blockIdx.x == 0 && at < weight_bytes;
       at += blockDim.x * 64) {
    ptx::prefetch_l2(pre.norm_weight.as<std::byte>() + at);
  }
  ptx::pdl_wait_and_trigger();

  float total = 0;
  for (int first = 0; first < split_k.groups; first += half_warps) {
    float squares = 0;
    for_vectors(first + half_warp, [&](std::int64_t /*column*/, const auto& values) {
      gpu::add_products(squares, values, values);
    });
    squares = gpu::warp_reduce_sum<kLanes>(squares);
    __syncthreads();
    if (threadIdx.x % kLanes == 0) group_squares[half_warp] = squares;
    __syncthreads();
    for (int i = 0; i < half_warps; ++i) total += group_squares[i];
  }

  const float factor = inverse_rms(total, pre.width, pre.out_norm_eps);
  for (int group = half_warp; group < split_k.groups; group += half_warps) {
    for_vectors(group, [&](std::int64_t column, const auto& values) {
      float weights[kCount];
      load_norm_weights<T>(pre, column, weights);
      gpu::store(y + column, normalised_vector(values, factor, weights));
    });
  }
}

}  // namespace

void normalise_y(const PreParams& pre, Call& call) {
  const SplitK split_k(pre.width);
  const int half_warps = std::min(round_up(split_k.groups, 2), kGroupsAtOnce);
  gpu::with_vector_type(pre.dtype, pre.width, [&]<class T, int kCount>() {
    gpu::Launch{.blocks = pre.tokens, .threads = half_warps * kLanes}.enqueue(
        call, normalise_kernel<T, kCount>, pre, split_k);
  });
}

}  // namespace hyperfuse::mhc::sm80
