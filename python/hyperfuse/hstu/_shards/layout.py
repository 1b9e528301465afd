"""Which rank has which rows of a jagged batch."""

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

Array = NDArray[np.int64]


def starts_of(sizes: Array) -> Array:
    starts: Array = sizes.cumsum(0) - sizes
    return starts


def upload(values: Array, device: torch.device) -> Tensor:
    return torch.from_numpy(np.ascontiguousarray(values)).to(device, non_blocking=True)


def upload_offsets(lengths: Array, device: torch.device) -> Tensor:
    return upload(np.append(0, lengths.cumsum()), device)


def repeated(values: Array, counts: Array, device: torch.device) -> Tensor:
    """Returns each value `counts` times. Only the short arrays travel to the device."""
    both = upload(np.stack([values, counts]), device)
    return both[0].repeat_interleave(both[1], output_size=int(counts.sum()))


def ranges(firsts: Array, counts: Array, device: torch.device) -> Tensor:
    """Returns `counts[i]` numbers from each `firsts[i]` on, end to end."""
    shifts = repeated(firsts - starts_of(counts), counts, device)
    return shifts + torch.arange(len(shifts), device=device)


class Layout:
    """Rank `r` has the positions from `cuts[b, r]` up to `cuts[b, r + 1]` of each sequence `b`.

    Attributes:
        sizes, starts: `[B, ranks]`: those positions' number, and their first row on that rank.
        counts: Each rank's rows.
    """

    def __init__(self, cuts: Array) -> None:
        self.cuts, self.lengths, self.sizes = cuts, cuts[:, -1], np.diff(cuts)
        self.starts, self.total = starts_of(self.sizes), int(self.lengths.sum())
        self.counts: list[int] = self.sizes.sum(0).tolist()

    @staticmethod
    def spread(lengths: Array, ranks: int) -> "Layout":
        """Cuts every sequence evenly. The ranks take turns at the rows that are left over."""
        has_more = (np.arange(ranks) - starts_of(lengths)[:, None]) % ranks < lengths[
            :, None
        ] % ranks
        return Layout(np.pad((lengths[:, None] // ranks + has_more).cumsum(1), ((0, 0), (1, 0))))

    @staticmethod
    def in_blocks(lengths: Array, ranks: int) -> "Layout":
        """Cuts the packed rows evenly, so a rank's rows depend on their total alone."""
        bounds = np.arange(ranks + 1) * lengths.sum() // ranks
        return Layout((bounds - starts_of(lengths)[:, None]).clip(0, lengths[:, None]))

    def part(self, begins: Array, ends: Array) -> "Layout":
        """Returns the layout of these positions of each sequence, where they lie now."""
        return Layout(self.cuts.clip(begins[:, None], ends[:, None]) - begins[:, None])

    def rows_of(self, rank: int, device: torch.device) -> Tensor:
        """Returns the numbers that a rank's rows have in the whole batch."""
        return ranges(starts_of(self.lengths) + self.cuts[:, rank], self.sizes[:, rank], device)

    def places(self, stride: int, device: torch.device) -> Tensor:
        """Returns `rank * stride + row` for each row of the whole batch."""
        firsts = self.starts + stride * np.arange(self.sizes.shape[1])
        return ranges(firsts.ravel(), self.sizes.ravel(), device)
