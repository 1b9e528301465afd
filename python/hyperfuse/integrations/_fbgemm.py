"""The three operators of FBGEMM's that the hosts call, with one jagged axis."""

from collections.abc import Sequence

from torch import Tensor

from hyperfuse import jagged
from hyperfuse.jagged._lengths_to_offsets import lengths_to_offsets_op

__all__ = ["asynchronous_complete_cumsum", "dense_to_jagged", "jagged_to_padded_dense"]


def asynchronous_complete_cumsum(t_in: Tensor) -> Tensor:
    return lengths_to_offsets_op.call(lengths=t_in)["offsets"]


def dense_to_jagged(
    dense: Tensor,
    x_offsets: Sequence[Tensor],
    total_L: int | None = None,
) -> tuple[Tensor, Sequence[Tensor]]:
    offsets = _only("x_offsets", x_offsets)
    return jagged.from_padded(
        dense, offsets, int(offsets[-1]) if total_L is None else total_L
    ), x_offsets


def jagged_to_padded_dense(
    values: Tensor, offsets: Sequence[Tensor], max_lengths: Sequence[int], padding_value: float = 0
) -> Tensor:
    return jagged.to_padded(values, _only("offsets", offsets), max_lengths[0], fill=padding_value)


def _only(name: str, offsets: Sequence[Tensor]) -> Tensor:
    if len(offsets) != 1:
        raise ValueError(f"{name}: expected one jagged axis without FBGEMM, got {len(offsets)}")
    return offsets[0]
