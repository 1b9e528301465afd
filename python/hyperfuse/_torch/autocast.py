"""The types that autocast asks for."""

import torch
from torch import Tensor


def autocast_dtype(like: Tensor) -> torch.dtype | None:
    """Returns None if autocast is off for this tensor's device."""
    kind = "cuda" if like.is_cuda else "cpu"
    return torch.get_autocast_dtype(kind) if torch.is_autocast_enabled(kind) else None


def autocast(tensor: Tensor) -> Tensor:
    """Casts as autocast does for the operands of PyTorch's own attention."""
    is_eligible = tensor.is_floating_point() and tensor.dtype != torch.float64
    return tensor.to(dtype) if is_eligible and (dtype := autocast_dtype(tensor)) else tensor
