"""mHC is repeatable and isolated, and takes any layout and size."""

import pytest
import torch

from helpers import (
    BF16,
    FP16,
    FP32,
    STEPS,
    WITH_NORM,
    assert_same_bits,
    by_speed,
    each_dtype,
    each_layout,
    each_mhc_operator,
    gradients,
    norm_settings,
    rows_of,
    sample_grads,
)
from hyperfuse import mhc
from hyperfuse._cli.samples import Sampler, as_tuple, tensor_names


@pytest.mark.large
@pytest.mark.parametrize("tokens", [65, 1100])
def test_the_same_bits_on_every_run(sampler, tokens):
    d = by_speed(sampler.device, 4096, 1100, 32)
    x, *weights = sampler.mhc_inputs("pre", tokens, 4, d, BF16)
    x *= 2 ** (torch.arange(tokens, device=x.device) % 8).reshape(-1, 1, 1)
    first = mhc.pre(x, *weights)
    for _ in range(100):
        assert_same_bits(mhc.pre(x, *weights), first)
    for token in range(65):
        assert_same_bits(mhc.pre(x[token], *weights), rows_of(first, token))


def of_tokens(name, inputs, rows):
    shared = ("fn", "scale", "base")
    pairs = zip(tensor_names(name), inputs, strict=True)
    return [tensor if label in shared else tensor[rows] for label, tensor in pairs]


@each_dtype
@pytest.mark.parametrize("d", [1000, 4096, 5120])
@pytest.mark.parametrize("name", [name for name in mhc.__all__ if name != "broadcast"])
def test_a_token_does_not_depend_on_its_batch(sampler, name, d, dtype):
    inputs = sampler.mhc_inputs(name, by_speed(sampler.device, 2700, 100, 24), 4, d, dtype)
    for settings in [{}, norm_settings(sampler, d, dtype)] if name in WITH_NORM else [{}]:
        whole = getattr(mhc, name)(*inputs, **settings)
        for rows in (0, slice(3, 20), slice(21, None)):
            part = getattr(mhc, name)(*of_tokens(name, inputs, rows), **settings)
            assert_same_bits(part, rows_of(whole, rows))


@each_dtype
@pytest.mark.parametrize("name", [*STEPS, "head"])
def test_both_gpu_back_ends_give_the_same_bits(hopper, name, dtype, kernels, monkeypatch):
    inputs = Sampler(hopper).mhc_inputs(name, 3001, 4, 4096, dtype)
    one_pass = getattr(mhc, name)(*inputs)
    monkeypatch.setenv("HYPERFUSE_BACKEND", "cuda")
    assert_same_bits(getattr(mhc, name)(*inputs), one_pass)
    form = "post_pre" if name.startswith("post") else "pre"
    assert set(kernels.counts) == {f"sm90 {form}_one_pass", f"cuda {form}_two_pass"}


@each_dtype
@pytest.mark.parametrize("n", [2, 3, 4, 8])
def test_a_token_s_results_and_gradients_do_not_depend_on_its_batch(sampler, n, dtype):
    tokens = by_speed(sampler.device, 2700, 100, 24)
    inputs = sampler.mhc_inputs("post_pre", tokens, n, 1000, dtype)
    grads = sample_grads("post_pre", inputs)

    def both_ways(rows):
        given = of_tokens("post_pre", inputs, rows)
        return *mhc.post_pre(*given), *gradients(mhc.post_pre, given, [g[rows] for g in grads])[:4]

    whole = both_ways(slice(None))
    for rows in (slice(1), slice(3, 20), slice(21, None)):
        assert_same_bits(both_ways(rows), rows_of(whole, rows))


@pytest.mark.parametrize("poison", [torch.nan, torch.inf])
@pytest.mark.parametrize("d", [100, 1000])
@pytest.mark.parametrize(
    "name", ["pre", "post", "post_pre", "post_pre_shifted", "collapse", "logits"]
)
def test_a_bad_token_reaches_no_other(sampler, name, d, poison):
    tokens = by_speed(sampler.device, 5003, 300, 30)
    inputs = sampler.mhc_inputs(name, tokens, 4, d, BF16)
    settings = norm_settings(sampler, d, BF16) if "shifted" in name else {}
    grads = sample_grads(name, inputs, **settings)
    bad = torch.arange(tokens, device=sampler.device) % 7 == 0

    def of_the_others():
        operator = getattr(mhc, name)
        everything = as_tuple(operator(*inputs, **settings)) + gradients(
            operator, inputs, grads, **settings
        )
        return tuple(tensor[~bad] for tensor in everything if len(tensor) == tokens)

    clean = of_the_others()
    for tensor in (*inputs, *grads):
        if len(tensor) == tokens:
            tensor[bad] = poison
    assert_same_bits(of_the_others(), clean)
    assert not as_tuple(getattr(mhc, name)(*inputs, **settings))[0][bad].isfinite().any()


@each_layout
@each_mhc_operator
@pytest.mark.parametrize("dtype", [BF16, FP32], ids=str)
def test_any_layout(sampler, name, dtype, layout):
    tokens, d = by_speed(sampler.device, (650, 4096), (40, 1100), (9, 64))
    inputs = sampler.mhc_inputs(name, tokens, 4, d, dtype)
    grads = sample_grads(name, inputs)
    operator = getattr(mhc, name)
    views = [*map(layout, inputs)]
    assert_same_bits(operator(*views), operator(*inputs))
    assert_same_bits(
        gradients(operator, views, map(layout, grads)), gradients(operator, inputs, grads)
    )


def test_expanded_streams(sampler):
    x, *weights = sampler.mhc_inputs("pre", 9, 4, 64, BF16)
    x = x[:, :1].expand(9, 4, 64)
    assert_same_bits(mhc.pre(x, *weights), mhc.pre(x.contiguous(), *weights))


def test_coefficients_sliced_from_one_tensor(sampler):
    h, x, _, _ = sampler.mhc_inputs("post", 9, 4, 64, BF16)
    both = sampler.normal(9, 24)
    post, comb = both[:, 4:8], both[:, 8:].unflatten(1, (4, 4))
    for view in (comb, comb.mT):
        assert_same_bits(
            mhc.post(h, x, post, view), mhc.post(h, x, post.clone(), view.contiguous())
        )


@pytest.mark.parametrize("narrow", [BF16, FP16], ids=str)
def test_16_bit_weights_and_coefficients_are_widened(sampler, narrow):
    x, *weights = sampler.mhc_inputs("pre", 9, 4, 64, BF16)
    h, _, *coefficients = sampler.mhc_inputs("post", 9, 4, 64, BF16)
    for operator, first, rest in ((mhc.pre, [x], weights), (mhc.post, [h, x], coefficients)):
        rounded = [tensor.to(narrow) for tensor in rest]
        widened = [tensor.float() for tensor in rounded]
        assert_same_bits(operator(*first, *rounded), operator(*first, *widened))


@pytest.mark.parametrize("leading", [(), (2, 3), (1, 2, 1, 3, 1, 1, 1, 1, 1), (0,), (2, 0, 3)])
def test_any_leading_dimensions(sampler, leading):
    x, *weights = sampler.mhc_inputs("pre", torch.Size(leading).numel(), 4, 24, BF16)
    flat = mhc.pre(x, *weights)
    flat = (*flat, mhc.post(flat[0], x, *flat[1:]))
    x = x.reshape(*leading, 4, 24)
    y, post, comb = mhc.pre(x, *weights)
    expected = tuple(result.reshape(leading + result.shape[1:]) for result in flat)
    assert_same_bits((y, post, comb, mhc.post(y, x, post, comb)), expected)


@each_mhc_operator
def test_zero_tokens(sampler, name):
    inputs = sampler.mhc_inputs(name, 0, 4, 64, BF16)
    settings = norm_settings(sampler, 64, FP32) if name in WITH_NORM else {}
    grads = sample_grads(name, inputs, **settings)
    assert [grad.numel() for grad in grads] == [0] * len(grads)
    for gradient in gradients(getattr(mhc, name), inputs, grads, **settings):
        assert (gradient == 0).all()


@pytest.mark.large
@pytest.mark.parametrize("name", [*WITH_NORM, "post", "distribute", "logits"])
def test_past_32_bit_offsets(gpu, name):
    inputs = Sampler(gpu).mhc_inputs(name, 131073, 4, 4096, BF16)
    operator = getattr(mhc, name)
    last = of_tokens(name, inputs, slice(-1, None))
    grads = as_tuple(operator(*inputs))
    assert_same_bits(rows_of(grads, slice(-1, None)), operator(*last))
    whole = gradients(operator, inputs, grads)[0]
    assert_same_bits(whole[-1:], gradients(operator, last, rows_of(grads, slice(-1, None)))[0])


@pytest.mark.parametrize("order", [("sm90", "cuda"), ("cuda", "sm90")], ids="-".join)
@pytest.mark.parametrize("tokens", [9, 3001])
def test_a_backward_may_run_on_the_other_back_end(hopper, order, tokens, monkeypatch):
    sampler = Sampler(hopper)
    *inputs, weight = (*sampler.mhc_inputs("post_pre", tokens, 4, 4096, BF16), sampler.normal(4096))
    grad = sampler.normal(tokens, 4096, dtype=BF16)

    def gradient(forward, backward):
        monkeypatch.setenv("HYPERFUSE_BACKEND", forward)
        y = mhc.post_pre(*inputs, out_norm_weight=weight.requires_grad_())[1]
        monkeypatch.setenv("HYPERFUSE_BACKEND", backward)
        return torch.autograd.grad(y, weight, grad)

    assert_same_bits(gradient(*order), gradient(order[1], order[1]))


@pytest.mark.large
@pytest.mark.parametrize(
    ("name", "shape", "dtype"),
    [("broadcast", (2**16 + 1, 2, 2**14), BF16), ("sinkhorn", (2**27 + 1, 4, 4), FP32)],
)
def test_other_operators_past_32_bit_offsets(gpu, name, shape, dtype):
    first = Sampler(gpu).normal(*shape, dtype=dtype)
    weights = [torch.full((1,), 0.5, device=gpu)] * (name == "broadcast")
    operator = getattr(mhc, name)

    def of_last(tensor):
        result = operator(tensor, *weights)
        return result[-1:], gradients(operator, [tensor, *weights], [result])[0][-1:]

    assert_same_bits(of_last(first), of_last(first[-1:]))


@pytest.mark.parametrize("d", [24, 1024])
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32], ids=str)
def test_squares_that_overflow_give_no_wrong_coefficients(sampler, d, dtype):
    """The CPU may sum them in float64, and is then right."""
    x, *weights = sampler.mhc_inputs("pre", 70, 4, d, dtype)
    exact = mhc.pre(x, *weights)[1]
    x[3] *= 2.0**70
    post = mhc.pre(x, *weights)[1]
    assert post[3].isnan().all() or torch.allclose(post[3], exact[3], atol=1e-3)
    assert torch.equal(post[4:], exact[4:])
