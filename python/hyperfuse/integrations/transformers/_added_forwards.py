"""The `forward`s of a decoder and its parts, after `add_hyper_connections`."""

from typing import Any

from torch import Tensor, nn

from hyperfuse._torch import private
from hyperfuse.integrations.transformers._layer_loop import (
    DEFERRING,
    Streams,
    run_layers,
    sublayer_keywords,
)
from hyperfuse.nn._mhc.stack import sublayer_input


def why_not_norm(layer: Any, norm: nn.Module) -> str:
    """Returns why one of the layer's norms runs on its own, or else ""."""
    if type(norm) is not layer.rms_norm_class:
        return "the norm is wrapped, or not a plain RMS norm"
    return "the norm has hooks, or is offloaded" if private.is_intercepted(norm) else ""


def _connect(layer: Any, connection: Any, norm: Any, streams: Streams) -> tuple[Tensor, Streams]:
    """Returns a sublayer's input, and the streams with their new coefficients."""
    is_apart = why_not_norm(layer, norm)
    *x_new, y, post, comb = connection(*streams, out_norm_weight=None if is_apart else norm.weight)
    y = sublayer_input(y, norm.weight.dtype)
    return norm(y) if is_apart else y, Streams(x_new[0] if x_new else streams.x, None, post, comb)


def run_layer(layer: Any, hidden_states: Any, *args: Any, **kwargs: Any) -> Any:
    """The first layer copies the embeddings `[B, S, d]` into the streams."""
    defers = any(layer is each for each in kwargs.pop(DEFERRING, ()))
    kwargs = sublayer_keywords(layer, args, kwargs)
    streams = hidden_states if isinstance(hidden_states, Streams) else Streams(hidden_states)
    if streams.x.dim() == 3:
        x = streams.x.to(layer.stream_dtype or streams.x.dtype)
        streams = Streams(x.unsqueeze(-2).repeat(1, 1, layer.attn_hc.streams, 1))
    y, streams = _connect(layer, layer.attn_hc, layer.input_layernorm, streams)
    h = layer.self_attn(hidden_states=y, **kwargs)[0]
    streams = Streams(streams.x, h.to(streams.x.dtype), streams.post, streams.comb)
    y, streams = _connect(layer, layer.ffn_hc, layer.post_attention_layernorm, streams)
    streams = Streams(streams.x, layer.mlp(y).to(streams.x.dtype), streams.post, streams.comb)
    return streams if defers else streams.finished()


def run_norm(norm: Any, hidden_states: Tensor) -> Any:
    """The decoder's last norm holds the head, since the host's loop calls nothing else."""
    if hidden_states.dim() == 4:
        is_fused = norm.is_rms_norm
        y = norm.hc_head(hidden_states, norm.weight if is_fused else None)
        hidden_states = y.to(norm.weight.dtype)
        if is_fused:
            return hidden_states
    return norm.host_class.forward(norm, hidden_states)


def run_model(model: Any, *args: Any, **kwargs: Any) -> Any:
    return run_layers(model, args, kwargs)
