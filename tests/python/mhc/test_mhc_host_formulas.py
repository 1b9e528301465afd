"""The keywords that select another framework's formula. A large epsilon makes each one matter."""

from functools import partial

import pytest
import torch
from torch.testing import assert_close

from helpers import (
    FP32,
    STEPS,
    assert_accurate,
    assert_gradients_accurate,
    by_speed,
    each_dtype,
    gradients,
    sample_grads,
)
from hyperfuse import _reference, mhc
from hyperfuse._cli.samples import Sampler, in_float64

TORCHTITAN = {"eps_after_softmax": False, "eps": 0.05}
MEGATRON = {"norm_eps_inside_sqrt": False, "norm_eps": 0.3}
each_formula = pytest.mark.parametrize("formula", [TORCHTITAN, MEGATRON], ids=["softmax", "norm"])


@each_dtype
@each_formula
@pytest.mark.parametrize("n", [2, 4, 7])
@pytest.mark.parametrize("name", ["pre", "post_pre_shifted"])
@pytest.mark.parametrize("is_batch", [False, True])
def test_against_float64(sampler, is_batch, name, n, formula, dtype):
    tokens = by_speed(sampler.device, 2700, 40, 9) if is_batch else 3
    inputs = sampler.mhc_inputs(name, tokens, n, by_speed(sampler.device, 1024, 200, 40), dtype)
    assert_accurate(getattr(mhc, name), *inputs, **formula)
    assert_gradients_accurate(name, inputs, **formula)


@each_formula
@pytest.mark.parametrize("name", STEPS)
def test_gradcheck(name, formula):
    inputs = in_float64(Sampler("cpu").mhc_inputs(name, 2, 3, 5, FP32))
    function = partial(getattr(mhc, name), sinkhorn_iters=2, **formula)
    assert torch.autograd.gradcheck(function, [t.requires_grad_() for t in inputs])


def test_one_stream_by_hand(device):
    x, one = torch.full((1, 1, 8), 3.0, device=device), torch.ones(3, device=device)
    fn = torch.full((3, 8), 1 / 8, device=device)
    settings = {"eps": 1.0, "norm_eps": 1.0, "sinkhorn_iters": 1}
    _, post, comb = mhc.pre(
        x, fn, one, 0 * one, **settings, eps_after_softmax=False, norm_eps_inside_sqrt=False
    )
    assert_close(post, 2 * torch.sigmoid(torch.full_like(post, 3 / (3 + 1))))
    assert_close(comb, torch.full_like(comb, 0.5 / (0.5 + 1)))


@pytest.mark.parametrize("spread", [0, 1, 30], ids=["ties", "usual", "wide"])
def test_sinkhorn_and_its_gradient(sampler, spread):
    logits, grad = spread * sampler.normal(50, 4, 4), sampler.normal(50, 4, 4)
    settings = {"iters": 3, "eps": 0.05, "eps_after_softmax": False}
    assert_accurate(mhc.sinkhorn, logits, **settings)
    ours = gradients(mhc.sinkhorn, [logits], [grad], **settings)
    wide = gradients(
        _reference.sinkhorn, [logits.double().cpu()], [grad.double().cpu()], **settings
    )
    assert_close(ours[0].cpu(), wide[0].float())


@each_dtype
def test_a_token_of_zeros_has_a_gradient_with_eps_outside_the_root(sampler, dtype):
    inputs = sampler.mhc_inputs("pre", 9, 4, 64, dtype)
    inputs[0][4] = 0
    found = gradients(mhc.pre, inputs, sample_grads("pre", inputs), **MEGATRON)
    assert all(each.isfinite().all() for each in found)
    assert_gradients_accurate("pre", inputs, **MEGATRON)
