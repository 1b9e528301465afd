"""Between packed rows and a padded batch."""

from collections.abc import Callable

import torch
from torch import Tensor

from hyperfuse._torch.autograd import register_gradients
from hyperfuse._torch.checked import checked
from hyperfuse._torch.operator import Named, Operator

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


@checked
def to_padded(values: Tensor, offsets: Tensor, max_len: int, *, fill: int | float = 0) -> Tensor:
    """Returns `[B, max_len, ...]`, from `values [total, ...]` of any type and `offsets [B + 1]`.

    Longer sequences are cut, and shorter ones end with rows of `fill`.
    """
    _check_axes("values", values, "[total, ...]")

    def pad(values: Tensor, fill: Tensor | None = None) -> Tensor:
        return to_padded_op.call(values=values, offsets=offsets, max_len=max_len, fill=fill)[
            "padded"
        ]

    return _in_known_type(pad, values, *([] if fill == 0 else [_as_value(fill, values)]))


@checked
def from_padded(padded: Tensor, offsets: Tensor, total: int) -> Tensor:
    """Returns `[total, ...]`, from `padded [B, max_len, ...]` of any type and `offsets [B + 1]`.

    A row is zero if it is in no sequence, or past `max_len` in its own.
    """
    _check_axes("padded", padded, "[B, max_len, ...]")

    def pack(padded: Tensor) -> Tensor:
        return from_padded_op.call(padded=padded, offsets=offsets, total=total)["values"]

    return _in_known_type(pack, padded)


def _check_axes(name: str, tensor: Tensor, axes: str) -> None:
    if tensor.is_nested or tensor.dim() < axes.count(","):
        got = "a nested tensor" if tensor.is_nested else list(tensor.shape)
        raise ValueError(f"{name}: expected shape {axes}, got {got}")


def _as_value(fill: float, like: Tensor) -> Tensor:
    if like.is_floating_point() or like.is_complex():
        fits = not torch.finfo(like.dtype).max < abs(fill) < float("inf")
    elif like.dtype == torch.bool:
        fits = fill == 1
    else:
        fits = torch.iinfo(like.dtype).min <= fill <= torch.iinfo(like.dtype).max and fill % 1 == 0
    if not fits:
        raise ValueError(f"fill: expected a value that {like.dtype} holds, got {fill}")
    return like.new_full((), fill)


def _in_known_type(function: Callable[..., Tensor], rows: Tensor, *others: Tensor) -> Tensor:
    if rows.dtype in _KNOWN:
        return function(rows, *others)
    if rows.is_complex():
        parts = (torch.view_as_real(each.resolve_conj()) for each in (rows, *others))
        return torch.view_as_complex(function(*parts))
    if rows.requires_grad and torch.is_grad_enabled():  # Other FP8 types. Bytes have no gradient.
        return function(*(each.float() for each in (rows, *others))).to(rows.dtype)
    as_bytes = (each[..., None].view(torch.float8_e4m3fn) for each in (rows, *others))
    return function(*as_bytes).view(rows.dtype)[..., 0]


def _padded_shapes(values: Tensor, offsets: Tensor, max_len: int, **_: object) -> Named:
    return {"padded": values.new_empty((offsets.numel() - 1, max_len, *values.shape[1:]))}


def _packed_shapes(padded: Tensor, total: int, **_: object) -> Named:
    return {"values": padded.new_empty((total, *padded.shape[2:]))}


def _values_gradient(grads: Named, _wanted: set[str], kept: Named) -> Named:
    return {"grad_values": from_padded(grads["padded"], kept["offsets"], kept["values"][0])}


def _padded_gradient(grads: Named, _wanted: set[str], kept: Named) -> Named:
    return {"grad_padded": to_padded(grads["values"], kept["offsets"], kept["padded"][1])}


to_padded_op = Operator("jagged_to_padded").register(_padded_shapes)
register_gradients(to_padded_op, _values_gradient, constants={"fill": "fill"}, shape_only="values")
from_padded_op = Operator("jagged_from_padded").register(_packed_shapes)
register_gradients(from_padded_op, _padded_gradient, shape_only="padded")
