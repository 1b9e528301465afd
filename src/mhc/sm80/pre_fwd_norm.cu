// The output norm: a block a token, a half-warp a group. The squares are added in the order of the
// one-pass kernel, which makes the bits the same.
#include "gpu/reduce.cuh"
#include "mhc/gpu/columns.cuh"
#include "mhc/gpu/split_k.hpp"
#include "mhc/sm80/pre.hpp"

namespace hyperfuse::mhc::cuda {
namespace {

constexpr int kLanes = gpu::kWarpSize / 2;
constexpr int kGroupsAtOnce = 16;

template <class T, int kCount>
__global__ void __launch_bounds__(kGroupsAtOnce* kLanes)
    normalise_kernel(const __grid_constant__ Step step, const Slicing slicing) {
  __shared__ float group_squares[kGroupsAtOnce];
  const int slot = static_cast<int>(threadIdx.x / kLanes);
  const int slots = static_cast<int>(blockDim.x / kLanes);
  T* y = step.y.as<T>() + blockIdx.x * step.width;
  // Calls body(column, y there) for this lane's vectors of a group.
  const auto for_vectors = [&](int group, auto body) {
    constexpr int kRounds = kMaxGroupColumns / (kLanes * kCount);
    constexpr int kBatch = 4;
    const std::int64_t begin = slicing.first_column(group) + threadIdx.x % kLanes * kCount;
    const std::int64_t end = min(slicing.first_column(group + 1), step.width);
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
      step.width * (step.norm_weight_is_narrow ? sizeof(T) : sizeof(float));
  for (std::int64_t at = threadIdx.x * 64; blockIdx.x == 0 && at < weight_bytes;
       at += blockDim.x * 64) {
    gpu::prefetch(step.norm_weight.as<std::byte>() + at);
  }
  gpu::await_previous_kernel();

  float total = 0;
  for (int first = 0; first < slicing.groups; first += slots) {
    float squares = 0;
    for_vectors(first + slot, [&](std::int64_t /*column*/, const auto& values) {
      gpu::add_products(squares, values, values);
    });
    squares = gpu::lanes_sum<kLanes>(squares);
    __syncthreads();
    if (threadIdx.x % kLanes == 0) group_squares[slot] = squares;
    __syncthreads();
    for (int i = 0; i < slots; ++i) total += group_squares[i];
  }

  const float factor = inverse_rms(total, step.width, step.out_norm_eps);
  for (int group = slot; group < slicing.groups; group += slots) {
    for_vectors(group, [&](std::int64_t column, const auto& values) {
      float weights[kCount];
      load_norm_weights<T>(step, column, weights);
      gpu::store(y + column, normalised_vector(values, factor, weights));
    });
  }
}

}  // namespace

void normalise_y(const Step& step, Call& call) {
  const Slicing slicing(step.width);
  const int slots = std::min(round_up(slicing.groups, 2), kGroupsAtOnce);
  gpu::with_vector_type(step.dtype, step.width, [&]<class T, int kCount>() {
    gpu::Launch{.blocks = step.tokens, .threads = slots * kLanes}.enqueue(
        call, normalise_kernel<T, kCount>, step, slicing);
  });
}

}  // namespace hyperfuse::mhc::cuda
