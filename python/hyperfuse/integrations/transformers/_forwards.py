"""The `forward`s that `patch` gives to the modules of a model from transformers.

Each module's weights are still read within its own call, which is when sharding or offloading
provides them.
"""

from collections.abc import Callable
from typing import Any

from torch import Tensor, nn

from hyperfuse import mhc
from hyperfuse._torch import private
from hyperfuse.integrations._patched_class import forward_of
from hyperfuse.integrations.transformers._layer_loop import (
    DEFERRING,
    Streams,
    run_layers,
    sublayer_keywords,
)


def _epsilon(norm: Any) -> float:
    """Returns the norm's epsilon, whose name differs between versions."""
    return float(norm.variance_epsilon if hasattr(norm, "variance_epsilon") else norm.eps)


def connection_forward(
    module: Any, hidden_streams: Tensor, *previous: Any, **norm: Any
) -> tuple[Tensor, ...]:
    """Returns `post, comb, y` as the original does, or without mixing `post, y`.

    With the previous `h, post, comb`, the new streams come last.
    """
    weights = (module.fn, module.scale, module.base)
    settings: dict[str, Any] = norm | {
        "eps": module.hc_eps,
        "norm_eps": _epsilon(module.input_norm),
    }
    if hasattr(module, "hc_sinkhorn_iters"):
        settings["sinkhorn_iters"] = module.hc_sinkhorn_iters
    else:
        settings |= {
            "mix_streams": False,
            "post_mult": module.hc_post_magnitude,
            "post_eps": module.hc_eps,
        }
    if previous:
        h, post, comb = previous
        *streams, y, post, comb = mhc.post_pre(h, hidden_streams, post, comb, *weights, **settings)
    else:
        *streams, y, post, comb = mhc.pre(hidden_streams, *weights, **settings)
    return (post, y, *streams) if comb is None else (post, comb, y, *streams)


def head_forward(module: Any, x: Tensor) -> Tensor:
    weights = (module.hc_fn, module.hc_scale, module.hc_base)
    return mhc.head(x, *weights, eps=module.eps, norm_eps=_epsilon(module.input_norm))


def is_own_norm(norm: nn.Module, connection: Any) -> bool:
    """Says whether it is the weighted RMS norm of the connection's own model."""
    kind = type(norm)
    is_own = kind.__module__ == type(connection.input_norm).__module__
    return is_own and kind.__name__.endswith("RMSNorm") and hasattr(norm, "weight")


def why_not_post(connection: nn.Module) -> str:
    """Returns why the connection cannot be given the `post` before it, or else ""."""
    # An adapter's wrapper is not patched itself, and may pass on only the streams.
    if forward_of(connection) is not connection_forward:
        return "the connection is wrapped, or not patched"
    return "the connection has hooks" if private.is_hooked(connection) else ""


def why_not_norm(connection: nn.Module, norm: nn.Module) -> str:
    """The same for the norm after it."""
    if reason := why_not_post(connection):
        return reason
    if not is_own_norm(norm, connection):
        return "the norm is not the model's own RMS norm"
    return "the norm has hooks, or is offloaded" if private.is_intercepted(norm) else ""


def _connect(connection: nn.Module, norm: Any, streams: Streams) -> tuple[Tensor, Streams]:
    """Runs any waiting `post`, the connection and the norm. Returns `y` and the new streams.

    They are one step, unless something depends on a module's own arguments or results.
    """
    if why_not_post(connection):
        streams = Streams(streams.finished())
    x, arguments = streams.x, streams[:1] if streams.h is None else streams
    if why_not_norm(connection, norm):
        results, finish = connection(*arguments), norm
    else:
        options = {"out_norm_weight": norm.weight, "out_norm_eps": norm.variance_epsilon}
        results, finish = connection(*arguments, **options), None
    if streams.h is not None:
        *results, x = results
    *coefficients, y = results
    return y if finish is None else finish(y), Streams(x, None, *coefficients)


# A family's `attend(layer, y, kwargs)` gives attention's result and what else the layer returns.
def _attend_deepseek(layer: Any, y: Tensor, kwargs: dict[str, Any]) -> tuple[Tensor, ...]:
    kwargs = {name: value for name, value in kwargs.items() if name != "input_ids"}
    return (layer.self_attn(hidden_states=y, **kwargs)[0],)


def _attend_indexed(layer: Any, y: Tensor, kwargs: dict[str, Any]) -> tuple[Any, ...]:
    if getattr(layer, "block_type", None) != "linear_attention":
        h, _, topk_indices = layer.self_attn(hidden_states=y, **kwargs)
        return h, topk_indices
    unused = ("position_ids", "use_cache", "position_embeddings", "prev_topk_indices")
    names = {"past_key_values": "cache_params"}  # Versions with a `cache` pass that on as it is.
    kwargs = {names.get(name, name): value for name, value in kwargs.items() if name not in unused}
    return layer.self_attn(hidden_states=y, **kwargs), None


FAMILIES: dict[str, Callable[..., tuple[Any, ...]]] = {
    "DeepseekV4DecoderLayer": _attend_deepseek,
    "Glm5NextTextDecoderLayer": _attend_indexed,
    "HYV4DecoderLayer": _attend_indexed,
    "HYV4VLDecoderLayer": _attend_indexed,
}


def family_of(layer: nn.Module) -> str:
    """Returns the model family, or "" for any other module. Sharding makes a subclass."""
    return next((kind.__name__ for kind in type(layer).__mro__ if kind.__name__ in FAMILIES), "")


def run_layer(layer: Any, hidden_states: Any, *args: Any, **kwargs: Any) -> Any:
    """Runs a layer, which transformers checkpoints as it does its own."""
    defers = any(layer is each for each in kwargs.pop(DEFERRING, ()))
    kwargs = sublayer_keywords(layer, args, kwargs)
    attend = FAMILIES[family_of(layer)]
    streams = hidden_states if isinstance(hidden_states, Streams) else Streams(hidden_states)
    y, streams = _connect(layer.attn_hc, layer.input_layernorm, streams)
    h, *others = attend(layer, y, kwargs)
    dtype = streams.x.dtype
    streams = Streams(streams.x, h.to(dtype), streams.post, streams.comb)
    y, streams = _connect(layer.ffn_hc, layer.post_attention_layernorm, streams)
    routing = {"input_ids": kwargs.get("input_ids")} if attend is _attend_deepseek else {}
    streams = Streams(streams.x, layer.mlp(y, **routing).to(dtype), streams.post, streams.comb)
    result = streams if defers else streams.finished()
    return (result, *others) if others else result


def run_model(model: Any, *args: Any, **kwargs: Any) -> Any:
    return run_layers(model, args, kwargs)
