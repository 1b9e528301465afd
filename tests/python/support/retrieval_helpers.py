"""Calls of the loss and the searches, and their comparison with float64."""

from contextlib import nullcontext

import torch

from helpers import FP32, Tf32Products, assert_same_bits, assert_within, widened
from hyperfuse import _reference, retrieval

TRAINED = ("query", "table", "positives")


def integers(sampler, high, *shape):
    return (sampler.uniform(*shape) * high).long().clamp(max=high - 1)


def loss_call(sampler, rows, items, width, negatives, dtype=FP32, table_dtype=None):
    """`negatives` is the shape of `sampled`, or None."""
    return {
        "query": (sampler.normal(rows, width) * width**-0.5).to(dtype),
        "table": sampler.normal(items, width, dtype=table_dtype or dtype),
        "targets": integers(sampler, items, rows),
        "sampled": None if negatives is None else integers(sampler, items, *negatives),
    }


def loss_both_ways(call, function=retrieval.sampled_softmax_loss):
    """Returns the loss and then each gradient, by name."""
    leaves = {name: call[name].detach().requires_grad_() for name in TRAINED if name in call}
    loss = function(**call | leaves)
    grad = torch.arange(1, loss.numel() + 1, device=loss.device).cos().view_as(loss).to(loss.dtype)
    grads = torch.autograd.grad(loss, [*leaves.values()], grad, materialize_grads=True)
    return {"loss": loss.detach()} | dict(zip(leaves, grads, strict=True))


def in_float64(call):
    return dict(zip(call, widened(call.values()), strict=True))


def assert_loss_accurate(call):
    formula = _reference.sampled_softmax_loss
    may_round = call["table"].is_cuda and torch.backends.cuda.matmul.allow_tf32
    ours, truth = loss_both_ways(call), loss_both_ways(in_float64(call), formula)
    with Tf32Products() if may_round else nullcontext():
        plain = loss_both_ways(call, formula)
    for name, result in ours.items():
        # With one value, plain PyTorch may be right by luck.
        is_few = name == "loss" and not result.dim() and (may_round or call["table"].itemsize == 2)
        if is_few:
            torch.testing.assert_close(result, truth[name].float(), rtol=1e-3, atol=1e-3)
            continue
        groups = torch.arange(len(result), device=result.device) // 16 if result.dim() else None
        groups = None if groups is None else groups.clamp(max=max(len(result) // 16 - 1, 0))
        assert_within(2 + (name != "loss"), name, result, plain[name], truth[name], groups)


def whole_numbers(sampler, *shape, dtype=FP32, spread=3):
    """Their products are exact in every type, and many are equal."""
    return (sampler.normal(*shape) * spread).round().clamp(-15, 15).to(dtype)


def assert_searches_exact(query, table, k, targets=None, **exclusions):
    scores, rows = retrieval.top_k(query, table, k, **exclusions)
    wide = query.double(), table.double()
    expected = _reference.top_k(*wide, k, **exclusions)
    assert_same_bits((scores, rows), (expected[0].float(), expected[1]))
    if targets is not None:
        ranks = retrieval.rank(query, table, targets, **exclusions)
        assert_same_bits(ranks, _reference.rank(*wide, targets, **exclusions))
