"""The keys and values of many users, in pages that a stack's layers share out alike."""

import copy
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from numbers import Integral
from os import PathLike
from typing import Any

import torch
from torch import Tensor, nn
from typing_extensions import Self

from hyperfuse._torch.checked import checked
from hyperfuse._torch.library import MAX_COUNT
from hyperfuse._torch.private import FakeTensor
from hyperfuse.hstu import _admit as _ops
from hyperfuse.nn._cache import cached_model as model
from hyperfuse.nn._cache import file as cache_file
from hyperfuse.nn._cache.cached_call import finish
from hyperfuse.nn._cache.graph_branch import Branch
from hyperfuse.nn._cache.host_pages import HostPages
from hyperfuse.nn._cache.layer_pages import FP8, LayerPages
from hyperfuse.nn._cache.page_access import PageAccess
from hyperfuse.nn._cache.page_allocator import ENTRY_BYTES, PageAllocator, User
from hyperfuse.nn._cache.page_pool import Epoch, PagePool, layers_of, seed_of, window_of
from hyperfuse.nn._checks import check_count

_PAGE_SIZES = (16, 32, 64, 128, 256)
_DTYPES = (torch.bfloat16, torch.float16, torch.float32, torch.float64, FP8)


class PagedCache(nn.Module):
    """The histories of an `HSTUStack`'s recent users. The stack's `new_cache` makes one.

    Its tensors are buffers that stay out of the `state_dict`. No call replaces them, so a call can
    be captured in a CUDA graph. Any thread may use it.

    Args:
        stack: The `HSTUStack` whose keys and values it keeps.
        pages, page_size, dtype, max_pages_per_user: As in `nn.HSTUStack.new_cache`.
        approximate, host_pages: As in `nn.HSTUStack.new_cache`.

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
        approximate: bool = False,
        host_pages: int = 0,
    ) -> None:
        super().__init__()
        check_count("pages", pages, most=MAX_COUNT)
        check_count("host_pages", host_pages, least=0, most=MAX_COUNT)
        if page_size not in _PAGE_SIZES:
            raise ValueError(f"page_size: expected one of {_PAGE_SIZES}, got {page_size}")
        if dtype is not None and dtype not in _DTYPES:
            raise ValueError(f"dtype: expected one of {_DTYPES}, got {dtype}")
        most = MAX_COUNT // page_size
        if max_pages_per_user is not None:
            check_count("max_pages_per_user", max_pages_per_user, most=most)
        self.pages, self.page_size, self.max_pages_per_user = pages, page_size, max_pages_per_user
        self.approximate = approximate
        layers = [LayerPages(layer, pages, page_size, dtype) for layer in layers_of(stack)]
        self.layers = nn.ModuleList(layers)
        allocator = PageAllocator(pages, page_size, max_pages_per_user or most)
        self._start(PagePool(stack, layers, allocator), Epoch())
        self._pool.choose_scales()
        if host_pages:
            self._pool.host = HostPages(self._pool, host_pages)

    @property
    def free_pages(self) -> int:
        """The number of the device's pages that no user has."""
        return len(self._pool.allocator.free) // ENTRY_BYTES

    def lengths(self, users: Iterable[User]) -> list[int]:
        """Returns how many items are kept for each user. Send the rest of each history.

        It is 0 for a new user, and after a change of the model. It is 0 after eviction too, unless
        `host_pages` had room for the user.

        Args:
            users: Integers or strings.
        """
        return self._access.lengths(_listed("users", users, str))

    @contextmanager
    def extend(
        self,
        users: Iterable[User],
        new_counts: Iterable[int],
        *,
        lengths: Iterable[int] | None = None,
    ) -> Iterator[tuple[Tensor, Tensor]]:
        """Makes room for each user's new items, for the length of a `with` block.

        It evicts the least recently used users outside this batch, and brings back those in it that
        are in the CPU's memory. The lengths advance if the stack has stored the items, and the
        block ends without an exception.

        Args:
            users: The batch's users, as integers or strings.
            new_counts: Each user's number of new items, without the targets.
            lengths: The items that the new ones follow. It raises if the cache has others. By
                default they are what `lengths` last told this thread.

        Yields:
            `page_table` and `cached_lengths`, for the stack's `forward`.
        """
        users = _listed("users", users, str)
        counts = _one_each("new_counts", new_counts, len(users))
        told = None if lengths is None else _one_each("lengths", lengths, len(users))
        access, has_ended_well = self._access, False
        with access.lock:
            access.check_is_idle()
            try:
                yield access.open(users, counts, told)
                has_ended_well = True
            finally:
                access.close(has_ended_well)

    def drop(self, user: User) -> None:
        """Frees a user's pages, if it has any, and wipes them.

        Args:
            user: An integer or a string.
        """
        users = _listed("user", [user], str)
        with self._access.alone() as pool:
            for tier in pool.tiers():
                tier.allocator.truncate(users[0], 0)
                tier.clear_dirty()
            self._access.told.forget(users)

    def reset_parameters(self) -> None:
        """Drops every user. A cache needs it after `to_empty`."""
        with self._access.alone() as pool:
            pool.empty()
            pool.choose_scales()
            self._access.told.forget()

    @checked
    def save(self, path: str | PathLike[str]) -> None:
        """Writes the users and their pages.

        Args:
            path: The file. An earlier one is replaced only by a whole one.
        """
        with self._access.alone() as pool:
            cache_file.save(path, pool)

    @checked
    def load(self, path: str | PathLike[str]) -> None:
        """Replaces the users by saved ones, or raises and changes nothing.

        Args:
            path: A file that `save` wrote for the same model.
        """
        with self._access.alone() as pool:
            cache_file.load(path, pool)
            self._access.told.forget()

    def extra_repr(self) -> str:
        return f"pages={self.pages}, page_size={self.page_size}"

    def train(self, mode: bool = True) -> Self:
        self._follow_weights()
        return super().train(mode)

    def _load_from_state_dict(self, *arguments: Any) -> None:
        self._follow_weights()
        super()._load_from_state_dict(*arguments)

    def _follow_weights(self) -> None:
        """`extend` chooses the scales too, but a model may be exported before any."""
        with self._access.lock:
            if self._access.block is None and not self._pool.has_users():
                self._pool.choose_scales()

    def __copy__(self) -> Self:
        """It shares the pages, and so must share all that is known of them."""
        twin = type(self).__new__(type(self))
        vars(twin).update(vars(self))
        return twin

    def __deepcopy__(self, memo: dict[int, Any]) -> Self:
        twin = memo[id(self)] = type(self).__new__(type(self))
        with self._access.lock:
            twin.__setstate__(copy.deepcopy(self.__getstate__(), memo))
        return twin

    def __getstate__(self) -> dict[str, Any]:
        """A pickle reads the pages after this returns. The epoch comes last, to show a change."""
        state: dict[str, Any] = super().__getstate__()  # type: ignore[no-untyped-call]
        access = state.pop("_access")
        with access.lock:
            access.settle()
            state["_pool"] = self._pool.snapshot()
            return state | {"_epochs": (int(access.epoch.count), access.epoch)}

    def __setstate__(self, state: dict[str, Any]) -> None:
        state = dict(state)
        pool, epochs = state.pop("_pool"), state.pop("_epochs")
        super().__setstate__(state)  # type: ignore[no-untyped-call]
        self._start(pool, Epoch())
        self._access.copied_at = epochs

    def _start(self, pool: PagePool, epoch: Epoch) -> None:
        self._pool, self._access = pool, PageAccess(pool, epoch, self.max_pages_per_user or 1)

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> Self:
        with self._access.lock:
            self._access.settle()
            pool, before = self._pool, self._pool.first_tensor()
            super()._apply(fn, recurse)  # type: ignore[no-untyped-call]
            if (pages := pool.first_tensor()) is not before:
                with torch.inference_mode(False):
                    # `to_empty` loses the items, and so must lose the users.
                    probe = torch.arange(64, device=before.device) * 2**40 + 1
                    is_kept = not (before.is_meta or pages.is_meta) and torch.equal(
                        fn(probe).cpu(), probe.cpu()
                    )
                    records = pool.records
                    pool.records = (
                        records.to(pages.device)
                        if is_kept
                        else torch.empty_like(records, device=pages.device)
                    )
                if not is_kept:
                    pool.empty()
                if pool.host is not None:
                    pool.host.follow(pool)
                self._access.moved()
        return self


def check_serves(cache: PagedCache, stack: Any) -> None:
    """A copy of the cache's stack, such as one from another pickle, takes the cache over."""
    pool = cache._pool
    if len(layers := stack._modules["layers"]) != len(pool.layers):
        raise ValueError(f"cache: expected one of {len(layers)} layers, got {len(pool.layers)}")
    if pool.stack is stack:
        return
    if torch.compiler.is_compiling() or (
        cache_file.fingerprint(pool.stack) != cache_file.fingerprint(stack)
    ):
        raise ValueError("cache: expected one from this stack's new_cache, got another model's")
    pool.stack = stack


@checked
def begin_call(
    x: Tensor,
    seq_offsets: Tensor,
    timestamps: Tensor | None,
    query_timestamps: Tensor | None,
    page_table: Tensor,
    cached_lengths: Tensor,
    num_targets: Tensor | None,
    num_contexts: Tensor | None,
    cache: PagedCache,
    options: dict[str, Any],
    branch: Branch | None = None,
) -> Tensor:
    """Returns the `cached_lengths` for the layers, if this model may make this call now."""
    stack, pages = cache._pool.stack, cache._pool.layers
    layers = layers_of(stack)
    # The last layer's attention shapes no keys.
    lookahead, overrides = model.NOTHING, ()
    for layer in layers[:-1]:
        overrides += model.overrides_of(layer, options, num_contexts is not None)  # type: ignore[assignment]
        if not cache.approximate:
            lookahead = max(lookahead, model.lookahead_of(layer, options, num_contexts is not None))
    if not overrides and window_of(stack):  # It may still look for pages that were freed.
        of_window = {name: options[name] for name in model.OF_WINDOW if name in options}
        overrides = model.overrides_of(layers[-1], of_window, num_contexts is not None)  # type: ignore[assignment]
    weights = model.weights_of(stack)
    times: tuple[Tensor | None, ...] = None, None
    for each in pages:
        if each._buffers["k_scale"] is not None:
            weights += each.scales()
        if each._buffers["timestamp_pages"] is not None:
            times = timestamps, query_timestamps
    batch = page_table, cached_lengths, seq_offsets, num_targets, num_contexts, *times
    numbers = x.shape[0], cache.page_size, seed_of(layers), model.hash_of(overrides), lookahead
    if torch.compiler.is_compiling() or isinstance(x, FakeTensor) or x.is_meta:
        weights = [each.detach() for each in _ops.without_offloaded(weights)]
        admitted: Tensor = _ops.begin_call(*batch, weights, *numbers, cache._pool.own_tensors())
        return admitted
    if cache._access.block is not None:
        cache._pool.move_home()
    return cache._access.admit((*batch, weights, *numbers), branch)


@checked
def end_call(result: Tensor, x: Tensor, page_table: Tensor, cache: PagedCache) -> Tensor:
    if not torch.compiler.is_compiling() and not isinstance(page_table, FakeTensor):
        cache._access.finish(page_table)
        if not torch.is_grad_enabled():
            return result
    return finish(result, x, model.weights_of(cache._pool.stack), page_table)


def _one_each(name: str, values: Any, users: int) -> list[int]:
    counts = _listed(name, values, int)
    if len(counts) != users:
        raise ValueError(f"{name}: expected {users}, one a user, got {len(counts)}")
    if min(counts, default=0) < 0:
        raise ValueError(f"{name}: expected at least 0, got {min(counts)}")
    return counts


def _listed(name: str, values: Any, other: type) -> list[Any]:
    """Returns Python's own integers, or else `other`s, from any iterable or array of them."""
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
