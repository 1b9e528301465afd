import math

import pytest
import torch

from hyperfuse import _reference, mhc
from hyperfuse._ops.library import active_backend
from hyperfuse._samples import Sampler, as_tuple, in_float64, tensor_names

BF16, FP16, FP32 = torch.bfloat16, torch.float16, torch.float32
each_dtype = pytest.mark.parametrize("dtype", [BF16, FP16, FP32], ids=["bf16", "fp16", "fp32"])

# One rounding, as a share of the largest result.
ROUNDING = {BF16: 2**-8, FP16: 2**-11, FP32: 2e-5}


STEPS = ["pre", "post_pre", "pre_shifted", "post_pre_shifted"]
each_mhc_operator = pytest.mark.parametrize("name", mhc.__all__)


def by_speed(device, on_gpu, vectorised, reference):
    """A size that the back end in use gets through quickly."""
    if device.type == "cuda":
        return on_gpu
    return reference if active_backend(device) == "reference" else vectorised


def largest(tensor):
    return float(tensor.abs().max()) if tensor.numel() else 0.0


def widened(values):
    return [in_float64([value])[0] if torch.is_tensor(value) else value for value in values]


def assert_within(factor, labels, ours, plain, truths):
    """The error against float64 is at most `factor` times plain PyTorch's, plus one rounding."""
    for label, result, peer, truth in zip(labels, ours, plain, truths, strict=True):
        assert (result.shape, result.dtype) == (peer.shape, peer.dtype), label
        bound = factor * largest(peer - truth) + ROUNDING[result.dtype] * largest(truth)
        assert math.isfinite(bound), label
        assert largest(result - truth) <= bound, label


def assert_results_accurate(results, name, inputs, settings):
    formula = getattr(_reference, name)
    plain = as_tuple(formula(*inputs, **settings))
    wide_settings = dict(zip(settings, widened(settings.values()), strict=True))
    truths = as_tuple(formula(*widened(inputs), **wide_settings))
    assert_within(2, range(len(plain)), as_tuple(results), plain, truths)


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


def gradients_three_ways(name, inputs, grads=None, **settings):
    """Ours, plain PyTorch's and float64's, each by the name of its input."""
    grads = grads or sample_grads(name, inputs, **settings)
    wide_settings = dict(zip(settings, widened(settings.values()), strict=True))
    names = [*tensor_names(name), "out_norm_weight"]

    def labelled(values):
        found = dict(zip(names, values, strict=False))
        if "scale" in found:  # These two count as one vector.
            found["base"] = torch.cat([found.pop("scale"), found["base"]])
        return found

    ours = labelled(gradients(getattr(mhc, name), inputs, grads, **settings))
    plain = labelled(gradients(getattr(_reference, name), inputs, grads, **settings))
    truths = labelled(
        gradients(getattr(_reference, name), widened(inputs), widened(grads), **wide_settings)
    )
    return ours, plain, truths


def assert_calls_accurate(calls):
    """Judges the `gradients_three_ways` of several calls as one sample."""
    labels = list(calls[0][0])
    ways = zip(*calls, strict=True)
    pooled = ([torch.stack([call[label] for call in way]) for label in labels] for way in ways)
    assert_within(3, labels, *pooled)


def assert_gradients_accurate(name, inputs, grads=None, **settings):
    assert_calls_accurate([gradients_three_ways(name, inputs, grads, **settings)])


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
