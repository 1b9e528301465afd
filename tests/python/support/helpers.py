import math
from contextlib import contextmanager, suppress
from functools import cache

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode

import hyperfuse
from hyperfuse import _reference, mhc
from hyperfuse._cli.samples import Sampler, as_tuple, in_float64, tensor_names
from hyperfuse._torch.library import active_backend

BF16, FP16, FP32 = torch.bfloat16, torch.float16, torch.float32
each_dtype = pytest.mark.parametrize("dtype", [BF16, FP16, FP32], ids=["bf16", "fp16", "fp32"])

# One rounding, as a share of the largest result.
ROUNDING = {BF16: 2**-8, FP16: 2**-11, FP32: 2e-5}
# Among thousands of small groups, plain PyTorch is nearly exact on some by chance.
GROUP_WIDENING = 4
# A token with fewer values than this shares a group: plain PyTorch may get them all right by luck.
LEAST_TOKEN_VALUES = 4
SHARED_GROUP_VALUES = 16

WEIGHTS = ("fn", "scale", "base", "weights", "out_norm_weight")
FEW_VALUES = 80  # Those of `base` at 8 streams.
STEPS = ["pre", "post_pre", "pre_shifted", "post_pre_shifted"]
WITH_NORM = [*STEPS, "head", "collapse"]
each_mhc_operator = pytest.mark.parametrize("name", mhc.__all__)


@contextmanager
def tf32(is_allowed=True):
    matmul = torch.backends.cuda.matmul
    before, matmul.allow_tf32 = matmul.allow_tf32, is_allowed
    try:
        yield
    finally:
        matmul.allow_tf32 = before


class Tf32Products(TorchDispatchMode):
    """Plain PyTorch with tf32 in every matrix product on a GPU. cuBLAS leaves small ones exact."""

    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        if (
            function.overloadpacket.__name__ in ("mm", "bmm")
            and args[0].is_cuda
            and args[0].dtype == FP32
        ):
            args = [((each.view(torch.int32) + 0x1000) & -0x2000).view(FP32) for each in args]
        return function(*args, **kwargs or {})


def by_speed(device, on_gpu, vectorised, reference):
    """A size that the back end in use gets through quickly."""
    if device.type == "cuda":
        return on_gpu
    return reference if active_backend(device) == "reference" else vectorised


def largest(tensor):
    return float(tensor.abs().max()) if tensor.numel() else 0.0


def widened(values):
    return [in_float64([value])[0] if torch.is_tensor(value) else value for value in values]


def within(factor, result, plain, truth):
    bound = factor * largest(plain - truth) + ROUNDING[result.dtype] * largest(truth)
    return math.isfinite(bound) and largest(result - truth) <= bound


def assert_within(factor, label, result, plain, truth, groups=None):
    """The error against float64 is at most `factor` times plain PyTorch's, plus one rounding.

    `groups` numbers each entry of the first axes. Every group then has its own bound as well.
    """
    assert (result.shape, result.dtype) == (plain.shape, plain.dtype), label
    assert within(factor, result, plain, truth), label
    if groups is None or not result.numel():
        return

    def largest_of_each(values):
        of_rows = values.reshape(groups.numel(), -1).abs().amax(1)
        of_groups = of_rows.new_zeros(int(groups.max()) + 1)
        return of_groups.scatter_reduce(0, groups.flatten(), of_rows, "amax")

    errors, rounding = largest_of_each(result - truth), ROUNDING[result.dtype]
    bounds = factor * largest_of_each(plain - truth) + rounding * largest_of_each(truth)
    shares = (errors / bounds).nan_to_num(0)
    worst = float(shares.max())
    assert worst <= GROUP_WIDENING, f"{label}, group {int(shares.argmax())}: {worst:.1f} bounds"


def each_token(name, result):
    """The groups of a result or gradient of this operator whose first axis is the tokens'."""
    leading = result.shape[: 2 if name == "broadcast" else 1]
    values = max(result.shape[len(leading) :].numel(), 1)
    tokens = 1 if values >= LEAST_TOKEN_VALUES else math.ceil(SHARED_GROUP_VALUES / values)
    groups = torch.arange(leading.numel(), device=result.device) // tokens
    return groups.clamp(max=max(leading.numel() // tokens - 1, 0)).reshape(leading)


def assert_results_accurate(results, name, inputs, settings):
    formula = getattr(_reference, name)
    plain = as_tuple(formula(*inputs, **settings))
    wide_settings = dict(zip(settings, widened(settings.values()), strict=True))
    truths = as_tuple(formula(*widened(inputs), **wide_settings))
    for index, ways in enumerate(zip(as_tuple(results), plain, truths, strict=True)):
        assert_within(2, f"result {index}", *ways, each_token(name, ways[0]))


def assert_accurate(operator, *inputs, **settings):
    name = operator.__name__
    results = operator(*inputs, **settings)
    if name.startswith("post_pre"):  # The rest is judged on the x_new that was returned.
        assert_results_accurate(results[0], "post", inputs[:4], {})
        name, inputs, results = name.removeprefix("post_"), (results[0], *inputs[4:]), results[1:]
    assert_results_accurate(results, name, inputs, settings)


def norm_settings(sampler, d, dtype):
    return {"out_norm_weight": sampler.normal(d, dtype=dtype), "out_norm_eps": 1e-3}


def gradients(function, inputs, grads, out_norm_weight=None, **settings):
    """Of the inputs, then of the norm's weight if there is one. A `None` leaves a result unused."""
    leaves = [t.detach().requires_grad_() for t in (*inputs, out_norm_weight) if t is not None]
    if out_norm_weight is not None:
        settings["out_norm_weight"] = leaves[-1]
    results = as_tuple(function(*leaves[: len(inputs)], **settings))
    used = [pair for pair in zip(results, grads, strict=True) if pair[1] is not None]
    outputs, grads = zip(*used, strict=True)
    return torch.autograd.grad(outputs, leaves, grads, materialize_grads=True)


def sample_grads(name, inputs, **settings):
    results = as_tuple(getattr(mhc, name)(*inputs, **settings))
    sampler = Sampler(results[0].device, seed=1)
    return [sampler.normal(*result.shape, dtype=result.dtype) for result in results]


def gradients_three_ways(name, inputs, grads, settings):
    """For each input's name: our gradient, plain PyTorch's and float64's."""
    wide_settings = dict(zip(settings, widened(settings.values()), strict=True))
    formula = getattr(_reference, name)
    ways = (
        gradients(getattr(mhc, name), inputs, grads, **settings),
        gradients(formula, inputs, grads, **settings),
        gradients(formula, widened(inputs), widened(grads), **wide_settings),
    )
    names = [*tensor_names(name), "out_norm_weight"]
    return dict(zip(names, zip(*ways, strict=True), strict=False))


def assert_gradients_accurate(name, inputs, grads=None, **settings):
    """A gradient of a few values that fails on one draw of `grads` is judged over 8."""
    grads = grads or sample_grads(name, inputs, **settings)
    first = gradients_three_ways(name, inputs, grads, settings)

    @cache
    def draw(seed):
        sampler = Sampler(inputs[0].device, seed)
        others = [g if g is None else sampler.normal(*g.shape, dtype=g.dtype) for g in grads]
        return gradients_three_ways(name, inputs, others, settings)

    for label, ways in first.items():
        if ways[0].numel() <= FEW_VALUES and not within(3, *ways):
            draws = [ways, *(draw(seed)[label] for seed in range(2, 9))]
            assert_within(3, label, *map(torch.stack, zip(*draws, strict=True)))
        else:
            assert_within(3, label, *ways, None if label in WEIGHTS else each_token(name, ways[0]))


def assert_same_bits(results, expected):
    for result, wanted in zip(as_tuple(results), as_tuple(expected), strict=True):
        torch.testing.assert_close(result, wanted, rtol=0, atol=0)


def rows_of(results, rows):
    return tuple(result[rows] for result in as_tuple(results))


def misaligned(tensor):
    return tensor.new_empty(tensor.numel() + 1)[1:].view(tensor.shape).copy_(tensor)


def spread(tensor):
    """Every other element along the last axis."""
    return torch.stack([tensor, torch.full_like(tensor, -1)], -1)[..., 0]


def padded(tensor):
    """Rows that are aligned but apart."""
    wide = tensor.new_full((*tensor.shape[:-1], tensor.shape[-1] + 8), -1)
    return wide[..., :-8].copy_(tensor)


def transposed(tensor):
    axes = list(reversed(range(tensor.dim())))
    return tensor.permute(axes).contiguous().permute(axes)


LAYOUTS = [misaligned, spread, padded, transposed]
each_layout = pytest.mark.parametrize("layout", LAYOUTS)


@contextmanager
def reported(message):
    """A bad value in the block raises this: at once on the CPU, and on a GPU by `check`."""
    with pytest.raises((ValueError, RuntimeError), match=message) as caught:  # noqa: PT012
        yield caught
        hyperfuse.check()
    # The calls after it in the block may have met the same.
    with suppress(ValueError):
        hyperfuse.check()
