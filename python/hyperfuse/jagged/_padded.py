"""Between packed rows and a padded batch."""

import torch
from torch import Tensor

from hyperfuse._torch.autograd import register_gradients
from hyperfuse._torch.checked import checked
from hyperfuse._torch.operator import Named, Operator
from hyperfuse.jagged._rows import check_axes, in_known_type


@checked
def to_padded(values: Tensor, offsets: Tensor, max_len: int, *, fill: int | float = 0) -> Tensor:
    """Pads packed rows to `[B, max_len, ...]`.

    Args:
        values: `[total, ...]`, of any type.
        offsets: `[B + 1]`, where the sequences start.
        max_len: The padded length. Longer sequences are cut.
        fill: The value with which shorter sequences end.
    """
    check_axes("values", values, "[total, ...]")

    def pad(values: Tensor, fill: Tensor | None = None) -> list[Tensor]:
        results = to_padded_op.call(values=values, offsets=offsets, max_len=max_len, fill=fill)
        return [results["padded"]]

    return in_known_type(pad, values, *([] if fill == 0 else [_as_value(fill, values)]))[0]


@checked
def from_padded(padded: Tensor, offsets: Tensor, total: int) -> Tensor:
    """Packs a padded batch into `[total, ...]`.

    A row is zero if it is in no sequence, or past `max_len` in its own.

    Args:
        padded: `[B, max_len, ...]`, of any type.
        offsets: `[B + 1]`, where the sequences start in the result.
        total: The result's number of rows.
    """
    check_axes("padded", padded, "[B, max_len, ...]")

    def pack(padded: Tensor) -> list[Tensor]:
        return [from_padded_op.call(padded=padded, offsets=offsets, total=total)["values"]]

    return in_known_type(pack, padded)[0]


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


def _padded_shapes(values: Tensor, offsets: Tensor, max_len: int, **_: object) -> Named:
    return {"padded": values.new_empty((offsets.numel() - 1, max_len, *values.shape[1:]))}


def _packed_shapes(padded: Tensor, total: int, **_: object) -> Named:
    return {"values": padded.new_empty((total, *padded.shape[2:]))}


def _values_gradient(grads: Named, _wanted: set[str], kept: Named) -> Named:
    return {"grad_values": from_padded(grads["padded"], kept["offsets"], kept["values"][0])}


def _padded_gradient(grads: Named, _wanted: set[str], kept: Named) -> Named:
    return {"grad_padded": to_padded(grads["values"], kept["offsets"], kept["padded"][1])}


to_padded_op = Operator("jagged_to_padded").register(_padded_shapes)
register_gradients(
    to_padded_op, _values_gradient, constants={"fill": "fill"}, shape_only=["values"]
)
from_padded_op = Operator("jagged_from_padded").register(_packed_shapes)
register_gradients(from_padded_op, _padded_gradient, shape_only=["padded"])
