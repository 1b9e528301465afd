// Checks and dispatch of `time_bias`, its backward, `time_buckets` and `sum_by_bucket`.
#include <functional>
#include <string>

#include "core/check.hpp"
#include "core/gather.hpp"
#include "core/host_values.hpp"
#include "core/layout.hpp"
#include "hstu/time_bias/arguments.hpp"
#include "hstu/time_bias/params.hpp"

namespace hyperfuse::hstu {
namespace {

constexpr std::int64_t kMaxSide = std::int64_t{1} << 24U;
constexpr std::int64_t kMaxLayers = std::int64_t{1} << 16U;
constexpr std::string_view kBiasAxes = "[layers, B, repeat S, repeat S]";

// Queues a check that `holds` is true of every value.
template <class Holds>
void check_each(Bad kind, const Input& tensor, std::int64_t limit, Holds holds, Call& call) {
  call.enqueue([=](void* stream) {
    if (!may_check_values(tensor.device, stream)) return;
    HostValues host(tensor.device, stream);
    const void* values = host.fetch(tensor);
    const StridedIndex index(tensor);
    with_time_type(tensor.dtype, [&]<class T>() {
      for (std::int64_t i = 0, count = element_count(tensor.sizes); i < count; ++i) {
        const T value = static_cast<const T*>(values)[index.offset(i)];
        if (holds(value)) continue;
        const auto integer = static_cast<std::int64_t>(std::is_integral_v<T> ? value : 0);
        reject_value(bad(kind, i, integer, limit, 0, static_cast<double>(value)));
      }
    });
  });
}

EventPairs pairs_of(const Input& timestamps, std::int64_t repeat, Call& call) {
  using enum DType;
  check_range("repeat", repeat, 1, kMaxSide);
  const Shape& sizes = timestamps.sizes;
  Check("timestamps", timestamps, call.device())
      .dtype({int32, int64, float32, float64})
      .shape_if(sizes.size() == 2 && sizes[1] <= kMaxSide / repeat,
                "[B, S] with repeat S at most 2^24");
  if (timestamps.dtype == float32 || timestamps.dtype == float64) {
    const auto is_finite = [](auto value) { return std::isfinite(value); };
    check_each(Bad::event_time, timestamps, 0, is_finite, call);
  }
  return {.sequences = sizes[0],
          .size = static_cast<int>(sizes[1]),
          .repeat = static_cast<int>(repeat),
          .are_given = false,
          .values = timestamps.data,
          .dtype = timestamps.dtype,
          .strides = {stride_of(timestamps, 0), stride_of(timestamps, 1), 0},
          .errors = call.error_sink(reject_value)};
}

Buckets buckets_of(const TimeBiasArgs& args) {
  const Shape& sizes = args.weights.sizes;
  Check("weights", args.weights, args.weights.device)
      .floating()
      .shape_if(sizes.size() == 2 && sizes[0] >= 1 && sizes[0] <= kMaxLastBucket + 1 &&
                    sizes[1] <= kMaxLayers,
                "[K + 1, layers] with K from 0 to 1024 and at most 65536 layers");
  return {static_cast<int>(sizes[0] - 1), args.bucket_divisor};
}

Shape bias_shape(std::int64_t layers, const EventPairs& pairs) {
  return {layers, pairs.sequences, pairs.side(), pairs.side()};
}

bool is_empty(const auto& problem) {
  return problem.layers == 0 || problem.pairs.sequences == 0 || problem.pairs.size == 0;
}

void plan_sums(const EventPairs& pairs, const Buckets& buckets, const Input& terms, OutputPtr sums,
               DType sum_dtype, bool layers_first, Call& call) {
  const auto layers = static_cast<int>(terms.sizes[0]);
  const int count = buckets.scale.last + 1;
  const BucketSums problem{.pairs = pairs,
                           .dtype = terms.dtype,
                           .layers = layers,
                           .terms = terms.data,
                           .strides = {stride_of(terms, 0), stride_of(terms, 1),
                                       stride_of(terms, 2), stride_of(terms, 3)},
                           .sums = sums,
                           .sum_dtype = sum_dtype,
                           .bucket_stride = layers_first ? 1 : layers,
                           .layer_stride = layers_first ? count : 1};
  if (is_empty(problem)) return call.enqueue_zeros(sums, count * layers, sum_dtype);
  choose_and_dispatch("sum_by_bucket", problem, problem.dtype, call, buckets);
}

}  // namespace

void plan(const TimeBiasArgs& args, Call& call) {
  const Input& weights = args.weights;
  const Buckets buckets = buckets_of(args);
  call.run_on(weights.device);
  const EventPairs pairs = pairs_of(args.timestamps, args.repeat, call);
  const Shape sizes = bias_shape(weights.sizes[1], pairs);
  const BucketLookup problem{.pairs = pairs,
                             .dtype = weights.dtype,
                             .layers = static_cast<int>(sizes[0]),
                             .weights = weights.data,
                             .bucket_stride = stride_of(weights, 0),
                             .layer_stride = stride_of(weights, 1),
                             .out = call.output("out", args.out, weights.dtype, kBiasAxes, sizes)};
  if (!is_empty(problem))
    choose_and_dispatch("bucket_lookup", problem, problem.dtype, call, buckets);
}

void plan(const TimeBiasBackwardArgs& args, Call& call) {
  const Input& weights = args.forward.weights;
  const Buckets buckets = buckets_of(args.forward);
  call.run_on(weights.device);
  const EventPairs pairs = pairs_of(args.forward.timestamps, args.forward.repeat, call);
  Check("grad_out", args.grad_out, weights.device)
      .dtype({weights.dtype})
      .shape(kBiasAxes, bias_shape(weights.sizes[1], pairs));
  const OutputPtr sums = call.output("grad_weights", args.grad_weights, weights.dtype,
                                     "[K + 1, layers]", weights.sizes);
  plan_sums(pairs, buckets, args.grad_out, sums, weights.dtype, false, call);
}

void plan(const TimeBucketsArgs& args, Call& call) {
  check_range("num_buckets", args.num_buckets, 0, kMaxLastBucket);
  const Buckets buckets(static_cast<int>(args.num_buckets), args.bucket_divisor);
  call.run_on(args.timestamps.device);
  const EventPairs pairs = pairs_of(args.timestamps, 1, call);
  const Shape sizes{pairs.sequences, pairs.size, pairs.size};
  const BucketLookup problem{.pairs = pairs,
                             .dtype = DType::int32,
                             .layers = 1,
                             .weights = nullptr,
                             .bucket_stride = 0,
                             .layer_stride = 0,
                             .out = call.output("out", args.out, DType::int32, "[B, S, S]", sizes)};
  if (!is_empty(problem))
    choose_and_dispatch("bucket_lookup", problem, problem.dtype, call, buckets);
}

void plan(const SumByBucketArgs& args, Call& call) {
  check_range("count", args.count, 1, kMaxLastBucket + 1);
  check_range("repeat", args.repeat, 1, kMaxSide);
  const Shape& sizes = args.terms.sizes;
  Check("terms", args.terms, args.terms.device)
      .floating()
      .shape_if(sizes.size() == 4 && sizes[0] <= kMaxLayers && sizes[2] == sizes[3] &&
                    sizes[2] <= kMaxSide && sizes[2] % args.repeat == 0,
                std::string(kBiasAxes) + " with at most 65536 layers and repeat S at most 2^24");
  call.run_on(args.terms.device);
  const Input& given = args.buckets;
  const std::int64_t size = sizes[2] / args.repeat;
  Check("buckets", given, call.device())
      .dtype({DType::int32, DType::int64})
      .shape("[B, S, S]", {sizes[1], size, size});
  const auto in_range = [count = args.count](auto bucket) { return bucket >= 0 && bucket < count; };
  check_each(Bad::bucket, given, args.count - 1, in_range, call);
  const EventPairs pairs{.sequences = sizes[1],
                         .size = static_cast<int>(size),
                         .repeat = static_cast<int>(args.repeat),
                         .are_given = true,
                         .values = given.data,
                         .dtype = given.dtype,
                         .strides = {stride_of(given, 0), stride_of(given, 1), stride_of(given, 2)},
                         .errors = call.error_sink(reject_value)};
  Buckets buckets;
  buckets.scale.last = static_cast<int>(args.count - 1);
  const OutputPtr sums =
      call.output("sums", args.sums, DType::float32, "[layers, count]", {sizes[0], args.count});
  plan_sums(pairs, buckets, args.terms, sums, DType::float32, true, call);
}

}  // namespace hyperfuse::hstu
