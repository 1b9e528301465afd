"""What passes between the layers of a model from transformers.

Where nothing else sees a layer's result, the layer leaves its last `post` to the next one's `pre`.
"""

import inspect
from functools import cache
from typing import Any, NamedTuple

from torch import Tensor

from hyperfuse import mhc
from hyperfuse._torch import private
from hyperfuse.integrations._patched_class import forward_of

# The keyword by which a model names the layers that do so.
DEFERRING = "hyperfuse_deferring"


class Streams(NamedTuple):
    """`x`, or with `h` the result of `post`, which has yet to run."""

    x: Tensor
    h: Tensor | None = None
    post: Any = None
    comb: Tensor | None = None

    def finished(self) -> Tensor:
        return self.x if self.h is None else mhc.post(self.h, self.x, self.post, self.comb)


@private.assume_constant_result
def parameters_of(kind: Any) -> tuple[str, ...]:
    """Returns the parameters of a layer's `forward` that follow the streams."""
    return _parameters_of(kind)


@cache
def _parameters_of(kind: Any) -> tuple[str, ...]:
    parameters = list(inspect.signature(kind.forward).parameters.values())[2:]
    return tuple(each.name for each in parameters if each.kind is each.POSITIONAL_OR_KEYWORD)


def sublayer_keywords(layer: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> dict[str, Any]:
    """Names the arguments of a layer's call that follow the streams."""
    names = parameters_of(type(layer))
    if args:
        inspect.signature(type(layer).forward).bind(layer, None, *args, **kwargs)
        kwargs |= dict(zip(names, args, strict=False))
    if "cache" in names and "past_key_values" in kwargs:  # The host takes its former name too.
        kwargs.setdefault("cache", kwargs.pop("past_key_values"))
    return {"attention_mask": None, "position_embeddings": None, "position_ids": None, **kwargs}


def layers_of(model: Any) -> list[Any]:
    return list(model.layers)[: model.config.num_hidden_layers]


def _why_streams_are_seen(layer: Any) -> str:
    # The hooks that record transformers' outputs stay installed, but are idle unless asked.
    hooks = (hook.__module__ for hook in private.forward_hooks(layer) if inspect.isfunction(hook))
    idle = sum(module == "transformers.utils.output_capturing" for module in hooks)
    if forward_of(layer) is None or "forward" in vars(layer):
        return "a layer has another forward, as under offloading"
    if private.is_hooked(layer, idle):
        return "a layer has hooks, as under sharding"
    return "a layer is checkpointed" if layer.gradient_checkpointing and layer.training else ""


def why_not_deferred(model: Any, kwargs: dict[str, Any]) -> list[str]:
    """Returns, for each layer but the last, why it runs its last `post` itself, or else ""."""
    recorded = kwargs.get("output_hidden_states", model.config.output_hidden_states)
    layers = layers_of(model)
    if recorded is not None and recorded is not False:
        return ["hidden states are recorded"] * (len(layers) - 1)
    # They share their code only if they all do the same.
    if any(private.is_compiled(layer) for layer in layers):
        return ["layers are compiled one by one"] * (len(layers) - 1)
    seen = [_why_streams_are_seen(layer) for layer in layers]
    return [seen[i] or seen[i + 1] or _why_apart(layers, i) for i in range(len(layers) - 1)]


def _why_apart(layers: list[Any], index: int) -> str:
    if sum(layer is layers[index] for layer in layers) > 1:
        return "a layer is used twice"
    pair = layers[index].ffn_hc, layers[index + 1].attn_hc
    first, second = (getattr(getattr(each, "fn", None), "device", None) for each in pair)
    return "" if first == second else "the layers are on different devices"


def run_layers(model: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    """Runs the model's own loop, which hands each layer's result straight to the next."""
    reasons = zip(layers_of(model), why_not_deferred(model, kwargs), strict=False)
    if deferring := tuple(layer for layer, reason in reasons if not reason):
        kwargs[DEFERRING] = deferring
    return model.host_class.forward(model, *args, **kwargs)
