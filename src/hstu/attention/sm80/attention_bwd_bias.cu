// The gradient of a dense bias. A block computes one tile of it, summing in order over the
// sequences and heads that share the tile. Each entry is written once, with no atomics.
#include <algorithm>

#include "core/dtype.hpp"
#include "gpu/sm80/tile.cuh"
#include "gpu/sum_parts.hpp"
#include "hstu/attention/gpu/scores.cuh"

namespace hyperfuse::hstu::sm80 {

using namespace gpu::sm80;

namespace {

constexpr int kSide = 64;
constexpr int kThreads = kSide / kWarpRows * gpu::kWarpSize;

// With too few tiles to fill the GPU, the sharing sequences and heads are split into groups, and
// each group writes an fp32 partial result.
struct Partition {
  int tiles_per_side;
  int sharers;
  int groups;
  std::int64_t entries;
  float* parts;  // [groups, entries]; null if there is one group.
};

struct TileCoord {
  int first_query, first_key;
};

template <class T>
class TileSum {
 public:
  static constexpr int kColumns = 128 / sizeof(T);  // Head columns loaded at a time.
  using Rows = Tile<T, kSide, kColumns>;

  HF_DEVICE TileSum(const GpuAttentionParams& problem, TileCoord coord, Rows (&tiles)[4])
      : problem_(problem), coord_(coord), tiles_(tiles) {}

  HF_DEVICE void add(int index, int head) {
    Sequence sequence{};
    if (problem_.batch.read(index, sequence) != SequenceError::none) return;
    const Range queries = Range{coord_.first_query, coord_.first_query + kSide}.within(
        {sequence.first_query, sequence.length});
    if (queries.begin >= queries.end) return;
    const RangeSet keys = problem_.visibility(sequence).keys_seen_by(queries);
    if (keys.next(coord_.first_key) >= coord_.first_key + kSide) return;
    if (problem_.key_ranges && !has_keys_in_ranges(sequence, queries)) return;

    Scores<T, Pass::grad_q, kSide> scores{};
    HF_NO_UNROLL
    for (int column = 0; column < max(problem_.qk_size, problem_.v_size); column += kColumns) {
      __syncthreads();
      load(tiles_, problem_.q, problem_.k, {column, problem_.qk_size}, sequence, head);
      load(tiles_ + 2, problem_.grad_out, problem_.v, {column, problem_.v_size}, sequence, head);
      ptx::cp_async_commit();
      ptx::cp_async_wait<0>();
      __syncthreads();
      multiply(scores.s, tiles_, problem_.qk_size - column);
      multiply(scores.dp, tiles_ + 2, problem_.v_size - column);
    }
    const Fragment fragment{
        sequence, head, coord(), true, MaskMode::general, static_cast<bool>(problem_.key_ranges)};
    scores.activate(problem_, fragment, GenericBias<false>(problem_, fragment));
    HF_UNROLL
    for (int i = 0; i < kSide / 2; ++i) sums_[i] += scores.dp[i];
  }

  // `matrix` is [size, size].
  template <class E>
  HF_DEVICE void store(E* matrix) const {
    const float factor = GradientFactors<T>(problem_).scale * bias_factor<T>(problem_);
    const std::int64_t size = problem_.grad_bias.size;
    HF_UNROLL
    for (int i = 0; i < kSide / 2; ++i) {
      const int query = coord().m + 8 * half_of(i);
      const int key = coord().n + column_of(i);
      if (query < size && key < size)
        matrix[query * size + key] = static_cast<E>(factor * sums_[i]);
    }
  }

 private:
  static HF_DEVICE int warp_row() {
    return static_cast<int>(threadIdx.x / gpu::kWarpSize) * kWarpRows;
  }

  HF_DEVICE FragmentCoord coord() const {
    return {coord_.first_query + warp_row(), coord_.first_key};
  }

  HF_DEVICE bool has_keys_in_ranges(const Sequence& sequence, Range queries) const {
    const int query = queries.begin + static_cast<int>(threadIdx.x);
    int first = kNoPosition;
    for (int number = 0; query < queries.end && number < problem_.key_ranges.count; ++number) {
      first = min(first, next_in(problem_.packed_ranges.at(sequence.q_row_offset + query, number),
                                 coord_.first_key));
    }
    return __syncthreads_or(first < coord_.first_key + kSide ? 1 : 0) != 0;
  }

  HF_DEVICE void load(Rows* pair, const HeadRows& of_queries, const HeadRows& of_keys,
                      Range columns, const Sequence& sequence, int head) const {
    if (columns.begin >= columns.end) return;
    const auto [first_query, first_key] = coord_;
    pair[0].template load<kThreads>(
        of_queries.at<T>(sequence.q_row_offset + first_query, head) + columns.begin,
        of_queries.row_stride,
        {max(sequence.first_query - first_query, 0), sequence.length - first_query},
        columns.end - columns.begin);
    pair[1].template load<kThreads>(
        of_keys.at<T>(sequence.k_row_offset + first_key, problem_.kv_head_of(head)) + columns.begin,
        of_keys.row_stride, {0, sequence.length - first_key}, columns.end - columns.begin);
  }

  static HF_DEVICE void multiply(float (&products)[kSide / 2], const Rows* pair, int columns_left) {
    gemm_qk<OperandA<T>>(products, pair[0].template part<kWarpRows>(warp_row()), pair[1],
                         min(columns_left, kColumns));
  }

  const GpuAttentionParams& problem_;
  TileCoord coord_;
  Rows (&tiles_)[4];  // Of q, k, grad_out and v.
  float sums_[kSide / 2] = {};
};

template <class T>
__global__ void __launch_bounds__(kThreads, 2)
    bias_backward_kernel(const __grid_constant__ GpuAttentionParams problem,
                         const Partition partition) {
  __shared__ typename TileSum<T>::Rows tiles[4];
  ptx::pdl_wait_and_trigger();
  auto rest = static_cast<int>(blockIdx.x);
  const auto digit = [&](int base) {
    const int value = rest % base;
    rest /= base;
    return value;
  };
  const int first_key = digit(partition.tiles_per_side) * kSide;
  const int first_query = digit(partition.tiles_per_side) * kSide;
  const int group = digit(partition.groups);
  const int matrix = rest;

  const BiasGradient& grad = problem.grad_bias;
  const int heads_sharing = problem.heads / grad.heads;
  TileSum<T> sum(problem, {first_query, first_key}, tiles);
  for (int sharer = group; sharer < partition.sharers; sharer += partition.groups) {
    sum.add(matrix / grad.heads + sharer / heads_sharing,
            matrix % grad.heads + sharer % heads_sharing);
  }
  const std::int64_t start = matrix * grad.size * grad.size;
  if (partition.parts != nullptr)
    return sum.store(partition.parts + group * partition.entries + start);
  gpu::with_entry_type<false>(problem.bias.dtype,
                              [&]<class E>() { sum.store(grad.values.as<E>() + start); });
}

}  // namespace

void bias_backward(const GpuAttentionParams& problem, Call& call) {
  const BiasGradient& grad = problem.grad_bias;
  const std::int64_t matrices = std::int64_t{grad.sequences} * grad.heads;
  const std::int64_t tiles_per_side = ceil_div(grad.size, kSide);
  const std::int64_t blocks = matrices * tiles_per_side * tiles_per_side;
  const std::int64_t sharers = problem.batch.sequences * problem.heads / matrices;
  const std::int64_t groups =
      std::clamp<std::int64_t>(16 * gpu::multiprocessors(call.device()) / blocks, 1, sharers);
  const std::int64_t entries = matrices * grad.size * grad.size;
  const Partition partition{.tiles_per_side = static_cast<int>(tiles_per_side),
                            .sharers = static_cast<int>(sharers),
                            .groups = static_cast<int>(groups),
                            .entries = entries,
                            .parts = call.scratch<float>(groups > 1 ? groups * entries : 0)};
  gpu::with_device_type(problem.dtype, [&]<class T>() {
    gpu::Launch{.blocks = blocks * groups, .threads = kThreads}.enqueue(
        call, bias_backward_kernel<T>, problem, partition);
  });
  if (groups == 1) return;
  gpu::sum_parts_in_order({partition.parts, 1, groups, entries}, grad.values, problem.bias.dtype,
                          call);
}

}  // namespace hyperfuse::hstu::sm80
