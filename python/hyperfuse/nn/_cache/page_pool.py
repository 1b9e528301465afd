"""Where a `PagedCache`'s items are, and what is known of them.

The allocator says which user has which pages. Beside each history's first page the device keeps a
record: how many of its items every layer has stored, and the checksums of the model and of the
call's options that wrote them. Only `hstu_admit` writes records for a call, and it lets through
only the open block's sequences. src/hstu/admit/params.hpp has its rules.
"""

import copy
import weakref
from multiprocessing.reduction import ForkingPickler
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from hyperfuse.hstu import _admit as _ops
from hyperfuse.nn._cache import cached_model as model
from hyperfuse.nn._cache.layer_pages import LayerPages
from hyperfuse.nn._cache.page_allocator import PageAllocator
from hyperfuse.nn._checks import zeros
from hyperfuse.nn._hstu.layer import HSTULayer

# A record's columns.
STORED, WRITER, OPTIONS = range(3)


def layers_of(stack: nn.Module) -> list[HSTULayer]:
    """Looks inside wrappers."""
    entries = stack._modules.get("layers")
    if not isinstance(entries, nn.ModuleList):
        raise ValueError(f"stack: expected an HSTUStack, got {type(stack).__name__}")
    layers = []
    entry: Any
    for entry in entries._modules.values():
        if type(entry) is HSTULayer:
            layers.append(entry)
            continue
        inner = [module for module in entry.modules() if isinstance(module, HSTULayer)]
        if len(inner) != 1:
            raise ValueError(f"stack: expected HSTULayers for a cache, got {type(entry).__name__}")
        layers += inner
    return layers


def seed_of(layers: list[HSTULayer]) -> int:
    settings: tuple[float, ...] = ()
    for layer in layers:
        settings += model.settings_of(layer)
    return model.hash_of(settings)


class Epoch:
    """Counts changes of pages' owners in a tensor, which a pickle reads as late as the pages."""

    def __init__(self, count: Tensor | None = None) -> None:
        self.count = zeros((1,), "cpu", torch.int64) if count is None else count

    def advance(self) -> None:
        self.count.numpy()[0] += 1


ForkingPickler.register(Epoch, lambda epoch: (Epoch, (epoch.count.clone(),)))


class PagePool:
    def __init__(
        self, stack: nn.Module, layers: list[LayerPages], allocator: PageAllocator
    ) -> None:
        self.stack, self.layers, self.allocator = stack, layers, allocator
        self.records = zeros((allocator.pages, 3), layers[0].k_pages.device, torch.int64)
        # The pages and scales of the loaded program that holds the items in place of `layers`.
        self._of_program: list[weakref.ref[Tensor]] = []

    def snapshot(self) -> "PagePool":
        """Returns a copy of the tables, which stays as it is while this pool changes."""
        twin = copy.copy(self)
        twin.allocator, twin.records = copy.copy(self.allocator), self.records.clone()
        return twin

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state)
        with torch.inference_mode(False):
            self.records = self.records.clone() if self.records.is_inference() else self.records

    def own_tensors(self) -> list[Tensor]:
        """Returns each layer's pages, then its scales."""
        return [each for layer in self.layers for each in (*layer.pools(), *layer.scales())]

    def tensors(self) -> list[Tensor]:
        """Returns the tensors that hold the items, which are lost if their program is gone."""
        if not self._of_program:
            return self.own_tensors()
        alive = [each for reference in self._of_program if (each := reference()) is not None]
        if len(alive) == len(self._of_program):
            return alive
        self._of_program = []
        self.empty()
        return self.own_tensors()

    def first_tensor(self) -> Tensor:
        return self.tensors()[0] if self._of_program else self.layers[0]._buffers["k_pages"]  # type: ignore[return-value]

    def has_pages_at(self, address: int) -> bool:
        """It changes nothing, and so needs no lock. Tracing swaps the buffers for fake ones."""
        firsts = self.layers[0].k_pages, *(reference() for reference in self._of_program[:1])
        return any(type(each) is Tensor and each.data_ptr() == address for each in firsts)

    def move_home(self) -> None:
        if self._of_program:
            self.move_to(self.own_tensors())

    @torch.no_grad()
    def move_to(self, targets: list[Tensor]) -> None:
        """A loaded program has its own buffers, so the items follow whichever is called."""
        sources = self.tensors()
        if sources[0].data_ptr() == targets[0].data_ptr():
            return
        got, expected = ([(x.shape, x.dtype, x.device) for x in xs] for xs in (targets, sources))
        if got != expected:
            raise ValueError(
                "page_table: expected one from a cache like the program's own, got another's"
            )
        for source, target in zip(sources, targets, strict=True):
            if source.dim() > 1 or self.allocator.histories:
                target.data.copy_(source)
        is_home = targets[0].data_ptr() == self.layers[0].k_pages.data_ptr()
        self._of_program = [] if is_home else list(map(weakref.ref, targets))
        for source in sources:
            if source.dim() > 1:
                source.data.zero_()

    def checksum(self) -> int:
        """Computes the checksum of the stack as it is now. It synchronises."""
        tensors = model.weights_of(self.stack) + [x for x in self.tensors() if x.dim() == 1]
        return int(_ops.checksum(self.records, tensors, seed_of(layers_of(self.stack))).sum())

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
        _ops.clear_pages([self.records, *[x for x in self.tensors() if x.dim() > 1]], numbers)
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
            for pool in self.tensors():
                if pool.dim() > 1:
                    pool.data.view(torch.uint8).view(len(pool), size, -1)[numbers, first:] = 0

    def empty(self) -> None:
        self.allocator.reset()
        for pool in (self.records, *self.tensors()):
            if pool.dim() > 1:
                pool.data.zero_()

    def choose_scales(self) -> None:
        if self.layers[0]._buffers["k_scale"] is not None:
            for pages, layer in zip(self.layers, layers_of(self.stack), strict=True):
                pages.choose_scales(layer)
