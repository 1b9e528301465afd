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


def npu_pre(x, phi, alpha, bias, gamma, norm_eps, hc_eps):
    """The formula in Huawei's document of aclnnMhcPreV2."""
    n, flat = x.shape[-2], x.flatten(-2)
    inv_rms = (flat.square().mean(-1) + norm_eps) ** -0.5
    h_mix = (flat * gamma.flatten()) @ phi.T
    w = h_mix * inv_rms[..., None]
    h_pre = torch.sigmoid(w[..., :n] * alpha[0] + bias[:n]) + hc_eps
    h_post = 2 * torch.sigmoid(w[..., n : 2 * n] * alpha[1] + bias[n : 2 * n])
    h_res = x.new_zeros(1)
    if len(alpha) == 3:
        h_res = (w[..., 2 * n :] * alpha[2] + bias[2 * n :]).unflatten(-1, (n, n))
    else:
        h_post = h_post + hc_eps
    return (h_pre[..., None] * x).sum(-2), h_post, h_res, inv_rms, h_mix, h_pre


@pytest.mark.parametrize("n", [4, 6, 8])
@pytest.mark.parametrize("mixes", [True, False])
def test_npu_mhc_pre(sampler, n, mixes):
    x, *weights = sampler.mhc_inputs("pre", 6, n, 48, torch.float32, mixes)
    inputs = [
        each.requires_grad_() for each in (x.view(2, 3, n, 48), *weights, sampler.normal(n, 48))
    ]
    ours = compat.npu_mhc_pre(*inputs[:4], gamma=inputs[4], norm_eps=0.1, hc_eps=0.01, out_flag=1)
    truth = [each.float() for each in npu_pre(*(each.double() for each in inputs), 0.1, 0.01)]
    grads = [
        torch.autograd.grad(sum(r.sin().sum() for r in each), inputs) for each in (ours, truth)
    ]
    torch.testing.assert_close((ours, grads[0]), (truth, grads[1]), rtol=1e-4, atol=1e-4)
    assert compat.npu_mhc_pre(*inputs[:4])[3:] == (None, None, None)


def test_the_three_npu_operators_make_a_step(sampler):
    x, *weights = sampler.mhc_inputs("pre", 9, 4, 64, torch.float32)
    h_in, h_post, h_res, *_ = compat.npu_mhc_pre(x, *weights)
    comb = compat.npu_mhc_sinkhorn(h_res, num_iters=3)[0]
    torch.testing.assert_close((h_in, h_post, comb), mhc.pre(x, *weights, sinkhorn_iters=3))
    added = h_post[..., None] * h_in[:, None]
    torch.testing.assert_close(compat.npu_mhc_post(x, comb, h_in, h_post), comb.mT @ x + added)
    torch.testing.assert_close(compat.npu_mhc_post(x, None, h_in, h_post), x + added)


@pytest.mark.parametrize(
    ("name", "value"),
    [
        ("alpha", torch.ones(1)),
        ("phi", torch.ones(8, 32)),
        ("bias", torch.ones(1)),
        ("gamma", torch.ones(8)),
        ("out_flag", 2),
        ("inner_precise", -1),
    ],
)
def test_npu_mhc_pre_names_a_wrong_argument(name, value):
    good = {"phi": torch.ones(24, 32), "alpha": torch.ones(3), "bias": torch.ones(24)}
    with pytest.raises(ValueError, match=f"^{name}: expected"):
        compat.npu_mhc_pre(torch.ones(2, 4, 8), **good | {name: value})
