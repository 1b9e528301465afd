"""Pages in one kind of memory, and their owners.

The allocator says which user has which pages. Beside each history's first page is a record: how
many of its items every layer has stored, and the checksums of the model and of the call's options
that wrote them. Only `hstu_admit` writes records for a call, and it lets through only the open
block's sequences. src/hstu/admit/params.hpp has its rules.
"""

import numpy as np
import torch
from torch import Tensor

from hyperfuse.hstu import _admit as _ops
from hyperfuse.nn._cache import cached_model as model
from hyperfuse.nn._cache.page_allocator import PageAllocator

# A record's columns.
STORED, WRITER, OPTIONS = range(3)


def as_byte_rows(pool: Tensor) -> Tensor:
    return pool.data.view(len(pool), -1).view(torch.uint8)


class Tier:
    allocator: PageAllocator
    records: Tensor

    def pools(self) -> list[Tensor]:
        """Returns every layer's tensors that have a row for each page."""
        raise NotImplementedError

    def used_pages(self) -> Tensor:
        """Returns their numbers on the CPU, in the users' order."""
        return torch.from_numpy(self.allocator.used_pages()).long()

    def records_of_users(self) -> Tensor:
        """Returns them on the CPU, in the users' order."""
        return self.records[torch.from_numpy(self.allocator.first_pages()).long()].cpu()

    def record_users(self, writer: int, options: Tensor | int) -> None:
        """Writes the records of users that came from a file or a pickle."""
        lengths = [length for length, _ in self.allocator.histories.values()]
        records = torch.full((len(lengths), 3), writer, device="cpu")
        records[:, STORED] = torch.tensor(lengths, dtype=torch.int64, device="cpu")
        records[:, OPTIONS] = options
        firsts = torch.from_numpy(self.allocator.first_pages()).long()
        self.records.zero_()[firsts] = records.to(self.records.device)

    def truncate_to_records(self, writer: int | None) -> None:
        """Leaves each user the items that are stored, and only by `writer` if that is given."""
        lengths = [(user, length) for user, (length, _) in self.allocator.histories.items()]
        for (user, length), record in zip(lengths, self.records_of_users().tolist(), strict=True):
            is_stale = writer is not None and record[WRITER] not in (writer, model.UNKNOWN)
            if (stored := 0 if is_stale else record[STORED]) < length:
                self.allocator.truncate(user, stored)
        self.clear_dirty()

    def clear_dirty(self, numbers: Tensor | None = None) -> None:
        """Wipes the freed pages. Give their `numbers` if those are on the device already."""
        if not self.allocator.dirty or self.records.is_meta:
            return
        if numbers is None:
            numbers = torch.frombuffer(bytearray(self.allocator.dirty), dtype=torch.int32)
            numbers = numbers.to(self.records.device, non_blocking=True)
        _ops.clear_pages([self.records, *self.pools()], numbers)
        self.allocator.dirty = b""

    def clear_unused(self) -> None:
        """Zeroes every row that holds no item. Stored pages may have anything there."""
        allocator, size = self.allocator, self.allocator.page_size
        allocator.dirty = bytes(allocator.free)
        self.clear_dirty()
        ends = [(n % size, row[-4:]) for n, row in allocator.histories.values() if n % size]
        rows = np.array([row for row, _ in ends])
        pages = np.frombuffer(b"".join(page for _, page in ends), np.int32).astype(np.int64)
        for first in np.unique(rows).tolist():
            numbers = torch.from_numpy(pages[rows == first]).to(self.records.device)
            for pool in self.pools():
                pool.data.view(torch.uint8).view(len(pool), size, -1)[numbers, first:] = 0

    def clear(self) -> None:
        self.allocator.reset()
        for pool in (self.records, *self.pools()):
            pool.data.zero_()
