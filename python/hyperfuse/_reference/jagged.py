"""Packed and padded sequences, one at a time."""

from collections.abc import Sequence
from itertools import pairwise

import torch
from torch import Tensor


def lengths_to_offsets(lengths: Tensor) -> Tensor:
    return torch.cat([lengths.new_zeros(1), lengths.cumsum(0, dtype=lengths.dtype)])


def to_padded(values: Tensor, offsets: Tensor, max_len: int, *, fill: float = 0) -> Tensor:
    padded = values.new_full((len(offsets) - 1, max_len, *values.shape[1:]), fill)
    for b, (begin, end) in enumerate(pairwise(offsets.tolist())):
        count = min(end - begin, max_len)
        padded[b, :count] = values[begin : begin + count]
    return padded


def from_padded(padded: Tensor, offsets: Tensor, total: int) -> Tensor:
    values = padded.new_zeros((total, *padded.shape[2:]))
    for b, (begin, end) in enumerate(pairwise(offsets.tolist())):
        count = min(end - begin, padded.shape[1])
        values[begin : begin + count] = padded[b, :count]
    return values


def concat(parts: Sequence[Tensor], part_offsets: Sequence[Tensor | int]) -> tuple[Tensor, Tensor]:
    offsets = _all_offsets(part_offsets, [len(part) for part in parts], parts[0].device)
    order = _order(offsets, [len(part) for part in parts])
    return torch.cat([*parts])[order], sum(offsets[1:], offsets[0])


def split(
    values: Tensor, part_offsets: Sequence[Tensor | int], totals: Sequence[int]
) -> tuple[Tensor, ...]:
    order = _order(_all_offsets(part_offsets, totals, values.device), totals)
    return values[order.argsort()].split_with_sizes(totals)


def _all_offsets(
    given: Sequence[Tensor | int], totals: Sequence[int], device: torch.device
) -> list[Tensor]:
    tensors = [each for each in given if isinstance(each, Tensor)]
    counts = (total // int(each) for total, each in zip(totals, given, strict=True) if each)
    steps = torch.arange(len(tensors[0]) if tensors else next(counts, 0) + 1, device=device)
    steps = steps.to(tensors[0].dtype) if tensors else steps
    return [each if isinstance(each, Tensor) else steps * each for each in given]


def _order(offsets: Sequence[Tensor], totals: Sequence[int]) -> Tensor:
    """Returns, for each row of the whole, its number among the rows of all the parts in turn."""
    sequences = [
        torch.searchsorted(
            each.long().contiguous(), torch.arange(total, device=each.device), right=True
        )
        for each, total in zip(offsets, totals, strict=True)
    ]
    return torch.cat(sequences).argsort(stable=True)
