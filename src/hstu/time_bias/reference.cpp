// The time bias in plain loops, with sums in double precision.
#include <algorithm>
#include <cstring>

#include "hstu/time_bias/params.hpp"

namespace hyperfuse::hstu::reference {
namespace {

// Calls body(sequence, row, column, bucket) for each entry of a layer of the bias.
template <class Body>
void for_each_entry(const EventPairs& pairs, const Buckets& buckets, const Call& call, Body body) {
  with_time_type(pairs.dtype, [&]<class Time>() {
    for (std::int64_t sequence = 0; sequence < pairs.sequences; ++sequence) {
      for (int row = 0; row < pairs.side(); ++row) {
        call.check_interrupt();
        for (int column = 0; column < pairs.side(); ++column) {
          const int i = row / pairs.repeat;
          const int j = column / pairs.repeat;
          body(sequence, row, column,
               pairs.are_given ? static_cast<int>(pairs.given<Time>(sequence, i, j))
                               : buckets.of(pairs.time_between<Time>(sequence, i, j)));
        }
      }
    }
  });
}

void look_up(const BucketLookup& problem, const Buckets& buckets, const Call& call) {
  const std::int64_t side = problem.pairs.side();
  const int size = size_of(problem.dtype);
  const auto* weights = static_cast<const std::byte*>(problem.weights);
  for_each_entry(
      problem.pairs, buckets, call, [&](std::int64_t sequence, int row, int column, int bucket) {
        for (int layer = 0; layer < problem.layers; ++layer) {
          const std::int64_t to =
              ((layer * problem.pairs.sequences + sequence) * side + row) * side + column;
          const std::int64_t from = bucket * problem.bucket_stride + layer * problem.layer_stride;
          std::memcpy(
              problem.out.as<std::byte>() + to * size,
              weights == nullptr ? static_cast<const void*>(&bucket) : weights + from * size, size);
        }
      });
}

template <class T>
void add_up(const BucketSums& problem, const Buckets& buckets, double* sums, const Call& call) {
  const std::int64_t* strides = problem.strides;
  for_each_entry(problem.pairs, buckets, call,
                 [&](std::int64_t sequence, int row, int column, int bucket) {
                   const T* terms = static_cast<const T*>(problem.terms) + sequence * strides[1] +
                                    row * strides[2] + column * strides[3];
                   for (int layer = 0; layer < problem.layers; ++layer) {
                     sums[bucket * problem.bucket_stride + layer * problem.layer_stride] +=
                         static_cast<double>(terms[layer * strides[0]]);
                   }
                 });
}

}  // namespace

void run(const BucketLookup& problem, const Buckets& buckets, Call& call) {
  call.enqueue([problem, buckets, &call](void* /*stream*/) { look_up(problem, buckets, call); });
}

void run(const BucketSums& problem, const Buckets& buckets, Call& call) {
  const int count = (buckets.scale.last + 1) * problem.layers;
  call.enqueue(
      [problem, buckets, count, &call, sums = call.scratch<double>(count)](void* /*stream*/) {
        std::fill_n(sums, count, 0.0);
        with_host_type(problem.dtype, [&]<class T>() { add_up<T>(problem, buckets, sums, call); });
        round_into(problem.sums.address, problem.sum_dtype, sums, count);
      });
}

}  // namespace hyperfuse::hstu::reference
