"""The keys and values of many users, in pages that a stack's layers share out alike."""

from array import array
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from numbers import Integral
from os import PathLike
from typing import Any

import torch
from torch import Tensor, nn

from hyperfuse._arguments import checked
from hyperfuse._ops.library import may_check_values
from hyperfuse.nn import _paged_cache_file as cache_file
from hyperfuse.nn._checks import check_count
from hyperfuse.nn._hstu import HSTULayer
from hyperfuse.nn._layer_pages import FP8, LayerPages
from hyperfuse.nn._page_allocator import ENTRY_BYTES, PageAllocator, User

_PAGE_SIZES = (16, 32, 64, 128, 256)
_DTYPES = (torch.bfloat16, torch.float16, torch.float32, torch.float64, FP8)
_MOST = 2**30  # Pages, and items of one user.


class _Use:
    """Whom a cache serves. This class keeps the stack from being a submodule."""

    def __init__(self, stack: nn.Module) -> None:
        self.stack = stack
        # The open block's `cached_lengths` and `new_counts`.
        self.block: tuple[Tensor, list[int]] | None = None


class PagedCache(nn.Module):
    """The histories of an `HSTUStack`'s recent users, from its `new_cache`.

    Its tensors are buffers that stay out of the `state_dict`. No call replaces them, so a call can
    be captured in a CUDA graph.

    Attributes:
        layers: Each layer's `k_pages`, `v_pages`, `timestamp_pages`, `k_scale` and `v_scale`.
    """

    @checked
    def __init__(
        self,
        stack: nn.Module,
        pages: int,
        page_size: int = 32,
        *,
        dtype: torch.dtype | None = None,
        max_pages_per_user: int | None = None,
    ) -> None:
        super().__init__()
        check_count("pages", pages, most=_MOST)
        if page_size not in _PAGE_SIZES:
            raise ValueError(f"page_size: expected one of {_PAGE_SIZES}, got {page_size}")
        if dtype is not None and dtype not in _DTYPES:
            raise ValueError(f"dtype: expected one of {_DTYPES}, got {dtype}")
        most = _MOST // page_size
        if max_pages_per_user is not None:
            check_count("max_pages_per_user", max_pages_per_user, most=most)
        self.pages, self.page_size, self.max_pages_per_user = pages, page_size, max_pages_per_user
        self.layers = nn.ModuleList(
            LayerPages(layer, pages, page_size, dtype) for layer in _layers_of(stack)
        )
        self._allocator = PageAllocator(pages, page_size, max_pages_per_user or most)
        self._use = _Use(stack)

    @property
    def free_pages(self) -> int:
        return len(self._allocator.free) // ENTRY_BYTES

    def lengths(self, users: Iterable[User]) -> list[int]:
        """The items kept of each: 0 for one who is new or was evicted."""
        return list(map(self._allocator.length_of, _listed("users", users, str)))

    @contextmanager
    def extend(
        self, users: Iterable[User], new_counts: Iterable[int]
    ) -> Iterator[tuple[Tensor, Tensor]]:
        """Makes room for each user's new items, and yields `page_table, cached_lengths`.

        It evicts the least recently used users outside this batch. The lengths advance if the block
        ends without an exception. `new_counts` leave out the targets.
        """
        users, counts = _listed("users", users, str), _listed("new_counts", new_counts, int)
        if len(counts) != len(users):
            raise ValueError(f"new_counts: expected {len(users)}, one a user, got {len(counts)}")
        if min(counts, default=0) < 0:
            raise ValueError(f"new_counts: expected at least 0, got {min(counts)}")
        with self._allocator.extend(users, counts) as (lengths, rows, new_pages):
            page_table, cached_lengths = self._upload(lengths, rows, new_pages)
            self._use.block = cached_lengths, counts
            try:
                yield page_table, cached_lengths
            finally:
                self._use.block = None

    def drop(self, user: User) -> None:
        """Frees a user's pages, if it has any."""
        self._allocator.drop(_listed("user", [user], str)[0])

    def reset_parameters(self) -> None:
        """Drops every user, and sets the scales to 1. A cache needs it after `to_empty`."""
        self._allocator.reset()
        for layer in self.layers:
            layer.reset_parameters()  # type: ignore[operator]

    @checked
    def save(self, path: str | PathLike[str]) -> None:
        """Writes the users and their pages. An earlier file is replaced only by a whole one."""
        cache_file.save(path, self._allocator, dict(self.named_buffers()), self._fingerprint())

    @checked
    def load(self, path: str | PathLike[str]) -> None:
        """Replaces the users by those saved from the same weights, or changes nothing."""
        cache_file.load(path, self._allocator, dict(self.named_buffers()), self._fingerprint())

    def extra_repr(self) -> str:
        return f"pages={self.pages}, page_size={self.page_size}"

    def _fingerprint(self) -> str:
        return cache_file.fingerprint(_layers_of(self._use.stack))

    def _upload(self, lengths: list[int], rows: list[bytes], new: bytes) -> tuple[Tensor, Tensor]:
        count = len(rows)
        width = self.max_pages_per_user or max(map(len, rows), default=0) // ENTRY_BYTES or 1
        # Each part starts on 16 bytes, which compiled graphs assume of their inputs.
        table = b"".join([row.ljust(width * ENTRY_BYTES, b"\xff") for row in rows])
        start = len(table) + -len(table) % 16 or 16
        packed = bytearray().join([table.ljust(start), array("i", lengths), new])
        values: Tensor = self._modules["layers"]._modules["0"]._buffers["v_pages"]  # type: ignore[union-attr, assignment]
        entries = torch.frombuffer(packed, dtype=torch.int32)
        if values.is_cuda:  # From pinned memory a copy does not wait for the stream.
            entries = entries.pin_memory()
        entries = entries.to(values.device, non_blocking=True, copy=True)
        start //= ENTRY_BYTES
        if new:
            # These bits are NaN in every type. So a user whose items never get stored reads NaN,
            # and not the items of the pages' last owner.
            values.view(torch.int32).index_fill_(0, entries[start + count :].long(), -1)
        return entries.as_strided((count, width), (width, 1)), entries[start : start + count]


def check_serves(cache: PagedCache, stack: nn.Module) -> None:
    """A copy of the cache's stack, such as one from another pickle, takes the cache over."""
    use = cache._use
    if use.stack is stack:
        return
    if torch.compiler.is_compiling() or cache._fingerprint() != cache_file.fingerprint(
        _layers_of(stack)
    ):
        raise ValueError("cache: expected one from this stack's new_cache, got another model's")
    use.stack = stack


def check_new_counts(
    cache: PagedCache, cached_lengths: object, offsets: object, targets: object
) -> None:
    """That a call brings the items which `extend` was told of. Attention checks the rest."""
    if not isinstance(offsets, Tensor) or not may_check_values(offsets):
        return
    block = cache._use.block
    if block is None or block[0] is not cached_lengths or offsets.shape != (len(block[1]) + 1,):
        return
    counts = offsets.diff()
    if targets is not None:
        if not isinstance(targets, Tensor) or targets.shape != counts.shape:
            return
        counts = counts - targets.to(counts.device)
    for index, (got, promised) in enumerate(zip(counts.tolist(), block[1], strict=True)):
        if got != promised:
            raise ValueError(
                f"seq_offsets: expected new_counts' {promised} items beside the targets in "
                f"sequence {index}, got {got}"
            )


def _layers_of(stack: nn.Module) -> list[HSTULayer]:
    """Looks inside wrappers."""
    entries = getattr(stack, "layers", None)
    if not isinstance(entries, nn.ModuleList):
        raise ValueError(f"stack: expected an HSTUStack, got {type(stack).__name__}")
    layers = []
    for entry in entries:
        inner = [module for module in entry.modules() if isinstance(module, HSTULayer)]
        if len(inner) != 1:
            raise ValueError(f"stack: expected HSTULayers for a cache, got {type(entry).__name__}")
        layers += inner
    return layers


def _listed(name: str, values: Any, other: type) -> list[Any]:
    """Python's own integers, or else `other`s, from any iterable or array of them."""
    expected = "integers" + " or strings" * (other is str)
    values = values.tolist() if hasattr(values, "tolist") else values
    if isinstance(values, str | bytes | set) or not isinstance(values, Iterable):
        raise ValueError(f"{name}: expected a list of {expected}, got {type(values).__name__}")
    listed = list(values)
    if set(map(type, listed)) <= {int, other}:
        return listed
    values = [value.tolist() if hasattr(value, "tolist") else value for value in listed]
    for value in values:
        if isinstance(value, bool) or not isinstance(value, Integral | other):
            raise ValueError(f"{name}: expected {expected}, got {value!r:.40}")
    return [str.__str__(value) if isinstance(value, str) else int(value) for value in values]
