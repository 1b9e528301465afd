"""Calls of the operators around attention, and their accuracy."""

from functools import partial

import torch

from helpers import assert_within, each_token, gradients, widened
from hyperfuse import _reference, hstu
from hyperfuse._cli.samples import Sampler, as_tuple

NAMES = ["layer_norm", "add_layer_norm", "swish_layer_norm", "silu", "gated_norm"]
WEIGHT_DRAWS = 8


def sample_layer_call(
    sampler, name, rows, heads, size, dtype, *, weights=None, residual=None, **settings
):
    """The tensors by position, and the settings. `weights` and `residual` are those ones' types."""
    x = sampler.normal(rows, heads * size, dtype=residual or dtype)
    other = sampler.normal(rows, heads * size, dtype=dtype)
    inputs = {"add_layer_norm": [x, other], "gated_norm": [x.view(rows, heads, size), other]}.get(
        name, [x]
    )
    if weights is not None and name != "silu":
        count = heads if settings.get("group_norm") else heads * size
        inputs += [sampler.normal(count, dtype=weights) for _ in range(2)]
    elif name == "swish_layer_norm":
        settings |= {"weight": None, "bias": None}
    if name == "layer_norm" and residual:
        settings["dtype"] = dtype
    if settings.get("dropout"):
        settings["seed"] = torch.tensor([-(2**62) - 12345 * rows], device=sampler.device)
    return inputs, settings


def grads_for(results, seed=1):
    results = as_tuple(results)
    sampler = Sampler(results[0].device, seed)
    return [sampler.normal(*each.shape, dtype=each.dtype) for each in results]


def run_both_ways(name, inputs, settings):
    function = getattr(hstu, name)
    results = as_tuple(function(*inputs, **settings))
    return results + gradients(function, inputs, grads_for(results), **settings)


def assert_layer_call_accurate(name, inputs, settings):
    ours = partial(getattr(hstu, name), **settings)
    plain = partial(getattr(_reference, name), **settings)
    exact = partial(
        getattr(_reference, name), **{k: v for k, v in settings.items() if k != "dtype"}
    )
    results = as_tuple(ours(*inputs))
    for index, ways in enumerate(
        zip(results, as_tuple(plain(*inputs)), as_tuple(exact(*widened(inputs))), strict=True)
    ):
        assert_within(2, f"result {index}", *ways, each_token(name, ways[0]))

    def three_ways(seed):
        grads = grads_for(results, seed)
        ways = (
            gradients(ours, inputs, grads),
            gradients(plain, inputs, grads),
            gradients(exact, widened(inputs), widened(grads)),
        )
        return list(zip(*ways, strict=True))

    for index, ways in enumerate(three_ways(1)):
        if ways[0].dim() > 1:
            assert_within(3, f"gradient {index}", *ways, each_token(name, ways[0]))
        elif len(ways[0]) >= 16:
            assert_within(3, f"gradient {index}", *ways)
        else:  # Over a few values, plain PyTorch may be nearly exact by luck.
            draws = [three_ways(seed)[index] for seed in range(1, WEIGHT_DRAWS + 1)]
            assert_within(3, f"gradient {index}", *map(torch.stack, zip(*draws, strict=True)))
