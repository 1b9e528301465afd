"""`SequenceShards`, and what it knows of the arguments that describe the whole batch."""

import copy
from collections.abc import Callable
from functools import partial
from typing import Any, TypeVar

import numpy as np
import torch
from torch import Tensor, distributed
from torch.distributed.device_mesh import DeviceMesh

from hyperfuse._torch import ranks
from hyperfuse._torch.checked import converted
from hyperfuse._torch.private import outside_graphs, version_of
from hyperfuse.hstu._shards.layout import Array, Layout
from hyperfuse.hstu._shards.route import Pieces, Route

_Value = TypeVar("_Value")
_Move = Callable[[Tensor], Tensor]


class SequenceShards:
    """Spreads the rows of every sequence of one batch over a group: context parallelism.

    Pass it as `shards` to `hstu.attention`, a layer or a stack, with rows from `split`. Every rank
    of the group must make the same calls, this one included.

    Args:
        seq_offsets: `[B + 1]` on the CPU, from 0, and the same on every rank.
        group: A process group or a one-dimensional `DeviceMesh`; by default all ranks.
    """

    @outside_graphs
    def __init__(self, seq_offsets: Tensor, group: Any = None) -> None:
        if not ranks.has_group():
            raise ValueError("group: expected init_process_group to have run, got no group")
        if isinstance(group, DeviceMesh) and group.ndim == 1:
            group = group.get_group()
        if not isinstance(group, distributed.ProcessGroup | None):
            raise ValueError(
                f"group: expected one with this rank, or a mesh of one axis, got {group}"
            )
        self._group, self._rank = group, distributed.get_rank(group)
        self._copies: dict[str, tuple[Tensor, int, Array]] = {}
        with ranks.sharing_errors(group):
            self._offsets = _checked_offsets(self._on_host("seq_offsets", seq_offsets))
        self._digest = ranks.digest(self._offsets)
        ranks.agree(group, {"seq_offsets": self._digest})
        self._layout = Layout.spread(np.diff(self._offsets), distributed.get_world_size(group))
        self._made: dict[object, Any] = {}
        # A layer sets these on a copy: where the queries are if they are only the targets, and a
        # list that keeps attention's result for a recomputation.
        self._queries: Layout | None = None
        self._results: list[Tensor] | None = None

    @outside_graphs
    def split(self, x: Tensor, *, targets_only: bool = False) -> Tensor:
        """Returns this rank's rows. Its backward gathers the whole gradient.

        Args:
            x: `[total, ...]`, the same on every rank.
            targets_only: `x` has a row for each target, such as the labels for that option.
        """
        with ranks.sharing_errors(self._group):
            _check_has_rows(x)
            layout = self._layout_of(len(x)) if targets_only else self._layout
            if len(x) != layout.total:
                raise ValueError(f"x: expected the batch's {layout.total} rows, got {len(x)}")
        return _moved(x, partial(self._take, layout), partial(self._join, layout))

    @outside_graphs
    def gather(self, x: Tensor) -> Tensor:
        """Returns all ranks' rows in the batch's order.

        Its backward takes this rank's rows of the gradient, so every rank computes the same loss.

        Args:
            x: This rank's rows, or its result of `targets_only`.
        """
        with ranks.sharing_errors(self._group):
            _check_has_rows(x)
        facts: ranks.Facts = {"shards": self._digest, "x": f"rows of {x.dtype} {list(x.shape[1:])}"}
        counts = ranks.agree(self._group, facts, len(x))
        if counts != (layout := self._layout_of(sum(counts))).counts:
            raise ValueError(f"x: expected {self._layout.counts} rows on the ranks, got {counts}")
        return _moved(x, partial(self._join, layout), partial(self._take, layout))

    def _layout_of(self, total: int) -> Layout:
        """Fewer rows than the batch's are its targets, which lie in equal blocks."""
        if total >= self._layout.total:
            return self._layout
        return Layout.in_blocks(np.array([total]), len(self._layout.counts))

    def _take(self, layout: Layout, x: Tensor) -> Tensor:
        return x.index_select(0, layout.rows_of(self._rank, x.device))

    def _join(self, layout: Layout, x: Tensor) -> Tensor:
        most = max(layout.counts)
        every = ranks.all_gather(self._group, x, most).flatten(0, 1)
        return every.index_select(0, layout.places(most, x.device))

    def _levelled(self, x: Tensor, layout: Layout) -> Tensor:
        """Moves the targets' rows `[n, width]` from `layout` to where `gather` expects them."""
        if layout.total == self._layout.total:
            return x
        blocks = Layout.in_blocks(layout.lengths, len(layout.counts))
        rank, sequence = blocks.sizes.T.nonzero()
        bounds = blocks.cuts[sequence, rank], blocks.cuts[sequence, rank + 1]
        pieces = Pieces(rank, sequence, np.zeros_like(rank), *bounds)
        route = Route(self._group, layout, pieces, x.device, padded=False)

        def send_back(grad: Tensor) -> Tensor:
            result = grad.new_empty(layout.counts[self._rank], grad.shape[1])
            route.send_back(grad, result[:, None])()
            return result

        return _moved(x, lambda x: route.send(x[:, None])(), send_back)

    def _once(self, key: object, make: Callable[[], _Value]) -> _Value:
        """A batch's layers share what is made from its lengths."""
        if key not in self._made:
            with torch.inference_mode(False):
                self._made[key] = make()
        made: _Value = self._made[key]
        return made

    def _for_layer(self, queries: Layout | None, recomputes: bool) -> "SequenceShards":
        twin = copy.copy(self)
        twin._queries, twin._results = queries, [] if recomputes else None
        return twin

    def _checked_counts(self, seq_offsets: Any, **given: Any) -> dict[str, Array]:
        """Returns these `[B]` arguments on the host. A kernel would check only its own share."""
        if not np.array_equal(offsets := self._on_host("seq_offsets", seq_offsets), self._offsets):
            got = ranks.digest(offsets)
            raise ValueError(f"seq_offsets: expected those of `shards`, {self._digest}, got {got}")
        counts = {name: self._on_host(name, x) for name, x in given.items() if x is not None}
        lengths = self._layout.lengths
        most = {"seq_lengths": lengths, "num_targets": counts.get("seq_lengths", lengths)}
        for name, values in counts.items():
            if values.shape != lengths.shape:
                raise ValueError(f"{name}: expected shape [{len(lengths)}], got {[*values.shape]}")
            if (is_bad := (values < 0) | (values > most.get(name, np.inf))).any():
                index = int(is_bad.argmax())
                limit = f"0 to {most[name][index]}" if name in most else "at least 0"
                raise ValueError(f"{name}: expected {limit}, got {values[index]} at index {index}")
        return counts

    def _on_host(self, name: str, value: Any) -> Array:
        """A GPU's tensor is copied once a batch, since that waits for the stream."""
        tensor = converted(name, value, (Tensor,))
        if tensor.dtype not in (torch.int32, torch.int64):
            raise ValueError(f"{name}: expected int32 or int64, got {tensor.dtype}")
        last = self._copies.get(name)
        may_have_changed = tensor.is_cpu or tensor.is_inference()
        if (
            may_have_changed
            or last is None
            or last[0] is not tensor
            or last[1] != version_of(tensor)
        ):
            last = tensor, version_of(tensor), tensor.cpu().numpy().astype(np.int64)
            self._copies[name] = last
        return last[2]


def _checked_offsets(offsets: Array) -> Array:
    if offsets.ndim != 1 or not len(offsets):
        raise ValueError(f"seq_offsets: expected shape [B + 1], got {list(offsets.shape)}")
    if offsets[0]:
        raise ValueError(f"seq_offsets: expected 0 first, got {offsets[0]}")
    if (falls := np.diff(offsets) < 0).any():
        got = offsets[falls.argmax() :][:2]
        raise ValueError(f"seq_offsets: expected none to fall, got {got[1]} after {got[0]}")
    return offsets


def _check_has_rows(x: Any) -> None:
    if converted("x", x, (Tensor,)).is_nested or not x.dim():
        got = "a nested tensor" if x.is_nested else "[]"
        raise ValueError(f"x: expected shape [rows, ...], got {got}")


class _Moved(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, there: _Move, back: _Move) -> Tensor:
        ctx.back = back
        return there(x)

    @staticmethod
    @torch.autograd.function.once_differentiable
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None, None]:
        return ctx.back(grad), None, None


def _moved(x: Tensor, there: _Move, back: _Move) -> Tensor:
    result: Tensor = _Moved.apply(x, there, back)
    return result
