"""HSTU attention against float64."""

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch.testing import assert_close

from helpers import BF16, FP16, FP32, assert_accurate, each_dtype
from hyperfuse import _plain, hstu
from hyperfuse._samples import Sampler, in_float64

each_head_size = pytest.mark.parametrize("size", [32, 64, 128, 256])
causal_or_not = pytest.mark.parametrize("causal", [True, False], ids=["causal", "full"])


def check(sampler, lengths, heads, qk_size, v_size, dtype, **settings):
    inputs = sampler.attention_inputs(lengths, heads, qk_size, v_size, dtype)
    assert_accurate(hstu.attention, *inputs, max([*lengths, 1]), alpha=qk_size**-0.5, **settings)


@each_dtype
@pytest.mark.parametrize(
    ("size", "heads", "longest"), [(32, 2, 4096), (64, 8, 1024), (128, 4, 2048), (256, 2, 4096)]
)
def test_the_stated_tolerances(sampler, size, heads, longest, dtype):
    if sampler.device.type == "cpu" and size > 32:
        longest //= 8
    offsets = torch.tensor([0, longest, longest + 301], device=sampler.device)
    q, k, v = (sampler.uniform(longest + 301, heads, size).to(dtype) for _ in range(3))
    out = hstu.attention(q, k, v, offsets, longest)
    truth = _plain.attention(*in_float64([q, k, v, offsets]), longest)
    tolerance = {FP32: 1e-4, FP16: 1e-3, BF16: 1e-2}[dtype]
    assert_close(out.double(), truth, rtol=tolerance, atol=tolerance)


@each_dtype
@each_head_size
@causal_or_not
def test_lengths_around_tile_edges(sampler, size, dtype, causal):
    check(sampler, [0, 63, 64, 65, 127, 129, 0, 256, 385], 2, size, size, dtype, causal=causal)


@each_dtype
@pytest.mark.parametrize("lengths", [[0, 1, 0, 1], [1], [0, 0], []], ids=str)
def test_empty_and_tiny_sequences(sampler, lengths, dtype):
    check(sampler, lengths, 3, 64, 64, dtype)


@each_dtype
@pytest.mark.parametrize(
    ("qk_size", "v_size"), [(25, 25), (50, 50), (96, 64), (192, 128), (8, 200), (1, 1)]
)
def test_other_head_sizes(sampler, qk_size, v_size, dtype):
    check(sampler, [200, 3, 131], 2, qk_size, v_size, dtype)


@each_head_size
@causal_or_not
@pytest.mark.parametrize("dtype", [BF16, FP16], ids=str)
def test_many_items_for_each_block(gpu, size, dtype, causal):
    lengths = [700] * 30 + [(37 * i) % 200 for i in range(150)] + [2500]
    check(Sampler(gpu), lengths, 4, size, size, dtype, causal=causal)


def test_more_sequences_than_the_planner_has_threads(gpu):
    check(Sampler(gpu), [i % 5 for i in range(2100)], 1, 32, 32, BF16)


@given(
    lengths=st.lists(st.integers(0, 300), max_size=5),
    heads=st.integers(1, 3),
    qk_size=st.integers(1, 256) | st.sampled_from(range(8, 257, 8)),
    v_size=st.sampled_from(range(8, 257, 8)) | st.integers(1, 256),
    dtype=st.sampled_from([BF16, FP16, FP32]),
    causal=st.booleans(),
    scale=st.sampled_from([None, 1.0, -0.25]),
)
def test_any_shape_and_settings(device, lengths, heads, qk_size, v_size, dtype, **settings):
    check(Sampler(device), lengths, heads, qk_size, v_size, dtype, **settings)


def test_a_small_scale_does_not_underflow_in_fp16(sampler):
    q, k, v, offsets = sampler.attention_inputs([300], 2, 64, 64, FP16)
    inputs = [q, k, v * 1000, offsets]
    truth = _plain.attention(*in_float64(inputs), 300, alpha=0.125, scale=1e-7)
    out = hstu.attention(*inputs, 300, alpha=0.125, scale=1e-7)
    assert_close(out.double(), truth, rtol=0, atol=2**-9 * float(truth.abs().max()))


def test_a_sequence_longer_than_max_seq_len_is_computed_in_full(sampler):
    inputs = sampler.attention_inputs([300, 10], 2, 32, 32, BF16)
    assert_accurate(hstu.attention, *inputs, 16, alpha=0.2)


def test_float64_on_the_cpu():
    inputs = in_float64(Sampler("cpu").attention_inputs([9, 30], 2, 7, 5, FP32))
    assert_close(hstu.attention(*inputs, 30), _plain.attention(*inputs, 30), rtol=1e-12, atol=1e-12)
