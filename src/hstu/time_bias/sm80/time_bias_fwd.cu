// A layer of the result is one flat array, so rows of any length are written in whole vectors. A
// thread finds the buckets of one vector, and writes it for each layer of its group.
#include <algorithm>

#include "gpu/vector.cuh"
#include "hstu/time_bias/sm80/time_bias.cuh"

namespace hyperfuse::hstu::sm80 {
namespace {

constexpr int kThreads = 256;
constexpr int kBlocksPerMultiprocessor = 16;

// A position in a layer, and the pair there.
class Cursor {
 public:
  HF_DEVICE Cursor(const EventPairs& pairs, std::int64_t element) : pairs_(pairs) {
    const std::int64_t line = element / pairs.side();
    sequence = line / pairs.side();
    const auto bias_column = static_cast<unsigned>(element - line * pairs.side());
    const auto bias_row = static_cast<unsigned>(line - sequence * pairs.side());
    column = bias_column / pairs.repeat;
    row = bias_row / pairs.repeat;
    column_repeat_ = bias_column - column * pairs.repeat;
    row_repeat_ = bias_row - row * pairs.repeat;
  }

  // Returns whether the pair may have changed.
  HF_DEVICE bool advance() {
    if (!carries(column_repeat_, pairs_.repeat)) return false;
    if (carries(column, pairs_.size) && carries(row_repeat_, pairs_.repeat) &&
        carries(row, pairs_.size)) {
      ++sequence;
    }
    return true;
  }

  std::int64_t sequence;
  int row, column;

 private:
  static HF_DEVICE bool carries(int& digit, int base) {
    digit = digit + 1 == base ? 0 : digit + 1;
    return digit == 0;
  }

  const EventPairs& pairs_;
  int row_repeat_, column_repeat_;
};

template <class Bits, int kCount>
HF_DEVICE void store_weights(Bits* target, const Bits* weights, const int (&buckets)[kCount]) {
  if constexpr (kCount == 1) {
    *target = weights[buckets[0]];
  } else {
    gpu::Vector<Bits, kCount> vector{};
    HF_UNROLL
    for (int i = 0; i < kCount; ++i) {
      vector.words[i * 4 / kCount] |= std::uint32_t{weights[buckets[i]]}
                                      << (i * 8 * sizeof(Bits) % 32);
    }
    gpu::store(target, vector);
  }
}

template <class Time, class Bits, int kCount>
__global__ void __launch_bounds__(kThreads)
    lookup_kernel(const __grid_constant__ BucketLookup problem,
                  const __grid_constant__ Buckets buckets, int blocks_per_group) {
  extern __shared__ float edges[];
  // The last entry is for timestamps that are not finite. All ones is NaN, or a bucket of -1.
  const int count = buckets.scale.last + 2;
  auto* weights = reinterpret_cast<Bits*>(edges + count);  // [layers, count]
  const int first_layer = static_cast<int>(blockIdx.x) / blocks_per_group * kGroupLayers;
  const int layers = min(problem.layers - first_layer, kGroupLayers);
  copy_edges(edges, buckets);
  ptx::pdl_wait_and_trigger();
  for (auto i = static_cast<int>(threadIdx.x); i < layers * count; i += kThreads) {
    if (i % count == count - 1) {
      weights[i] = static_cast<Bits>(~0U);
      continue;
    }
    const std::int64_t from =
        i % count * problem.bucket_stride + (first_layer + i / count) * problem.layer_stride;
    weights[i] = problem.weights == nullptr ? i : static_cast<const Bits*>(problem.weights)[from];
  }
  __syncthreads();

  const EventPairs& pairs = problem.pairs;
  const std::int64_t elements = pairs.sequences * pairs.side() * pairs.side();
  for (std::int64_t first = (blockIdx.x % blocks_per_group * kThreads + threadIdx.x) * kCount;
       first < elements; first += blocks_per_group * kThreads * kCount) {
    Cursor at(pairs, first);
    int found[kCount];
    HF_UNROLL
    for (int i = 0; i < kCount; ++i) {
      found[i] = i == 0 || at.advance()
                     ? bucket_of<Time>(pairs, buckets.scale, edges, at.sequence, at.row, at.column)
                     : found[i - 1];
    }
    Bits* target = problem.out.as<Bits>() + first_layer * elements + first;
    for (int layer = 0; layer < layers; ++layer) {
      store_weights(target + layer * elements, weights + layer * count, found);
    }
  }
}

template <class Time, class Bits>
void enqueue(const BucketLookup& problem, const Buckets& buckets, Call& call) {
  constexpr int kVector = gpu::kFullVector<Bits>;
  const std::int64_t elements =
      problem.pairs.sequences * problem.pairs.side() * problem.pairs.side();
  const bool whole_vectors = elements % kVector == 0;
  const int groups = ceil_div(problem.layers, kGroupLayers);
  const auto blocks_per_group = static_cast<int>(std::min<std::int64_t>(
      ceil_div(elements, kThreads * kVector),
      ceil_div(kBlocksPerMultiprocessor * gpu::multiprocessors(call.device()), groups)));
  const int bucket_bytes = sizeof(float) + kGroupLayers * sizeof(Bits);
  gpu::Launch{.blocks = blocks_per_group * groups,
              .threads = kThreads,
              .shared_bytes = (buckets.scale.last + 2) * bucket_bytes}
      .enqueue(call,
               whole_vectors ? lookup_kernel<Time, Bits, kVector> : lookup_kernel<Time, Bits, 1>,
               problem, buckets, blocks_per_group);
}

}  // namespace

void run(const BucketLookup& problem, const Buckets& buckets, Call& call) {
  with_time_type(problem.pairs.dtype, [&]<class Time>() {
    if (size_of(problem.dtype) == 2) return enqueue<Time, std::uint16_t>(problem, buckets, call);
    if (size_of(problem.dtype) == 4) return enqueue<Time, std::uint32_t>(problem, buckets, call);
    unexpected_dtype(problem.dtype);
  });
}

}  // namespace hyperfuse::hstu::sm80
