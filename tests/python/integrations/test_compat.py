"""The Ascend operators' names."""

from functools import partial

import pytest
import torch
from torch.testing import assert_close

from helpers import BF16, FP32, assert_same_bits, each_dtype, gradients, reported
from hyperfuse import _reference, compat, hstu, mhc
from hyperfuse._cli.samples import in_float64


def test_hc_pre(sampler):
    inputs = sampler.mhc_inputs("pre", 6, 2, 32, BF16)
    expected = mhc.pre(*inputs, sinkhorn_iters=3, eps=0.1)
    assert_same_bits(compat.hc_pre(*inputs, 2, 3, 0.1), expected)
    with pytest.raises(ValueError, match="hc_mult: expected the 2 streams of x, got 4"):
        compat.hc_pre(*inputs)


def test_hc_post_bmm1(sampler):
    h, post = sampler.normal(2, 3, 64, dtype=BF16), sampler.normal(2, 3, 4, dtype=BF16)
    assert_same_bits(compat.hc_post_bmm1(h, post), mhc.distribute(h, post))
    assert_same_bits(compat.hc_post_bmm1_forward(h, post), mhc.distribute(h, post))
    with pytest.raises(ValueError, match=r"h_out: expected shape \[B, S, C\], got \[3, 64\]"):
        compat.hc_post_bmm1(h[0], post[0])


def test_hc_post_bmm1_backward_never_rounds(sampler):
    inputs = sampler.normal(2, 3, 64, dtype=BF16), sampler.normal(2, 3, 4, dtype=BF16)
    grad = sampler.normal(2, 3, 4, 64)
    truths = gradients(_reference.distribute, in_float64(inputs), [grad.double()])
    for result, truth in zip(compat.hc_post_bmm1_backward(*inputs, grad), truths, strict=True):
        assert result.dtype == FP32
        assert_close(result.double(), truth, rtol=1e-5, atol=1e-5)
    with pytest.raises(ValueError, match=r"grad_out: expected .*\[2, 3, 4, 64\], got \[3, 4, 64\]"):
        compat.hc_post_bmm1_backward(*inputs, grad[0])


def test_mhc_post(sampler):
    inputs = sampler.mhc_inputs("broadcast", 6, 3, 32, BF16)
    assert_same_bits(compat.mhc_post(*inputs), mhc.broadcast(*inputs))


@pytest.mark.parametrize("causal", [True, False])
def test_triton_hstu_attention(sampler, causal):
    *rows, offsets = sampler.attention_inputs([70, 9], 2, 32, 16, BF16)
    bias, mask = sampler.normal(2, 2, 2, 70, 70, dtype=BF16)
    attend = partial(
        hstu.attention, seq_offsets=offsets, max_seq_len=70, alpha=0.2, causal=causal, bias=bias
    )
    out = compat.triton_hstu_attention_fwd(*rows, offsets, 70, 0.2, causal, mask, bias)
    assert_same_bits(out, attend(*rows, mask=mask if causal else None))
    assert_same_bits(
        compat.triton_hstu_attention_bwd(out, *rows, offsets, 70, 0.2, causal, bias),
        gradients(attend, rows, [out]),
    )
    with pytest.raises(ValueError, match=r"grad_out: expected .*\[79, 2, 16\], got \[79, 2, 32\]"):
        compat.triton_hstu_attention_bwd(rows[0], *rows, offsets, 70, 0.2, causal)


@each_dtype
@pytest.mark.parametrize("index_dtype", [torch.int16, torch.int32, torch.int64], ids=str)
def test_rab_time(sampler, dtype, index_dtype):
    weights, times = sampler.normal(129, 3, dtype=dtype), sampler.timestamps(2, 37)
    bias = compat.rab_time_forward_triton(weights, times, 0.4)
    assert_same_bits(bias, hstu.time_bias(weights, times, bucket_divisor=0.4, repeat=2))
    grad = sampler.normal(*bias.shape, dtype=dtype)
    buckets = hstu.time_buckets(times, bucket_divisor=0.4).to(index_dtype)
    formula = partial(_reference.time_bias, timestamps=times, bucket_divisor=0.4, repeat=2)
    (truth,) = gradients(formula, [weights.double()], [grad.double()])
    for given in (buckets, buckets.flatten(), buckets.mT):
        sums = compat.rab_time_backward_triton(grad, given)
        assert_close(sums, truth.T[:, :128].float(), rtol=1e-4, atol=1e-4)
    with pytest.raises(
        ValueError, match=r"bucket_timestamps: expected .*\[2, 37, 37\], got \[37, 37\]"
    ):
        compat.rab_time_backward_triton(grad, buckets[0])
    with pytest.raises(ValueError, match=r"rab_time_grad: expected .* even, got \[3, 2, 73, 73\]"):
        compat.rab_time_backward_triton(grad[..., 1:, 1:], buckets)


@pytest.mark.parametrize("bucket", [128, -1, 2**32])
def test_rab_time_with_a_bucket_out_of_range(sampler, bucket, monkeypatch):
    grad = torch.ones(1, 1, 4, 4, device=sampler.device)
    buckets = torch.tensor([0, 0, bucket, 0], device=sampler.device)
    if sampler.device.type == "cuda":
        with reported(f"buckets: expected 0 to 127, got {bucket} at element 2"):
            sums = compat.rab_time_backward_triton(grad, buckets)
        assert sums.tolist() == [[12] + [0] * 127]
        monkeypatch.setenv("HYPERFUSE_CHECK", "1")
    with pytest.raises(ValueError, match=f"buckets: expected 0 to 127, got {bucket} at element 2"):
        compat.rab_time_backward_triton(grad, buckets)
