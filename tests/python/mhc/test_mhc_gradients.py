"""mHC's gradients against float64 autograd."""

from functools import partial

import pytest
import torch

from helpers import (
    BF16,
    FP16,
    FP32,
    STEPS,
    WITH_NORM,
    assert_accurate,
    assert_gradients_accurate,
    assert_same_bits,
    assert_within,
    by_speed,
    each_dtype,
    each_mhc_operator,
    gradients,
    gradients_three_ways,
    norm_settings,
    sample_grads,
)
from hyperfuse import mhc
from hyperfuse._cli.samples import Sampler, in_float64


@each_mhc_operator
@pytest.mark.parametrize("n", [1, 3])
def test_gradcheck(name, n):
    sampler = Sampler("cpu")
    inputs = in_float64(sampler.mhc_inputs(name, 2, n, 5, FP32))
    operator = getattr(mhc, name)
    assert torch.autograd.gradcheck(operator, [t.requires_grad_() for t in inputs])
    if name in STEPS:
        settings = partial(
            operator, sinkhorn_iters=3, eps=0.1, norm_eps=0.2, post_mult=1.5, out_norm_eps=0.3
        )
        inputs.append(sampler.normal(5).double().requires_grad_())
        assert torch.autograd.gradcheck(lambda *t: settings(*t[:-1], out_norm_weight=t[-1]), inputs)


@each_dtype
@pytest.mark.parametrize("n", range(1, 9))
@pytest.mark.parametrize("d", [37, 264])
def test_every_operator_and_stream_count(sampler, n, d, dtype):
    for name in mhc.__all__:
        inputs = sampler.mhc_inputs(name, 70, n, d, dtype)
        assert_gradients_accurate(name, inputs)
        if name in WITH_NORM:
            assert_gradients_accurate(name, inputs, **norm_settings(sampler, d, dtype))


@pytest.mark.parametrize("tokens", [1, 17, 513])
@pytest.mark.parametrize("d", [*range(2048, 8193, 1024), 1, 7, 100, 4100])
def test_no_width_or_batch_size_is_special(sampler, d, tokens):
    if tokens * d > 2**20:  # The truth is slow on a CPU.
        tokens = by_speed(sampler.device, tokens, 131, 33)
    inputs = sampler.mhc_inputs("post_pre", tokens, 4, d, BF16)
    for settings in ({}, norm_settings(sampler, d, FP32)):
        assert_gradients_accurate("post_pre", inputs, **settings)


@each_dtype
@each_mhc_operator
@pytest.mark.parametrize(("tokens", "d"), [(2051, 4096), (20001, 200)])
def test_many_tiles_of_tokens(gpu, name, tokens, d, dtype):
    assert_gradients_accurate(name, Sampler(gpu).mhc_inputs(name, tokens, 4, d, dtype))


@pytest.mark.large
@each_dtype
@pytest.mark.parametrize("n", [2, 3, 4, 8])
def test_so_many_tokens_that_the_gradient_of_fn_is_summed_in_stages(gpu, n, dtype):
    inputs = Sampler(gpu).mhc_inputs("post_pre", 300_001, n, 16, dtype)
    assert_gradients_accurate("post_pre", inputs)


@pytest.mark.parametrize("dtype", [BF16, FP16], ids=str)
@pytest.mark.parametrize("name", WITH_NORM)
@pytest.mark.parametrize(("tokens", "d"), [(3001, 1024), (1601, 4096), (520, 8192)])
def test_the_norm_over_many_tokens(gpu, name, tokens, d, dtype):
    sampler = Sampler(gpu)
    inputs = sampler.mhc_inputs(name, tokens, 4, d, dtype)
    assert_gradients_accurate(name, inputs, **norm_settings(sampler, d, FP32))


def test_the_norm_s_weight_over_very_many_tokens(gpu):
    """Among so many narrow tokens, some would break their own bounds by chance."""
    sampler = Sampler(gpu)
    inputs, norm = (
        sampler.mhc_inputs("post_pre", 150_001, 4, 24, BF16),
        norm_settings(sampler, 24, FP32),
    )
    for label, ways in gradients_three_ways(
        "post_pre", inputs, sample_grads("post_pre", inputs), norm
    ).items():
        assert_within(3, label, *ways)


@pytest.mark.parametrize("signs", [(1, 1, 1, 1), (1, -1, 1, -1)], ids=["alike", "cancelling"])
@pytest.mark.parametrize("spread", [0, 2**-6])
def test_the_norm_of_streams_that_nearly_agree_or_cancel(sampler, signs, spread):
    x, gate = sampler.mhc_inputs("collapse", 40, 4, 520, FP32)
    x = (x[:, :1] * gate.new_tensor(signs).view(4, 1) + spread * x).to(BF16)
    inputs = x, torch.full_like(gate, 0.25)
    grads, norm = [sampler.normal(40, 520, dtype=BF16)], norm_settings(sampler, 520, BF16)
    # A token's four values for the gate then have one error, which PyTorch may lack by luck.
    for label, ways in gradients_three_ways("collapse", inputs, grads, norm).items():
        if ways[2].any():
            assert_within(3, label, *ways)
        else:  # Exact zeros have no size to be judged by, so this is fp32's rounding of the terms.
            assert ways[0].abs().max() < 2e-5, label


@pytest.mark.parametrize("size", [2.0**-9, 2.0**9])
def test_the_norm_s_gradient_stays_within_fp16_s_range(sampler, size):
    """The weight times the result's gradient would leave it, but for the norm's factor."""
    x, gate = sampler.mhc_inputs("collapse", 40, 4, 520, FP32)
    inputs, grad = ((size * x).half(), gate), (size * sampler.normal(40, 520)).half()
    norm = {"out_norm_weight": size * sampler.normal(520), "out_norm_eps": 0.0}
    assert_gradients_accurate("collapse", inputs, [grad], **norm)


@pytest.mark.parametrize("rows", [1, 32, 128])
@each_dtype
def test_logits_of_any_number(sampler, rows, dtype):
    tokens, d = by_speed(sampler.device, (1100, 2056), (70, 600), (30, 300))
    inputs = sampler.normal(tokens, 4, d, dtype=dtype), sampler.normal(rows, 4 * d) / d**0.5
    assert_accurate(mhc.logits, *inputs)
    assert_gradients_accurate("logits", inputs)


@pytest.mark.parametrize("used", range(5))
def test_one_result_alone(sampler, used):
    inputs = sampler.mhc_inputs("post_pre_shifted", 40, 4, 64, BF16)
    grads = [
        grad if i == used else None
        for i, grad in enumerate(sample_grads("post_pre_shifted", inputs))
    ]
    assert_gradients_accurate("post_pre_shifted", inputs, grads)


@pytest.mark.parametrize("dtype", [BF16, FP32], ids=str)
def test_frozen_weights(sampler, dtype):
    inputs = sampler.mhc_inputs("post_pre", 40, 4, 64, dtype)
    grads = sample_grads("post_pre", inputs)
    frozen = gradients(lambda *rest: mhc.post_pre(*rest, *inputs[4:]), inputs[:4], grads)
    assert_same_bits(frozen, gradients(mhc.post_pre, inputs, grads)[:4])


@pytest.mark.parametrize(("weight", "grad"), [(1 + 2**-9, 1), (1, 1 + 2**-9)])
def test_no_factor_of_the_streams_gradient_passes_through_bf16(device, weight, grad):
    """Two rows of `fn` cancel, but for the bits that bf16 would drop."""
    x = torch.zeros(40, 4, 256, dtype=BF16, device=device)
    fn, grad_post = torch.zeros(24, 1024, device=device), torch.zeros(40, 4, device=device)
    fn[4], fn[5], grad_post[:, 0], grad_post[:, 1] = weight, -1, grad, 1
    inputs = x, fn, fn.new_ones(3), fn.new_zeros(24)
    grad_x, *_ = gradients(mhc.pre, inputs, [None, grad_post, None], norm_eps=1.0)
    assert_same_bits(grad_x, torch.full_like(x, 2**-10))


def test_broadcast_over_many_weights(sampler):
    assert_gradients_accurate("broadcast", sampler.mhc_inputs("broadcast", 30, 21, 200, BF16))


def test_sinkhorn_with_empty_columns(sampler):
    logits = torch.full((4, 4), -100.0, device=sampler.device)
    logits[:, 0] = 100
    assert (mhc.sinkhorn(logits) - 0.25).abs().max() < 5e-5
    (grad,) = gradients(mhc.sinkhorn, [logits], [sampler.normal(4, 4)])
    assert grad.abs().max() < 1e-6


def test_sinkhorn_before_it_converges(sampler):
    logits = torch.full((4, 4), 30.0, device=sampler.device).triu()
    assert_gradients_accurate("sinkhorn", [logits.expand(20, 4, 4)])


@pytest.mark.parametrize("name", [*STEPS, "head"])
def test_training_gives_the_bits_of_inference(sampler, name):
    inputs = sampler.mhc_inputs(name, 650, 4, by_speed(sampler.device, 4096, 600, 8), BF16)
    inference = getattr(mhc, name)(*inputs)
    assert_same_bits(getattr(mhc, name)(*(t.requires_grad_() for t in inputs)), inference)


@pytest.mark.large
@each_mhc_operator
@pytest.mark.parametrize("dtype", [BF16, FP32], ids=str)
def test_gradients_repeat(gpu, name, dtype):
    sampler = Sampler(gpu)
    inputs = sampler.mhc_inputs(name, 1500, 4, 2048, dtype)
    settings = norm_settings(sampler, 2048, FP32) if "shifted" in name else {}
    run = partial(gradients, getattr(mhc, name), inputs, sample_grads(name, inputs), **settings)
    first = run()
    for _ in range(10):
        assert_same_bits(run(), first)


def test_only_the_inputs_and_the_sums_are_kept(sampler):
    inputs = [t.requires_grad_() for t in sampler.mhc_inputs("post_pre", 10, 4, 64, BF16)]
    kept = []
    with torch.autograd.graph.saved_tensors_hooks(lambda t: kept.append(t) or t, lambda t: t):
        mhc.post_pre(*inputs)
    addresses = {tensor.data_ptr() for tensor in inputs}
    assert [t.shape for t in kept if t.data_ptr() not in addresses] == [(10, 28)]
