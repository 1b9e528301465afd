"""Joining jagged tensors sequence by sequence, and taking them apart."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from hyperfuse._torch.autograd import register_gradients
from hyperfuse._torch.checked import checked, converted
from hyperfuse._torch.library import ops
from hyperfuse._torch.operator import Named, Operator
from hyperfuse.jagged._rows import check_axes, in_known_type

_MAX_PARTS = ops.query("max_parts")
_PARTS = [f"part{i}" for i in range(_MAX_PARTS)]


@checked
def concat(parts: Sequence[Tensor], part_offsets: Sequence[Tensor | int]) -> tuple[Tensor, Tensor]:
    """Joins batches, so that each sequence is its rows of each part in turn.

    Args:
        parts: 1 to 8 tensors `[that part's total, ...]`, of any one type.
        part_offsets: Each part's `[B + 1]` offsets, or a number of rows for every sequence.

    Returns:
        The joined rows, and their offsets.
    """
    arguments = _offset_arguments(part_offsets, "parts", parts)
    for i, part in enumerate(parts):
        check_axes(f"parts[{i}]", converted(f"parts[{i}]", part, (Tensor,)), "[total, ...]")
        if part.dtype != parts[0].dtype:
            raise ValueError(f"parts[{i}]: expected {parts[0].dtype}, got {part.dtype}")
    offsets = []

    def join(*parts: Tensor) -> list[Tensor]:
        parts = parts if len(parts) > 1 else (*parts, parts[0][:0])
        results = concat_op.call(**arguments, **dict(zip(_PARTS, parts, strict=False)))
        offsets.append(results["offsets"])
        return [results["values"]]

    return in_known_type(join, *parts)[0], offsets[0]


@checked
def split(
    values: Tensor, part_offsets: Sequence[Tensor | int], totals: Sequence[int]
) -> tuple[Tensor, ...]:
    """Returns the parts from which `jagged.concat` would make these rows.

    Args:
        values: The joined rows, `[total, ...]`.
        part_offsets: As in `jagged.concat`.
        totals: Each part's number of rows.
    """
    arguments = _offset_arguments(part_offsets, "totals", totals)
    check_axes("values", values, "[total, ...]")
    for i, total in enumerate(totals):
        arguments[f"total{i}"] = converted(f"totals[{i}]", total, (int,))

    def take_apart(values: Tensor) -> list[Tensor]:
        results = split_op.call(values=values, **arguments)
        return [results[name] for name in _PARTS[: len(totals)]]

    return tuple(in_known_type(take_apart, values))


def _offset_arguments(part_offsets: Sequence[Any], name: str, others: Sequence[Any]) -> Named:
    """The operators take at least two parts, so a single one gets an empty second."""
    if not 1 <= len(others) <= _MAX_PARTS:
        raise ValueError(f"{name}: expected 1 to {_MAX_PARTS} entries, got {len(others)}")
    if len(part_offsets) != len(others):
        raise ValueError(
            f"part_offsets: expected as many entries as the {len(others)} of {name}, "
            f"got {len(part_offsets)}"
        )
    arguments: Named = {"count": max(len(others), 2)}
    for i, entry in enumerate(part_offsets):
        entry = converted(f"part_offsets[{i}]", entry, (Tensor, int))
        arguments[f"offsets{i}" if isinstance(entry, Tensor) else f"length{i}"] = entry
    return arguments


def _concat_shapes(count: int, **arguments: Any) -> Named:
    parts = [arguments[name] for name in _PARTS[:count]]
    given = [each for i in range(count) if (each := arguments[f"offsets{i}"]) is not None]
    lengths = ((parts[i].shape[0], arguments[f"length{i}"]) for i in range(count))
    sequences = (
        given[0].numel() - 1
        if given
        else next((rows // length for rows, length in lengths if length > 0), 0)
    )
    is_narrow = given and all(each.dtype == torch.int32 for each in given)
    return {
        "values": parts[0].new_empty((sum(each.shape[0] for each in parts), *parts[0].shape[1:])),
        "offsets": parts[0].new_empty(
            sequences + 1, dtype=torch.int32 if is_narrow else torch.int64
        ),
    }


def _split_shapes(values: Tensor, count: int, **arguments: Any) -> Named:
    totals = (arguments[f"total{i}"] for i in range(count))
    return {
        f"part{i}": values.new_empty((each, *values.shape[1:])) for i, each in enumerate(totals)
    }


def _layout_of(kept: Named) -> Named:
    return {name: kept[name] for name in kept if name.startswith(("count", "offsets", "length"))}


def _parts_gradients(grads: Named, _wanted: set[str], kept: Named) -> Named:
    totals = {f"total{i}": kept[_PARTS[i]][0] for i in range(kept["count"])}
    found = split_op.call(values=grads["values"], **_layout_of(kept), **totals)
    return {f"grad_{name}": each for name, each in found.items()}


def _values_gradient(grads: Named, _wanted: set[str], kept: Named) -> Named:
    like = next(each for each in grads.values() if each is not None)
    parts = {name: grads[name] for name in _PARTS[: kept["count"]]}
    for i, name in enumerate(parts):
        if parts[name] is None:  # One row of zeros serves as all.
            parts[name] = like.new_zeros(like.shape[1:]).expand(kept[f"total{i}"], *like.shape[1:])
    return {"grad_values": concat_op.call(**parts, **_layout_of(kept))["values"]}


concat_op = Operator("jagged_concat").register(_concat_shapes)
register_gradients(concat_op, _parts_gradients, shape_only=_PARTS)
split_op = Operator("jagged_split").register(_split_shapes)
register_gradients(split_op, _values_gradient, shape_only=["values"])
