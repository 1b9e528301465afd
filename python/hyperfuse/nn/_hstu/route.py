"""Runs an HSTU layer as one fused operator if that can stand in for it, and otherwise by parts.

This runs in every eager call, so it avoids `nn.Module`'s slow attributes.
"""

from typing import Any

import torch
from torch import Tensor, nn

from hyperfuse._torch.explain import note_route
from hyperfuse._torch.private import is_any_autocast_enabled, is_plain
from hyperfuse.hstu import _layer as whole
from hyperfuse.hstu._norm import GATES, concat_number, number_of
from hyperfuse.hstu._stack import layers as run_layers
from hyperfuse.hstu._stack import may_stack
from hyperfuse.hstu._targets import Targets, target_layer
from hyperfuse.nn._cache.cached_call import with_no_dropout
from hyperfuse.nn._cache.graph_branch import Branch
from hyperfuse.nn._cache.layer_pages import LayerPages, page_arguments
from hyperfuse.nn._checks import constant, is_exporting
from hyperfuse.nn._hstu import parts
from hyperfuse.nn._hstu.inputs import PLAIN_TENSORS, Inputs, attention_settings

# Each of `LayerWeights` as its submodule, or "" for the layer itself, and its name there.
_WEIGHTS = [
    (owner, kind)
    for owner in ("input_norm", "uvqk", "output_norm", "output")
    for kind in ("weight", "bias")
] + [("", "time_weights"), ("", "position_weights")]


def step(
    layer: Any,
    x: Tensor,
    update: Tensor | None,
    inputs: Inputs,
    cache: LayerPages | None = None,
    branch: Branch | None = None,
) -> tuple[Tensor, Tensor | None]:
    """Returns the layer's result as two terms, as `hstu._layer.layer` does."""
    attention = attention_settings(layer, inputs)
    if cache is not None:
        if not layer._keeps_attention():
            raise ValueError("cache: expected none, since a layer replaces `attention`, got pages")
        inputs.refuse_with_cache("seq_lengths", "bias", "mask")
        x = with_no_dropout(layer, x, cache)
    if cache is not None and (branch or torch.compiler.is_compiling()):
        reason = "a graph with pages gains nothing from it"
    else:
        weights, reason = _fused_weights(layer, x, update, inputs)
        if weights is not None:
            pages = (
                None
                if cache is None
                else whole.Pages(*page_arguments(weights.uvqk_weight, cache), *inputs.paging)
            )
            return whole.layer(
                x, update, weights, _settings_of(layer), attention, inputs.batch, pages
            )
    note_route("hstu_layer", x, "parts", reason)
    if cache is None:
        return parts.step(layer, x, update, inputs, attention)
    x, u, *qkv = parts.project(layer, x, update, inputs.batch)
    if branch:  # It computes `cached_lengths`.
        branch.join()
    return x, parts.output(layer, parts.attend_paged(layer, qkv, inputs, attention, cache), u)


def step_on_targets(
    layer: Any, x: Tensor, update: Tensor | None, inputs: Inputs, targets: Targets
) -> Tensor:
    """Returns the targets' rows of the layer's result, whose input is `x + update`."""
    attention = attention_settings(layer, inputs)
    weights, reason = _fused_weights(layer, x, update, inputs)
    if weights is not None:
        return target_layer(
            x, update, weights, _settings_of(layer), attention, inputs.batch, targets
        )
    note_route("hstu_target_layer", x, "parts", reason)
    return parts.step_on_targets(layer, x, update, inputs, attention, targets)


def run_together(layers: Any, x: Tensor, inputs: Inputs, targets: Targets | None) -> Tensor | None:
    """Returns the result of all these layers, or None unless each can be the fused operator."""
    if inputs.why_not_whole or not may_stack(x, inputs.batch):
        return None
    first, is_autocast = layers[0], is_any_autocast_enabled()
    attention, casts = attention_settings(first, inputs), first._casts_weights
    weights = []
    for layer in layers:
        if _why_not_modules(layer) or layer._casts_weights != casts:
            return None
        weights.append(_weights_of(layer))
        if _why_not_tensors(x, None, weights[-1], is_autocast, casts):
            return None
        if layer._settings != first._settings or layer.bucket_divisor != first.bucket_divisor:
            return None
    dtype = parts.product_dtype(x) or x.dtype if is_autocast or casts else None
    settings = [*map(_settings_of, layers)]
    return run_layers(x, weights, settings, attention, inputs.batch, dtype, targets=targets)


def _fused_weights(
    layer: Any, x: Tensor, update: Tensor | None, inputs: Inputs
) -> tuple[whole.LayerWeights | None, str]:
    """Returns the weights for the fused operator, or else why that cannot stand in."""
    if reason := _why_not_modules(layer) or inputs.why_not_whole:
        return None, reason
    weights, is_autocast = _weights_of(layer), is_any_autocast_enabled()
    if reason := _why_not_tensors(x, update, weights, is_autocast, layer._casts_weights):
        return None, reason
    if is_autocast or layer._casts_weights:
        weights = weights.with_products_in(parts.product_dtype(x) or x.dtype)
    return weights, ""


def _why_not_modules(layer: Any) -> str:
    modules = layer._modules
    if not layer._keeps_attention():
        return "attention is replaced"
    if not parts.is_fused_layer_norm(modules["input_norm"], layer.dim):
        return "input_norm is hooked, replaced or too wide"
    if not parts.is_fused_output_norm(modules["output_norm"], layer.heads, layer.v_dim):
        return "output_norm is hooked, replaced or too wide"
    for name, kind in (("uvqk", nn.Linear), ("dropout", nn.Dropout), ("output", nn.Linear)):
        if not is_plain(modules[name], kind):
            return f"{name} is hooked or replaced"
    return "an exported program holds only the public operators" if is_exporting() else ""


def _why_not_tensors(
    x: Tensor, update: Tensor | None, weights: whole.LayerWeights, is_autocast: bool, casts: bool
) -> str:
    for tensor in (x, update, *weights):
        if tensor is not None and (type(tensor) not in PLAIN_TENSORS or tensor.is_meta):
            return "x or a weight is traced, sharded, quantised or offloaded"
    dtype = parts.product_dtype(x) if is_autocast else x.dtype
    suits_weights = dtype is not None and (
        is_autocast or casts or weights.uvqk_weight.dtype == dtype
    )
    if not suits_weights or (update is not None and update.dtype != dtype):
        return "the types of x, the weights and autocast differ"
    return ""


def _weights_of(layer: Any) -> whole.LayerWeights:
    weights: list[Any] = []
    modules = layer._modules
    for owner, kind in _WEIGHTS:
        module = modules[owner] if owner else layer
        own = module._parameters
        # FSDP's flat parameter leaves plain attributes, and an RMS norm has no bias.
        weights.append(own[kind] if kind in own else getattr(module, kind, None))
    return whole.LayerWeights(*weights)


def _settings_of(layer: Any) -> whole.LayerSettings:
    modules = layer._modules
    first, last = modules["input_norm"], modules["output_norm"]
    floats = first.eps, last.eps, parts.dropout_rate(modules["dropout"])
    eps, last_eps, rate = map(constant, floats) if torch.compiler.is_compiling() else floats
    sizes = layer.heads, layer.kv_heads, layer.qk_dim, layer.v_dim
    recompute = layer.recompute or whole.must_recompute()
    concat = layer.concat_output
    flags = layer.silu_on_u_only, type(last) is nn.GroupNorm, bool(concat), layer.target_aware
    kinds = concat_number("concat_output", concat), number_of("gate", layer.gate, GATES)
    are_rms = type(first) is nn.RMSNorm, type(last) is nn.RMSNorm
    return whole.LayerSettings(*sizes, eps, last_eps, rate, recompute, *flags, *kinds, *are_rms)
