"""An HSTU layer's call with an `HSTUCache`. It always runs by parts."""

from typing import Any

import torch
from torch import Tensor
from torch.fx import Proxy

from hyperfuse.hstu._layer import Batch
from hyperfuse.nn._cache import cached_model as model
from hyperfuse.nn._cache.cached_call import with_no_dropout, without_gradients
from hyperfuse.nn._cache.graph_branch import branch_if_captured
from hyperfuse.nn._cache.layer_chain import undo_earlier_layers
from hyperfuse.nn._cache.slots import HSTUCache, claim, commit, hand_on, stage
from hyperfuse.nn._checks import refuse_while_traced
from hyperfuse.nn._hstu import parts
from hyperfuse.nn._hstu.inputs import Inputs, attention_settings


def forward_with_slots(layer: Any, x: Tensor, inputs: Inputs, cache: Any) -> Tensor:
    if isinstance(x, Proxy) or torch.compiler.is_compiling() or not isinstance(cache, HSTUCache):
        return _forward(layer, x, inputs, cache, is_traced=True)
    with cache._claim.lock:
        try:
            return _forward(layer, x, inputs, cache, is_traced=False)
        except BaseException:
            undo_earlier_layers(x)
            raise


def _forward(layer: Any, x: Tensor, inputs: Inputs, cache: Any, is_traced: bool) -> Tensor:
    inputs.refuse_with_cache("seq_lengths")
    if isinstance(cache, HSTUCache):
        claim(cache, layer._identity, is_traced)
    elif layer.recompute and layer.training:  # An input of a graph, which may be None.
        refuse_while_traced("recompute", cache)
    x, batch = with_no_dropout(layer, x, cache), inputs.batch
    weights, branch = model.weights_of(layer), branch_if_captured(x)
    of_call = layer, inputs.overrides, batch.num_contexts is not None
    for_later = model.lookahead_of(*of_call), model.hash_of(model.overrides_of(*of_call))
    with without_gradients():
        settings = attention_settings(layer, inputs)
        _, u, q, k, v = parts.project(layer, x, None, batch)
        k, v, slots, times, q_offsets, seq_lengths, kept, checksum = stage(
            k,
            v,
            batch.seq_offsets,  # type: ignore[arg-type]
            batch.timestamps,
            cache=cache,
            query_timestamps=batch.query_timestamps,
            num_targets=batch.num_targets,
            bias=batch.bias,
            mask=batch.mask,
            max_seq_len=settings.max_seq_len,
            x=x,
            weights=weights,
            seed=model.hash_of(model.settings_of(layer)),
            branch=branch,
        )
        further = inputs.further | {"q_offsets": q_offsets, "seq_lengths": seq_lengths}
        in_slots = Inputs(Batch(slots, times, *batch[2:]), {}, further, inputs.paging, "")
        attended = parts.attend(layer, [q, k, v], in_slots, settings)
        result = commit(x + parts.output(layer, attended, u), kept, cache, checksum)
    return hand_on(result, x, weights, cache, (seq_lengths, q_offsets, kept), *for_later)
