// The backward's first pass: grad_gate[i] = grad_y . x[i], a block a token. With an output norm,
// the block goes over its token twice, since the norm's backward needs two sums over all of y.
#include <algorithm>

#include "gpu/reduce.cuh"
#include "gpu/sum_parts.hpp"
#include "mhc/formulas/backward.hpp"
#include "mhc/gpu/columns.cuh"
#include "mhc/sm80/pre.hpp"

namespace hyperfuse::mhc::cuda {
namespace {

constexpr int kThreads = 128;

struct Params {
  StepBackward backward;
  Mix previous;
  float* grad_gate;
  Out plain_grad_y;
  float* norm_parts;  // [blocks, d]
};

template <int N, class T, int kCount, bool kPost>
class Token {
  using Vector = gpu::Vector<T, kCount>;

 public:
  HF_DEVICE Token(const Params& params, std::int64_t token) : params_(params), token_(token) {}

  HF_DEVICE void plain(float (&dots)[N]) const {
    for_vectors([&](std::int64_t /*column*/, const auto& x, const Vector& grad) {
      add_dots(dots, x, grad);
    });
  }

  HF_DEVICE void through_norm(float (&dots)[N]) const {
    __shared__ gpu::BlockSums<2, kThreads> norm_sums;
    const Step& step = params_.backward.step;
    const Logits<float, float> logits(
        step, step.streams,
        params_.backward.saved.as<float>() + token_ * sums_stride(step.streams));
    float gate[N];
    HF_UNROLL
    for (int i = 0; i < N; ++i) gate[i] = i < step.streams ? logits.gate(token_, i) : 0;

    float sums[2] = {};
    for_vectors([&](std::int64_t column, const auto& x, const Vector& grad) {
      const Vector y = x.collapse(gate);
      float weights[kCount];
      load_norm_weights<T>(step, column, weights);
      HF_UNROLL
      for (int i = 0; i < kCount; ++i) weights[i] *= grad[i];
      gpu::add_products(sums[0], y, y);
      gpu::add_products(sums[1], y, weights);
    });
    norm_sums.add(sums);

    const NormBackward norm(step, norm_sums.total(0), norm_sums.total(1));
    for_vectors([&](std::int64_t column, const auto& x, const Vector& grad) {
      const Vector y = x.collapse(gate);
      float values[kCount];
      load_norm_weights<T>(step, column, values);
      // Only this thread touches these, whichever token it is at.
      auto& part = reinterpret_cast<gpu::Vector<float, kCount>&>(
          params_.norm_parts[blockIdx.x * step.width + column]);
      const auto before = token_ == std::int64_t{blockIdx.x} ? gpu::Vector<float, kCount>{} : part;
      float after[kCount];
      HF_UNROLL
      for (int i = 0; i < kCount; ++i) {
        after[i] = before[i] + norm.grad_weight(y[i], grad[i]);
        values[i] = norm.grad_y(y[i], values[i], grad[i]);
      }
      part = gpu::Vector<float, kCount>::rounded(after);
      gpu::store(params_.plain_grad_y.as<T>() + token_ * step.width + column,
                 Vector::rounded(values));
      add_dots(dots, x, values);
    });
  }

 private:
  // Calls body(column, the streams there, grad_y there) for this thread's vectors.
  template <class Body>
  HF_DEVICE void for_vectors(Body body) const {
    const Step& step = params_.backward.step;
    const auto loop = [&](auto streams_at) {
      HF_NO_UNROLL
      for (std::int64_t column = threadIdx.x * kCount; column < step.width;
           column += blockDim.x * kCount) {
        const Vector grad =
            gpu::load<kCount>(params_.backward.grad_y.as<T>() + token_ * step.width + column);
        body(column, streams_at(column), grad);
      }
    };
    if constexpr (kPost) {
      const MixWeights<N> weights(params_.previous, token_);
      loop([&](std::int64_t column) {
        return mixed_streams<T, kCount>(params_.previous, weights, token_, column);
      });
    } else {
      const T* x = step.x.as<T>() + token_ * step.streams * step.width;
      loop([&](std::int64_t column) {
        return StreamVectors<N, T, kCount>(x + column, step.width, step.streams);
      });
    }
  }

  template <class Values>
  static HF_DEVICE void add_dots(float (&dots)[N], const StreamVectors<N, T, kCount>& x,
                                 const Values& grad) {
    HF_UNROLL
    for (int i = 0; i < N; ++i) gpu::add_products(dots[i], x.streams[i], grad);
  }

  const Params& params_;
  std::int64_t token_;
};

template <int N, class T, int kCount, bool kPost, bool kNorm>
__global__ void __launch_bounds__(kThreads, 1)
    grad_gate_kernel(const __grid_constant__ Params params) {
  __shared__ gpu::BlockSums<N, kThreads> sums;
  const Step& step = params.backward.step;
  const int thread = static_cast<int>(threadIdx.x);
  gpu::await_previous_kernel();
  for (std::int64_t token = blockIdx.x; token < step.tokens; token += gridDim.x) {
    const Token<N, T, kCount, kPost> work(params, token);
    float dots[N] = {};
    if constexpr (kNorm) {
      work.through_norm(dots);
    } else {
      work.plain(dots);
    }
    sums.add(dots);
    if (thread < step.streams) params.grad_gate[token * step.streams + thread] = sums.total(thread);
  }
}

template <int N, class T, int kCount, bool kPost>
void enqueue(const Params& params, std::int64_t blocks, Call& call) {
  const Step& step = params.backward.step;
  gpu::Launch{.blocks = blocks, .threads = gpu::threads_for(step.width / kCount, kThreads)}.enqueue(
      call,
      step.norm_weight ? grad_gate_kernel<N, T, kCount, kPost, true>
                       : grad_gate_kernel<N, T, kCount, kPost, false>,
      params);
}

}  // namespace

GateGradients gate_gradients(const StepBackward& backward, const Mix* previous, Call& call) {
  const Step& step = backward.step;
  // With a norm each block has its own row of the weight's gradient, so there are few.
  const std::int64_t blocks = std::min<std::int64_t>(
      step.tokens, step.norm_weight ? 4 * gpu::multiprocessors(call.device()) : INT32_MAX);
  const gpu::PartialSums norm_parts(backward.grad_norm_weight, 1, blocks, step.width, call);
  const Params params{
      .backward = backward,
      .previous = previous == nullptr ? Mix{} : *previous,
      .grad_gate = call.scratch<float>(step.tokens * step.streams),
      .plain_grad_y = call.scratch(step.norm_weight ? step.tokens * step.width : 0, step.dtype),
      .norm_parts = norm_parts.values()};
  if (previous != nullptr) {
    enqueue<4, gpu::bf16, 8, true>(params, blocks, call);
  } else {
    gpu::with_vector_type(step.dtype, step.width, [&]<class T, int kCount>() {
      with_stream_room(step.streams,
                       [&]<int N>() { enqueue<N, T, kCount, false>(params, blocks, call); });
    });
  }
  norm_parts.sum(call);
  return {params.grad_gate, step.norm_weight ? params.plain_grad_y.in() : backward.grad_y};
}

}  // namespace hyperfuse::mhc::cuda
