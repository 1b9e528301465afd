"""Who may use a `PagedCache`'s pages: one `extend` block at a time, and the calls inside it."""

import os
import threading
import weakref
from array import array
from collections.abc import Iterator
from contextlib import contextmanager
from functools import cache, partial
from itertools import compress, repeat
from operator import add, gt
from typing import Any

import torch
from torch import Tensor
from torch.optim.optimizer import register_optimizer_step_post_hook

from hyperfuse._torch.operator import registry
from hyperfuse._torch.private import current_raw_stream, version_of
from hyperfuse.hstu import _admit as _ops
from hyperfuse.nn._cache import cached_model as model
from hyperfuse.nn._cache.graph_branch import Branch
from hyperfuse.nn._cache.page_allocator import ENTRY_BYTES, User
from hyperfuse.nn._cache.page_pool import Epoch, PagePool, layers_of, seed_of, window_of
from hyperfuse.nn._cache.tier import STORED
from hyperfuse.nn._cache.told_lengths import ToldLengths
from hyperfuse.nn._checks import zeros

_HEADER = 4  # Entries. Each part starts on 16 bytes, which compiled graphs assume of their inputs.
_everyone: weakref.WeakSet["PageAccess"] = weakref.WeakSet()
_everyone_lock = threading.Lock()


class Block:
    """An open `extend`. `entries` has the layout of the C++ `Block`."""

    def __init__(
        self, users: list[User], lengths: list[int], totals: list[int], window: int
    ) -> None:
        self.users, self.lengths, self.totals = users, lengths, totals
        self.window = window  # It becomes 0 if a call has options of its own.
        self.rows: list[bytes] = []
        self.entries: Tensor | None = None
        self.page_table: Tensor | None = None
        self.called_with = 0  # The address of the last call's table.
        self.is_stored: bool | None = None  # Whether the last call finished, if there was one.


class PageAccess:
    """What a cache knows only within one process. A copy of the cache gets a new one."""

    def __init__(self, pool: PagePool, epoch: Epoch, width: int) -> None:
        self.pool, self.epoch, self.width = pool, epoch, width
        self.lock = threading.RLock()
        self.block: Block | None = None
        self.told = ToldLengths()
        # Of a copy: the original's epoch before its pages were read, and after.
        self.copied_at: tuple[int, Epoch] | None = None
        self._model_stamp: object = None
        self._writer: int | None = None  # The checksum that all records were last held against.
        self._pages_version: int | None = None
        self._failures = self._appends = -1
        self.moved()
        with _everyone_lock:
            _everyone.add(self)
            _watch_optimisers()

    def moved(self) -> None:
        """Records that the cache has new buffers."""
        device = self.pool.records.device
        self._gpu = device.index if device.type == "cuda" else None
        self._stream: Any = None
        self._pages_version = None
        # A CUDA graph runs no Python, so it finds the open block's address here.
        self._address = zeros((1,), device, torch.int64)
        self._captured: set[int] = set()  # The addresses of the pages that graphs use.
        self._captured_options = False  # Whether any of them has attention options of its own.

    @contextmanager
    def alone(self) -> Iterator[PagePool]:
        """Waits for other threads' blocks. The caller may change anything."""
        with self.lock:
            self._enter()
            self.epoch.advance()
            try:
                yield self.pool
            finally:
                self._pages_version = None

    def check_is_idle(self) -> None:
        if self.block is not None:
            raise ValueError("cache: expected one outside any `extend` block, got one inside")

    def settle(self) -> None:
        """Brings the cache up to date before its buffers are copied or moved."""
        if self.block is None:
            self._enter()
        self.pool.move_home()
        for tier in self.pool.tiers():
            tier.clear_dirty()

    def lengths(self, users: list[User]) -> list[int]:
        # During another thread's block the answer may go out of date anyway, which `open` notices.
        if self.lock.acquire(blocking=False):
            try:
                if self.block is None:
                    self._enter()
                    self._drop_stale()
            finally:
                self.lock.release()
        lengths, _ = self.pool.histories_of(users)
        self.told.add(users, lengths)
        return lengths

    def open(self, users: list[User], counts: list[int], told: list[int] | None) -> Any:
        """Returns `page_table, cached_lengths`. The caller holds the lock, and calls `close`."""
        pool = self.pool
        lengths, rows = pool.histories_of(users)
        told = self.told.get(users, lengths) if told is None else told
        if self._enter():
            lengths, rows = pool.histories_of(users)
        if told != lengths:
            user, expected, got = next(
                x for x in zip(users, told, lengths, strict=True) if x[1] != x[2]
            )
            raise ValueError(
                f"users: expected {user!r} to have {expected} items still, got {got}: it was "
                "evicted or extended meanwhile, or its items were not stored. Ask `lengths` again"
            )
        if not pool.has_users():
            pool.choose_scales()
            self._model_stamp, self._writer = self._stamp(), None
        totals = list(map(add, lengths, counts))
        block = self.block = Block(users, lengths, totals, window_of(pool.stack))
        self.epoch.advance()
        self._appends = _ops.appending_calls()
        block.rows = pool.reserve(users, lengths, rows, totals)
        if pool.host is not None:
            pool.host.begin_block(self._stream, block.rows, pool.allocator.dirty)
        paging = self._upload(block)
        if self._captured:
            self._publish(block)
        return paging

    def close(self, has_ended_well: bool) -> None:
        block, pool = self.block, self.pool
        if block is None:
            return
        try:
            is_replayed = bool(self._captured) and pool.first_tensor().data_ptr() in self._captured
            if self._gpu is not None:
                self._follow_stream()
            if self._captured:
                self._address.zero_()
            if block.page_table is not None:
                block.page_table.is_spent = True  # type: ignore[attr-defined]
            if has_ended_well and (is_replayed if block.is_stored is None else block.is_stored):
                pool.allocator.commit(block.users, block.totals, block.rows)
                self.told.forget(block.users)
                if block.window and not self._captured_options:
                    grown = compress(block.users, map(gt, block.totals, block.lengths))
                    pool.allocator.free_behind(grown, block.window)
            else:
                self._undo(block, has_ended_well)
            self._pages_version = version_of(pool.first_tensor())
        finally:
            pool.allocator.release()
            self.block = None

    def admit(self, arguments: tuple[Any, ...], branch: Branch | None = None) -> Tensor:
        """Returns the checked `cached_lengths`. `arguments` are `hstu_admit`'s first."""
        block, table, has_options = self.block, arguments[0], bool(arguments[-2])
        if self._gpu is not None:
            if torch.cuda.is_current_stream_capturing():
                self._captured_options |= has_options
                return self._admit_to_graph(arguments, branch)
            self._follow_stream()
        if block is not None and getattr(table, "is_spent", False) and not version_of(table):
            block = None
        self._pages_version = None
        try:
            entries = None if block is None else block.entries
            lengths: Tensor = _ops.admit_now(*arguments, self.pool.records, entries, False)
        except ValueError as error:
            if "present weights" in str(error):  # No version counts a change through `data`.
                self._model_stamp = self._writer = None
            raise
        if block is not None:
            block.is_stored, block.called_with = False, table.data_ptr()
            block.window *= not has_options
        return lengths

    def finish(self, page_table: Tensor) -> None:
        """Records that every layer has run."""
        block = self.block
        if block is not None and block.called_with == page_table.data_ptr():
            block.is_stored, block.called_with = True, -1

    def _enter(self) -> bool:
        """Makes the lengths true, but for a change of the model. Returns whether any may differ."""
        self.check_is_idle()
        pool, histories = self.pool, self.pool.allocator.histories
        if self._gpu is not None:
            self._follow_stream()
        failures = _ops.check_errors(-1 if self._gpu is None else self._gpu)
        # Such as by averaging models, which copies their buffers.
        is_overwritten = self._pages_version not in (version_of(pool.first_tensor()), None)
        is_torn = self.copied_at is not None and self.copied_at[0] != int(self.copied_at[1].count)
        if is_overwritten or is_torn:
            pool.empty()
            self._pages_version = None
        self.copied_at = None
        has_failed = failures != self._failures and self._gpu is not None
        if has_failed and failures and pool.has_users():
            self.epoch.advance()
            for tier in pool.tiers():
                tier.truncate_to_records(None)
            self._model_stamp = self._writer = None
        self._failures = failures
        return has_failed or pool.allocator.histories is not histories

    def _drop_stale(self) -> None:
        if not self.pool.has_users() or (stamp := self._stamp()) == self._model_stamp:
            return
        if (writer := self.pool.checksum()) != self._writer:
            self.epoch.advance()
            for tier in self.pool.tiers():
                tier.truncate_to_records(writer)
        self._model_stamp, self._writer = stamp, writer

    def _stamp(self) -> object:
        """Returns what changes when PyTorch sees the model change. The checksum sees the rest."""
        pool = self.pool
        tensors = model.weights_of(pool.stack) + [x for each in pool.layers for x in each.scales()]
        return seed_of(layers_of(pool.stack)), [(id(x), version_of(x)) for x in tensors]

    def _upload(self, block: Block) -> tuple[Tensor, Tensor]:
        """One copy takes the block and the numbers of the pages to clear to the device."""
        count, dirty = len(block.rows), self.pool.allocator.dirty
        # Only with a window can a history have more entries than the pool has pages.
        least = self.width if block.window else min(self.width, self.pool.allocator.pages)
        width = max(max(map(len, block.rows), default=0) // ENTRY_BYTES, least)
        start = _HEADER + count * width + -(count * width) % _HEADER
        packed = bytearray().join(
            [
                array("i", (count, width, start, 0)),
                *map(bytes.ljust, block.rows, repeat(width * ENTRY_BYTES), repeat(b"\xff")),
                bytes((start - _HEADER - count * width) * ENTRY_BYTES),
                array("i", block.lengths + block.totals),
                dirty,
            ]
        )
        block.entries = entries = torch.frombuffer(packed, dtype=torch.int32)
        if self._gpu is None:
            entries = entries.to(self.pool.records.device, copy=True)
        else:  # From pinned memory a copy does not wait for the stream.
            block.entries = entries = entries.pin_memory().to(self._gpu, non_blocking=True)
        if dirty:
            self.pool.clear_dirty(entries[start + 2 * count :])
        block.page_table = entries.as_strided((count, width), (width, 1), _HEADER)
        return block.page_table, entries[start : start + count]

    def _undo(self, block: Block, has_ended_well: bool) -> None:
        pool = self.pool
        if block.is_stored is None and not self._captured:
            # A program that has no `hstu_begin_call` may have stored the items elsewhere. Its
            # caller must not go on as if they were kept.
            if has_ended_well and _ops.appending_calls() != self._appends:
                self.told.add(block.users, block.totals)
        elif block.page_table is not None:
            kept = [index for index, length in enumerate(block.lengths) if length]
            firsts = [int.from_bytes(block.rows[index][:ENTRY_BYTES], "little") for index in kept]
            lengths = pool.records.new_tensor([block.lengths[index] for index in kept])
            pool.records[firsts, STORED] = pool.records[firsts, STORED].minimum(lengths)
        pool.allocator.release()
        pool.clear_dirty()

    def _admit_to_graph(self, arguments: tuple[Any, ...], branch: Branch | None) -> Tensor:
        self._captured.add(self.pool.first_tensor().data_ptr())
        if self.block is not None:
            with torch.cuda.stream(self._stream):
                self._publish(self.block)
        admit = partial(_ops.admit_now, *arguments, self.pool.records, self._address, True)
        lengths: Tensor = admit() if branch is None else branch.run(admit)
        return lengths

    def _publish(self, block: Block) -> None:
        if block.entries is not None and self.pool.first_tensor().data_ptr() in self._captured:
            self._address.fill_(block.entries.data_ptr())

    def _follow_stream(self) -> None:
        """Threads have their own streams, and the pages' next writer must wait for the last."""
        last = self._stream
        if last is not None and last.cuda_stream == current_raw_stream(self._gpu or 0):
            return
        current = self._stream = torch.cuda.current_stream(self._gpu)
        if last is not None:
            current.wait_stream(last)


@cache
def _watch_optimisers() -> None:
    """Notices optimisers' steps, since the fused ones advance no tensor's version."""

    def forget_stamps(*_: object) -> None:
        for access in () if torch.compiler.is_compiling() else _accesses():
            access._model_stamp = None

    register_optimizer_step_post_hook(forget_stamps)


def _accesses() -> list[PageAccess]:
    with _everyone_lock:
        return list(_everyone)


def _access_for(page_table: Tensor, pages: Tensor) -> PageAccess | None:
    accesses, address = _accesses(), pages.data_ptr()
    for access in accesses:
        pool = access.pool
        if pool.has_pages_at(address):
            return access
    for access in accesses:
        table = None if access.block is None else access.block.page_table
        if table is not None and table.data_ptr() == page_table.data_ptr():
            return access
    return None


def _begin_call(*arguments: Any) -> Tensor:
    """A graph's tensors are all that lead to its cache. With none, the table is the caller's."""
    *of_admit, pages = arguments
    access = _access_for(of_admit[0], pages[0])
    if access is None:
        lengths: Tensor = _ops.admit_now(*of_admit, None, None, False)
        return lengths
    if access.block is not None:
        access.pool.move_to(pages)
    return access.admit(tuple(of_admit))


def _end_call(result: Tensor, _inputs: list[Tensor], page_table: Tensor | None) -> Tensor:
    result = result.clone()
    if page_table is not None:
        for access in _accesses():
            access.finish(page_table)
    return result


def _after_fork() -> None:
    """The threads that held the locks are gone."""
    _everyone_lock.release()
    for access in _accesses():
        if not access.lock.acquire(blocking=False):
            access.lock, access.block, access.copied_at = threading.RLock(), None, (-1, Epoch())
        else:
            access.lock.release()


for _key in ("CPU", "CUDA"):
    registry.impl("hstu_begin_call", _begin_call, _key)
    registry.impl("after_all", _end_call, _key)
os.register_at_fork(
    before=_everyone_lock.acquire,
    after_in_parent=_everyone_lock.release,
    after_in_child=_after_fork,
)
