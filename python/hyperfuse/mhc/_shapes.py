"""The shapes and types that all mHC operators share."""

import torch
from torch import Tensor

from hyperfuse._torch.library import MAX_STREAMS, ops
from hyperfuse._torch.operator import Named

_SAVED_SIZES = {n: ops.query("saved_size", n) for n in range(1, MAX_STREAMS + 1)}


def coefficients(like: Tensor, *shape: int) -> Tensor:
    return like.new_empty(shape, dtype=torch.promote_types(like.dtype, torch.float32))


def gradient_dtype(name: str, argument: Tensor) -> torch.dtype:
    is_stream = name in ("x", "h")
    return argument.dtype if is_stream else torch.promote_types(argument.dtype, torch.float32)


def sizes_of_streams(x: Tensor) -> tuple[list[int], int, int]:
    if x.dim() < 2:
        raise ValueError(f"x: expected shape [..., n, d], got {list(x.shape)}")
    *leading, n, d = x.shape
    return leading, n, d


def y_and_saved(x: Tensor, **_: object) -> Named:
    leading, n, d = sizes_of_streams(x)
    if not 1 <= n <= MAX_STREAMS:
        raise ValueError(f"x: expected 1 to {MAX_STREAMS} streams, got {n}")
    return {
        "y": x.new_empty((*leading, d)),
        "saved": coefficients(x, *leading, _SAVED_SIZES[int(n)]),
    }
