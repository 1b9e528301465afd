// The backward's first pass: grad_gate[i] = grad_y . x[i], a block a token. With an output norm,
// the block goes over its token twice, since the norm's backward needs two sums over all of y.
#include <algorithm>

#include "gpu/reduce.cuh"
#include "mhc/pre/formulas/backward.hpp"
#include "mhc/pre/gpu/out_norm.cuh"
#include "mhc/pre/sm80/pre.hpp"

namespace hyperfuse::mhc::sm80 {
namespace {

constexpr int kThreads = 128;

struct Params {
  PreBackwardParams backward;
  PostParams previous;
  float* grad_gate;
  OutputPtr plain_grad_y;
  float* norm_parts;  // [blocks, d]
};

template <int N, class T, int kCount, bool kPost>
class Token {
  using Vector = gpu::Vector<T, kCount>;

 public:
  HF_DEVICE Token(const Params& params, std::int64_t token) : params_(params), token_(token) {}

  // `post` is linear, so it is applied later to the dot products, and not to every column. Entry N
  // is h's.
  HF_DEVICE void plain(float (&dots)[N + 1]) const {
    const PreParams& pre = params_.backward.forward;
    const std::int64_t row = token_ * pre.width;
    const T* x = (kPost ? params_.previous.x : pre.x).template as<T>() + row * pre.streams;
    HF_NO_UNROLL
    for (std::int64_t column = threadIdx.x * kCount; column < pre.width;
         column += blockDim.x * kCount) {
      const Vector grad = gpu::load<kCount>(params_.backward.grad_y.as<T>() + row + column);
      const Vector h = gpu::load_if<kCount>(kPost, params_.previous.h.as<T>() + row + column);
      add_dots(dots, {x + column, pre.width, pre.streams}, grad);
      if (kPost) gpu::add_products(dots[N], h, grad);
    }
  }

  HF_DEVICE float mixed_dot(const auto& sums, int j) const {
    const PostParams& previous = params_.previous;
    float dot = previous.post.as<float>()[token_ * previous.streams + j] * sums.total(N);
    HF_UNROLL
    for (int i = 0; i < N; ++i) {
      if (i < previous.streams)
        dot = fmaf(previous.comb_at<float>(token_, i, j), sums.total(i), dot);
    }
    return dot;
  }

  HF_DEVICE void through_norm(float (&dots)[N + 1]) const {
    __shared__ gpu::BlockSums<2, kThreads> norm_sums;
    const PreParams& pre = params_.backward.forward;
    const Logits<float, float> logits(
        pre, pre.streams, params_.backward.saved.as<float>() + token_ * sums_stride(pre.streams));
    float gate[N];
    HF_UNROLL
    for (int i = 0; i < N; ++i) gate[i] = i < pre.streams ? logits.gate(token_, i) : 0;

    float sums[2] = {};
    for_vectors([&](std::int64_t column, const auto& x, const Vector& grad) {
      const Vector y = x.collapse(gate);
      float weights[kCount];
      load_norm_weights<T>(pre, column, weights);
      HF_UNROLL
      for (int i = 0; i < kCount; ++i) weights[i] *= grad[i];
      gpu::add_products(sums[0], y, y);
      gpu::add_products(sums[1], y, weights);
    });
    norm_sums.add(sums);

    const NormBackward norm(pre, norm_sums.total(0), norm_sums.total(1));
    for_vectors([&](std::int64_t column, const auto& x, const Vector& grad) {
      const Vector y = x.collapse(gate);
      float values[kCount];
      load_norm_weights<T>(pre, column, values);
      // Private to this thread, across all its tokens.
      auto& part = reinterpret_cast<gpu::Vector<float, kCount>&>(
          params_.norm_parts[blockIdx.x * pre.width + column]);
      const auto before = token_ == std::int64_t{blockIdx.x} ? gpu::Vector<float, kCount>{} : part;
      float after[kCount];
      HF_UNROLL
      for (int i = 0; i < kCount; ++i) {
        after[i] = before[i] + norm.grad_weight(y[i], grad[i]);
        values[i] = norm.grad_y(y[i], values[i], grad[i]);
      }
      part = gpu::Vector<float, kCount>::rounded(after);
      gpu::store(params_.plain_grad_y.as<T>() + token_ * pre.width + column,
                 Vector::rounded(values));
      add_dots(dots, x, values);
    });
  }

 private:
  // Calls body(column, the streams there, grad_y there) for this thread's vectors.
  template <class Body>
  HF_DEVICE void for_vectors(Body body) const {
    const PreParams& pre = params_.backward.forward;
    const auto loop = [&](auto streams_at) {
      HF_NO_UNROLL
      for (std::int64_t column = threadIdx.x * kCount; column < pre.width;
           column += blockDim.x * kCount) {
        const Vector grad =
            gpu::load<kCount>(params_.backward.grad_y.as<T>() + token_ * pre.width + column);
        body(column, streams_at(column), grad);
      }
    };
    if constexpr (kPost) {
      const PostParams& previous = params_.previous;
      const auto weights = PostWeights<N>::padded(previous, token_);
      loop([&](std::int64_t column) {
        const StreamVectors<N, T, kCount> x(
            previous.x.as<T>() + token_ * pre.streams * pre.width + column, pre.width, pre.streams);
        return x.mix(weights, gpu::load<kCount>(previous.h.as<T>() + token_ * pre.width + column));
      });
    } else {
      const T* x = pre.x.as<T>() + token_ * pre.streams * pre.width;
      loop([&](std::int64_t column) {
        return StreamVectors<N, T, kCount>(x + column, pre.width, pre.streams);
      });
    }
  }

  template <class Values>
  static HF_DEVICE void add_dots(float (&dots)[N + 1], const StreamVectors<N, T, kCount>& x,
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
  __shared__ gpu::BlockSums<N + 1, kThreads> sums;
  const PreParams& pre = params.backward.forward;
  const int thread = static_cast<int>(threadIdx.x);
  ptx::pdl_wait_and_trigger();
  for (std::int64_t token = blockIdx.x; token < pre.tokens; token += gridDim.x) {
    const Token<N, T, kCount, kPost> work(params, token);
    float dots[N + 1] = {};
    if constexpr (kNorm) {
      work.through_norm(dots);
    } else {
      work.plain(dots);
    }
    sums.add(dots);
    if (thread >= pre.streams) continue;
    params.grad_gate[token * pre.streams + thread] =
        kPost && !kNorm ? work.mixed_dot(sums, thread) : sums.total(thread);
  }
}

template <int N, class T, int kCount, bool kPost>
void enqueue(const Params& params, std::int64_t blocks, Call& call) {
  const PreParams& pre = params.backward.forward;
  gpu::Launch{.blocks = blocks, .threads = gpu::threads_for(pre.width / kCount, kThreads)}.enqueue(
      call,
      pre.norm_weight ? grad_gate_kernel<N, T, kCount, kPost, true>
                      : grad_gate_kernel<N, T, kCount, kPost, false>,
      params);
}

}  // namespace

GateGradients gate_gradients(const PreBackwardParams& backward, const PostParams* previous,
                             gpu::PendingSums& sums, Call& call) {
  const PreParams& pre = backward.forward;
  // With a norm each block writes a partial gradient of its weight, so the grid is kept small.
  const std::int64_t blocks = std::min<std::int64_t>(
      pre.tokens, pre.norm_weight ? 4 * gpu::multiprocessors(call.device()) : INT32_MAX);
  const gpu::PartialSums norm_parts(backward.grad_norm_weight, 1, blocks, pre.width, call);
  const Params params{
      .backward = backward,
      .previous = previous == nullptr ? PostParams{} : *previous,
      .grad_gate = call.scratch<float>(pre.tokens * pre.streams),
      .plain_grad_y = call.scratch(pre.norm_weight ? pre.tokens * pre.width : 0, pre.dtype),
      .norm_parts = norm_parts.values()};
  gpu::with_vector_type(pre.dtype, pre.width, [&]<class T, int kCount>() {
    with_padded_streams(pre.streams, [&]<int N>() {
      if constexpr (kCount > 1 && (N == 4 || sizeof(T) == 2)) {
        if (previous != nullptr) return enqueue<N, T, kCount, true>(params, blocks, call);
      }
      enqueue<N, T, kCount, false>(params, blocks, call);
    });
  });
  norm_parts.add_to(sums);
  return {params.grad_gate, pre.norm_weight ? params.plain_grad_y.in() : backward.grad_y};
}

}  // namespace hyperfuse::mhc::sm80
