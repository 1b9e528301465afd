"""Runs the mHC steps of a DeepSeek-V4 model from Hugging Face's transformers on hyperfuse.

Only the modules' `forward` is replaced. Their classes, parameters and hooks stay, and each module's
weights are still read within its own call, which is when sharding or offloading provides them.
"""

from collections.abc import Callable
from functools import partial
from importlib import import_module
from typing import Any, TypeVar

from torch import Tensor, nn

from hyperfuse import mhc
from hyperfuse._hooks import is_hooked, is_intercepted

__all__ = ["patch", "unpatch"]

_Model = TypeVar("_Model", bound=nn.Module)


def _epsilon(norm: Any) -> float:
    """Its name differs between versions."""
    return float(norm.variance_epsilon if hasattr(norm, "variance_epsilon") else norm.eps)


def _connection_forward(
    module: Any, hidden_streams: Tensor, *previous: Tensor, **norm: Any
) -> tuple[Tensor, ...]:
    """`post, comb, y` as before. With the previous `h, post, comb`, the new streams come last."""
    weights = (module.fn, module.scale, module.base)
    settings: dict[str, Any] = norm | {
        "sinkhorn_iters": module.hc_sinkhorn_iters,
        "eps": module.hc_eps,
        "norm_eps": _epsilon(module.input_norm),
    }
    if not previous:
        y, post, comb = mhc.pre(hidden_streams, *weights, **settings)
        return post, comb, y
    h, post, comb = previous
    streams, y, post, comb = mhc.post_pre(h, hidden_streams, post, comb, *weights, **settings)
    return post, comb, y, streams


def _head_forward(module: Any, x: Tensor) -> Tensor:
    weights = (module.hc_fn, module.hc_scale, module.hc_base)
    return mhc.head(x, *weights, eps=module.eps, norm_eps=_epsilon(module.input_norm))


def _connect(connection: nn.Module, norm: Any, x: Tensor, *previous: Tensor) -> tuple[Tensor, ...]:
    """`post` of the `previous` sublayer if any, the connection and the norm: `post, comb, y, x`.

    They are one step, unless something depends on a module's own arguments or results.
    """
    is_watched = is_hooked(connection)
    if previous and is_watched:
        h, post, comb = previous
        x, previous = mhc.post(h, x, post, comb), ()
    if is_watched or type(norm).__name__ != "DeepseekV4RMSNorm" or is_intercepted(norm):
        post, comb, y, *streams = connection(x, *previous)
        y = norm(y)
    else:
        post, comb, y, *streams = connection(
            x, *previous, out_norm_weight=norm.weight, out_norm_eps=norm.variance_epsilon
        )
    return post, comb, y, streams[0] if previous else x


def _layer_forward(
    layer: Any, hidden_states: Tensor, input_ids: Tensor | None = None, **kwargs: Any
) -> Tensor:
    post, comb, y, x = _connect(layer.attn_hc, layer.input_layernorm, hidden_states)
    h, _ = layer.self_attn(hidden_states=y, **kwargs)
    post, comb, y, x = _connect(
        layer.ffn_hc, layer.post_attention_layernorm, x, h.to(x.dtype), post, comb
    )
    return mhc.post(layer.mlp(y, input_ids=input_ids).to(x.dtype), x, post, comb)


_FORWARDS: dict[str, Callable[..., object]] = {
    "DeepseekV4DecoderLayer": _layer_forward,
    "DeepseekV4HyperConnection": _connection_forward,
    "DeepseekV4HyperHead": _head_forward,
}


def _slot_of(module: nn.Module) -> str:
    """Accelerate's `device_map` puts its own `forward` around the one that it keeps here."""
    return "_old_forward" if "_old_forward" in vars(module) else "forward"


def _is_patched(module: nn.Module) -> bool:
    return getattr(vars(module).get(_slot_of(module)), "func", None) in _FORWARDS.values()


def patch(model: _Model) -> _Model:
    """Changes `model` in place, and returns it. Its `state_dict` stays as it is."""
    known = import_module("transformers.models.deepseek_v4.modeling_deepseek_v4")
    modules = model.named_modules() if isinstance(model, nn.Module) else ()
    found = [
        (path, module, name)
        for path, module in modules
        for name in _FORWARDS
        if isinstance(module, getattr(known, name))
    ]
    if not found:
        raise ValueError(
            "model: expected a DeepseekV4ForCausalLM, a DeepseekV4Model, or another module that "
            f"holds one of {', '.join(_FORWARDS)}, got {type(model).__name__}"
        )
    for path, module, name in found:
        forward = getattr(module, _slot_of(module))
        is_original = getattr(forward, "__func__", None) is getattr(known, name).forward
        if not is_original and not _is_patched(module):
            raise ValueError(f"model: expected {name}'s own forward in {path!r}, got another")
    for _, module, name in found:
        setattr(module, _slot_of(module), partial(_FORWARDS[name], module))
    return model


def unpatch(model: _Model) -> _Model:
    """Undoes `patch`, if it was done, and returns the model."""
    if not isinstance(model, nn.Module):
        raise ValueError(f"model: expected a module, got {type(model).__name__}")
    for module in filter(_is_patched, model.modules()):
        if _slot_of(module) == "forward":
            del module.forward
        else:
            vars(module)["_old_forward"] = type(module).forward.__get__(module)
    return model
