from functools import partial

import torch

from attention_helpers import check_time_bias
from helpers import (
    FP32,
    gradients,
)
from hyperfuse import _reference, compat, hstu
from hyperfuse._cli.samples import Sampler
from records import DTYPES, Kernels, Record, in_turn, sized, with_defaults


def good(function, sampler):
    given = {"weights": sampler.normal(9, 2), "timestamps": sampler.timestamps(2, 3)}
    return with_defaults(function, given)


def good_sums(sampler):
    buckets = torch.arange(4, device=sampler.device)
    return {"rab_time_grad": sampler.normal(2, 1, 4, 4), "bucket_timestamps": buckets}


def sums_by_bucket(rab_time_grad, bucket_timestamps):
    of_pairs = rab_time_grad.view(2, 2, 2, 2, 2).sum((2, 4)).flatten(1)
    return of_pairs.new_zeros(2, 128).index_add(1, bucket_timestamps, of_pairs)


def random_time_bias(device, draw):
    time_dtypes = [torch.int32, torch.int64, FP32, torch.float64]
    for dtype, time_dtype, repeat in in_turn(DTYPES, time_dtypes, [1, 2, 3]):
        sampler, layout = Sampler(device, draw.getrandbits(31)), draw.layout()
        layers, sequences, events = (draw.randint(0, most) for most in (19, 3, 70))
        check_time_bias(
            layout(sampler.normal(draw.randint(1, 1025), layers, dtype=dtype)),
            layout((sampler.normal(sequences, events) * 4).sinh().to(time_dtype)),
            bucket_divisor=draw.either(0.301, 0.02, 3.0, 1e-9),
            repeat=repeat,
        )
    return Kernels(["bucket_lookup", "sum_by_bucket"], ["bucket_lookup", "sum_by_bucket"])


def time_bias_job(sampler):
    bias = partial(hstu.time_bias, timestamps=sampler.timestamps(2, 150), repeat=2)
    weights, grad = sampler.normal(129, 3), sampler.normal(3, 2, 300, 300)
    return lambda: (bias(weights), *gradients(bias, [weights], [grad]))


BAD = {
    "time_bias": [
        ("weights", sized(129), "[K + 1, layers]", "[129]"),
        ("weights", sized(1026, 2), "K from 0 to 1024", "[1026, 2]"),
        ("weights", sized(0, 2), "K from 0 to 1024", "[0, 2]"),
        ("timestamps", sized(3), "[B, S]", "[3]"),
        ("timestamps", sized(1, 2**24 + 1), "at most 2^24", "[1, 16777217]"),
        ("timestamps", torch.Tensor.bfloat16, "int32, int64, float32 or float64", "bfloat16"),
        ("repeat", 0, "1 to", "0"),
        ("bucket_divisor", -0.301, "positive", "-0.301"),
        ("bucket_divisor", 1e-60, "positive in float32", "1e-60"),
    ],
    "time_buckets": [
        ("bucket_divisor", float("nan"), "finite", "nan"),
        ("num_buckets", 1025, "0 to 1024", "1025"),
    ],
}
RANDOM, STRESS = {"time_bias": random_time_bias}, {"time_bias": time_bias_job}


def record(name, *operators):
    function = getattr(hstu, name)
    bad = {lambda sampler: (function, good(function, sampler)): BAD[name]}
    return Record(
        function, operators, partial(good, function), getattr(_reference, name), bad, RANDOM, STRESS
    )


SUMS = compat.rab_time_backward_triton
BAD_SUMS = {
    lambda sampler: (SUMS, good_sums(sampler)): [
        ("bucket_timestamps", sized(5), "[1, 2, 2]", "[5]")
    ]
}
RECORDS = [
    record("time_bias", "hstu_time_bias", "hstu_time_bias_backward"),
    record("time_buckets", "hstu_time_buckets"),
    Record(SUMS, ["hstu_sum_by_bucket"], good_sums, sums_by_bucket, BAD_SUMS, RANDOM),
]
