// The time bias on its own.
#include "torch_call.hpp"

namespace hyperfuse::binding {
namespace {

hstu::TimeBiasArgs time_bias_args(const Tensor& weights, const Tensor& timestamps,
                                  double bucket_divisor, std::int64_t repeat) {
  return {.weights = input("weights", weights),
          .timestamps = input("timestamps", timestamps),
          .bucket_divisor = bucket_divisor,
          .repeat = repeat};
}

Tensor time_bias(const Tensor& weights, const Tensor& timestamps, double bucket_divisor,
                 std::int64_t repeat) {
  const hstu::TimeBiasArgs args = time_bias_args(weights, timestamps, bucket_divisor, repeat);
  return run(args, args.out);
}

Tensor time_bias_backward(const Tensor& grad_out, const Tensor& weights, const Tensor& timestamps,
                          double bucket_divisor, std::int64_t repeat) {
  const hstu::TimeBiasBackwardArgs args{time_bias_args(weights, timestamps, bucket_divisor, repeat),
                                        input("grad_out", grad_out)};
  return run(args, args.grad_weights);
}

Tensor time_buckets(const Tensor& timestamps, std::int64_t num_buckets, double bucket_divisor) {
  const hstu::TimeBucketsArgs args{.timestamps = input("timestamps", timestamps),
                                   .num_buckets = num_buckets,
                                   .bucket_divisor = bucket_divisor};
  return run(args, args.out);
}

Tensor sum_by_bucket(const Tensor& terms, const Tensor& buckets, std::int64_t count,
                     std::int64_t repeat) {
  const hstu::SumByBucketArgs args{.terms = input("terms", terms),
                                   .buckets = input("buckets", buckets),
                                   .count = count,
                                   .repeat = repeat};
  return run(args, args.sums);
}

void implement(Library& library) {
  library.impl("hstu_time_bias", TORCH_BOX(&time_bias));
  library.impl("hstu_time_bias_backward", TORCH_BOX(&time_bias_backward));
  library.impl("hstu_time_buckets", TORCH_BOX(&time_buckets));
  library.impl("hstu_sum_by_bucket", TORCH_BOX(&sum_by_bucket));
}

}  // namespace

STABLE_TORCH_LIBRARY_FRAGMENT(hyperfuse, library) {
  library.def(
      "hstu_time_bias(Tensor weights, Tensor timestamps, float bucket_divisor, int repeat) -> "
      "Tensor");
  library.def(
      "hstu_time_bias_backward(Tensor grad_out, Tensor weights, Tensor timestamps, float "
      "bucket_divisor, int repeat) -> Tensor");
  library.def(
      "hstu_time_buckets(Tensor timestamps, int num_buckets, float bucket_divisor) -> Tensor");
  library.def("hstu_sum_by_bucket(Tensor terms, Tensor buckets, int count, int repeat) -> Tensor");
}

STABLE_TORCH_LIBRARY_IMPL(hyperfuse, CPU, library) { implement(library); }
STABLE_TORCH_LIBRARY_IMPL(hyperfuse, CUDA, library) { implement(library); }

}  // namespace hyperfuse::binding
