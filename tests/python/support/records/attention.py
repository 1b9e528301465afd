from functools import partial
from itertools import product

import torch

from attention_helpers import CLOCKS, sample_call, with_relative_bias
from helpers import (
    BF16,
    FP16,
    FP32,
    by_speed,
    tf32,
)
from hyperfuse import _reference, hstu
from hyperfuse._cli.samples import Sampler
from records import DTYPES, D, Kernels, Record, in_turn, sized, with_defaults


def attention_arguments(sampler):
    """Returns every option. The members of the RelativeBias stand among the others."""
    call = sample_call(
        sampler, [4, 4], 2, (D, D), FP32, queries=[4, 4], spare=0, targets=[2, 1], scale=0.25,
        bias=(1, 2, FP32), mask=(2, 1, FP32), buckets=20, positions=3, query_clock=True,
        max_attn_len=2, min_full_attn_seq_len=1, contexts=[1, 2], bucket_divisor=1.5,
        target_group_size=2, ranges=8,
    )  # fmt: skip
    return call.arguments


def good(sampler):
    return with_defaults(hstu.attention, with_relative_bias(attention_arguments(sampler)))


def plain(sampler):
    inputs = sampler.attention_inputs([4, 6], 2, 16, 8, BF16)
    return dict(zip(["q", "k", "v", "seq_offsets"], inputs, strict=True), max_seq_len=6)


def with_queries(sampler):
    arguments = plain(sampler)
    return hstu.attention, arguments | {"q_offsets": arguments["seq_offsets"]}


def with_tensors(sampler):
    arguments = plain(sampler)
    counts = dict.fromkeys(("num_targets", "seq_lengths"), arguments["seq_offsets"].diff())
    pairs = dict.fromkeys(("bias", "mask"), sampler.normal(2, 2, 6, 6))
    return hstu.attention, arguments | counts | pairs | {"scale": sampler.normal(10)}


def with_relative(sampler):
    times = dict.fromkeys(("timestamps", "query_timestamps"), sampler.timestamps(10))
    weights = dict.fromkeys(("time_weights", "position_weights"), sampler.normal(5))
    arguments = with_tensors(sampler)[1] | times | weights
    return lambda **given: hstu.attention(**with_relative_bias(given)), arguments


def draw_arguments(draw, bias_mode, lengths, most_queries, largest_size):
    heads, longest = draw.randint(1, 4), max(lengths)

    def maybe(value):
        return draw.either(None, value)

    def size():
        return draw.either(draw.randrange(8, largest_size + 1, 8), draw.randint(1, largest_size))

    def distance():
        return draw.either(0, draw.randint(1, longest))

    def dense(*dtypes):
        return draw.either(1, len(lengths)), draw.either(1, heads), draw.choice(dtypes)

    def with_some_of(**options):
        kept = draw.choice(list(options))
        return {name: value if name == kept else maybe(value) for name, value in options.items()}

    queries = [
        draw.randint(min(length, 1), min(length, most_queries or length)) for length in lengths
    ]
    arguments = {
        "lengths": lengths,
        "heads": heads,
        "sizes": (size(), size()),
        "queries": queries if most_queries else maybe(queries),
        "targets": maybe([draw.randint(0, length) for length in lengths]),
        "spare": maybe(draw.randint(0, 9)),
        "scale": draw.either(None, 1.0, -0.25, "one"),
        "causal": draw.either(True, False),
        "max_attn_len": distance(),
        "min_full_attn_seq_len": distance(),
        "contextual_seq_len": distance(),
        "clock": draw.choice(list(CLOCKS)),
        "query_clock": draw.either(True, False),
    }
    if draw.either(True, False):
        arguments |= with_some_of(
            kv_heads=draw.choice([count for count in (1, 2) if heads % count == 0]),
            ranges=draw.randint(1, 8),
            contexts=[distance() for _ in lengths],
        )
        arguments["contextual_seq_len"] *= arguments["contexts"] is None
        arguments["target_group_size"] = draw.either(1, draw.randint(2, 40))
    relative = with_some_of(buckets=draw.randint(0, 1024), positions=draw.randint(1, 2 * longest))
    if bias_mode == "dense":
        arguments |= with_some_of(bias=dense(*DTYPES), mask=dense(*DTYPES, torch.bool))
        return arguments | draw.either({}, {"scale": "rows"}) | draw.either({}, relative)
    return arguments | (relative if bias_mode == "relative" else {})


def random_attention(device, draw, bias_mode, split_kv):
    sizes = [32, 64, 128, 256]
    if split_kv and device.type == "cpu":  # It has no such kernel, and dense biases are large.
        sizes = [32]
    cases = product(sizes, DTYPES) if split_kv else in_turn(sizes, DTYPES)
    for largest_size, dtype in cases:
        longest = by_speed(device, 700, 400, 150)
        lengths = [draw.randint(0, longest) for _ in range(draw.randint(0, 3))]
        lengths.append(draw.randint(2048, 3200) if split_kv else draw.randint(1, longest))
        draw.shuffle(lengths)
        arguments = draw_arguments(draw, bias_mode, lengths, 32 * split_kv, largest_size)
        call = sample_call(Sampler(device, draw.getrandbits(31)), dtype=dtype, **arguments)
        layout = draw.layout()
        call.map(lambda t, layout=layout: layout(t) if t.dim() else t).assert_accurate()
    forward = "attention" if bias_mode == "none" else f"attention_{bias_mode}"
    on_gpu = [forward + "_split_kv" * split_kv, f"{forward}_backward"]
    long = ["attention_long", "attention_long_backward"] * (bias_mode == "none" and not split_kv)
    return Kernels([forward, f"{forward}_backward"], on_gpu, on_gpu, long)


def random_tf32(device, draw):
    for largest_size, bias_mode in in_turn([8, 16, 32, 64, 128], ["none", "relative", "relative"]):
        lengths = [
            draw.randint(16, by_speed(device, 500, 40, 20)) for _ in range(draw.randint(1, 4))
        ]
        arguments = draw_arguments(draw, bias_mode, lengths, 0, largest_size)
        arguments |= dict.fromkeys(("queries", "kv_heads", "ranges")) | {
            "heads": draw.randint(1, 9)
        }
        call = sample_call(Sampler(device, draw.getrandbits(31)), dtype=FP32, **arguments)
        layout = draw.layout()
        with tf32():
            call.map(lambda t, layout=layout: layout(t) if t.dim() else t).assert_accurate()
    return Kernels(["attention"], *[["attention_tf32", "attention_tf32_backward"]] * 2)


def tf32_job(heads, size, sampler):
    options = {"buckets": 128, "positions": 100, "targets": [3, 0, 0, 9]}
    return tf32()(sample_call(sampler, [400, 0, 77, 260], heads, (size, size), FP32, **options).run)


def attention_job(size, dtype, sampler, longest=1300, **options):
    return sample_call(sampler, [longest, 0, 77, 260], 2, (size, size), dtype, **options).run


BAD = {
    with_tensors: [
        ("q", sized(10, 32), "[total, H, Dqk]", "[10, 32]"),
        ("q", sized(10, 2, 257), "1 to 256", "[10, 2, 257]"),
        ("q", sized(2**30, 2, 16), "at most 2^30", "[1073741824, 2, 16]"),
        ("k", sized(9, 2, 16), "[10, 2, 16]", "[9, 2, 16]"),
        ("k", torch.Tensor.half, "bfloat16", "float16"),
        ("v", sized(10, 1, 8), "[10, 2, 8]", "[10, 1, 8]"),
        ("v", sized(10, 2, 0), "1 to 256", "[10, 2, 0]"),
        ("seq_offsets", sized(0), "[B + 1]", "[0]"),
        ("seq_offsets", sized(1, 3), "[B + 1]", "[1, 3]"),
        ("seq_offsets", torch.Tensor.float, "int32 or int64", "float32"),
        ("alpha", float("inf"), "finite", "inf"),
        ("scale", float("nan"), "finite", "nan"),
        ("scale", sized(9), "[10]", "[9]"),
        ("scale", torch.Tensor.half, "float32", "float16"),
        ("num_targets", sized(3), "[B] = [2]", "[3]"),
        ("num_targets", torch.Tensor.float, "int32 or int64", "float32"),
        ("seq_lengths", sized(2, 1), "[B] = [2]", "[2, 1]"),
        ("max_attn_len", -1, "at least 0", "-1"),
        ("min_full_attn_seq_len", -2, "at least 0", "-2"),
        ("contextual_seq_len", -3, "at least 0", "-3"),
        ("bias", sized(6, 6), "[2, 2, 6, 6]", "[6, 6]"),
        ("bias", sized(3, 2, 6, 6), "[2, 2, 6, 6]", "[3, 2, 6, 6]"),
        ("bias", torch.Tensor.bool, "float32", "bool"),
        ("mask", sized(2, 2, 1, 6), "[2, 2, 6, 6]", "[2, 2, 1, 6]"),
        ("mask", torch.Tensor.int, "bool", "int32"),
        ("relative_bias", (None,) * 5, "a RelativeBias", "tuple"),
    ],
    with_relative: [
        ("time_weights", sized(1026), "K from 0 to 1024", "[1026]"),
        ("time_weights", sized(129, 1), "[K + 1]", "[129, 1]"),
        ("time_weights", torch.Tensor.long, "float32", "int64"),
        ("position_weights", sized(4), "[2 P - 1]", "[4]"),
        ("position_weights", sized(2**25 + 1), "P from 1 to 2^24", "[33554433]"),
        ("timestamps", None, "a tensor", "none"),
        ("timestamps", sized(9), "[rows of k] = [10]", "[9]"),
        ("timestamps", torch.Tensor.float, "int32, int64 or float64", "float32"),
        ("query_timestamps", sized(2, 5), "[rows of q] = [10]", "[2, 5]"),
        ("bucket_divisor", 0.0, "positive", "0"),
    ],
    with_queries: [
        ("max_seq_len", 0, "at least 1", "0"),
        ("q_offsets", sized(2), "[B + 1] = [3]", "[2]"),
        ("k", sized(12, 3, 16), "[12, 2, 16]", "[12, 3, 16]"),
        ("k", sized(2**30, 2, 16), "at most 2^30", "[1073741824, 2, 16]"),
        ("v", sized(9, 2, 8), "[10, 2, 8]", "[9, 2, 8]"),
    ],
}
RANDOM = {
    f"attention-{mode}-{way}": partial(random_attention, bias_mode=mode, split_kv=way == "split-KV")
    for mode in ("none", "relative", "dense")
    for way in ("prefill", "split-KV")
} | {"tf32": random_tf32}
STRESS = {
    **{f"attention-{size}": partial(attention_job, size, BF16) for size in (32, 64, 128, 256)},
    "attention-long": partial(attention_job, 64, BF16, longest=2500),
    "attention-fp32": partial(attention_job, 32, FP32),
    "attention-tf32": partial(tf32_job, 3, 25),
    "attention-tf32-wide": partial(tf32_job, 1, 128),
    "attention-relative": partial(attention_job, 64, BF16, buckets=128, positions=500),
    "attention-dense": partial(attention_job, 128, FP16, bias=(1, 1, FP16), max_attn_len=300),
    "attention-dense-tma": partial(attention_job, 64, BF16, longest=520, bias=(4, 2, BF16)),
    "attention-cached": partial(attention_job, 64, BF16, longest=2100, queries=[9, 0, 1, 30]),
    "attention-odd": partial(attention_job, 25, BF16, longest=300, bias=(1, 2, FP32)),
    "attention-short-relative": partial(
        attention_job, 32, BF16, longest=200, buckets=128, positions=200
    ),
    "attention-ranges": partial(attention_job, 64, BF16, ranges=3, kv_heads=1),
    "attention-groups": partial(
        attention_job, 128, BF16, contexts=[9, 0, 1, 3], targets=[200, 0, 9, 9], target_group_size=4
    ),
}
OPERATORS = ["hstu_attention", "hstu_attention_backward"]


def formula(shards=None, **arguments):
    """many_ranks.py has the calls with `shards`."""
    assert shards is None
    return _reference.attention(**arguments)


RECORDS = [Record(hstu.attention, OPERATORS, good, formula, BAD, RANDOM, STRESS)]
