"""What a GPU's products and attention do in place of a layer's separate passes."""

import copy
from unittest import mock

import pytest
import torch
from torch import nn

import hyperfuse
from helpers import BF16, FP16, assert_same_bits, assert_within
from hyperfuse._cli.samples import Sampler
from hyperfuse.nn import HSTULayer, HSTUStack
from hyperfuse.nn._hstu.stu import STU_OPTIONS

either_type = pytest.mark.parametrize("dtype", [BF16, FP16], ids=str)
either_memory = pytest.mark.parametrize("recompute", [False, True], ids=["keep", "recompute"])
HOPPERS = {"linear_silu", "linear_residual", "linear_gradients"}


def new_stack(dim, heads, qk_dim, v_dim, dtype, **options):
    torch.manual_seed(0)
    options = {"uvqk_bias": True, "max_seq_len": 700, "scale": 0.02, "alpha": 0.1} | options
    stack = HSTUStack(HSTULayer(dim, heads, qk_dim, v_dim, **options) for _ in range(2))
    for weight in stack.parameters():
        nn.init.normal_(weight, std=weight.shape[-1] ** -0.5 if weight.dim() > 1 else 0.5)
    return stack.to("cuda", dtype)


def new_batch(lengths, dim, dtype):
    """Its first row and its last three are padding."""
    sampler, rows = Sampler("cuda"), sum(lengths) + 4
    offsets = torch.tensor([1, *lengths], device="cuda").cumsum(0)
    return sampler.normal(rows, dim, dtype=dtype), offsets, sampler.timestamps(rows)


def step(stack, x, *batch, **options):
    torch.manual_seed(0)
    x = x.detach().to(stack.layers[0].uvqk.weight.dtype).requires_grad_()
    out = stack(x, *batch, **options)
    grad = Sampler("cuda", 1).normal(*out.shape, dtype=BF16).to(out.dtype) / 16
    return out, *torch.autograd.grad(out, [x, *stack.parameters()], grad)


def checked_kernels(stack, *batch, **options):
    """Holds the step against separate passes and fp32, and returns the kernels that it gets."""
    by_parts = copy.deepcopy(stack)
    for layer in by_parts.layers:
        layer.output.register_forward_hook(lambda *_: None)
    models = stack, by_parts, copy.deepcopy(by_parts).float()
    ours, plain, truths = (step(each, *batch, **options) for each in models)
    for index, ways in enumerate(zip(ours, plain, truths, strict=True)):
        assert_within(2, f"result {index}", ways[0], ways[1], ways[2].double())
    assert_same_bits(step(stack, *batch, **options), ours)
    return {each.kernel for each in hyperfuse.explain(step, stack, *batch, **options)}


@either_type
@either_memory
@pytest.mark.parametrize("is_transposed", [False, True])
@pytest.mark.parametrize(
    ("sizes", "options"),
    [
        ((256, 4, 64, 64), {"dropout": 0.2}),
        # No size is a multiple of its tile's, and the last product has more steps than slices.
        ((488, 5, 48, 48), {"concat_output": True, "affine_norms": True}),
    ],
    ids=["whole", "ragged"],
)
def test_hoppers_products(hopper, sizes, options, is_transposed, recompute, dtype):
    stack = new_stack(*sizes, dtype, recompute=recompute, **options)
    for weight in stack.parameters():
        if is_transposed and weight.dim() == 2:
            weight.data = weight.data.mT.contiguous().mT
    batch = new_batch([601, 37] * 105, sizes[0], dtype)
    with mock.patch("hyperfuse.hstu._layer._TILE_COLUMNS", 8):
        found = checked_kernels(stack, *batch)
        with torch.no_grad():
            inferred = stack.eval()(*batch)
        assert_same_bits(inferred, stack(*batch))
    assert found >= HOPPERS
    assert not found & {"silu", "silu_backward"}


@either_memory
@pytest.mark.parametrize("options", [{}, STU_OPTIONS], ids=["paper", "stu"])
def test_hoppers_products_on_targets(hopper, options, recompute):
    stack = new_stack(256, 4, 64, 64, BF16, recompute=recompute, **options)
    x, offsets, times = new_batch([601, 37] * 105, 256, BF16)
    counts = torch.full_like(offsets[1:], 3)
    found = checked_kernels(stack, x, offsets, times, num_targets=counts, targets_only=630)
    assert found >= HOPPERS - ({"linear_silu"} if options else set())


def test_a_product_of_one_step_without_a_bias(hopper):
    stack = new_stack(40, 4, 64, 64, BF16, uvqk_bias=False)
    assert "linear_silu" in checked_kernels(stack, *new_batch([601, 37] * 40, 40, BF16))


def test_a_residual_that_hoppers_product_cannot_read(hopper):
    stack = new_stack(256, 4, 64, 64, BF16)
    x, *batch = new_batch([601, 37] * 105, 257, BF16)
    with torch.no_grad():
        torch.testing.assert_close(
            stack(x[:, 1:], *batch), stack(x[:, 1:].contiguous(), *batch), rtol=0.02, atol=0.1
        )


@either_type
@pytest.mark.parametrize("sizes", [(8, 24), (32, 32), (64, 40), (128, 128), (200, 256)], ids=str)
@pytest.mark.parametrize("kind", ["relative", "no bias", "shared keys", "dense bias"])
def test_attention_applies_silus_derivative(gpu, kind, sizes, dtype):
    options = {} if kind == "relative" else STU_OPTIONS | {"silu_on_u_only": False}
    options |= {"kv_heads": 2} if kind == "shared keys" else {}
    stack = new_stack(64, 4, *sizes, dtype, **options | {"max_seq_len": 400})
    batch = new_batch([0, 1, 130, 17, *[391] * 7], 64, dtype)
    extras = {"bias": Sampler("cuda").normal(1, 4, 400, 400)} if kind == "dense bias" else {}
    assert "silu_backward" not in checked_kernels(stack, *batch, **extras)


@pytest.mark.parametrize(("size", "length"), [(25, 391), (32, 200)], ids=["unaligned", "short"])
def test_other_calls_take_a_pass_for_silus_derivative(gpu, size, length):
    stack = new_stack(64, 4, size, size, BF16)
    assert "silu_backward" in checked_kernels(stack, *new_batch([length, 170], 64, BF16))
