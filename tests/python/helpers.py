import math

import pytest
import torch

from hyperfuse import _plain
from hyperfuse._samples import in_float64

BF16, FP16, FP32 = torch.bfloat16, torch.float16, torch.float32
each_dtype = pytest.mark.parametrize("dtype", [BF16, FP16, FP32], ids=["bf16", "fp16", "fp32"])

# One rounding, as a share of the largest result.
ROUNDING = {BF16: 2**-8, FP16: 2**-11, FP32: 2e-5}


def as_tuple(results):
    return results if isinstance(results, tuple) else (results,)


def largest(tensor):
    return float(tensor.abs().max()) if tensor.numel() else 0.0


def assert_accurate(operator, *inputs, **settings):
    """The error against float64 is at most twice plain PyTorch's, plus one rounding."""
    formula = getattr(_plain, operator.__name__)
    tensors = [value for value in inputs if torch.is_tensor(value)]
    wide = [*in_float64(tensors), *inputs[len(tensors) :]]
    ours = as_tuple(operator(*inputs, **settings))
    plain = as_tuple(formula(*inputs, **settings))
    truths = as_tuple(formula(*wide, **settings))
    for index, (result, peer, truth) in enumerate(zip(ours, plain, truths, strict=True)):
        assert (result.shape, result.dtype) == (peer.shape, peer.dtype)
        bound = 2 * largest(peer - truth) + ROUNDING[result.dtype] * largest(truth)
        assert math.isfinite(bound)
        assert largest(result - truth) <= bound, f"result {index}"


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


each_layout = pytest.mark.parametrize("layout", [misaligned, spread, padded, transposed])
