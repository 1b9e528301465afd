"""Keys and values that an HSTU layer keeps between calls."""

import threading
import weakref
from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.compiler import is_compiling
from typing_extensions import Self

from hyperfuse._torch.checked import checked
from hyperfuse._torch.library import MAX_COUNT, MAX_HEAD_SIZE
from hyperfuse._torch.private import assume_constant_result, disable_dispatch_modes, foreach_copy
from hyperfuse.hstu import _admit as _cache_ops
from hyperfuse.hstu._cache_rows import after, cache_rows_op
from hyperfuse.nn._cache import layer_chain as chains
from hyperfuse.nn._cache.cache_module import CacheModule
from hyperfuse.nn._cache.cached_call import finish
from hyperfuse.nn._cache.cached_model import NOTHING, UNKNOWN
from hyperfuse.nn._cache.graph_branch import Branch
from hyperfuse.nn._checks import Device, check_count, is_exporting, zeros

_Maybe = Tensor | None


class Identity:
    """Tells layers apart. Comparing the layers themselves would compile a graph for each.

    The token is a tensor, for which `torch.compile` only guards on aliasing. This class hides it
    from `torch.export`.
    """

    def __init__(self) -> None:
        self.token = torch.empty(0, device="cpu")


class _Claim:
    """The layer and the thread that use a cache. A copied or loaded cache has neither."""

    def __init__(self) -> None:
        self.owner: weakref.ref[Tensor] | None = None
        self.lock = threading.RLock()
        # Tracing swaps the cache's own for fake ones.
        self.buffers: dict[str, Any] = {}
        self.key = id(self)
        _claims[self.key] = self

    def wipe_unused_rows(self) -> None:
        """Zeroes the rows that hold targets, or items of sequences whose lengths were set to 0."""
        k, lengths = self.buffers["k"], self.buffers["lengths"]
        with self.lock, disable_dispatch_modes():
            places = torch.arange((len(k) - 1) // len(lengths), device=k.device)
            is_unused = nn.functional.pad(
                (places >= lengths[:, None]).flatten(), (0, 1), value=True
            )
            for name in ("k", "v", "timestamps"):
                rows = self.buffers[name].data
                rows.view(len(rows), -1).masked_fill_(is_unused[:, None], 0)

    def __reduce__(self) -> tuple[type, tuple[()]]:
        return _Claim, ()


_claims: weakref.WeakValueDictionary[int, _Claim] = weakref.WeakValueDictionary()


@assume_constant_result
def _wipe_before_export(key: int) -> bool:
    _claims[key].wipe_unused_rows()
    return True


class HSTUCache(CacheModule):
    """One layer's history of each sequence of a fixed batch. A layer's `new_cache` makes one.

    Its tensors are buffers that stay out of the `state_dict`. No call replaces them, so a call can
    be captured in a CUDA graph.

    Args:
        sequences, capacity, dtype, approximate: As in `nn.HSTULayer.new_cache`.
        heads: The layer's number of key heads.
        qk_dim, v_dim: The layer's head sizes.
        device: Where the buffers are.

    Attributes:
        lengths: int64 `[sequences]`, the rows in use. Set one to 0 to reuse its slot.
        offsets: `[sequences + 1]`, where the slots start.
        k, v, timestamps: The slots, and then one row that takes whatever belongs in none.
        writer: The checksum of the layer that wrote them, in parts.
    """

    k: Tensor
    v: Tensor
    timestamps: Tensor
    lengths: Tensor
    offsets: Tensor
    writer: Tensor

    @checked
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
        approximate: bool = False,
    ) -> None:
        super().__init__()
        check_count("sequences", sequences)
        check_count("heads", heads)
        check_count("capacity", capacity)
        check_count("capacity", capacity, most=(MAX_COUNT // heads - 1) // sequences)
        check_count("qk_dim", qk_dim, most=MAX_HEAD_SIZE)
        check_count("v_dim", v_dim, most=MAX_HEAD_SIZE)
        if dtype is not None and (not dtype.is_floating_point or dtype.itemsize < 2):
            raise ValueError(
                f"dtype: expected a floating type of 16 bits or more, got {dtype}. "
                "A stack's PagedCache takes FP8"
            )
        rows = sequences * capacity + 1
        self.capacity, self.approximate = capacity, approximate
        self._claim = _Claim()
        self._register_buffers(
            k=zeros((rows, heads, qk_dim), device, dtype),
            v=zeros((rows, heads, v_dim), device, dtype),
            timestamps=zeros((rows,), device, torch.int64),
            lengths=zeros((sequences,), device, torch.int64),
            offsets=zeros((sequences + 1,), device, torch.int64),
            writer=zeros((_cache_ops.CHECKSUM_PARTS,), device, torch.int64),
        )
        self.reset_parameters()

    def reset_parameters(self) -> None:
        """Empties every slot. A cache that `to_empty` has moved needs this."""
        with self._claim.lock:
            self._claim.owner = None
            for buffer in self.buffers():
                buffer.zero_()
            self.offsets.copy_(
                torch.arange(len(self.offsets), device=self.k.device) * self.capacity
            )
            self.writer[:1].fill_(UNKNOWN)

    def extra_repr(self) -> str:
        return f"sequences={len(self.lengths)}, capacity={self.capacity}"

    def __getstate__(self) -> dict[str, Any]:
        self._claim.buffers = dict(self._buffers)
        self._claim.wipe_unused_rows()
        return super().__getstate__()  # type: ignore[no-untyped-call, no-any-return]

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(state)
        self._claim.buffers = dict(self._buffers)

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> Self:
        super()._apply(fn, recurse)
        self._claim.buffers = dict(self._buffers)
        return self

    def _register_buffers(self, **tensors: Tensor) -> None:
        for name, tensor in tensors.items():
            self.register_buffer(name, tensor, persistent=False)
        self._claim.buffers = dict(self._buffers)


def claim(cache: HSTUCache, layer: Identity, is_traced: bool) -> None:
    """Makes `layer` the cache's owner, unless the cache holds another living layer's items."""
    claimed = cache._claim
    if is_compiling() and is_exporting():
        _wipe_before_export(claimed.key)
    owner = None if claimed.owner is None else claimed.owner()
    if owner is layer.token:
        return
    # A traced call has not changed the lengths, so then they say nothing.
    if owner is not None and (is_traced or cache.lengths.any()):
        raise ValueError("cache: expected one for each layer, got one that another layer uses")
    claimed.owner = weakref.ref(layer.token)


@checked
def stage(
    k: Tensor,
    v: Tensor,
    seq_offsets: Tensor,
    timestamps: Tensor | None,
    *,
    cache: HSTUCache | None,
    query_timestamps: Tensor | None,
    num_targets: Tensor | None,
    bias: Tensor | None,
    mask: Tensor | None,
    max_seq_len: int,
    x: Tensor | None = None,
    weights: list[Tensor] | None = None,
    seed: int = 0,
    branch: Branch | None = None,
) -> tuple[Tensor, Tensor, Tensor, _Maybe, _Maybe, _Maybe, _Maybe, _Maybe]:
    """Writes new items after the histories. Only unused rows change, until `commit`.

    Returns attention's `k, v, seq_offsets, timestamps, q_offsets, seq_lengths`, and then the
    lengths and the checksum to commit. `x`, `weights` and the hash `seed` of its settings are the
    layer's. The cache is None only in a graph from `torch.fx` that has it as an input.
    """
    if cache is None:
        return k, v, seq_offsets, timestamps, None, None, None, None
    buffers: dict[str, Any] = cache._buffers
    keys, values = buffers["k"], buffers["v"]
    if keys.device != k.device:
        raise ValueError(f"cache: expected one on {k.device}, got one on {keys.device}")
    if (k.shape[1:], v.shape[1:]) != (keys.shape[1:], values.shape[1:]):
        raise ValueError(
            f"cache: expected rows of {list(k.shape[1:])} and {list(v.shape[1:])}, "
            f"got {list(keys.shape[1:])} and {list(values.shape[1:])}"
        )
    lengths, checksum, chain, lookahead = buffers["lengths"], None, None, NOTHING
    if x is not None and weights is not None:
        chain = chains.chain_before(x, lengths)
        seed ^= chain.options if chain else 0
        if branch is None:
            checksum = _cache_ops.checksum(lengths, weights, seed)
        else:
            checksum = branch.run(partial(_cache_ops.checksum, lengths, weights, seed))
            branch.join()
        if not cache.approximate:
            lookahead = chains.lookahead_before(chain, x, seq_offsets, weights[0])
    placed = cache_rows_op.call(
        lengths=lengths,
        checksum=checksum,
        writer=buffers["writer"],
        earlier_lengths=None if chain is None else chain.kept,
        lookahead=lookahead,
        seq_offsets=seq_offsets,
        num_targets=num_targets,
        timestamps=timestamps,
        query_timestamps=query_timestamps,
        rows=k.shape[0],
        capacity=cache.capacity,
        longest=MAX_COUNT if bias is None and mask is None else max_seq_len,
    )
    rows = placed["cache_rows"]
    for slots, new in ((keys, k), (values, v)):
        is_ready = new.dtype == slots.dtype and not (new.requires_grad or is_compiling())
        slots.index_copy_(0, rows, new if is_ready else new.detach().to(slots.dtype))
    if timestamps is not None:
        timestamps = buffers["timestamps"].index_copy_(0, rows, placed["times"])
    staged = placed["seq_lengths"], placed["kept_lengths"], checksum
    return keys, values, buffers["offsets"], timestamps, seq_offsets, *staged


@checked
def commit(
    result: Tensor,
    lengths: Tensor | None,
    cache: HSTUCache | None,
    checksum: Tensor | None = None,
) -> Tensor:
    """Makes the staged items part of the histories, once the layer has its `result`."""
    if cache is None or lengths is None:
        return result
    buffers: dict[str, Any] = cache._buffers
    targets, values = [buffers["lengths"]], [lengths]
    if checksum is not None:
        targets, values = [*targets, buffers["writer"]], [*values, checksum]
    if not is_compiling():
        foreach_copy(targets, values)
        return result.detach() if result.requires_grad else result
    result = result.detach()
    for target, value in zip(targets, values, strict=True):
        target.copy_(after(value, result))
    return result


@checked
def hand_on(
    result: Tensor,
    x: Tensor,
    weights: list[Tensor],
    cache: HSTUCache | None,
    step: tuple[Any, ...],
    lookahead: int,
    options: int,
) -> Tensor:
    """Returns the result with a note for the next layer. `step` is a `Step` without `lengths`."""
    if cache is None:
        return result
    result = finish(result, x, weights)
    lengths: Any = cache._buffers["lengths"]
    chains.add_layer(result, x, weights[0], chains.Step(lengths, *step), lookahead, options)
    return result
