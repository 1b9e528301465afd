"""Seeded random calls of every operator, in every type, layout and setting, against float64.

DIFFERENTIAL_CASES sets how many there are for each family and back end.
"""

import os

import pytest
import torch
from hypothesis import Phase, given, seed, settings
from hypothesis import strategies as st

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
from hyperfuse._samples import Sampler

PART = 100
CASES = int(os.environ.get("DIFFERENTIAL_CASES", 60))
each_part = pytest.mark.parametrize("part", range(-(-CASES // PART)))
dtypes = st.sampled_from([BF16, FP16, FP32])
layouts = st.sampled_from([torch.clone, *LAYOUTS])


def explore(part, check):
    """Calls check(draw). A failure is not shrunk, since that takes minutes."""

    @seed(part)
    @settings(max_examples=min(CASES, PART), phases=[Phase.generate])
    @given(st.data())
    def run(data):
        check(data.draw)

    run()


def step_settings(draw, sampler, d):
    norm_dtype = draw(st.none() | dtypes)
    return (norm_settings(sampler, d, norm_dtype) if norm_dtype else {}) | {
        "sinkhorn_iters": draw(st.integers(1, 100)),
        "eps": draw(st.sampled_from([0.0, 1e-6, 1e-2])),
        "norm_eps": draw(st.sampled_from([1e-6, 0.5])),
        "post_mult": draw(st.sampled_from([2.0, -0.5])),
    }


@each_part
def test_mhc(device, part):
    def check(draw):
        sampler = Sampler(device, part)
        name = draw(st.sampled_from(STEPS) | st.sampled_from(mhc.__all__))
        tokens = draw(st.integers(1, by_speed(device, 700, 150, 40)))
        n = draw(st.just(4) | st.integers(1, 8))
        widest = by_speed(device, 9000, 2200, 1100)
        d = draw(st.integers(1, 300) | st.sampled_from(range(8, widest, 8)))
        inputs = [*map(draw(layouts), sampler.mhc_inputs(name, tokens, n, d, draw(dtypes)))]
        options = step_settings(draw, sampler, d) if name in STEPS else {}
        assert_accurate(getattr(mhc, name), *inputs, **options)
        # The bound is PyTorch's error, which over only a few values can be small by luck.
        if tokens >= 8 and d >= 8 and n >= 2:
            assert_gradients_accurate(name, inputs, **options)

    explore(part, check)


@st.composite
def attention_arguments(draw, longest):
    lengths = draw(st.lists(st.integers(0, longest), min_size=1, max_size=4))
    heads = draw(st.integers(1, 3))
    size = st.sampled_from(range(8, 257, 8)) | st.integers(1, 256)
    counts = st.none() | st.tuples(*(st.integers(0, length) for length in lengths)).map(list)
    distance = st.just(0) | st.integers(1, longest)
    slices = st.sampled_from([1, len(lengths)]), st.sampled_from([1, heads])
    return {
        "lengths": lengths,
        "heads": heads,
        "sizes": (draw(size), draw(size)),
        "dtype": draw(dtypes),
        "queries": draw(counts),
        "targets": draw(counts),
        "spare": draw(st.none() | st.integers(0, 9)),
        "bias": draw(st.none() | st.tuples(*slices, dtypes)),
        "mask": draw(st.none() | st.tuples(*slices, dtypes | st.just(torch.bool))),
        "scale": draw(st.sampled_from([None, 1.0, -0.25, "one", "rows"])),
        "causal": draw(st.booleans()),
        "max_attn_len": draw(distance),
        "min_full_attn_seq_len": draw(distance),
        "contextual_seq_len": draw(distance),
        "buckets": draw(st.none() | st.integers(0, 1024)),
        "positions": draw(st.none() | st.integers(1, 2 * longest)),
        "clock": draw(st.sampled_from(list(CLOCKS))),
        "query_clock": draw(st.booleans()),
    }


@each_part
def test_attention(device, part):
    def check(draw):
        arguments = draw(attention_arguments(by_speed(device, 700, 500, 150)))
        call, layout = sample_call(Sampler(device, part), **arguments), draw(layouts)
        call.map(lambda tensor: layout(tensor) if tensor.dim() else tensor).assert_accurate()

    explore(part, check)


@each_part
def test_time_bias(device, part):
    def check(draw):
        sampler, layout = Sampler(device, part), draw(layouts)
        layers, sequences, events = (draw(st.integers(0, most)) for most in (19, 3, 70))
        time_dtype = draw(st.sampled_from([torch.int32, torch.int64, FP32, torch.float64]))
        check_time_bias(
            layout(sampler.normal(draw(st.integers(1, 1025)), layers, dtype=draw(dtypes))),
            layout((sampler.normal(sequences, events) * 4).sinh().to(time_dtype)),
            bucket_divisor=draw(st.sampled_from([0.301, 0.02, 3.0, 1e-9])),
            repeat=draw(st.integers(1, 3)),
        )

    explore(part, check)
