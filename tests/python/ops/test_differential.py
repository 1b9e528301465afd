"""Seeded random calls of every operator, in every type, layout and setting, against float64.

Each test draws calls of one kind, and asserts that they reached that kind's kernels.
DIFFERENTIAL_CASES sets how many calls it makes at least.
"""

import os
from itertools import cycle, islice, product
from random import Random

import pytest
import torch

from attention_helpers import CLOCKS, check_time_bias, sample_call
from helpers import (
    BF16,
    FP16,
    FP32,
    LAYOUTS,
    STEPS,
    assert_accurate,
    assert_gradients_accurate,
    by_speed,
    norm_settings,
)
from hyperfuse import mhc
from hyperfuse._ops.library import active_backend
from hyperfuse._samples import Sampler
from layer_helpers import NAMES, assert_layer_call_accurate, sample_layer_call
from paged_helpers import PagedCall

CASES = int(os.environ.get("DIFFERENTIAL_CASES", 12))
DTYPES = [BF16, FP16, FP32]


class Draws(Random):
    def either(self, *values):
        return self.choice(values)

    def layout(self):
        return self.choice([torch.clone, *LAYOUTS])


@pytest.fixture
def draw(request):
    return Draws(request.node.name)


@pytest.fixture
def assert_reached(device, kernels, record_property):
    def check(on_cpu, on_gpu, on_sm90=()):
        record_property("kernels", dict(kernels.counts))
        backend = active_backend(device)
        if backend == "sm90":
            assert kernels.names("sm90") >= set(on_sm90)
        if device.type == "cpu":
            assert kernels.names(backend) >= set(on_cpu)
        else:
            assert kernels.names("cuda") | kernels.names("sm90") >= set(on_gpu)

    return check


def in_turn(*choices):
    """Every combination, and again until there are CASES."""
    combinations = list(product(*choices))
    return islice(cycle(combinations), max(CASES, len(combinations)))


def check_mhc(draw, device, name, tokens, n, d, dtype):
    sampler = Sampler(device, draw.getrandbits(31))
    inputs = [*map(draw.layout(), sampler.mhc_inputs(name, tokens, n, d, dtype))]
    options = {}
    if name in STEPS:
        options = draw.either({}, norm_settings(sampler, d, draw.choice(DTYPES))) | {
            "sinkhorn_iters": draw.randint(1, 100),
            "eps": draw.either(0.0, 1e-6, 1e-2),
            "norm_eps": draw.either(1e-6, 0.5),
            "post_mult": draw.either(2.0, -0.5),
        }
    assert_accurate(getattr(mhc, name), *inputs, **options)
    # The bound is PyTorch's error, which over only a few values can be small by luck.
    if tokens >= 8 and d >= 8 and n >= 2:
        assert_gradients_accurate(name, inputs, **options)


def test_mhc_of_any_shape(device, draw, assert_reached):
    widest = by_speed(device, 9000, 2200, 1100)
    for name, dtype in in_turn(mhc.__all__ + STEPS, DTYPES):
        tokens = draw.randint(1, by_speed(device, 700, 150, 40))
        n = draw.either(4, draw.randint(1, 8))
        d = draw.either(draw.randint(1, 300), draw.randrange(8, widest, 8))
        check_mhc(draw, device, name, tokens, n, d, dtype)
    check_mhc(draw, device, "post_pre", 21, 2, draw.randrange(8, widest, 8), BF16)
    check_mhc(draw, device, "post_pre", 21, 3, draw.randrange(9, 300, 2), BF16)
    general = ["post", "post_backward", "pre_backward", "sinkhorn", "sinkhorn_backward"]
    general += ["weighted_broadcast_reduce"]
    assert_reached(
        [*general, "pre", "post_pre"],
        [*general, "pre_two_pass", "post_pre_two_pass", "post + pre_two_pass"],
    )


def test_mhc_of_a_model_s_shape(gpu, draw, kernels, record_property):
    for name, dtype in in_turn([*STEPS, "head"], DTYPES):
        d = draw.randrange(72, 16384 // dtype.itemsize + 1, 8)
        check_mhc(draw, gpu, name, 640 * 4096 // d + draw.randint(1, 300), 4, d, dtype)
    record_property("kernels", dict(kernels.counts))
    assert "pre_backward_fused" in kernels.names("cuda")
    if active_backend(gpu) == "sm90":
        backward = {"pre_backward_one_pass", "pre_backward_two_pass"}
        assert kernels.names("sm90") == {"pre_one_pass", "post_pre_one_pass", *backward}


def attention_arguments(draw, bias_mode, lengths, most_queries, largest_size):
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


@pytest.mark.parametrize("split_kv", [False, True], ids=["prefill", "split-KV"])
@pytest.mark.parametrize("bias_mode", ["none", "relative", "dense"])
def test_attention(device, draw, assert_reached, bias_mode, split_kv):
    sizes = [32, 64, 128, 256]
    if split_kv and device.type == "cpu":  # It has no such kernel, and dense biases are large.
        sizes = [32]
    cases = product(sizes, DTYPES) if split_kv else in_turn(sizes, DTYPES)
    for largest_size, dtype in cases:
        longest = by_speed(device, 700, 400, 150)
        lengths = [draw.randint(0, longest) for _ in range(draw.randint(0, 3))]
        lengths.append(draw.randint(2048, 3200) if split_kv else draw.randint(1, longest))
        draw.shuffle(lengths)
        arguments = attention_arguments(draw, bias_mode, lengths, 32 * split_kv, largest_size)
        call = sample_call(Sampler(device, draw.getrandbits(31)), dtype=dtype, **arguments)
        layout = draw.layout()
        call.map(lambda t, layout=layout: layout(t) if t.dim() else t).assert_accurate()
    forward = "attention" if bias_mode == "none" else f"attention_{bias_mode}"
    on_gpu = [forward + "_split_kv" * split_kv, f"{forward}_backward"]
    assert_reached([forward, f"{forward}_backward"], on_gpu, on_gpu)


@pytest.mark.parametrize("bias_mode", ["none", "relative"])
def test_paged_attention(device, draw, assert_reached, bias_mode):
    for largest_size, dtype in in_turn([32, 64, 128, 256], DTYPES):
        longest = by_speed(device, 3200, 600, 150)
        lengths = [draw.randint(1, longest) for _ in range(draw.randint(1, 4))]
        most_queries = draw.either(4, 40, longest // 2)
        arguments = attention_arguments(draw, bias_mode, lengths, most_queries, largest_size)
        sampler = Sampler(device, draw.getrandbits(31))
        call = sample_call(sampler, dtype=dtype, **arguments | {"spare": None})
        paged = PagedCall(call, draw.either(16, 32, 64, 128, 256), fp8=draw.either(True, False))
        paged.assert_accurate(append=draw.either(True, False))
    assert_reached(*[["paged_attention"]] * 3)


def test_the_operators_around_attention(device, draw, assert_reached):
    for name, dtype in in_turn([*NAMES, "gated_norm"], DTYPES):
        options = {"weights": draw.either(None, dtype, FP32)}
        if name != "silu":
            options["eps"] = draw.either(1e-6, 0.5)
        if name == "gated_norm":
            options |= {key: draw.either(True, False) for key in ("group_norm", "concat")}
            options |= {
                "dropout": draw.either(0.0, draw.random()),
                "weights": draw.either(None, dtype),
            }
        elif name != "silu":
            options["residual"] = draw.either(None, FP32)
        size = draw.either(draw.randrange(8, 257, 8), draw.randint(8, 256))
        shape = draw.randint(1, by_speed(device, 3000, 300, 40)), draw.randint(1, 16), size
        inputs, settings = sample_layer_call(
            Sampler(device, draw.getrandbits(31)), name, *shape, dtype, **options
        )
        assert_layer_call_accurate(name, [*map(draw.layout(), inputs)], settings)
    kernels = [
        name + way for name in ("layer_norm", "silu", "gated_norm") for way in ("", "_backward")
    ]
    assert_reached(kernels, kernels)


def test_time_bias(device, draw, assert_reached):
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
    assert_reached(["bucket_lookup", "sum_by_bucket"], ["bucket_lookup", "sum_by_bucket"])
