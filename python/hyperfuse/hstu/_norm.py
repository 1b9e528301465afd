"""What an HSTU layer does between its matrix products and attention."""

from typing import Any

import torch
from torch import Tensor

from hyperfuse._torch.autograd import Sum, define_backward, refuse_backward
from hyperfuse._torch.checked import checked
from hyperfuse._torch.operator import Named, Operator

# In the order of the C++ DType.
_DTYPES = (torch.bfloat16, torch.float16, torch.float32, torch.float64)
# Each of these is in the order of its C++ enum. They are Meta's words.
NORMS = ("layer", "rms")
GATES = ("silu", "sigmoid", "identity")
CONCATS = ("ux", "u", "x", "ua")


@checked
def layer_norm(
    x: Tensor,
    weight: Tensor | None = None,
    bias: Tensor | None = None,
    *,
    eps: float = 1e-6,
    dtype: torch.dtype | None = None,
    norm: str = "layer",
) -> Tensor:
    """Returns `(x - mean) / sqrt(variance + eps) * weight + bias` for each row.

    Args:
        x: `[total, dim]`, with `dim` up to 4096.
        weight, bias: `[dim]`. They have one type, which need not be that of `x`.
        eps: Is added to the variance.
        dtype: The result's type, and by default that of `x`. A float32 `x` may give 16 bits.
        norm: "layer", or "rms", which does not subtract the mean.
    """
    return layer_norm_op.call(
        x=x, weight=weight, bias=bias, eps=eps, dtype=dtype_number(dtype), rms=is_rms(norm)
    )["y"]


@checked
def add_layer_norm(
    x: Tensor,
    update: Tensor,
    weight: Tensor | None = None,
    bias: Tensor | None = None,
    *,
    eps: float = 1e-6,
    norm: str = "layer",
) -> tuple[Tensor, Tensor]:
    """Adds a residual, and normalises each row of the sum.

    Args:
        x: `[total, dim]`.
        update: Shaped as `x`. Beside a float32 `x` it may have 16 bits.
        weight, bias, eps, norm: As in `hstu.layer_norm`.

    Returns:
        `layer_norm(x_new)` in the type of `update`, and `x_new = x + update` in that of `x`.
    """
    results = layer_norm_op.call(
        x=x, update=update, weight=weight, bias=bias, eps=eps, rms=is_rms(norm)
    )
    return results["y"], results["x_new"]


@checked
def swish_layer_norm(
    x: Tensor, weight: Tensor | None, bias: Tensor | None, *, eps: float = 1e-5
) -> Tensor:
    """Returns `x * sigmoid(layer_norm(x, weight, bias))`, as in the MLPs of Meta's rankers.

    Args:
        x, weight, bias, eps: As in `hstu.layer_norm`.
    """
    return swish_layer_norm_op.call(x=x, weight=weight, bias=bias, eps=eps)["y"]


@checked
def silu(x: Tensor) -> Tensor:
    """Returns `x * sigmoid(x)`.

    Args:
        x: `[total, width]`, which may be some columns of a wider matrix.
    """
    return silu_op.call(x=x)["y"]


@checked
def gated_norm(
    x: Tensor,
    u: Tensor,
    weight: Tensor | None = None,
    bias: Tensor | None = None,
    *,
    eps: float = 1e-6,
    group_norm: bool = False,
    concat: bool | str = False,
    dropout: float = 0.0,
    seed: Tensor | None = None,
    norm: str = "layer",
    gate: str = "silu",
) -> Tensor:
    """Returns `dropout(gate(u) * norm(x))`, the step after attention in an HSTU layer.

    Args:
        x: Attention's result, `[total, H, Dv]`.
        u: `[total, H Dv]`.
        weight, bias: `[H Dv]`, or with `group_norm` `[H]`.
        eps, norm: As in `hstu.layer_norm`.
        group_norm: Normalises each head on its own.
        concat: What stands before that product, under the same dropout. True or "ux" gives
            `gate(u)` and `x`, "u" and "x" give one of those, and "ua" gives `gate(u)` and
            `norm(x)`.
        dropout: The share of values to drop. Give 0 for inference.
        seed: int64 `[1]`, which decides what is dropped. By default from PyTorch's generator.
        gate: "silu", "sigmoid", or "identity" for a `u` that has its activation already.
    """
    return gated_norm_op.call(
        x=x,
        u=u,
        weight=weight,
        bias=bias,
        eps=eps,
        group_norm=group_norm,
        concat=bool(concat),
        concat_parts=concat_number("concat", concat),
        gate=number_of("gate", gate, GATES),
        rms=is_rms(norm),
        dropout=dropout,
        seed=draw_seed(dropout, x) if seed is None else seed,
    )["y"]


@checked
def bias_gradient(grad_y: Tensor, *, dtype: torch.dtype | None = None) -> Tensor:
    """Sums a matrix's rows, for a backward of your own. It has no gradient.

    Args:
        grad_y: `[total, width]`.
        dtype: The result's type, and by default that of `grad_y`.
    """
    return bias_gradient_op.call(grad_y=grad_y, dtype=dtype_number(dtype))["grad_bias"]


def draw_seed(dropout: float, like: Tensor) -> Tensor | None:
    """Draws it on the device, so that a CUDA graph draws a new one each time."""
    return torch.randint(2**62, (1,), device=like.device) if dropout > 0 else None


def number_of(name: str, value: str, choices: tuple[str, ...]) -> int:
    if value not in choices:
        raise ValueError(f"{name}: expected {' or '.join(map(repr, choices))}, got {value!r}")
    return choices.index(value)


def is_rms(norm: str) -> bool:
    return number_of("norm", norm, NORMS) == 1


def concat_number(name: str, concat: bool | str) -> int:
    return number_of(name, concat, CONCATS) if isinstance(concat, str) else 0


def gated_parts(concat: bool, concat_parts: int) -> int:
    """Returns how many times as wide as `u` the result is."""
    return 1 + len(CONCATS[concat_parts]) if concat else 1


def dtype_number(dtype: torch.dtype | None) -> int | None:
    if dtype is not None and dtype not in _DTYPES:
        raise ValueError(f"dtype: expected bfloat16, float16, float32 or float64, got {dtype}")
    return None if dtype is None else _DTYPES.index(dtype)


def _empty(like: Tensor, shape: Any, dtype: int | None = None) -> Tensor:
    return like.new_empty(shape, dtype=like.dtype if dtype is None else _DTYPES[dtype])


def _layer_norm_shapes(x: Tensor, update: Tensor | None, dtype: int | None, **_: object) -> Named:
    if update is None:
        return {"y": _empty(x, x.shape, dtype)}
    return {"y": _empty(update, x.shape, dtype), "x_new": _empty(x, x.shape)}


def _gated_norm_shapes(u: Tensor, concat: bool, concat_parts: int, **_: object) -> Named:
    if u.dim() != 2:
        raise ValueError(f"u: expected shape [total, H Dv], got {list(u.shape)}")
    return {"y": _empty(u, (u.shape[0], u.shape[1] * gated_parts(concat, concat_parts)))}


layer_norm_op = Operator("hstu_layer_norm").register(_layer_norm_shapes)
define_backward(
    layer_norm_op,
    fill=lambda grads, kept: {"y": torch.zeros_like(kept["x"])} if grads["y"] is None else {},
    total=Sum("x_new", "x", "update"),
)
swish_layer_norm_op = Operator("hstu_swish_layer_norm").register(
    lambda x, **_: {"y": _empty(x, x.shape)}
)
define_backward(swish_layer_norm_op)
silu_op = Operator("hstu_silu").register(lambda x: {"y": _empty(x, x.shape)})
define_backward(silu_op)
gated_norm_op = Operator("hstu_gated_norm").register(_gated_norm_shapes)
define_backward(gated_norm_op)
bias_gradient_op = Operator("hstu_bias_gradient").register(
    lambda grad_y, dtype: {"grad_bias": _empty(grad_y, grad_y.shape[1:], dtype)}
)
refuse_backward(bias_gradient_op, "hstu.bias_gradient")
