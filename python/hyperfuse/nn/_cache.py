"""Keys and values that an HSTU layer keeps between calls."""

import torch
from torch import Tensor

from hyperfuse.nn._checks import Device, check_count


class HSTUCache:
    """One layer's history of each sequence, in a slot of `capacity` rows, from `new_cache`.

    No tensor is ever replaced, so a call can be captured in a CUDA graph.

    Attributes:
        lengths: int64 `[sequences]`, the rows in use. Set one to 0 to reuse its slot.
        offsets: `[sequences + 1]`, where the slots start.
        k, v, timestamps: The slots, and then one row that takes whatever belongs in none.
    """

    def __init__(
        self,
        sequences: int,
        capacity: int,
        heads: int,
        qk_dim: int,
        v_dim: int,
        *,
        device: Device = None,
        dtype: torch.dtype | None = None,
    ) -> None:
        check_count("sequences", sequences)
        check_count("capacity", capacity)
        rows = sequences * capacity + 1
        self.capacity = capacity
        self.k = torch.zeros(rows, heads, qk_dim, device=device, dtype=dtype)
        self.v = self.k.new_zeros(rows, heads, v_dim)
        self.timestamps = self.k.new_zeros(rows, dtype=torch.int64)
        self.lengths = self.timestamps.new_zeros(sequences)
        self.offsets = torch.arange(sequences + 1, device=self.k.device) * capacity

    def _stage(
        self, k: Tensor, v: Tensor, timestamps: Tensor | None, new_offsets: Tensor
    ) -> Tensor:
        """Writes new items after the histories, and returns the lengths with them.

        Only unused rows change, so the histories survive any error that follows.
        """
        if new_offsets.shape != self.offsets.shape:
            raise ValueError(
                f"seq_offsets: expected shape {list(self.offsets.shape)}, as the cache has "
                f"{len(self.lengths)} sequences, got {list(new_offsets.shape)}"
            )
        if (k.shape[1:], v.shape[1:]) != (self.k.shape[1:], self.v.shape[1:]):
            raise ValueError(
                f"cache: expected rows of {list(k.shape[1:])} and {list(v.shape[1:])}, "
                f"got {list(self.k.shape[1:])} and {list(self.v.shape[1:])}"
            )
        if timestamps is not None and (
            timestamps.is_floating_point() or timestamps.shape != k.shape[:1]
        ):
            raise ValueError(
                f"timestamps: expected {len(k)} integers, "
                f"got {timestamps.dtype} {list(timestamps.shape)}"
            )
        rows = torch.arange(len(k), device=k.device)
        sequence = torch.searchsorted(new_offsets[1:-1].contiguous(), rows, right=True)
        place = rows - new_offsets[sequence]
        position = self.lengths[sequence] + place
        fits = (place >= 0) & (rows < new_offsets[-1]) & (position < self.capacity)
        targets = torch.where(fits, self.offsets[sequence] + position, len(self.k) - 1)
        self.k[targets], self.v[targets] = k.to(self.k.dtype), v.to(self.v.dtype)
        if timestamps is not None:
            self.timestamps[targets] = timestamps.long()
        return self.lengths + new_offsets.diff()
