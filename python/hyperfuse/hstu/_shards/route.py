"""Takes rows from the ranks that keep them to the ranks that work on them, and back."""

from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor, distributed

from hyperfuse._torch.ranks import start_all_to_all
from hyperfuse.hstu._shards.layout import Array, Layout, ranges, repeated, starts_of

_WORD = torch.complex128  # PyTorch indexes one element a thread, and this is its widest.


class Pieces(NamedTuple):
    """Each is one head's positions `[begin, end)` of a sequence. They are sorted by rank."""

    rank: Array
    sequence: Array
    head: Array
    begin: Array
    end: Array


class Route:
    """A rank receives its pieces end to end. With `padded` each has its whole sequence's length."""

    def __init__(
        self, group: Any, layout: Layout, pieces: Pieces, device: torch.device, padded: bool
    ) -> None:
        rank, ranks = distributed.get_rank(group), len(layout.counts)
        sequence, is_own = pieces.sequence, pieces.rank == rank
        cuts = layout.cuts[sequence].clip(pieces.begin[:, None], pieces.end[:, None])
        sizes = np.diff(cuts)  # [pieces, the rank that keeps them]
        firsts = layout.starts[sequence, rank] + cuts[:, rank] - layout.cuts[sequence, rank]
        self._group, self._zero = group, torch.zeros(1, dtype=torch.int64, device=device)
        self._rows = ranges(firsts, sizes[:, rank], device)
        self._heads = repeated(pieces.head, sizes[:, rank], device)
        self._sent: list[int] = np.bincount(pieces.rank, sizes[:, rank], ranks).astype(int).tolist()
        self._received: list[int] = sizes[is_own].sum(0).tolist()
        self.lengths = (layout.lengths[sequence] if padded else pieces.end - pieces.begin)[is_own]
        self.size = int(self.lengths.sum())
        origins = starts_of(self.lengths) - (0 if padded else pieces.begin[is_own])
        places = origins[:, None] + cuts[is_own, :-1]
        self.places = ranges(places.T.ravel(), sizes[is_own].T.ravel(), device)

    def send(self, x: Tensor) -> Callable[[], Tensor]:
        """Takes `[rows, heads, width]`. The function waits for `[size, width]`, padded with 0."""
        sent = _as_words(x)[self._rows, self._heads]
        wait, dtype = start_all_to_all(self._group, sent, self._sent, self._received), x.dtype

        def arrive() -> Tensor:
            received = wait()
            make = received.new_empty if len(received) == self.size else received.new_zeros
            return (
                make(self.size, received.shape[1]).index_put_((self.places,), received).view(dtype)
            )

        return arrive

    def send_back(self, values: Tensor, into: Tensor, adds: bool = False) -> Callable[[], None]:
        """Takes `[size, width]`. The function waits, and writes or adds to a contiguous `into`."""
        # With one index PyTorch would launch a block for each row, and take four times as long.
        places = self.places, self._zero
        sent, dtype = _as_words(values).unsqueeze(1)[places], values.dtype
        wait = start_all_to_all(self._group, sent, self._received, self._sent)

        def arrive() -> None:
            if not adds:
                _as_words(into).index_put_((self._rows, self._heads), wait())
                return
            rows = (self._rows * into.shape[1] + self._heads).split_with_sizes(self._sent)
            # No rank sends a row twice, so the sums have a fixed order.
            for own, terms in zip(
                rows, wait().view(dtype).split_with_sizes(self._sent), strict=True
            ):
                into.flatten(0, 1).index_add_(0, own, terms.to(into.dtype))

        return arrive


def _as_words(x: Tensor) -> Tensor:
    unit = _WORD.itemsize // x.itemsize
    if x.shape[-1] % unit:
        return x
    offsets = x.storage_offset(), x.data_ptr() // x.itemsize, *x.stride()[:-1]
    if x.stride(-1) != 1 or any(each % unit for each in offsets):
        x = x.clone(memory_format=torch.contiguous_format)
    return x.view(_WORD)
