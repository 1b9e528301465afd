// The time bias, vectorised. An event's buckets are found once, for all its rows in all the layers.
#include <algorithm>
#include <cstring>
#include <vector>

#include "core/parts.hpp"
#include "hstu/common/simd.hpp"
#include "hstu/time_bias/params.hpp"

namespace hyperfuse::hstu::cpu {
namespace {

using simd::Machine;

constexpr int kChunk = 2048;  // Columns of the bias.
constexpr int kLayersAtOnce = 8;
// Each task has its own partial sums. The task count is independent of the threads, and so are the
// bits.
constexpr int kEnoughTasks = 128;
constexpr int kLeastTaskEntries = 1 << 17;

// Some columns of an event's rows of the bias.
struct RowSegment {
  std::int64_t sequence;
  int event, first, count;
  const std::int32_t* buckets;  // Padded by repeating the last.
};

// For the columns from `first` on, values[i] = value_of(the event of that column).
template <class T>
void spread_over_columns(int repeat, int first, int count, T* values, auto value_of) {
  int event = first / repeat;
  for (int i = 0, end = (event + 1) * repeat - first; i < count; ++event, end += repeat) {
    const auto value = static_cast<T>(value_of(event));
    for (; i < smaller(end, count); ++i) values[i] = value;
  }
  std::fill(values + count, values + round_up(count, simd::kPadding), values[count - 1]);
}

template <class Time>
void find_buckets(const Machine& machine, const Buckets& buckets, Time now, const Time* times,
                  std::int32_t* found, int count) {
  const simd::BucketKernels kernels = simd::bucket_kernels(machine.backend);
  if constexpr (std::is_integral_v<Time>) {
    kernels.bucket_integers(buckets, now, times, found, count);
  } else {
    kernels.bucket_reals(buckets, now, times, found, count);
  }
}

// `events` are numbered across the sequences.
template <class Time>
void for_each_segment_of(const Machine& machine, const EventPairs& pairs, const Buckets& buckets,
                         Range64 events, auto body) {
  alignas(64) EventPairs::Wide<Time> times[kChunk];
  alignas(64) std::int32_t found[kChunk];
  for (std::int64_t i = events.begin; i < events.end; ++i) {
    const std::int64_t sequence = i / pairs.size;
    const auto event = static_cast<int>(i % pairs.size);
    const auto time_of = [&](int other) { return pairs.time<Time>(sequence, other); };
    for (int first = 0; first < pairs.side(); first += kChunk) {
      const int count = smaller(pairs.side() - first, kChunk);
      if (pairs.are_given) {
        spread_over_columns(pairs.repeat, first, count, found,
                            [&](int other) { return pairs.given<Time>(sequence, event, other); });
      } else {
        if (i == events.begin || event == 0 || count < pairs.side()) {
          spread_over_columns(pairs.repeat, first, count, times, time_of);
        }
        find_buckets(machine, buckets, time_of(event), times, found, count);
      }
      body(RowSegment{sequence, event, first, count, found});
    }
  }
}

void for_each_segment(const Machine& machine, const EventPairs& pairs, const Buckets& buckets,
                      Range64 events, const std::function<void(const RowSegment&)>& body) {
  with_time_type(pairs.dtype, [&]<class Time>() {
    for_each_segment_of<Time>(machine, pairs, buckets, events, std::cref(body));
  });
}

// One table a layer, with each weight's raw bits in a 32-bit word.
std::vector<std::uint32_t> tables_of(const BucketLookup& problem, int buckets) {
  const int bytes = size_of(problem.dtype);
  std::vector<std::uint32_t> tables(problem.layers * simd::table_size(buckets));
  for (int layer = 0; layer < problem.layers; ++layer) {
    for (int bucket = 0; bucket < buckets; ++bucket) {
      const std::int64_t from = bucket * problem.bucket_stride + layer * problem.layer_stride;
      std::memcpy(&tables[layer * simd::table_size(buckets) + bucket],
                  problem.weights == nullptr
                      ? static_cast<const void*>(&bucket)
                      : static_cast<const std::byte*>(problem.weights) + from * bytes,
                  bytes);
    }
  }
  return tables;
}

void look_up(const Machine& machine, const BucketLookup& problem, const Buckets& buckets) {
  const EventPairs& pairs = problem.pairs;
  const std::int64_t side = pairs.side();
  const int bytes = size_of(problem.dtype);
  const std::vector<std::uint32_t> tables = tables_of(problem, buckets.scale.last + 1);
  const auto write = [&](const RowSegment& segment) {
    for (int layer = 0; layer < problem.layers; ++layer) {
      const std::int64_t row =
          (layer * pairs.sequences + segment.sequence) * side + segment.event * pairs.repeat;
      std::byte* to = problem.out.as<std::byte>() + (row * side + segment.first) * bytes;
      simd::bucket_kernels(machine.backend)
          .look_up(&tables[layer * simd::table_size(buckets.scale.last + 1)], segment.buckets, to,
                   bytes, segment.count);
      for (int copy = 1; copy < pairs.repeat; ++copy)
        std::memcpy(to + copy * side * bytes, to, segment.count * bytes);
    }
  };
  parallel_for(machine.threads, pairs.sequences * pairs.size, side * pairs.repeat * problem.layers,
               [&](Range64 events) { for_each_segment(machine, pairs, buckets, events, write); });
}

struct alignas(64) Buffers {
  simd::BucketSum sums[kLayersAtOnce][kMaxLastBucket + 1];
  float terms[kChunk];
  float more_terms[kChunk];
};

void add_segment(const Machine& machine, const BucketSums& problem, const RowSegment& segment,
                 std::int64_t layer, simd::BucketSum* sums) {
  auto& buffers = thread_memory<Buffers>();
  const int repeat = problem.pairs.repeat;
  const std::int64_t* strides = problem.strides;
  const auto load = [&](int copy, float* terms) {
    const std::int64_t at = layer * strides[0] + segment.sequence * strides[1] +
                            (segment.event * repeat + copy) * strides[2] +
                            segment.first * strides[3];
    // With a row stride of 1, `load` could take the block for a transposed one.
    machine.load({static_cast<const std::byte*>(problem.terms) + at * size_of(problem.dtype),
                  problem.dtype, 1, segment.count, 0, strides[3]},
                 {terms});
  };
  for (int copy = 0; copy < repeat; copy += 2) {
    load(copy, buffers.terms);
    if (copy + 1 < repeat) {
      load(copy + 1, buffers.more_terms);
      machine.add({buffers.more_terms}, {buffers.terms}, 1, segment.count);
    }
    simd::bucket_kernels(machine.backend)
        .add_by_bucket(buffers.terms, segment.buckets, sums, segment.count);
  }
}

void add_up(const Machine& machine, const BucketSums& problem, const Buckets& buckets,
            double* totals) {
  const EventPairs& pairs = problem.pairs;
  const int count = buckets.scale.last + 1;
  const std::int64_t events = pairs.sequences * pairs.size;
  const int groups = ceil_div(problem.layers, kLayersAtOnce);
  const auto least_events = ceil_div<std::int64_t>(
      kLeastTaskEntries, std::int64_t{pairs.side()} * pairs.repeat * problem.layers / groups);
  const std::int64_t splits =
      std::min<std::int64_t>(ceil_div(kEnoughTasks, groups), ceil_div(events, least_events));
  const Parts<double> parts(problem.layers, splits, count);
  parallel_tasks(machine.threads, groups * splits, [&](std::int64_t task) {
    const Range64 layers = nth_split(problem.layers, groups, task / splits);
    auto& sums = thread_memory<Buffers>().sums;
    for (int i = 0; i < layers.size(); ++i) std::fill_n(sums[i], count, simd::BucketSum{});
    for_each_segment(machine, pairs, buckets, nth_split(events, splits, task % splits),
                     [&](const RowSegment& segment) {
                       for (int i = 0; i < layers.size(); ++i)
                         add_segment(machine, problem, segment, layers.begin + i, sums[i]);
                     });
    for (int i = 0; i < layers.size(); ++i) {
      std::transform(sums[i], sums[i] + count, parts.at(layers.begin + i, task % splits),
                     std::mem_fn(&simd::BucketSum::total));
    }
  });
  for (int i = 0; i < problem.layers * count; ++i) {
    totals[i % count * problem.bucket_stride + i / count * problem.layer_stride] =
        parts.total(i / count, i % count);
  }
  round_into(problem.sums.address, problem.sum_dtype, totals, problem.layers * count);
}

}  // namespace

void run(const BucketLookup& problem, const Buckets& buckets, Call& call) {
  simd::enqueue(call, [=](const Machine& machine) { look_up(machine, problem, buckets); });
}

void run(const BucketSums& problem, const Buckets& buckets, Call& call) {
  auto* totals = call.scratch<double>((buckets.scale.last + 1) * problem.layers);
  simd::enqueue(call, [=](const Machine& machine) { add_up(machine, problem, buckets, totals); });
}

}  // namespace hyperfuse::hstu::cpu
