"""Comparing a host's ranking model with and without our patch."""

import torch
from torch.testing import assert_close

import hyperfuse
from hyperfuse._cli.samples import Sampler


def with_lively_weights(model):
    """The hosts' own have norms of 1 and biases of 0, which would hide a swap."""
    torch.manual_seed(0)
    with torch.no_grad():
        for weight in model.parameters():
            weight += 0.1 * torch.randn_like(weight)
    return model


def step(forward, model, *inputs):
    """Returns the first result, and the gradients of the weights."""
    out = forward(*inputs)
    out = out[0] if isinstance(out, tuple) else out
    grad = Sampler(out.device, 1).normal(*out.shape).to(out.dtype)
    return out.detach(), *torch.autograd.grad(
        out, [*model.parameters()], grad, materialize_grads=True
    )


def assert_near(results, expected, share=3e-4):
    for result, wanted in zip(results, expected, strict=True):
        largest = float(wanted.detach().abs().max()) if wanted.numel() else 0
        assert_close(result, wanted, rtol=0, atol=share * largest + 1e-6)


def operators_of(function, *inputs):
    return {each.operator for each in hyperfuse.explain(function, *inputs)}
