"""The Ascend operators' names."""

from functools import partial

import pytest
from torch.testing import assert_close

from helpers import BF16, FP32, assert_same_bits, gradients
from hyperfuse import _plain, compat, hstu, mhc
from hyperfuse._samples import in_float64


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
    truths = gradients(_plain.distribute, in_float64(inputs), [grad.double()])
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
