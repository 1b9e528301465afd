"""Rows of any type, for operators that only copy them."""

from collections.abc import Callable

import torch
from torch import Tensor

# The types that the library knows. It copies any other as bytes.
_KNOWN = (
    torch.bfloat16,
    torch.float16,
    torch.float32,
    torch.float64,
    torch.int32,
    torch.int64,
    torch.bool,
    torch.float8_e4m3fn,
)


def check_axes(name: str, tensor: Tensor, axes: str) -> None:
    if tensor.is_nested or tensor.dim() < axes.count(","):
        got = "a nested tensor" if tensor.is_nested else list(tensor.shape)
        raise ValueError(f"{name}: expected shape {axes}, got {got}")


def in_known_type(function: Callable[..., list[Tensor]], *tensors: Tensor) -> list[Tensor]:
    """Returns `function(*tensors)`. Those and its results have one type."""
    dtype = tensors[0].dtype
    if dtype in _KNOWN:
        return function(*tensors)
    if dtype.is_complex:
        parts = (torch.view_as_real(each.resolve_conj()) for each in tensors)
        return [torch.view_as_complex(each) for each in function(*parts)]
    # Other FP8 types. Bytes have no gradient.
    if torch.is_grad_enabled() and any(each.requires_grad for each in tensors):
        return [each.to(dtype) for each in function(*(each.float() for each in tensors))]
    as_bytes = (each[..., None].view(torch.float8_e4m3fn) for each in tensors)
    return [each.view(dtype)[..., 0] for each in function(*as_bytes)]
