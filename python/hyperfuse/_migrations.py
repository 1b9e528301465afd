"""Opens what earlier releases stored. Nothing else in the package knows their formats.

Format 1 is that of release 0a08ec6, and format 2 that of 7d8a5d5.
"""

import json
import sys
from collections.abc import Callable
from types import ModuleType, SimpleNamespace
from typing import Any

import torch
from torch import nn

from hyperfuse import hstu
from hyperfuse.hstu._admit import CHECKSUM_PARTS
from hyperfuse.integrations._patched_class import set_forward
from hyperfuse.integrations.transformers import _forwards
from hyperfuse.nn import _checks
from hyperfuse.nn._cache import cached_model, file, layer_pages, page_allocator, paged, slots
from hyperfuse.nn._cache.page_pool import PagePool, layers_of
from hyperfuse.nn._hstu import inputs, layer, parts
from hyperfuse.nn._hstu import stack as hstu_stack
from hyperfuse.nn._mhc import connection
from hyperfuse.nn._mhc import stack as mhc_stack

State = dict[str, Any]


# A patched model has these two on its instances. Their first call gives it today's subclasses.
def _layer_forward(module: Any, *args: Any, **kwargs: Any) -> Any:
    for each in (module.attn_hc, module.ffn_hc):
        set_forward(each, _forwards.connection_forward)
    set_forward(module, _forwards.run_layer)
    return type(module).forward(module, *args, **kwargs)


def _model_forward(module: Any, *args: Any, **kwargs: Any) -> Any:
    set_forward(module, _forwards.run_model)
    return type(module).forward(module, *args, **kwargs)


def _names(module: ModuleType, names: str, prefix: str = "") -> State:
    return {prefix + name: getattr(module, name) for name in names.split()}


_FORWARDS = _names(_forwards, "connection_forward head_forward")
_FORWARDS |= {"layer_forward": _layer_forward, "model_forward": _model_forward}
# The classes in pickles, and the functions in pickled `torch.fx` graphs, by their earlier places.
_MOVED = {
    "_hstu_layer": _names(hstu, "add_layer_norm bias_gradient gated_norm layer_norm silu"),
    "integrations._transformers_forwards": _FORWARDS,
    "integrations.transformers": {f"_{name}": each for name, each in _FORWARDS.items()},
    "nn._cache": _names(slots, "HSTUCache Identity _Claim commit stage"),
    "nn._connection": _names(connection, "HyperConnection HyperHead _connect"),
    "nn._hstu": _names(layer, "HSTULayer") | _names(inputs, "checked_offsets checked_rows", "_"),
    "nn._hstu_fused": _names(parts, "gated_norm input_norm"),
    "nn._hstu_stack": _names(hstu_stack, "HSTUStack"),
    "nn._layer_pages": _names(layer_pages, "LayerPages page_arguments"),
    "nn._page_allocator": _names(page_allocator, "PageAllocator"),
    "nn._paged_cache": {"PagedCache": paged.PagedCache, "_Use": SimpleNamespace},
    "nn._stack": _names(mhc_stack, "HyperStack _enter _first_gate _sublayer_result"),
}
for _place, _members in _MOVED.items():
    _name = f"hyperfuse.{_place}"
    vars(sys.modules.setdefault(_name, ModuleType(_name))).update(_members)


def _upgrade_states(kind: Any, upgrade: Callable[[State], State]) -> None:
    restore = kind.__setstate__
    kind.__setstate__ = lambda self, state: restore(self, upgrade(state))


def _layer_state(state: State) -> State:
    added = {"target_aware": True, "recompute": False, "gate": "silu", "_casts_weights": False}
    return added | {"kv_heads": state["heads"], "_identity": slots.Identity()} | state


def _slots_state(state: State) -> State:
    if "_buffers" not in state:  # In format 1 a cache is a plain object.
        state, module = dict(state), nn.Module()
        for name in ("k", "v", "timestamps", "lengths", "offsets"):
            module.register_buffer(name, state.pop(name), persistent=False)
        state = vars(module) | state | {"_claim": slots._Claim()}
    if "writer" not in (buffers := state["_buffers"]):
        buffers["writer"] = _checks.zeros((CHECKSUM_PARTS,), buffers["k"].device, torch.int64)
        buffers["writer"][:1].fill_(cached_model.UNKNOWN)
        state["_non_persistent_buffers_set"].add("writer")
    return {"approximate": False} | state


def _pages_state(state: State) -> State:
    """Upgrades format 2, which does not say who wrote the pages and leaves old rows in them."""
    if "_pool" in state:
        return state
    state = dict(state)
    stack, allocator = state.pop("_use").stack, state.pop("_allocator")
    pool = PagePool(stack, list(state["_modules"]["layers"]), allocator)
    if not pool.records.is_meta:
        # A stack that holds its own cache is not yet whole here.
        writer = pool.checksum() if vars(stack) else cached_model.UNKNOWN
        pool.record_users(writer, cached_model.UNKNOWN)
        pool.clear_unused()
    return state | {"approximate": False, "_pool": pool, "_epochs": None}


def _allocator_state(state: State) -> State:
    return {"dirty": b""} | {name: each for name, each in state.items() if name != "is_extending"}


def _file_of_version_1(content: State, stack: nn.Module) -> State:
    """Upgrades a file that has no checksum, no options, and a fingerprint of fewer settings."""
    of_layer = "heads", "kv_heads", "qk_dim", "v_dim", "silu_on_u_only", "bucket_divisor"
    of_attention = "alpha", "scale", "causal", "max_attn_len"
    expected = cached_model.fingerprint(
        (
            [
                *map(vars(each).__getitem__, of_layer),
                *map(each._settings.__getitem__, of_attention),
            ],
            cached_model.weights_of(each),
        )
        for each in layers_of(stack)
    )
    options = json.dumps([cached_model.UNKNOWN] * len(json.loads(content["users"])))
    has_old_kinds = not any(any(cached_model.kinds_of(each)) for each in layers_of(stack))
    is_same = has_old_kinds and content["model"] == expected
    model = file.fingerprint(stack) if is_same else content["model"]
    return content | {"model": model, "options": options, "checksum": None}


_upgrade_states(
    connection.HyperHead, lambda state: {"init": "default", "out_norm_eps": 1e-6} | state
)
_upgrade_states(
    connection.HyperConnection,
    lambda state: {"init": "default", "mix_streams": True, "post_eps": 0.0} | state,
)
_upgrade_states(
    mhc_stack.HyperStack, lambda state: {"whole_blocks": False, "stream_dtype": None} | state
)
_upgrade_states(layer.HSTULayer, _layer_state)
_upgrade_states(slots.HSTUCache, _slots_state)
_upgrade_states(paged.PagedCache, _pages_state)
_upgrade_states(page_allocator.PageAllocator, _allocator_state)
file.UPGRADES[1] = _file_of_version_1
