// `collapse`, `distribute`, `broadcast` and their gradients. Each thread has one vector of a
// token's row, and loops over the streams four at a time.
#include "gpu/reduce.cuh"
#include "gpu/sum_parts.hpp"
#include "gpu/vector.cuh"
#include "mhc/broadcast/params.hpp"

namespace hyperfuse::mhc::sm80 {
namespace {

constexpr int kThreads = 256;
constexpr int kBatch = 4;

// `dot_parts` is [tokens, blocks_per_token, count].
template <class Row, class Streams, int kCount>
__global__ void __launch_bounds__(kThreads)
    broadcast_kernel(const __grid_constant__ BroadcastParams params, unsigned blocks_per_token,
                     float* dot_parts) {
  __shared__ gpu::BlockSums<kBatch, kThreads> dot_sums;
  const std::int64_t token = blockIdx.x / blocks_per_token;
  const std::int64_t column =
      (std::int64_t{blockIdx.x % blocks_per_token} * blockDim.x + threadIdx.x) * kCount;
  const bool in_row = column < params.width;
  const float* token_weights =
      params.weights.as<float>() + (params.shared_weights ? 0 : token * params.count);
  ptx::pdl_wait_and_trigger();

  const auto row = gpu::load_if<kCount>(in_row && params.row,
                                        params.row.as<Row>() + token * params.width + column);
  float sum[kCount] = {};
  HF_NO_UNROLL
  for (std::int64_t first = 0; first < params.count; first += kBatch) {
    const std::int64_t at = (token * params.count + first) * params.width + column;
    const int rows = static_cast<int>(min(params.count - first, std::int64_t{kBatch}));
    float weights[kBatch];
    gpu::Vector<Streams, kCount> streams[kBatch];
    HF_UNROLL
    for (int j = 0; j < kBatch; ++j) {
      weights[j] = j < rows ? token_weights[first + j] : 0;
      streams[j] = gpu::load_if<kCount>(j < rows && in_row && params.streams,
                                        params.streams.as<Streams>() + at + j * params.width);
    }

    if (params.copies) {
      HF_UNROLL
      for (int j = 0; j < kBatch; ++j) {
        float copy[kCount];
        HF_UNROLL
        for (int c = 0; c < kCount; ++c) copy[c] = weights[j] * row[c];
        gpu::store_if(j < rows && in_row, params.copies.as<Streams>() + at + j * params.width,
                      gpu::Vector<Streams, kCount>::rounded(copy));
      }
    }
    if (params.sum) {
      HF_UNROLL
      for (int i = 0; i < kBatch * kCount; ++i) {
        sum[i % kCount] =
            fmaf(weights[i / kCount], streams[i / kCount][i % kCount], sum[i % kCount]);
      }
    }
    if (params.dots) {
      float dots[kBatch] = {};
      HF_UNROLL
      for (int j = 0; j < kBatch; ++j) gpu::add_products(dots[j], streams[j], row);
      dot_sums.add(dots);
      const int j = static_cast<int>(threadIdx.x);
      if (j < rows) dot_parts[blockIdx.x * params.count + first + j] = dot_sums.total(j);
    }
  }
  gpu::store_if(in_row && params.sum, params.sum.as<Row>() + token * params.width + column,
                gpu::Vector<Row, kCount>::rounded(sum));
}

template <class Row, class Streams, int kCount>
void enqueue(const BroadcastParams& params, Call& call) {
  const int threads = gpu::threads_for(params.width / kCount, kThreads);
  const std::int64_t blocks_per_token = ceil_div(params.width / kCount, threads);
  const std::int64_t sets = params.shared_weights ? 1 : params.tokens;
  const gpu::PartialSums dots(params.dots, sets, params.tokens * blocks_per_token / sets,
                              params.count, call);
  gpu::Launch{.blocks = params.tokens * blocks_per_token, .threads = threads}.enqueue(
      call, broadcast_kernel<Row, Streams, kCount>, params, blocks_per_token, dots.values());
  dots.sum(call);
}

}  // namespace

void run(const BroadcastParams& params, Call& call) {
  gpu::with_vector_type(params.streams_dtype, params.width, [&]<class Streams, int kCount>() {
    if constexpr (std::is_same_v<Streams, float>) {
      gpu::with_device_type(params.row_dtype, [&]<class Row>() {
        // Longer vectors halve the shuffles and barriers per byte for `dots`.
        if (kCount == 4 && !params.copies && params.width % 8 == 0)
          return enqueue<Row, float, 8>(params, call);
        enqueue<Row, float, kCount>(params, call);
      });
    } else {
      enqueue<Streams, Streams, kCount>(params, call);
    }
  });
}

}  // namespace hyperfuse::mhc::sm80
