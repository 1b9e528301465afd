"""What an HSTU layer does between its matrix products and attention. `hstu` exports these."""

import torch
from torch import Tensor

from hyperfuse._arguments import checked
from hyperfuse._ops import hstu_layer as _ops


@checked
def layer_norm(
    x: Tensor,
    weight: Tensor | None = None,
    bias: Tensor | None = None,
    *,
    eps: float = 1e-6,
    dtype: torch.dtype | None = None,
) -> Tensor:
    """Normalises each row of `x [total, dim]`. A float32 `x` may give a 16-bit `dtype`."""
    return _ops.layer_norm.call(
        x=x, weight=weight, bias=bias, eps=eps, dtype=_ops.dtype_number(dtype)
    )["y"]


@checked
def add_layer_norm(
    x: Tensor,
    update: Tensor,
    weight: Tensor | None = None,
    bias: Tensor | None = None,
    *,
    eps: float = 1e-6,
) -> tuple[Tensor, Tensor]:
    """Returns `layer_norm(x_new)` and `x_new = x + update`.

    The first has `update`'s type, and the second `x`'s. They differ only if `x` is float32.
    """
    results = _ops.layer_norm.call(x=x, update=update, weight=weight, bias=bias, eps=eps)
    return results["y"], results["x_new"]


@checked
def silu(x: Tensor) -> Tensor:
    """Of `[total, width]`, which may be some columns of a wider matrix."""
    return _ops.silu.call(x=x)["y"]


@checked
def gated_norm(
    x: Tensor,
    u: Tensor,
    weight: Tensor | None = None,
    bias: Tensor | None = None,
    *,
    eps: float = 1e-6,
    group_norm: bool = False,
    concat: bool = False,
    dropout: float = 0.0,
    seed: Tensor | None = None,
) -> Tensor:
    """Returns `dropout(silu(u) * norm(x))`, from `x [total, H, Dv]` and `u [total, H Dv]`.

    Args:
        weight, bias: `[H Dv]`, or with `group_norm` `[H]`.
        group_norm: Normalises each head on its own.
        concat: Returns `dropout([silu(u), x, silu(u) * norm(x)])`, three times as wide.
        dropout: The share of values to drop. Give 0 for inference.
        seed: int64 `[1]`, which decides what is dropped. By default from PyTorch's generator.
    """
    return _ops.gated_norm.call(
        x=x,
        u=u,
        weight=weight,
        bias=bias,
        eps=eps,
        group_norm=group_norm,
        concat=concat,
        dropout=dropout,
        seed=draw_seed(dropout, x) if seed is None else seed,
    )["y"]


@checked
def bias_gradient(grad_y: Tensor, *, dtype: torch.dtype | None = None) -> Tensor:
    """The sum of the rows of `[total, width]`, for a hand-written backward. It has no gradient."""
    return _ops.bias_gradient.call(grad_y=grad_y, dtype=_ops.dtype_number(dtype))["grad_bias"]


def draw_seed(dropout: float, like: Tensor) -> Tensor | None:
    """On the device, so that a CUDA graph draws a new one each time."""
    return torch.randint(2**62, (1,), device=like.device) if dropout > 0 else None
