"""Attention on `SequenceShards`: rows go to the ranks of the plan, and results come back."""

from collections.abc import Callable
from functools import partial
from math import prod
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from hyperfuse._torch import ranks
from hyperfuse._torch.library import MAX_COUNT
from hyperfuse._torch.operator import Named, operators
from hyperfuse._torch.private import outside_graphs
from hyperfuse.hstu._shards.checks import OF_KEYS, OF_QUERIES, OF_SEQUENCES, checked_facts
from hyperfuse.hstu._shards.layout import upload, upload_offsets
from hyperfuse.hstu._shards.plan import share_out
from hyperfuse.hstu._shards.route import Pieces, Route
from hyperfuse.hstu._shards.shards import SequenceShards

_WITH_HEADS = ("q", "k", "v")
# The flag that asks for each one's gradient, which on a rank is a partial sum.
_WEIGHTS = {
    "bias": "wants_bias",
    "time_weights": "wants_time",
    "position_weights": "wants_position",
}
# The backward gets the rows anew if a rank would otherwise keep more than this many shares.
_MOST_SHARES_KEPT = 1.25


class _Round:
    """One call of the operator on each rank. Its sequences are that rank's pieces."""

    def __init__(
        self, shards: SequenceShards, pieces: Pieces, heads: int, device: torch.device
    ) -> None:
        layout, group = shards._layout, shards._group
        self.heads = heads
        self.queries = Route(group, shards._queries or layout, pieces, device, padded=True)
        self.is_cut = bool(pieces.begin.any())
        whole = pieces._replace(begin=0 * pieces.begin, end=layout.lengths[pieces.sequence])
        is_alike = not self.is_cut and np.array_equal(whole.end, pieces.end) and not shards._queries
        self.keys = self.queries if is_alike else Route(group, layout, whole, device, padded=True)
        self.key_counts = np.bincount(pieces.rank, whole.end, len(layout.counts))
        self.sequences = upload(pieces.sequence[pieces.rank == shards._rank], device)
        self._batch = {"seq_offsets": upload_offsets(self.keys.lengths, device)}
        if shards._queries is not None:
            self._batch["q_offsets"] = upload_offsets(self.queries.lengths, device)
        if len(self.queries.places) < self.queries.size:  # Other ranks' queries see no key here.
            visible = torch.zeros(self.queries.size, 1, 2, dtype=torch.int32, device=device)
            visible[self.queries.places, 0, 1] = MAX_COUNT
            self._batch["key_ranges"] = visible

    def send(self, route: Route, x: Tensor, has_heads: bool = True) -> Callable[[], Tensor]:
        shape = (x.shape[1] // self.heads, x.shape[2]) if has_heads else x.shape[1:]
        rows = x.reshape(len(x), self.heads if has_heads else 1, prod(shape))
        arrive = route.send(rows if has_heads else rows.expand(-1, self.heads, -1))
        return lambda: arrive().view(route.size, *shape)

    def send_rows(self, tensors: Named) -> Callable[[], Named]:
        arriving = {
            name: self.send(route, tensors[name], name in _WITH_HEADS)
            for route, names in ((self.queries, OF_QUERIES), (self.keys, OF_KEYS))
            for name in names
            if name in tensors
        }
        return lambda: {name: arriving.pop(name)() for name in list(arriving)}

    def send_back(
        self, route: Route, values: Tensor, into: Tensor, adds: bool = False
    ) -> Callable[[], None]:
        width = prod(values.shape[1:])
        return route.send_back(values.flatten(1), into.view(len(into), self.heads, width), adds)

    def arguments(self, tensors: Named, rows: Named) -> Named:
        """Returns the operator's tensors, from the whole call's and the rows that have come."""
        picked = {
            name: tensors[name].index_select(0, self.sequences)
            for name in (*OF_SEQUENCES, "bias", "mask")
            if name in tensors and (name in OF_SEQUENCES or len(tensors[name]) > 1)
        }
        return tensors | picked | self._batch | rows


class _Call(NamedTuple):
    rounds: list[_Round]
    settings: Named
    names: tuple[str, ...]  # Of the tensors.
    results: list[Tensor] | None
    keeps_received: bool


@outside_graphs
def sharded_attention(shards: SequenceShards, **arguments: Any) -> Named:
    """Takes the operator's arguments, with this rank's rows."""
    layout, queries, results = shards._layout, shards._queries, shards._results
    if not results:  # A recomputation has been checked.
        with ranks.sharing_errors(shards._group):
            facts = checked_facts(shards, arguments)
        ranks.agree(shards._group, facts)
    q = arguments["q"]
    del arguments["seq_offsets"], arguments["q_offsets"]
    if (scale := arguments["scale_tensor"]) is not None:
        arguments["scale_tensor"] = scale.flatten().expand(len(q))
    tensors = {name: each for name, each in arguments.items() if isinstance(each, Tensor)}
    settings = {name: each for name, each in arguments.items() if name not in tensors}
    # A piece with one head would need its own copy of a bias that heads or sequences share.
    heads = 1 if {"bias", "mask"} & tensors.keys() else tensors["k"].shape[1]
    of_plan = (
        heads,
        len(layout.counts),
        settings["causal"],
        min(settings["max_attn_len"], MAX_COUNT),
    )
    key = *of_plan, q.device, queries and queries.cuts.tobytes()
    plan = partial(
        share_out, layout.lengths, None if queries is None else queries.lengths, *of_plan
    )
    rounds = shards._once(key, lambda: [_Round(shards, each, heads, q.device) for each in plan()])
    most = int(np.sum([each.key_counts for each in rounds], 0).max())
    keeps_received = results is None and most <= _MOST_SHARES_KEPT * heads * max(layout.counts)
    call = _Call(rounds, settings, tuple(tensors), results, keeps_received)
    return {"out": _Attention.apply(call, *tensors.values())}


class _Attention(torch.autograd.Function):
    """Every round's rows are on their way before the first round's attention starts."""

    @staticmethod
    def forward(ctx: Any, call: _Call, *values: Tensor) -> Tensor:
        tensors = dict(zip(call.names, values, strict=True))
        ctx.call, ctx.shapes = call, {name: tensors[name].shape for name in _WITH_HEADS}
        kept = [tensors]
        if call.results:
            out = call.results[0].detach()
        else:
            out = tensors["v"].new_empty(*tensors["q"].shape[:2], tensors["v"].shape[2])
            returning = []
            for each, arrive in [(each, each.send_rows(tensors)) for each in call.rounds]:
                arguments = call.settings | each.arguments(tensors, rows := arrive())
                result = operators["hstu_attention"].call(**arguments)["out"]
                returning.append(each.send_back(each.queries, result, out))
                kept += [rows] * call.keeps_received
            for arrive_back in returning:
                arrive_back()
            if call.results is not None:
                call.results.append(out.detach())
        if call.keeps_received:
            kept[0] = {name: x for name, x in tensors.items() if name not in kept[1]}
        ctx.names = [tuple(each) for each in kept]
        ctx.save_for_backward(*(x for each in kept for x in each.values()))
        return out

    @staticmethod
    @torch.autograd.function.once_differentiable
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        call, saved = ctx.call, iter(ctx.saved_tensors)
        tensors, *received = ({name: next(saved) for name in names} for names in ctx.names)
        if call.results:  # The graph may outlive its backward.
            call.results.clear()
        needs = dict(zip(call.names, ctx.needs_input_grad[1:], strict=True))
        flags = {flag: needs.get(name, False) for name, flag in _WEIGHTS.items()}
        senders = [rows.copy for rows in received] or [x.send_rows(tensors) for x in call.rounds]
        arriving = [each.send(each.queries, grad) for each in call.rounds]
        # Where queries are cut, several ranks have a part of a key's gradient.
        adds = any(each.is_cut for each in call.rounds)
        grads = {name: torch.zeros_like(tensors[name]) for name in _WEIGHTS if needs.get(name)}
        wide = partial(grad.new_zeros, dtype=torch.promote_types(grad.dtype, torch.float32))
        for name, shape in ctx.shapes.items():
            grads[name] = wide(shape) if adds and name != "q" else grad.new_empty(shape)
        returning = []
        for each in call.rounds:
            arguments = call.settings | each.arguments(tensors, senders.pop(0)()) | flags
            found = operators["hstu_attention_backward"].call(
                grad_out=arriving.pop(0)(), **arguments
            )
            returning.append(each.send_back(each.queries, found["grad_q"], grads["q"]))
            returning += [
                each.send_back(each.keys, found[f"grad_{x}"], grads[x], adds) for x in "kv"
            ]
            for name in _WEIGHTS.keys() & grads.keys():
                if name == "bias" and len(grads[name]) > 1:
                    grads[name].index_add_(0, each.sequences, found["grad_bias"])
                else:
                    grads[name] += found[f"grad_{name}"]
            del arguments, found
        while returning:
            returning.pop(0)()
        return None, *(grads.get(name) if needs[name] else None for name in call.names)
