"""mHC is repeatable and isolated, and takes any layout and size."""

import pytest
import torch

from helpers import BF16, FP16, FP32, assert_same_bits, each_dtype, each_layout, rows_of
from hyperfuse import mhc
from hyperfuse._samples import Sampler


@pytest.mark.large
@pytest.mark.parametrize("tokens", [65, 1100])
def test_the_same_bits_on_every_run(sampler, tokens):
    d = 4096 if sampler.device.type == "cuda" else 32
    x, *weights = sampler.pre_inputs(tokens, 4, d, BF16)
    x *= 2 ** (torch.arange(tokens, device=x.device) % 8).reshape(-1, 1, 1)
    first = mhc.pre(x, *weights)
    for _ in range(100):
        assert_same_bits(mhc.pre(x, *weights), first)
    for token in range(65):
        assert_same_bits(mhc.pre(x[token], *weights), rows_of(first, token))


@each_dtype
@pytest.mark.parametrize("d", [1000, 4096, 5120])
def test_a_token_does_not_depend_on_its_batch(sampler, d, dtype):
    x, *weights = sampler.pre_inputs(1700 if sampler.device.type == "cuda" else 60, 4, d, dtype)
    whole = mhc.pre(x, *weights)
    for rows in (slice(0, 1), slice(3, 20), slice(45, None)):
        assert_same_bits(mhc.pre(x[rows], *weights), rows_of(whole, rows))


def test_both_gpu_back_ends_give_the_same_bits(hopper, monkeypatch):
    inputs = Sampler(hopper).pre_inputs(3001, 4, 4096, BF16)
    one_pass = mhc.pre(*inputs)
    monkeypatch.setenv("HYPERFUSE_BACKEND", "cuda")
    assert_same_bits(mhc.pre(*inputs), one_pass)


@pytest.mark.parametrize("poison", [torch.nan, torch.inf])
@pytest.mark.parametrize("d", [100, 1000])
def test_a_bad_token_reaches_no_other(sampler, d, poison):
    x, *weights = sampler.pre_inputs(1803, 4, d, BF16)
    h = sampler.normal(1803, d, dtype=BF16)
    clean = mhc.pre(x, *weights)
    clean_streams = mhc.post(h, x, *clean[1:])
    bad = torch.arange(1803, device=x.device) % 7 == 0
    x[bad] = h[bad] = poison
    results = mhc.pre(x, *weights)
    assert_same_bits(rows_of(results, ~bad), rows_of(clean, ~bad))
    assert_same_bits(mhc.post(h, x, *results[1:])[~bad], clean_streams[~bad])
    assert results[0][bad].isnan().all()


@each_layout
@pytest.mark.parametrize("dtype", [BF16, FP32], ids=str)
@pytest.mark.parametrize("name", ["pre", "post"])
def test_any_layout(sampler, name, dtype, layout):
    inputs = getattr(sampler, f"{name}_inputs")(
        400, 4, 4096 if sampler.device.type == "cuda" else 64, dtype
    )
    operator = getattr(mhc, name)
    assert_same_bits(operator(*map(layout, inputs)), operator(*inputs))


def test_expanded_streams(sampler):
    x, *weights = sampler.pre_inputs(9, 4, 64, BF16)
    x = x[:, :1].expand(9, 4, 64)
    assert_same_bits(mhc.pre(x, *weights), mhc.pre(x.contiguous(), *weights))


def test_coefficients_sliced_from_one_tensor(sampler):
    h, x, _, _ = sampler.post_inputs(9, 4, 64, BF16)
    both = sampler.normal(9, 24)
    post, comb = both[:, 4:8], both[:, 8:].unflatten(1, (4, 4))
    for view in (comb, comb.mT):
        assert_same_bits(
            mhc.post(h, x, post, view), mhc.post(h, x, post.clone(), view.contiguous())
        )


@pytest.mark.parametrize("narrow", [BF16, FP16], ids=str)
def test_16_bit_weights_and_coefficients_are_widened(sampler, narrow):
    x, *weights = sampler.pre_inputs(9, 4, 64, BF16)
    h, _, *coefficients = sampler.post_inputs(9, 4, 64, BF16)
    for operator, first, rest in ((mhc.pre, [x], weights), (mhc.post, [h, x], coefficients)):
        rounded = [tensor.to(narrow) for tensor in rest]
        widened = [tensor.float() for tensor in rounded]
        assert_same_bits(operator(*first, *rounded), operator(*first, *widened))


@pytest.mark.parametrize("leading", [(), (2, 3), (1, 2, 1, 3, 1, 1, 1, 1, 1), (0,), (2, 0, 3)])
def test_any_leading_dimensions(sampler, leading):
    x, *weights = sampler.pre_inputs(torch.Size(leading).numel(), 4, 24, BF16)
    flat = mhc.pre(x, *weights)
    flat = (*flat, mhc.post(flat[0], x, *flat[1:]))
    x = x.reshape(*leading, 4, 24)
    y, post, comb = mhc.pre(x, *weights)
    expected = tuple(result.reshape(leading + result.shape[1:]) for result in flat)
    assert_same_bits((y, post, comb, mhc.post(y, x, post, comb)), expected)


@pytest.mark.large
def test_past_32_bit_offsets(gpu):
    x, *weights = Sampler(gpu).pre_inputs(131073, 4, 4096, BF16)
    y, post, comb = results = mhc.pre(x, *weights)
    assert_same_bits(rows_of(results, -1), mhc.pre(x[-1], *weights))
    assert_same_bits(mhc.post(y, x, post, comb)[-1], mhc.post(y[-1], x[-1], post[-1], comb[-1]))
