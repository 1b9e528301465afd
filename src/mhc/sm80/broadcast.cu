// `collapse`, `distribute`, `broadcast` and their gradients: a thread for each vector of a token's
// one row, which goes through the many rows four at a time.
#include "gpu/reduce.cuh"
#include "gpu/sum_parts.hpp"
#include "gpu/vector.cuh"
#include "mhc/backends.hpp"

namespace hyperfuse::mhc::cuda {
namespace {

constexpr int kThreads = 256;
constexpr int kBatch = 4;

// `dot_parts` is [tokens, spans, count].
template <class One, class Many, int kCount>
__global__ void __launch_bounds__(kThreads)
    fan_kernel(const __grid_constant__ Fan fan, unsigned spans, float* dot_parts) {
  __shared__ gpu::BlockSums<kBatch, kThreads> dot_sums;
  const std::int64_t token = blockIdx.x / spans;
  const std::int64_t column =
      (std::int64_t{blockIdx.x % spans} * blockDim.x + threadIdx.x) * kCount;
  const bool in_row = column < fan.width;
  const float* token_weights =
      fan.weights.as<float>() + (fan.shared_weights ? 0 : token * fan.count);
  gpu::await_previous_kernel();

  const auto one =
      gpu::load_if<kCount>(in_row && fan.one, fan.one.as<One>() + token * fan.width + column);
  float sum[kCount] = {};
  HF_NO_UNROLL
  for (std::int64_t first = 0; first < fan.count; first += kBatch) {
    const std::int64_t at = (token * fan.count + first) * fan.width + column;
    const int rows = static_cast<int>(min(fan.count - first, std::int64_t{kBatch}));
    float weights[kBatch];
    gpu::Vector<Many, kCount> many[kBatch];
    HF_UNROLL
    for (int j = 0; j < kBatch; ++j) {
      weights[j] = j < rows ? token_weights[first + j] : 0;
      many[j] = gpu::load_if<kCount>(j < rows && in_row && fan.many,
                                     fan.many.as<Many>() + at + j * fan.width);
    }

    if (fan.copies) {
      HF_UNROLL
      for (int j = 0; j < kBatch; ++j) {
        float copy[kCount];
        HF_UNROLL
        for (int c = 0; c < kCount; ++c) copy[c] = weights[j] * one[c];
        gpu::store_if(j < rows && in_row, fan.copies.as<Many>() + at + j * fan.width,
                      gpu::Vector<Many, kCount>::rounded(copy));
      }
    }
    if (fan.sum) {
      HF_UNROLL
      for (int i = 0; i < kBatch * kCount; ++i) {
        sum[i % kCount] = fmaf(weights[i / kCount], many[i / kCount][i % kCount], sum[i % kCount]);
      }
    }
    if (fan.dots) {
      float dots[kBatch] = {};
      HF_UNROLL
      for (int j = 0; j < kBatch; ++j) gpu::add_products(dots[j], many[j], one);
      dot_sums.add(dots);
      const int j = static_cast<int>(threadIdx.x);
      if (j < rows) dot_parts[blockIdx.x * fan.count + first + j] = dot_sums.total(j);
    }
  }
  gpu::store_if(in_row && fan.sum, fan.sum.as<One>() + token * fan.width + column,
                gpu::Vector<One, kCount>::rounded(sum));
}

template <class One, class Many, int kCount>
void enqueue(const Fan& fan, Call& call) {
  const int threads = gpu::threads_for(fan.width / kCount, kThreads);
  const std::int64_t spans = ceil_div(fan.width / kCount, threads);
  const std::int64_t sets = fan.shared_weights ? 1 : fan.tokens;
  const gpu::PartialSums dots(fan.dots, sets, fan.tokens * spans / sets, fan.count, call);
  gpu::Launch{.blocks = fan.tokens * spans, .threads = threads}.enqueue(
      call, fan_kernel<One, Many, kCount>, fan, spans, dots.values());
  dots.sum(call);
}

}  // namespace

void run(const Fan& fan, Call& call) {
  gpu::with_vector_type(fan.many_dtype, fan.width, [&]<class Many, int kCount>() {
    if constexpr (std::is_same_v<Many, float>) {
      gpu::with_device_type(fan.one_dtype, [&]<class One>() {
        // Twice the bytes for each of the dots' shuffles and barriers.
        if (kCount == 4 && !fan.copies && fan.width % 8 == 0)
          return enqueue<One, float, 8>(fan, call);
        enqueue<One, float, kCount>(fan, call);
      });
    } else {
      enqueue<Many, Many, kCount>(fan, call);
    }
  });
}

}  // namespace hyperfuse::mhc::cuda
