"""Packed and padded sequences, one at a time."""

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
