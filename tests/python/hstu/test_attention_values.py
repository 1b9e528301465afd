"""HSTU attention and its gradients against float64, for every size and type."""

import pytest
import torch
from torch.testing import assert_close

from attention_helpers import AttentionCall, causal_or_not, each_head_size, sample_call
from helpers import BF16, FP16, FP32, by_speed, each_dtype, largest
from hyperfuse import _reference, hstu
from hyperfuse._cli.samples import Sampler, in_float64


def check(sampler, lengths, heads, qk_size, v_size, dtype, **settings):
    sample_call(sampler, lengths, heads, (qk_size, v_size), dtype, **settings).assert_accurate()


@each_dtype
@pytest.mark.parametrize(
    ("size", "heads", "longest"), [(32, 2, 4096), (64, 8, 1024), (128, 4, 2048), (256, 2, 4096)]
)
def test_the_stated_tolerances(sampler, size, heads, longest, dtype):
    longest //= by_speed(sampler.device, 1, 1 if size <= 64 else 4, 4 if size == 32 else 16)
    offsets = torch.tensor([0, longest, longest + 301], device=sampler.device)
    q, k, v, grad = (sampler.uniform(longest + 301, heads, size).to(dtype) for _ in range(4))
    call = AttentionCall(grad, q=q, k=k, v=v, seq_offsets=offsets, max_seq_len=longest)
    tolerance = {FP32: 1e-4, FP16: 1e-3, BF16: 1e-2}[dtype]
    for result, truth in zip(call.run(), call.truth(), strict=True):
        assert_close(result.double(), truth, rtol=tolerance, atol=tolerance)


@each_dtype
@each_head_size
@causal_or_not
def test_lengths_around_tile_edges(sampler, size, dtype, causal):
    longer = by_speed(sampler.device, [256, 385], [47, 49, 385], [])
    check(sampler, [0, 63, 64, 65, 127, 129, 0, *longer], 2, size, size, dtype, causal=causal)


@each_dtype
@pytest.mark.parametrize("lengths", [[0, 1, 0, 1], [1], [0, 0]], ids=str)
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
def test_many_work_tiles_for_each_block(gpu, size, dtype, causal):
    lengths = [700] * 30 + [(37 * i) % 200 for i in range(150)] + [2500]
    check(Sampler(gpu), lengths, 4, size, size, dtype, causal=causal)


def test_more_sequences_than_the_scheduler_has_threads(gpu):
    check(Sampler(gpu), [i % 5 for i in range(2100)], 1, 32, 32, BF16)


def test_a_small_scale_does_not_underflow_in_fp16(sampler):
    q, k, v, offsets = sampler.attention_inputs([300], 2, 64, 64, FP16)
    inputs = [q, k, v * 1000, offsets]
    truth = _reference.attention(*in_float64(inputs), 300, alpha=0.125, scale=1e-7)
    out = hstu.attention(*inputs, 300, alpha=0.125, scale=1e-7)
    assert_close(out.double(), truth, rtol=0, atol=2**-9 * float(truth.abs().max()))


@pytest.mark.parametrize(("size", "scale"), [(8000, 2**-12), (2**-6, 2**-12), (2**-12, 1.0)])
def test_fp16_gradients_neither_overflow_nor_underflow(sampler, size, scale):
    """At the first size, a loss scale's, `grad_out . v` is past what fp16 holds."""
    call = sample_call(sampler, [300], 2, (64, 64), FP16, scale=scale)
    call.grad_out *= size
    for result, truth in zip(call.run(), call.truth(), strict=True):
        assert largest(result - truth) <= 2**-9 * largest(truth) + 2**-24


def test_a_sequence_longer_than_max_seq_len_is_computed_in_full(sampler):
    call = sample_call(sampler, [300, 10], 2, (32, 32), BF16)
    call.replaced(max_seq_len=16).assert_accurate()


def test_the_bound_fails_one_wrong_small_row(sampler):
    def without_the_first_row(**arguments):
        out = hstu.attention(**arguments)
        return (
            out - (out * (torch.arange(len(out), device=out.device) == 0)[:, None, None]).detach()
        )

    with pytest.raises(AssertionError, match="out"):
        sample_call(sampler, [700], 1, (32, 32), BF16).assert_accurate(without_the_first_row)


def test_float64_on_the_cpu():
    inputs = in_float64(Sampler("cpu").attention_inputs([9, 30], 2, 7, 5, FP32))
    assert_close(
        hstu.attention(*inputs, 30), _reference.attention(*inputs, 30), rtol=1e-12, atol=1e-12
    )


def test_gradcheck():
    sampler = Sampler("cpu")
    *rows, offsets = sampler.attention_inputs([5, 3], 2, 3, 2, FP32)
    leaves = [t.double().requires_grad_() for t in (*rows, sampler.normal(1, 2, 5, 5))]
    settings = {"mask": sampler.normal(2, 1, 5, 5), "scale": sampler.normal(8), "max_attn_len": 2}

    def attend(q, k, v, bias):
        return hstu.attention(q, k, v, offsets, 5, alpha=0.7, bias=bias, **settings)

    assert torch.autograd.gradcheck(attend, leaves)


@pytest.mark.parametrize("size", [32, 128])
def test_short_work_tiles_taken_in_batches(gpu, size):
    check(Sampler(gpu), [300, *((37 * i) % 201 for i in range(250))], 7, size, size, BF16)
