// The argument tables of `time_bias`, its backward, `time_buckets` and `sum_by_bucket`.
#pragma once

#include "core/argument_table.hpp"
#include "hyperfuse/hstu.hpp"

namespace hyperfuse::hstu {

inline constexpr std::tuple kTimeBiasArguments{
    Tensor{"weights", HF_MEMBER(weights)},
    Tensor{"timestamps", HF_MEMBER(timestamps)},
    Setting{"bucket_divisor", HF_MEMBER(bucket_divisor)},
    Setting{"repeat", HF_MEMBER(repeat)},
};

inline constexpr auto kTimeBias = make_operator<TimeBiasArgs>(
    "hstu_time_bias", kTimeBiasArguments, std::tuple{Tensor{"out", HF_MEMBER(out)}});

inline constexpr auto kTimeBiasBackward = make_operator<TimeBiasBackwardArgs>(
    "hstu_time_bias_backward",
    std::tuple{Tensor{"grad_out", HF_MEMBER(grad_out)}, of_forward(kTimeBiasArguments)},
    std::tuple{Tensor{"grad_weights", HF_MEMBER(grad_weights)}});

inline constexpr auto kTimeBuckets =
    make_operator<TimeBucketsArgs>("hstu_time_buckets",
                                   std::tuple{Tensor{"timestamps", HF_MEMBER(timestamps)},
                                              Setting{"num_buckets", HF_MEMBER(num_buckets)},
                                              Setting{"bucket_divisor", HF_MEMBER(bucket_divisor)}},
                                   std::tuple{Tensor{"out", HF_MEMBER(out)}});

inline constexpr auto kSumByBucket = make_operator<SumByBucketArgs>(
    "hstu_sum_by_bucket",
    std::tuple{Tensor{"terms", HF_MEMBER(terms)}, Tensor{"buckets", HF_MEMBER(buckets)},
               Setting{"count", HF_MEMBER(count)}, Setting{"repeat", HF_MEMBER(repeat)}},
    std::tuple{Tensor{"sums", HF_MEMBER(sums)}});

void plan(const TimeBiasArgs& args, Call& call);
void plan(const TimeBiasBackwardArgs& args, Call& call);
void plan(const TimeBucketsArgs& args, Call& call);
void plan(const SumByBucketArgs& args, Call& call);

}  // namespace hyperfuse::hstu
