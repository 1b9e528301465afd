"""Keys and values that an HSTU layer keeps between calls."""

import weakref
from typing import Any

import torch
from torch import Tensor, nn

from hyperfuse._arguments import checked
from hyperfuse._ops import hstu as _ops
from hyperfuse.nn._checks import Device, check_count

_BUFFERS = ("k", "v", "timestamps", "lengths", "offsets")
_MOST_ROWS = 2**30


class Identity:
    """Tells layers apart. Comparing the layers themselves would compile a graph for each.

    The token is a tensor, for which `torch.compile` only guards on aliasing. This class hides it
    from `torch.export`.
    """

    def __init__(self) -> None:
        self.token = torch.empty(0, device="cpu")


class _Claim:
    """The token of the layer that uses a cache. A copied or loaded cache has none."""

    def __init__(self) -> None:
        self.owner: weakref.ref[Tensor] | None = None

    def __reduce__(self) -> tuple[type, tuple[()]]:
        return _Claim, ()


class HSTUCache(nn.Module):
    """One layer's history of each sequence, in a slot of `capacity` rows, from `new_cache`.

    Its tensors are buffers that stay out of the `state_dict`. No call replaces them, so a call can
    be captured in a CUDA graph.

    Attributes:
        lengths: int64 `[sequences]`, the rows in use. Set one to 0 to reuse its slot.
        offsets: `[sequences + 1]`, where the slots start.
        k, v, timestamps: The slots, and then one row that takes whatever belongs in none.
    """

    k: Tensor
    v: Tensor
    timestamps: Tensor
    lengths: Tensor
    offsets: Tensor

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
    ) -> None:
        super().__init__()
        check_count("sequences", sequences)
        check_count("heads", heads)
        check_count("capacity", capacity)
        check_count("capacity", capacity, most=(_MOST_ROWS // heads - 1) // sequences)
        check_count("qk_dim", qk_dim, most=256)
        check_count("v_dim", v_dim, most=256)
        rows = sequences * capacity + 1
        self.capacity = capacity
        k = torch.zeros(rows, heads, qk_dim, device=device, dtype=dtype)
        self._register_buffers(
            k=k,
            v=k.new_zeros(rows, heads, v_dim),
            timestamps=k.new_zeros(rows, dtype=torch.int64),
            lengths=k.new_empty(sequences, dtype=torch.int64),
            offsets=k.new_empty(sequences + 1, dtype=torch.int64),
        )
        self.reset_parameters()

    def reset_parameters(self) -> None:
        """Empties every slot. A cache that `to_empty` has moved needs this."""
        self._claim = _Claim()
        self.lengths.zero_()
        self.offsets.copy_(torch.arange(len(self.offsets), device=self.k.device) * self.capacity)

    def extra_repr(self) -> str:
        return f"sequences={len(self.lengths)}, capacity={self.capacity}"

    def __setstate__(self, state: dict[str, Any]) -> None:
        if "_buffers" in state:
            super().__setstate__(state)  # type: ignore[no-untyped-call]
            return
        # In format 1 a cache is a plain object.
        super().__init__()
        self._claim = _Claim()
        self._register_buffers(**{name: state[name] for name in _BUFFERS})
        vars(self).update({name: value for name, value in state.items() if name not in _BUFFERS})

    def _register_buffers(self, **tensors: Tensor) -> None:
        for name, tensor in tensors.items():
            self.register_buffer(name, tensor, persistent=False)


def claim(cache: HSTUCache, layer: Identity, is_traced: bool) -> None:
    """Makes `layer` the cache's owner, unless the cache holds another living layer's items."""
    claimed = cache._claim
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
) -> tuple[Tensor, Tensor, Tensor, Tensor | None, Tensor | None, Tensor | None, Tensor | None]:
    """Writes new items after the histories. Only unused rows change, until `commit`.

    Returns attention's `k, v, seq_offsets, timestamps, q_offsets, seq_lengths`, and then the
    lengths to commit. The cache is None only in a graph from `torch.fx` that has it as an input.
    """
    if cache is None:
        return k, v, seq_offsets, timestamps, None, None, None
    keys, values = cache.k, cache.v
    if keys.device != k.device:
        raise ValueError(f"cache: expected one on {k.device}, got one on {keys.device}")
    if (k.shape[1:], v.shape[1:]) != (keys.shape[1:], values.shape[1:]):
        raise ValueError(
            f"cache: expected rows of {list(k.shape[1:])} and {list(v.shape[1:])}, "
            f"got {list(keys.shape[1:])} and {list(values.shape[1:])}"
        )
    placed = _ops.cache_rows.call(
        lengths=cache.lengths,
        seq_offsets=seq_offsets,
        num_targets=num_targets,
        timestamps=timestamps,
        query_timestamps=query_timestamps,
        rows=k.shape[0],
        capacity=cache.capacity,
        longest=_MOST_ROWS if bias is None and mask is None else max_seq_len,
    )
    rows = (placed["cache_rows"],)
    keys.index_put_(rows, k.detach().to(keys.dtype))
    values.index_put_(rows, v.detach().to(values.dtype))
    if timestamps is not None:
        timestamps = cache.timestamps.index_put_(rows, placed["times"])
    lengths = placed["seq_lengths"], placed["kept_lengths"]
    return keys, values, cache.offsets, timestamps, seq_offsets, *lengths


@checked
def commit(result: Tensor, lengths: Tensor | None, cache: HSTUCache | None) -> Tensor:
    """Makes the staged items part of the histories, once the layer has its `result`."""
    if cache is None or lengths is None:
        return result
    result = result.detach()
    cache.lengths.copy_(_ops.after(lengths, result) if torch.compiler.is_compiling() else lengths)
    return result
