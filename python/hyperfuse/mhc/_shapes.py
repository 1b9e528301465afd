"""The shapes and types that all mHC operators share."""

import torch
from torch import Tensor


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
