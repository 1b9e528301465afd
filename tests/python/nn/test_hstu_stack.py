"""Layers that are alike run as one operator, with the results of one call for each."""

from functools import partial

import pytest
import torch
from torch.testing import assert_close
from torch.utils.flop_counter import FlopCounterMode

import hyperfuse
from helpers import BF16, Tf32Products, assert_same_bits, assert_within, tf32
from hyperfuse import _reference
from hyperfuse._cli.bench.layer_cases import _fused, _step, unfused
from hyperfuse._cli.samples import Sampler
from hyperfuse.hstu import _stack
from hyperfuse.nn import HSTULayer, HSTUStack
from hyperfuse.nn._hstu.stu import STU_OPTIONS

DIM, ROWS = 50, 77


def new_stack(device, count=3, **options):
    torch.manual_seed(0)
    return HSTUStack(HSTULayer(DIM, 2, 7, 25, max_seq_len=40, **options) for _ in range(count)).to(
        device
    )


def step(stack, rows=ROWS, autocast=False, **options):
    sampler = Sampler(next(stack.parameters()).device)
    x, grad = sampler.normal(2, rows, DIM, dtype=next(stack.parameters()).dtype)
    offsets = torch.tensor([0, rows // 2, rows], device=sampler.device)
    with torch.autocast(sampler.device.type, BF16, autocast):
        out = stack(x.requires_grad_(), offsets, sampler.timestamps(rows), **options)
    if not out.requires_grad:
        return (out,)
    return out.detach(), *torch.autograd.grad(
        out, [x, *(w for w in stack.parameters() if w.requires_grad)], grad
    )


def operators_of(stack, **options):
    return [*dict.fromkeys(each.operator for each in hyperfuse.explain(step, stack, **options))]


def assert_as_each_layer(stack, monkeypatch, **options):
    together = step(stack, **options)
    assert operators_of(stack, **options)[0] == "hstu_stack"
    monkeypatch.setattr(_stack, "_MOST_ELEMENTS", -1)
    assert operators_of(stack, **options)[0] == "hstu_layer"
    # The GEMMs may round differently, since the weights lie elsewhere.
    share = 2**-6 if options.get("autocast") else 1e-5
    for ours, expected in zip(together, step(stack, **options), strict=True):
        assert_close(
            ours,
            expected,
            rtol=0,
            atol=share * float(expected.norm(torch.inf)) if ours.numel() else 0,
        )


@pytest.mark.parametrize("autocast", [False, True])
@pytest.mark.parametrize(
    "options",
    [{}, {"recompute": True}, STU_OPTIONS, {"affine_norms": True, "group_norm": True}],
    ids=str,
)
def test_one_call_each_way(device, options, autocast, monkeypatch):
    stack = new_stack(device, **options)
    assert operators_of(stack, autocast=autocast) == ["hstu_stack", "hstu_stack_backward"]
    assert_as_each_layer(stack, monkeypatch, autocast=autocast)


@pytest.mark.parametrize("count", [2, 5])
def test_inference_keeps_nothing(best_device, count, monkeypatch):
    with torch.inference_mode():
        assert_as_each_layer(new_stack(best_device, count), monkeypatch)


def test_frozen_and_tied_weights(best_device, monkeypatch):
    stack = new_stack(best_device)
    stack.layers[0].uvqk.requires_grad_(False)
    stack.layers[2].output = stack.layers[1].output
    for layer in stack.layers:
        layer.time_weights.requires_grad_(False)
    assert_as_each_layer(stack, monkeypatch)


def test_no_rows(best_device, monkeypatch):
    assert_as_each_layer(new_stack(best_device), monkeypatch, rows=0)


def test_each_layer_drops_its_own_values_and_the_backward_the_same(best_device):
    found = []
    for recompute in (False, True):
        stack = new_stack(best_device, dropout=0.5, recompute=recompute)
        found.append(step(stack, rows=1))
    assert_close(*found)
    # With one row, a column of the output matrix has a gradient only if its value was kept.
    kept = [grad.any(0).tolist() for grad in found[0] if grad.shape == (DIM, DIM)]
    assert len({*map(tuple, kept)}) == 3
    assert_same_bits(step(new_stack(best_device, dropout=0.5), rows=1), found[0])


@pytest.mark.parametrize(
    "other",
    [
        {"alpha": 0.5},
        {"eps": 0.1},
        {"num_buckets": 9},
        {"output_bias": False},
        {"bucket_divisor": 1.0},
    ],
    ids=str,
)
def test_layers_that_differ_get_a_call_each(other):
    stack = new_stack("cpu")
    stack.layers[2] = new_stack("cpu", 1, **other).layers[0]
    assert operators_of(stack) == ["hstu_layer", "hstu_layer_backward"]


def test_a_dense_bias_gets_the_gradient_of_every_layer():
    assert operators_of(new_stack("cpu"), bias=torch.zeros(1, 1, 40, 40))[0] == "hstu_layer"


def test_it_counts_every_layer_s_flops(monkeypatch):
    counts = []
    for most in (2**22, -1):
        monkeypatch.setattr(_stack, "_MOST_ELEMENTS", most)
        with FlopCounterMode(display=False) as counter:
            stack, x = new_stack("cpu"), torch.ones(9, DIM)
            stack(x, torch.tensor([0, 9]), torch.arange(9)).sum().backward()
        counts.append(counter.get_total_flops())
    assert counts[0] == counts[1] > 0


@pytest.mark.parametrize(
    ("dim", "heads", "rows"),
    [(50, 2, 77), (50, 1, 3000), (64, 8, 1000), (128, 2, 130), (19, 1, 40)],
)
@pytest.mark.parametrize(
    "options", [{}, {"recompute": True, "uvqk_bias": True}, STU_OPTIONS], ids=str
)
def test_small_layers_in_tf32_have_their_own_matrix_products(gpu, dim, heads, rows, options):
    torch.manual_seed(0)
    size, sampler = dim // heads, Sampler(gpu)
    stack = HSTUStack(
        HSTULayer(dim, heads, size, size, max_seq_len=99, **options) for _ in range(2)
    )
    offsets = torch.tensor([*range(0, rows, 99), rows], device=gpu)
    x, grad = sampler.normal(2, rows, dim)
    batch = offsets, sampler.timestamps(rows), offsets[1:] * 0
    plain = partial(_step, partial(unfused, _reference, stack.to(gpu)), stack)
    with tf32():
        ours = _step(_fused(stack), stack, x, *batch, grad)
        kernels = {each.kernel for each in hyperfuse.explain(_fused(stack), x, *batch)}
    with Tf32Products():
        rounded = plain(x, *batch, grad)
    stack.double()
    for index, ways in enumerate(
        zip(ours, rounded, plain(x.double(), *batch, grad.double()), strict=True)
    ):
        assert_within(3, f"tensor {index}", *ways)
    assert "linear_tf32" in kernels
