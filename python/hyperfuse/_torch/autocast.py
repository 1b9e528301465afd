"""The precision that the user has asked PyTorch for: autocast's types, and tf32."""

import torch
from torch import Tensor

from hyperfuse._torch.private import assume_constant_result


def autocast_dtype(like: Tensor) -> torch.dtype | None:
    """Returns None if autocast is off for this tensor's device."""
    kind = "cuda" if like.is_cuda else "cpu"
    return torch.get_autocast_dtype(kind) if torch.is_autocast_enabled(kind) else None


def autocast(tensor: Tensor) -> Tensor:
    """Casts as autocast does for the operands of PyTorch's own attention."""
    is_eligible = tensor.is_floating_point() and tensor.dtype != torch.float64
    return tensor.to(dtype) if is_eligible and (dtype := autocast_dtype(tensor)) else tensor


def allows_tf32(factor: Tensor) -> bool:
    """Says whether products with this tensor may be rounded to tf32."""
    return factor.dtype == torch.float32 and factor.is_cuda and _is_tf32_on()


@assume_constant_result
def _is_tf32_on() -> bool:
    """A compiled graph is guarded on the setting. An exported one is not, so it stays exact."""
    # `allow_tf32` sets this too, but raises once a program has set only this.
    return (
        bool(torch.backends.cuda.matmul.fp32_precision == "tf32")
        and not torch.compiler.is_exporting()
    )
