"""Adds mHC to a trained decoder with plain pre-norm residuals, and loads such a model again."""

import copy
import os
from importlib import import_module
from typing import Any, TypeVar

import torch
from torch import nn

from hyperfuse._torch.checked import checked
from hyperfuse._torch.library import MAX_STREAMS
from hyperfuse.integrations._patched_class import forward_of, own_class, set_forward
from hyperfuse.integrations.transformers import _added_forwards as forwards
from hyperfuse.integrations.transformers._config import MODEL_TYPE, config_class
from hyperfuse.integrations.transformers._layer_loop import parameters_of
from hyperfuse.integrations.transformers._patch import has_own_forward, require_transformers
from hyperfuse.integrations.transformers._structure import Sublayer, empty_like
from hyperfuse.nn import HyperConnection, HyperHead
from hyperfuse.nn._checks import check_count
from hyperfuse.nn._mhc.stack import checked_stream_dtype

_Model = TypeVar("_Model", bound=nn.Module)
_DECODER_PARTS = {"embed_tokens", "layers", "norm", "rotary_emb"}
_NORMS = {"attn_hc": "input_layernorm", "ffn_hc": "post_attention_layernorm"}  # By connection.
_LAYER_PARTS = {"self_attn", "mlp", *_NORMS.values()}
_ADDED = (*_NORMS, "hc_head")
# The usual 1e-6 shrinks the streams by that much at each step, which adds up to more than rounding.
_EPS = 1e-9


def add_hyper_connections(
    model: _Model, streams: int = 4, *, stream_dtype: torch.dtype | None = None
) -> _Model:
    """Gives a model mHC in place of its residuals, and returns it.

    Each layer gains the connections `attn_hc` and `ffn_hc`, and the last norm gains `hc_head`. They
    start so that the model computes what it did.

    Args:
        model: A Llama, Qwen or Mistral, or another decoder whose layers have two plain pre-norm
            residuals. It is changed in place.
        streams: The number of residual streams.
        stream_dtype: Their type, by default the model's. For fp32 weights under autocast, bfloat16
            halves their memory and time.
    """
    _check_settings(streams, stream_dtype)
    require_transformers()
    decoder = _checked_decoder(model)
    _attach(model, decoder, streams, stream_dtype)
    # Another model may share the old one.
    old, config = decoder.config, copy.copy(decoder.config)
    kind: Any = type(old)
    config.__class__ = config_class(kind)
    config.hyper_connections = {
        "model_type": old.model_type,
        "streams": streams,
        "stream_dtype": stream_dtype and str(stream_dtype).removeprefix("torch."),
    }
    for module in model.modules():
        if vars(module).get("config") is old:
            module.config = config
    # PEFT would record the checkpoint without mHC as the one that its adapters belong on.
    vars(model)["name_or_path"] = ""
    return model


def from_pretrained(path: str | os.PathLike[str], **options: Any) -> Any:
    """Loads what `save_pretrained` wrote after `add_hyper_connections`.

    Args:
        path: A folder, or a name on the hub.
        **options: Those of transformers' own `from_pretrained`.
    """
    require_transformers()
    host = import_module("transformers")
    of_hub = ("cache_dir", "force_download", "local_files_only", "revision", "subfolder", "token")
    saved, _ = host.PreTrainedConfig.get_config_dict(
        path, **{name: options[name] for name in of_hub if name in options}
    )
    if saved.get("model_type") != MODEL_TYPE:
        raise ValueError(
            f"path: expected a model that was saved after add_hyper_connections, got {path}, "
            f"of type {saved.get('model_type')}"
        )
    kind, settings = getattr(host, saved["architectures"][0]), saved["hyper_connections"]
    stream_dtype = settings["stream_dtype"] and getattr(torch, settings["stream_dtype"])

    def construct(model: Any, config: Any, *args: Any, **kwargs: Any) -> None:
        kind.__init__(model, config, *args, **kwargs)
        _attach(model, _checked_decoder(model), settings["streams"], stream_dtype)

    members = {"__init__": construct, "__module__": kind.__module__}
    with_mhc: Any = type(kind.__name__, (kind,), members)
    with_mhc.config_class = config_class(kind.config_class)
    model, found = with_mhc.from_pretrained(path, **options | {"output_loading_info": True})
    if missing := sorted(key for key in found["missing_keys"] if {*key.split(".")} & {*_ADDED}):
        raise ValueError(
            f"path: expected all of mHC's weights, got {path}, which lacks {missing[0]}"
        )
    model.__class__ = kind
    if forward_of(model.base_model) is None:  # It is the decoder itself.
        set_forward(model, forwards.run_model)
    model.name_or_path = ""
    return (model, found) if options.get("output_loading_info") else model


@checked
def _check_settings(streams: int, stream_dtype: torch.dtype | None) -> None:
    check_count("streams", streams, most=MAX_STREAMS)
    checked_stream_dtype(stream_dtype)


def _checked_decoder(model: Any) -> Any:
    decoder = getattr(model, "base_model", None)
    expected = "model: expected a decoder from transformers with plain pre-norm residuals"
    if hasattr(model, "peft_config"):
        raise ValueError(f"{expected}, got one with adapters. Add mHC first")
    if isinstance(decoder, nn.Module) and any(
        "attn_hc" in each._modules for each in decoder.modules()
    ):
        raise ValueError(f"{expected}, got one that has mHC")
    if not isinstance(decoder, nn.Module) or decoder._modules.keys() != _DECODER_PARTS:
        raise ValueError(f"{expected}, such as Llama's, got {type(model).__name__}")
    parts: Any = decoder._modules
    for module in (decoder, parts["norm"], *parts["layers"]):
        is_layer = module not in (decoder, decoder.norm)
        if not has_own_forward(module) or (is_layer and not _adds_plain_residuals(module)):
            raise ValueError(f"{expected}, got a {own_class(module).__name__} that does otherwise")
    return decoder


@torch.no_grad()
def _adds_plain_residuals(layer: nn.Module) -> bool:
    """Runs its `forward` on stand-ins, which must also get the keywords that we would pass."""
    if layer._modules.keys() != _LAYER_PARTS:
        return False
    if not all(hasattr(getattr(layer, name), "weight") for name in _NORMS.values()):
        return False
    stand_in = empty_like(layer)
    stand_in.self_attn, stand_in.mlp = Sublayer(2), Sublayer(1)
    stand_in.input_layernorm, stand_in.post_attention_layernorm = nn.Softsign(), nn.Sigmoid()
    keywords = {name: name for name in (*parameters_of(type(stand_in)), "further")}
    x = torch.linspace(-2, 2, 8, device="cpu", dtype=torch.float32).view(1, 2, 4)
    try:
        found = stand_in.forward(x.clone(), **keywords)
    except (AttributeError, TypeError, ValueError):  # It expects more of a sublayer or a keyword.
        return False
    given = stand_in.self_attn.keywords, stand_in.mlp.keywords
    x = x + stand_in.self_attn(stand_in.input_layernorm(x))[0]
    x = x + stand_in.mlp(stand_in.post_attention_layernorm(x))
    return given == (keywords, {}) and torch.is_tensor(found) and torch.allclose(found, x)


@torch.no_grad()
def _is_rms_norm(norm: Any) -> bool:
    """Gemma's adds 1 to its weight."""
    is_known = own_class(norm).__module__.startswith("transformers.") and hasattr(
        norm, "variance_epsilon"
    )
    if not is_known or norm._modules or norm._parameters.keys() != {"weight"}:
        return False
    stand_in = empty_like(norm)
    x = stand_in.weight = torch.linspace(1, 2, 4, device="cpu", dtype=torch.float32)
    stand_in.variance_epsilon = 0.5
    return torch.allclose(stand_in.forward(x), nn.functional.rms_norm(x, [4], x, 0.5))


def _device_of(module: Any) -> torch.device:
    """An offloaded module's weights are on the meta device until Accelerate's hook runs it."""
    hook = getattr(module, "_hf_hook", None)
    device = getattr(hook, "execution_device", None)
    return torch.device(next(module.parameters()).device if device is None else device)


def _attach(model: Any, decoder: Any, streams: int, stream_dtype: torch.dtype | None) -> None:
    def new(kind: Any, norm: Any) -> Any:
        return kind(
            decoder.config.hidden_size,
            streams,
            init="identity",
            eps=_EPS,
            out_norm_eps=getattr(norm, "variance_epsilon", 0.0),
            device=_device_of(norm),
            dtype=norm.weight.dtype,
        ).train(norm.training)

    for layer in decoder.layers:
        norms = [getattr(layer, name) for name in _NORMS.values()]
        for name, norm in zip(_NORMS, norms, strict=True):
            layer.add_module(name, new(HyperConnection, norm))
        layer.rms_norm_class = type(norms[0]) if all(map(_is_rms_norm, norms)) else None
        layer.stream_dtype = stream_dtype
        set_forward(layer, forwards.run_layer)
    norm = decoder.norm
    norm.is_rms_norm = _is_rms_norm(norm)
    norm.hc_head = new(HyperHead, norm)
    set_forward(norm, forwards.run_norm)
    set_forward(decoder, forwards.run_model)
    model._keep_in_fp32_modules_strict = {*(model._keep_in_fp32_modules_strict or ()), *_ADDED}
