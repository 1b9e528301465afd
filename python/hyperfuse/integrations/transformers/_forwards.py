"""The `forward`s that `patch` gives to the modules of a model from transformers.

Each module's weights are still read within its own call, which is when sharding or offloading
provides them.
"""

import inspect
from collections.abc import Callable
from functools import cache
from typing import Any, NamedTuple

from torch import Tensor, nn

from hyperfuse import mhc
from hyperfuse._torch import private
from hyperfuse.integrations.transformers._patched_class import forward_of

# The keyword by which a model names the layers that leave their last `post` to the next.
_DEFERRING = "hyperfuse_deferring"


class _Streams(NamedTuple):
    """`x`, or with `h` the result of `post`, which has yet to run."""

    x: Tensor
    h: Tensor | None = None
    post: Any = None
    comb: Tensor | None = None

    def finished(self) -> Tensor:
        return self.x if self.h is None else mhc.post(self.h, self.x, self.post, self.comb)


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


def _connect(connection: nn.Module, norm: Any, streams: _Streams) -> tuple[Tensor, _Streams]:
    """Runs any waiting `post`, the connection and the norm. Returns `y` and the new streams.

    They are one step, unless something depends on a module's own arguments or results.
    """
    # An adapter's wrapper is not patched itself, and may pass on only the streams.
    is_watched = private.is_hooked(connection) or forward_of(connection) is not connection_forward
    if is_watched:
        streams = _Streams(streams.finished())
    x, arguments = streams.x, streams[:1] if streams.h is None else streams
    if is_watched or not is_own_norm(norm, connection) or private.is_intercepted(norm):
        results, finish = connection(*arguments), norm
    else:
        options = {"out_norm_weight": norm.weight, "out_norm_eps": norm.variance_epsilon}
        results, finish = connection(*arguments, **options), None
    if streams.h is not None:
        *results, x = results
    *coefficients, y = results
    return y if finish is None else finish(y), _Streams(x, None, *coefficients)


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


@private.assume_constant_result
def parameters_of(kind: Any) -> tuple[str, ...]:
    """Returns the parameters of a layer's `forward` that follow the streams."""
    return _parameters_of(kind)


@cache
def _parameters_of(kind: Any) -> tuple[str, ...]:
    parameters = list(inspect.signature(kind.forward).parameters.values())[2:]
    return tuple(each.name for each in parameters if each.kind is each.POSITIONAL_OR_KEYWORD)


def run_layer(layer: Any, hidden_states: Any, *args: Any, **kwargs: Any) -> Any:
    """Runs a layer, which transformers checkpoints as it does its own."""
    defers = any(layer is each for each in kwargs.pop(_DEFERRING, ()))
    names = parameters_of(type(layer))
    if args:
        inspect.signature(type(layer).forward).bind(layer, hidden_states, *args, **kwargs)
        kwargs |= dict(zip(names, args, strict=False))
    if "cache" in names and "past_key_values" in kwargs:  # The host takes its former name too.
        kwargs.setdefault("cache", kwargs.pop("past_key_values"))
    attend = FAMILIES[family_of(layer)]
    streams = hidden_states if isinstance(hidden_states, _Streams) else _Streams(hidden_states)
    y, streams = _connect(layer.attn_hc, layer.input_layernorm, streams)
    h, *others = attend(
        layer,
        y,
        {"attention_mask": None, "position_embeddings": None, "position_ids": None, **kwargs},
    )
    dtype = streams.x.dtype
    streams = _Streams(streams.x, h.to(dtype), streams.post, streams.comb)
    y, streams = _connect(layer.ffn_hc, layer.post_attention_layernorm, streams)
    routing = {"input_ids": kwargs.get("input_ids")} if attend is _attend_deepseek else {}
    streams = _Streams(streams.x, layer.mlp(y, **routing).to(dtype), streams.post, streams.comb)
    result = streams if defers else streams.finished()
    return (result, *others) if others else result


def _keeps_streams_private(layer: Any) -> bool:
    """Says whether nothing but the layer itself sees its argument and its result.

    The hooks that record transformers' outputs stay installed, but are idle unless asked.
    """
    hooks = (hook.__module__ for hook in private.forward_hooks(layer) if inspect.isfunction(hook))
    idle = sum(module == "transformers.utils.output_capturing" for module in hooks)
    is_patched = forward_of(layer) is run_layer and "forward" not in vars(layer)
    is_checkpointed = layer.gradient_checkpointing and layer.training
    return is_patched and not private.is_hooked(layer, idle) and not is_checkpointed


def _device_of(connection: nn.Module) -> Any:
    return getattr(getattr(connection, "fn", None), "device", None)


def run_model(model: Any, *args: Any, **kwargs: Any) -> Any:
    """Runs the model's own loop, which hands each layer's result straight to the next."""
    recorded = kwargs.get("output_hidden_states", model.config.output_hidden_states)
    layers = list(model.layers)[: model.config.num_hidden_layers]
    # Layers that are compiled one by one share their code only if they all do the same.
    has_compiled = any(private.is_compiled(layer) for layer in layers)
    if (recorded is None or recorded is False) and not has_compiled:
        is_private = [_keeps_streams_private(layer) for layer in layers]
        deferring = tuple(
            layers[i]
            for i in range(len(layers) - 1)
            if is_private[i]
            and is_private[i + 1]
            and sum(layer is layers[i] for layer in layers) == 1
            and _device_of(layers[i].ffn_hc) == _device_of(layers[i + 1].attn_hc)
        )
        if deferring:
            kwargs[_DEFERRING] = deferring
    return model.host_class.forward(model, *args, **kwargs)
