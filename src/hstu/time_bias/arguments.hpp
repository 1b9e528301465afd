// The argument tables of `time_bias`, its backward, `time_buckets` and `sum_by_bucket`.
#pragma once

#include "core/argument_table.hpp"
#include "hyperfuse/hstu.hpp"

namespace hyperfuse::hstu {

inline constexpr std::tuple kTimeBiasArguments{HF_TENSOR(weights), HF_TENSOR(timestamps),
                                               HF_SETTING(bucket_divisor), HF_SETTING(repeat)};

inline constexpr auto kTimeBias =
    make_operator<TimeBiasArgs>("hstu_time_bias", kTimeBiasArguments, std::tuple{HF_TENSOR(out)});

inline constexpr auto kTimeBiasBackward = make_operator<TimeBiasBackwardArgs>(
    "hstu_time_bias_backward", std::tuple{HF_TENSOR(grad_out), of_forward(kTimeBiasArguments)},
    std::tuple{HF_TENSOR(grad_weights)});

inline constexpr auto kTimeBuckets = make_operator<TimeBucketsArgs>(
    "hstu_time_buckets",
    std::tuple{HF_TENSOR(timestamps), HF_SETTING(num_buckets), HF_SETTING(bucket_divisor)},
    std::tuple{HF_TENSOR(out)});

inline constexpr auto kSumByBucket = make_operator<SumByBucketArgs>(
    "hstu_sum_by_bucket",
    std::tuple{HF_TENSOR(terms), HF_TENSOR(buckets), HF_SETTING(count), HF_SETTING(repeat)},
    std::tuple{HF_TENSOR(sums)});

void plan(const TimeBiasArgs& args, Call& call);
void plan(const TimeBiasBackwardArgs& args, Call& call);
void plan(const TimeBucketsArgs& args, Call& call);
void plan(const SumByBucketArgs& args, Call& call);

}  // namespace hyperfuse::hstu
