// What the norms' kernels share. A team of threads holds one group of a row in registers, and goes
// down the rows. So a thread's columns never change: it keeps their weights, and the sums of those
// weights' gradients.
#pragma once

#include <algorithm>
#include <bit>

#include "gpu/reduce.cuh"
#include "gpu/rows.cuh"
#include "gpu/sum_parts.hpp"
#include "hstu/norm/params.hpp"
#include "math/functions.hpp"

namespace hyperfuse::hstu::sm80 {

using gpu::has_whole_runs, gpu::kRun, gpu::load_run, gpu::Run, gpu::store_run, gpu::with_run_type;
static_assert(kRun == Dropout::kRun, "a run takes one block of random bits");

// A thread has 32 bytes of each tensor.
template <class T>
inline constexpr int kThreadRuns = sizeof(T) == 2 ? 2 : 1;

template <class T>
inline constexpr int kMaxTeam = kMaxNormWidth / (kRun * kThreadRuns<T>);

struct Teams {
  int threads;  // Of one team: a power of two.
  int parts;    // The rows in work at once. Part p has the rows p, p + parts and so on.
  float* sums;  // [parts, 2, weights]: the gradients of the weight and the bias; may be null.
  float inverse_size;
};

template <int kRuns, bool kIsWhole>
class Team {
 public:
  static constexpr int kValues = kRuns * kRun;
  using Values = float[kValues];

  template <class T>
  struct Runs {
    Run<T> runs[kRuns];

    HF_DEVICE float operator[](int i) const { return runs[i / kRun][i % kRun]; }
  };

  HF_DEVICE Team(const Norm& norm, Teams teams)
      : norm_(norm), teams_(teams), lane_(static_cast<int>(threadIdx.x) & (teams.threads - 1)) {
    const auto team = static_cast<int>((blockIdx.x * blockDim.x + threadIdx.x) / teams.threads);
    group_ = team % norm.groups;
    part_ = team / norm.groups;
  }

  HF_DEVICE int group() const { return group_; }
  HF_DEVICE int column(int run) const { return (run * teams_.threads + lane_) * kRun; }

  // Calls body(row, read(row)) for each row, reading one row ahead. Every thread of a block makes
  // as many calls, since they synchronise: `load` and `store` skip rows past the end.
  template <class Read, class Body>
  HF_DEVICE void for_rows(Read read, Body body) const {
    auto next = read(std::int64_t{part_});
    HF_NO_UNROLL
    for (std::int64_t first = 0; first < norm_.rows; first += teams_.parts) {
      const auto inputs = next;
      next = read(first + teams_.parts + part_);
      body(first + part_, inputs);
    }
  }

  // The same without reading ahead, for kernels that have enough loads in flight.
  template <class Body>
  HF_DEVICE void for_rows(Body body) const {
    HF_NO_UNROLL
    for (std::int64_t first = 0; first < norm_.rows; first += teams_.parts) body(first + part_);
  }

  HF_DEVICE bool exists(std::int64_t row) const { return row < norm_.rows && part_ < teams_.parts; }

  // Zeros if the matrix is absent.
  template <class T>
  HF_DEVICE Runs<T> load(InputRows matrix, std::int64_t row, int segment) const {
    const T* first = matrix.at<T>(row) + segment * norm_.size;
    const int size = matrix && exists(row) ? norm_.size : 0;
    Runs<T> result;
    HF_UNROLL
    for (int run = 0; run < kRuns; ++run) {
      result.runs[run] = load_run<kIsWhole>(first + column(run), size - column(run));
    }
    return result;
  }

  // value_at(i) gives the thread's value i.
  template <class T, class ValueAt>
  HF_DEVICE void store(OutputRows matrix, std::int64_t row, int segment, ValueAt value_at) const {
    T* first = matrix.at<T>(row) + segment * norm_.size;
    const int size = exists(row) ? norm_.size : 0;
    HF_UNROLL
    for (int run = 0; run < kRuns; ++run) {
      float values[kRun];
      HF_UNROLL
      for (int i = 0; i < kRun; ++i) values[i] = value_at(run * kRun + i);
      store_run<kIsWhole>(first + column(run), size - column(run), values);
    }
  }

  // `otherwise` if they are absent, and 0 past the group's end.
  HF_DEVICE void load_weights(Values& values, InputPtr weights, float otherwise) const {
    gpu::with_entry_type<false>(norm_.weight_dtype, [&]<class W>() {
      HF_UNROLL
      for (int i = 0; i < kValues; ++i) {
        values[i] = holds(i) ? otherwise : 0;
        if (weights && holds(i)) values[i] = static_cast<float>(weights.as<W>()[weight_index(i)]);
      }
    });
  }

  // Gives `x` mean 0 (unless the norm is RMS) and a mean square of 1, and returns the factor that
  // did so.
  HF_DEVICE float standardise(Values& x, std::int64_t row) {
    const float mean = norm_.rms ? 0 : mean_of({sum_of([&](int i) { return x[i]; })}).x;
    float squares = 0;
    HF_UNROLL
    for (int i = 0; i < kValues; ++i) {
      x[i] = holds(i) ? x[i] - mean : 0;
      squares = fmaf(x[i], x[i], squares);
    }
    const float variance = mean_of({squares}).x;
    // With an eps of 0, a row past the end would put NaN in the weights' gradients.
    const float rstd = exists(row) ? math::rsqrt(variance + norm_.eps.as<float>()) : 0;
    HF_UNROLL
    for (int i = 0; i < kValues; ++i) x[i] *= rstd;
    return rstd;
  }

  struct WeightGradients {
    Values weight = {}, bias = {};
  };

  // Turns the gradient of the norm's result into that of its input.
  HF_DEVICE void backward(Values& grad, const Values& standard, float rstd, const Values& weight,
                          WeightGradients& sums) {
    float2 terms{};
    HF_UNROLL
    for (int i = 0; i < kValues; ++i) {
      sums.weight[i] = fmaf(grad[i], standard[i], sums.weight[i]);
      sums.bias[i] += grad[i];
      grad[i] *= weight[i];
      terms = {terms.x + grad[i], fmaf(grad[i], standard[i], terms.y)};
    }
    const float2 means = mean_of<true>({norm_.rms ? 0 : terms.x, terms.y});
    HF_UNROLL
    for (int i = 0; i < kValues; ++i)
      grad[i] = fmaf(standard[i], -means.y, grad[i] - means.x) * rstd;
  }

  HF_DEVICE void store_partial(const WeightGradients& sums) {
    if (teams_.sums == nullptr) return;
    float* of_weight = teams_.sums + std::int64_t{part_} * 2 * norm_.weight_count();
    float* of_bias = of_weight + norm_.weight_count();
    if (norm_.has_group_weights) {
      const float2 totals = total_of<true>({sum_of([&](int i) { return sums.weight[i]; }),
                                            sum_of([&](int i) { return sums.bias[i]; })});
      if (lane_ > 0 || part_ >= teams_.parts) return;
      of_weight[group_] = totals.x;
      of_bias[group_] = totals.y;
      return;
    }
    HF_UNROLL
    for (int run = 0; run < kRuns; ++run) {
      const int left = part_ < teams_.parts ? norm_.size - column(run) : 0;
      store_run<kIsWhole>(of_weight + column(run), left, run_of(sums.weight, run));
      store_run<kIsWhole>(of_bias + column(run), left, run_of(sums.bias, run));
    }
  }

 private:
  static HF_DEVICE auto run_of(const Values& values, int run) -> const float (&)[kRun] {
    return *reinterpret_cast<const float (*)[kRun]>(values + run * kRun);
  }

  HF_DEVICE bool holds(int i) const {
    return column(i / kRun) + (kIsWhole ? 0 : i % kRun) < norm_.size;
  }
  HF_DEVICE int weight_index(int i) const {
    return norm_.has_group_weights ? group_ : column(i / kRun) + i % kRun;
  }

  template <class TermAt>
  static HF_DEVICE float sum_of(TermAt term_at) {
    float sums[2] = {term_at(0), term_at(1)};
    HF_UNROLL
    for (int i = 2; i < kValues; ++i) sums[i % 2] += term_at(i);
    return sums[0] + sums[1];
  }

  // Over the team, of `x` and if kBoth of `y`.
  template <bool kBoth>
  HF_DEVICE float2 total_of(float2 terms) {
    HF_UNROLL
    for (int distance = 1; distance < gpu::kWarpSize; distance *= 2) {
      const auto add = [&](float& sum) {
        const float other = __shfl_xor_sync(gpu::kAllLanes, sum, distance);
        if (distance < teams_.threads) sum += other;
      };
      add(terms.x);
      if (kBoth) add(terms.y);
    }
    if (teams_.threads <= gpu::kWarpSize) return terms;
    // Two buffers take turns, so one barrier is enough.
    __shared__ float2 of_warps[2][kMaxTeam<float> / gpu::kWarpSize];
    float2* buffer = of_warps[turn_ ^= 1U];
    if (gpu::lane_index() == 0) buffer[threadIdx.x / gpu::kWarpSize] = terms;
    __syncthreads();
    return gpu::add_in_order<2>(buffer + (threadIdx.x - lane_) / gpu::kWarpSize,
                                teams_.threads / gpu::kWarpSize, 1);
  }

  template <bool kBoth = false>
  HF_DEVICE float2 mean_of(float2 terms) {
    const float2 totals = total_of<kBoth>(terms);
    return {divided(totals.x), kBoth ? divided(totals.y) : 0};
  }

  // One Newton step makes an exact quotient exact, so that a constant row has exactly its mean.
  HF_DEVICE float divided(float total) const {
    const float quotient = total * teams_.inverse_size;
    return fmaf(fmaf(-quotient, static_cast<float>(norm_.size), total), teams_.inverse_size,
                quotient);
  }

  const Norm& norm_;
  Teams teams_;
  int lane_, group_, part_;
  unsigned turn_ = 0;
};

// Queues kernel(params, teams) with as many blocks as the GPU holds at once, and then the sum of
// the weights' gradients.
template <int kRuns, auto kKernel, class Params>
void launch_teams(const Params& params, Call& call) {
  constexpr int kLeastBlock = 128;
  const Norm& norm = params.norm;
  const auto threads = static_cast<int>(std::bit_ceil<unsigned>(ceil_div(norm.size, kRun * kRuns)));
  const int block = std::max(threads, kLeastBlock);
  const std::int64_t teams_at_once =
      std::int64_t{gpu::multiprocessors(call.device())} *
      (gpu::resident_threads<kKernel>(call.device()) / block * block / threads);
  // A part's sums cost as much as a few rows.
  const std::int64_t most_parts = ceil_div(norm.rows, norm.has_weight_gradients() ? 4 : 1);
  const auto parts =
      static_cast<int>(std::clamp<std::int64_t>(teams_at_once / norm.groups, 1, most_parts));
  const std::int64_t count = norm.weight_count();
  auto* sums = call.scratch<float>(norm.has_weight_gradients() ? 2 * count * parts : 0);
  gpu::Launch{.blocks = ceil_div(std::int64_t{parts} * norm.groups * threads, block),
              .threads = block}
      .enqueue(call, kKernel, params,
               Teams{threads, parts, sums, 1.0F / static_cast<float>(norm.size)});
  if (sums == nullptr) return;
  gpu::sum_parts({sums, 1, parts, 2 * count}, {norm.grad_weight, 0, norm.grad_weight ? count : 0},
                 {norm.grad_bias, count, norm.grad_bias ? count : 0}, call, norm.weight_dtype);
}

}  // namespace hyperfuse::hstu::sm80
