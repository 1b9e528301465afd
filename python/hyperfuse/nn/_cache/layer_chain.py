"""What a layer with an `HSTUCache` must know of the cached layers before it.

Each layer has its own cache, and nothing else joins them. So a cached call leaves a note on its
result, and the next layer reads it from its input.
"""

import threading
import weakref
from typing import NamedTuple

import torch
from torch import Tensor

from hyperfuse.nn._cache.cached_model import NOTHING


class Step(NamedTuple):
    """One layer's change of its cache's `lengths`."""

    lengths: Tensor
    seq_lengths: Tensor
    seq_offsets: Tensor
    kept: Tensor

    def before(self) -> Tensor:
        return torch.where(
            self.seq_lengths < 0, self.kept, self.seq_lengths - self.seq_offsets.diff()
        )


class Chain(NamedTuple):
    first: Tensor  # The first cache's `lengths`. A result that returns to it starts a new chain.
    kept: Tensor  # The lengths that every layer must reach.
    lookahead: int
    options: int  # A hash of the calls' own.
    steps: tuple[tuple[Tensor, ...], ...]  # Of eager calls. Plain tuples load with `weights_only`.


class _LastCall(threading.local):
    """Other modules may stand between two layers. Then only the batch shows that they are one."""

    lookahead = NOTHING
    tensors: tuple[weakref.ref[Tensor], ...] = ()


_last = _LastCall()


def chain_before(x: Tensor, lengths: Tensor) -> Chain | None:
    note = getattr(x, "cached_layers", None)
    if note is None or note[0] is lengths or note[1].shape != lengths.shape:
        return None
    return Chain(*note)


def lookahead_before(chain: Chain | None, x: Tensor, seq_offsets: Tensor, weight: Tensor) -> int:
    if chain is not None:
        return chain.lookahead
    if torch.compiler.is_compiling() or _last.lookahead == NOTHING:
        return NOTHING
    last_x, last_offsets, last_weight = (each() for each in _last.tensors)
    is_next = last_offsets is seq_offsets and last_x is not x
    return (
        _last.lookahead
        if is_next and last_weight is not None and last_weight is not weight
        else NOTHING
    )


def add_layer(
    result: Tensor, x: Tensor, weight: Tensor, step: Step, lookahead: int, options: int
) -> None:
    chain = chain_before(x, step.lengths)
    first = step.lengths if chain is None else chain.first
    if chain is not None:
        lookahead, options = max(lookahead, chain.lookahead), options ^ chain.options >> 1
    note = first, step.kept, lookahead, options
    if torch.compiler.is_compiling():
        result.cached_layers = (*note, ())  # type: ignore[attr-defined]
        return
    earlier = () if chain is None else chain.steps
    result.cached_layers = (*note, (*earlier, tuple(step)))  # type: ignore[attr-defined]
    if chain is not None and chain.lookahead and result.is_cuda:
        # This layer alone may have refused a sequence, and a GPU does not raise at once.
        _undo(earlier, step.seq_lengths < 0)
    _last.lookahead = lookahead
    _last.tensors = tuple(map(weakref.ref, (x, step.seq_offsets, weight))) if lookahead else ()


def undo_earlier_layers(x: Tensor) -> None:
    """Takes their new items back after a layer has raised, so that the request can be repeated."""
    if (note := getattr(x, "cached_layers", None)) is not None:
        _undo(Chain(*note).steps, True)


def _undo(steps: tuple[tuple[Tensor, ...], ...], sequences: Tensor | bool) -> None:
    for step in (Step(*each) for each in steps):
        is_undone = (step.lengths == step.kept) & sequences
        step.lengths.copy_(torch.where(is_undone, step.before(), step.lengths))
