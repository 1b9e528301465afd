// The gradient of a dense bias. A block owns a square of it, and adds up in order the sequences and
// heads that share that square. So each entry is written once, with no atomics.
#include <algorithm>

#include "core/dtype.hpp"
#include "hstu/backends.hpp"
#include "hstu/gpu/scores.cuh"
#include "hstu/sm80/tiles.cuh"

namespace hyperfuse::hstu::cuda {
namespace {

constexpr int kSide = 64;
constexpr int kThreads = kSide / kWarpRows * gpu::kWarpSize;
constexpr int kAddThreads = 256;

// With too few squares to fill the GPU, several *groups* of sharers each write an fp32 part.
struct Division {
  int squares;  // Along each side.
  int sharers;
  int groups;
  std::int64_t entries;
  float* parts;  // [groups, entries]; null if there is one group.
};

struct Square {
  int first_query, first_key;
};

template <class T>
class SquareSum {
 public:
  static constexpr int kColumns = 128 / sizeof(T);  // Of a head, at a time.
  using Rows = Tile<T, kSide, kColumns>;

  HF_DEVICE SquareSum(const Attention& problem, Square square, Rows (&tiles)[4])
      : problem_(problem), square_(square), tiles_(tiles) {}

  HF_DEVICE void add(int index, int head) {
    Sequence sequence{};
    if (problem_.batch.read(index, sequence) != Fault::none) return;
    const Range queries = Range{square_.first_query, square_.first_query + kSide}.within(
        {sequence.first_query, sequence.length});
    if (queries.begin >= queries.end) return;
    const Spans keys = problem_.visibility(sequence).keys_seen_by(queries);
    if (keys.next(square_.first_key) >= square_.first_key + kSide) return;

    Scores<T, Pass::grad_q, kSide> pairs{};
    HF_NO_UNROLL
    for (int column = 0; column < max(problem_.qk_size, problem_.v_size); column += kColumns) {
      __syncthreads();
      load(tiles_, problem_.q, problem_.k, {column, problem_.qk_size}, sequence, head);
      load(tiles_ + 2, problem_.grad_out, problem_.v, {column, problem_.v_size}, sequence, head);
      ptx::commit_copies();
      ptx::wait_copies<0>();
      __syncthreads();
      multiply(pairs.scores, tiles_, problem_.qk_size - column);
      multiply(pairs.upstream, tiles_ + 2, problem_.v_size - column);
    }
    const Pairs where{sequence, head, corner(), true, Edge::any};
    pairs.activate(problem_, where, SlowTerms<false>(problem_, where));
    HF_UNROLL
    for (int i = 0; i < kSide / 2; ++i) sums_[i] += pairs.upstream[i];
  }

  // `slice` is [size, size].
  template <class E>
  HF_DEVICE void store(E* slice) const {
    const float factor = GradientFactors<T>(problem_).scale * Silu<T>::kUnit;
    const std::int64_t size = problem_.grad_bias.size;
    HF_UNROLL
    for (int i = 0; i < kSide / 2; ++i) {
      const int query = corner().own + 8 * half_of(i);
      const int key = corner().streamed + column_of(i);
      if (query < size && key < size) slice[query * size + key] = static_cast<E>(factor * sums_[i]);
    }
  }

 private:
  static HF_DEVICE int warp_row() {
    return static_cast<int>(threadIdx.x / gpu::kWarpSize) * kWarpRows;
  }

  HF_DEVICE LaneCorner corner() const {
    return {square_.first_query + warp_row(), square_.first_key};
  }

  HF_DEVICE void load(Rows* pair, const HeadRows& of_queries, const HeadRows& of_keys,
                      Range columns, const Sequence& sequence, int head) const {
    if (columns.begin >= columns.end) return;
    const auto [first_query, first_key] = square_;
    pair[0].template load<kThreads>(
        of_queries.at<T>(sequence.query_shift + first_query, head) + columns.begin,
        of_queries.row_stride,
        {max(sequence.first_query - first_query, 0), sequence.length - first_query},
        columns.end - columns.begin);
    pair[1].template load<kThreads>(
        of_keys.at<T>(sequence.key_shift + first_key, head) + columns.begin, of_keys.row_stride,
        {0, sequence.length - first_key}, columns.end - columns.begin);
  }

  static HF_DEVICE void multiply(float (&products)[kSide / 2], const Rows* pair, int columns_left) {
    add_products(products, pair[0].template part<kWarpRows>(warp_row()), pair[1],
                 min(columns_left, kColumns));
  }

  const Attention& problem_;
  Square square_;
  Rows (&tiles_)[4];  // Of q, k, grad_out and v.
  float sums_[kSide / 2] = {};
};

template <class T>
__global__ void __launch_bounds__(kThreads, 2)
    bias_backward_kernel(const __grid_constant__ Attention problem, const Division division) {
  __shared__ typename SquareSum<T>::Rows tiles[4];
  gpu::await_previous_kernel();
  auto rest = static_cast<int>(blockIdx.x);
  const auto digit = [&](int base) {
    const int value = rest % base;
    rest /= base;
    return value;
  };
  const int first_key = digit(division.squares) * kSide;
  const int first_query = digit(division.squares) * kSide;
  const int group = digit(division.groups);
  const int slice = rest;

  const BiasGradient& grad = problem.grad_bias;
  const int heads_sharing = problem.heads / grad.heads;
  SquareSum<T> sum(problem, {first_query, first_key}, tiles);
  for (int sharer = group; sharer < division.sharers; sharer += division.groups) {
    sum.add(slice / grad.heads + sharer / heads_sharing,
            slice % grad.heads + sharer % heads_sharing);
  }
  const std::int64_t start = slice * grad.size * grad.size;
  if (division.parts != nullptr)
    return sum.store(division.parts + group * division.entries + start);
  with_entry_type<false>(problem.bias.dtype,
                         [&]<class E>() { sum.store(grad.values.as<E>() + start); });
}

template <class E>
__global__ void __launch_bounds__(kAddThreads)
    add_groups_kernel(const Division division, E* target) {
  gpu::await_previous_kernel();
  const std::int64_t entry = std::int64_t{blockIdx.x} * kAddThreads + threadIdx.x;
  if (entry >= division.entries) return;
  float sum = 0;
  for (int group = 0; group < division.groups; ++group) {
    sum += division.parts[group * division.entries + entry];
  }
  target[entry] = static_cast<E>(sum);
}

}  // namespace

void bias_backward(const Attention& problem, Call& call) {
  const BiasGradient& grad = problem.grad_bias;
  const std::int64_t slices = std::int64_t{grad.sequences} * grad.heads;
  const std::int64_t squares = ceil_div(grad.size, kSide);
  const std::int64_t blocks = slices * squares * squares;
  const std::int64_t sharers = problem.batch.sequences * problem.heads / slices;
  const std::int64_t groups =
      std::clamp<std::int64_t>(16 * gpu::multiprocessors(call.device()) / blocks, 1, sharers);
  const std::int64_t entries = slices * grad.size * grad.size;
  const Division division{.squares = static_cast<int>(squares),
                          .sharers = static_cast<int>(sharers),
                          .groups = static_cast<int>(groups),
                          .entries = entries,
                          .parts = call.scratch<float>(groups > 1 ? groups * entries : 0)};
  gpu::with_device_type(problem.dtype, [&]<class T>() {
    gpu::Launch{.blocks = blocks * groups, .threads = kThreads}.enqueue(
        call, bias_backward_kernel<T>, problem, division);
  });
  if (groups == 1) return;
  gpu::with_device_type(problem.bias.dtype, [&]<class E>() {
    gpu::Launch{.blocks = ceil_div(entries, kAddThreads), .threads = kAddThreads}.enqueue(
        call, add_groups_kernel<E>, division, grad.values.as<E>());
  });
}

}  // namespace hyperfuse::hstu::cuda
