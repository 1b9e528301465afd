"""The pages in the host's memory, to which a `PagedCache` evicts its users."""

import copy
import mmap
import weakref
from collections.abc import Iterable
from typing import Any

import numpy as np
import torch
from torch import Tensor

from hyperfuse.hstu import _admit as _ops
from hyperfuse.nn._cache.page_allocator import (
    Histories,
    Numbers,
    PageAllocator,
    owned_pages,
    renumbered,
)
from hyperfuse.nn._cache.tier import Tier, as_byte_rows
from hyperfuse.nn._checks import zeros

_PORTABLE_AND_MAPPED = 3  # cudaHostRegister's flags.

_Layout = list[tuple[torch.dtype, torch.Size]]  # Of a page of the records, and of each pool.
_Copy = tuple[Numbers, Numbers, bool, bool]  # `hstu_copy_pages`'s two columns, and its directions.


class HostPages(Tier):
    """Only a side stream's kernels and the CPU touch these. The CPU must `wait` first."""

    _is_pinned: bool
    _stream: Any
    _block_start: Any  # An event before the last block's work.
    _busy: list[bytes] | None  # The pages in use since then, if that is known.

    def __init__(self, device: Tier, pages: int) -> None:
        like = device.allocator
        self.allocator = PageAllocator(pages, like.page_size, like.most_per_user)
        self._allocate(_layout_of(device))
        self.follow(device)

    def pools(self) -> list[Tensor]:
        return self._pools

    def wait(self) -> None:
        """Ends the copies. The next ones wait for all earlier work on the device."""
        self._busy = None
        if self._stream is not None:
            self._stream.synchronize()

    def follow(self, device: Tier) -> None:
        """Takes the types of the device's pools, and pins itself if those are on a GPU."""
        self.wait()
        if (layout := _layout_of(device)) != _layout_of(self):
            earlier = self.records, *self._pools
            self._allocate(layout)
            for source, target in zip(earlier, (self.records, *self._pools), strict=True):
                target.copy_(source)
        if not device.records.is_cuda:
            self._stream = None
            return
        if self._stream is None or self._stream.device != device.records.device:
            self._stream = torch.cuda.Stream(device.records.device)
            self._block_start = torch.cuda.Event()
            self._streams.append(self._stream)
        if not self._is_pinned:
            # PyTorch's own pinned allocations round up to a power of two.
            memory, runtime = self._memory, torch.cuda.cudart()
            with torch.cuda.device(device.records.device):
                torch.cuda.check_error(
                    runtime.cudaHostRegister(memory.data_ptr(), len(memory), _PORTABLE_AND_MAPPED)
                )
            self._is_pinned = True
            weakref.finalize(self.records, _unpin, memory, self._streams).atexit = False

    def begin_block(self, stream: Any, rows: list[bytes], wiped: bytes) -> None:
        """Notes which pages the work on the device's current stream touches from here on."""
        if self._stream is not None:
            self._block_start.record(stream)
            self._busy = [*rows, wiped]

    def exchange(self, device: Tier, returning: Histories, evicted: Histories) -> None:
        """Moves these users to the device's free pages, and the evicted ones here.

        Where a returning page takes an evicted one's place the two swap, so neither side needs
        room to spare.
        """
        own, other = self.allocator, device.allocator
        evicted = _latest_that_fit(evicted, own.pages)
        sources, leaving = owned_pages(returning.values()), owned_pages(evicted.values())
        targets = np.frombuffer(other.take(sources.nbytes), np.int32)
        swaps, others = np.isin(targets, leaving), leaving[~np.isin(leaving, targets)]
        for user in returning:
            del own.histories[user]
        own.add_free(sources[~swaps].tobytes())
        own.evict(others.nbytes)
        places = np.frombuffer(own.take_dirty_first(others.nbytes), np.int32)
        copies = (
            (targets[~swaps], sources[~swaps], True, False),
            (targets[swaps], sources[swaps], True, True),
            (others, places, False, True),
        )
        self._copy(device, [each for each in copies if len(each[0])])
        other.dirty = np.setdiff1d(np.frombuffer(other.dirty, np.int32), targets).tobytes()
        other.keep(renumbered(returning, sources, targets))
        own.keep(
            renumbered(
                evicted, np.append(targets[swaps], others), np.append(sources[swaps], places)
            )
        )

    def __getstate__(self) -> dict[str, Any]:
        """Arrays stay on the host under `map_location`, and no other process shares them."""
        self.wait()
        allocator = copy.copy(self.allocator)
        used = torch.from_numpy(allocator.used_pages()).long()
        contents = [as_byte_rows(each)[used].numpy() for each in (self.records, *self._pools)]
        return {"allocator": allocator, "layout": _layout_of(self), "contents": contents}

    def __setstate__(self, state: dict[str, Any]) -> None:
        self.allocator = state["allocator"]
        self._allocate(state["layout"])
        used = self.used_pages()
        for pool, content in zip((self.records, *self._pools), state["contents"], strict=True):
            as_byte_rows(pool).numpy()[used] = content

    def _allocate(self, layout: _Layout) -> None:
        """Every pool starts on a page of the system's, so pinning it pins nothing else."""
        pages, unit = self.allocator.pages, mmap.PAGESIZE
        sizes = [pages * shape.numel() * dtype.itemsize for dtype, shape in layout]
        padded = [size + -size % unit for size in sizes]
        with torch.inference_mode(False):
            whole = zeros((sum(padded) + unit,), "cpu", torch.uint8)
            self._memory = whole[-whole.data_ptr() % unit :][: sum(padded)]
            self.records, *self._pools = (
                part[:size].view(dtype).view(pages, *shape)
                for part, size, (dtype, shape) in zip(
                    self._memory.split_with_sizes(padded), sizes, layout, strict=True
                )
            )
        self._is_pinned, self._stream, self._busy = False, None, None
        self._streams: list[Any] = []  # It may have served other GPUs before.

    def _copy(self, device: Tier, copies: list[_Copy]) -> None:
        if not copies or device.records.is_meta:
            return None
        if not device.records.is_cuda:
            return self._launch(device, copies)
        if self._stream is None:
            self.follow(device)
        current = torch.cuda.current_stream(device.records.device)
        # Unless they need its pages, the copies run beside the last block's calls.
        busy = self._busy
        needed = np.concatenate([numbers for numbers, *_ in copies])
        if busy is None or np.isin(needed, np.frombuffer(b"".join(busy), np.int32)).any():
            self._stream.wait_stream(current)
        else:
            self._stream.wait_event(self._block_start)
        try:
            with torch.cuda.stream(self._stream):
                self._launch(device, copies)
        finally:
            current.wait_stream(self._stream)

    def _launch(self, device: Tier, copies: Iterable[_Copy]) -> None:
        pools, twins = [device.records, *device.pools()], [self.records, *self._pools]
        for on_device, on_host, *directions in copies:
            numbers = torch.from_numpy(np.stack([on_device, on_host], 1))
            if device.records.is_cuda:
                numbers = numbers.pin_memory().to(device.records.device, non_blocking=True)
            _ops.copy_pages(pools, twins, numbers, *directions)


def _layout_of(tier: Tier) -> _Layout:
    return [(each.dtype, each.shape[1:]) for each in (tier.records, *tier.pools())]


def _latest_that_fit(histories: Histories, pages: int) -> Histories:
    kept = []
    for user, history in reversed(histories.items()):
        if (needed := len(owned_pages([history]))) <= pages:
            pages -= needed
            kept.append((user, history))
    return dict(reversed(kept))


def _unpin(memory: Tensor, streams: list[Any]) -> None:
    streams[-1].synchronize()
    torch.cuda.cudart().cudaHostUnregister(memory.data_ptr())
