"""How the fused operators stand in for an HSTU layer's submodules, and when they may."""

from sys import intern
from typing import Any

import torch
from torch import Tensor, nn
from torch.fx import Proxy

from hyperfuse import hstu
from hyperfuse._arguments import checked
from hyperfuse._dynamo import assume_constant_result
from hyperfuse._hooks import is_plain
from hyperfuse._hstu_layer import draw_seed
from hyperfuse.nn._checks import as_constants

_WIDEST_NORM = 4096  # That the operators take.
_TENSORS = (Tensor, nn.Parameter)
# The options of attention that the whole layer's operator takes, in the types that need no
# converting. `hstu.attention` deals with any other.
_OPTION_TYPES: dict[str, tuple[type, ...]] = {
    "seq_offsets": _TENSORS,
    **dict.fromkeys(
        ("timestamps", "query_timestamps", "num_targets", "seq_lengths", "bias", "mask"),
        (*_TENSORS, type(None)),
    ),
    **dict.fromkeys(("num_contexts", "key_ranges"), (*_TENSORS, type(None))),
    **dict.fromkeys(("page_table", "cached_lengths"), _TENSORS),
    **dict.fromkeys(
        ("max_seq_len", "max_attn_len", "min_full_attn_seq_len", "contextual_seq_len"), (int,)
    ),
    **dict.fromkeys(("alpha", "scale", "bucket_divisor"), (float, int)),
    "target_group_size": (int,),
    "causal": (bool,),
}
# Each one's submodule, or "" for the layer itself, and its name there.
_WEIGHTS = {
    intern(f"{owner}_{kind}"): (owner, kind)
    for owner in ("input_norm", "uvqk", "output_norm", "output")
    for kind in ("weight", "bias")
} | {name: ("", name) for name in ("time_weights", "position_weights")}
_MATRICES = ("uvqk_weight", "uvqk_bias", "output_weight", "output_bias")


# torch 2.10 and 2.11 trace that call as True in `torch.compile` too, so have it run instead.
@assume_constant_result
def _is_exporting() -> bool:
    return torch.compiler.is_exporting()


def is_fused_layer_norm(norm: nn.Module, width: int) -> bool:
    return width <= _WIDEST_NORM and is_plain(norm, nn.LayerNorm)


def is_fused_output_norm(norm: nn.Module, heads: int, v_dim: int) -> bool:
    if isinstance(norm, nn.GroupNorm):
        return is_plain(norm, nn.GroupNorm) and norm.num_groups == heads
    return is_fused_layer_norm(norm, heads * v_dim)


def dropout_rate(dropout: nn.Dropout) -> float:
    return dropout.p if dropout.training else 0.0


def gate_settings(norm: Any, concat: bool, dropout: float) -> dict[str, Any]:
    group_norm = isinstance(norm, nn.GroupNorm)
    return as_constants(
        {"eps": norm.eps, "group_norm": group_norm, "concat": concat, "dropout": dropout}
    )


def autocast_dtype(x: Tensor) -> torch.dtype | None:
    """If autocast is on, and the norm's operator can give that type from this residual."""
    kind = "cuda" if x.is_cuda else "cpu"
    if x.is_meta or not torch.is_autocast_enabled(kind):
        return None
    dtype = torch.get_autocast_dtype(kind)
    return dtype if x.dtype in (dtype, torch.float32) else None


def whole_layer_arguments(
    layer: Any, x: Tensor, update: Tensor | None, options: dict[str, Any]
) -> dict[str, Any] | None:
    """For the operator `hstu_layer`, unless the call or a submodule needs more than that does.

    This runs in every eager call, so it avoids `nn.Module`'s slow attributes.
    """
    modules = layer._modules
    first, last, dropout = modules["input_norm"], modules["output_norm"], modules["dropout"]
    if not (
        type(x) in _TENSORS
        and is_fused_layer_norm(first, layer.dim)
        and is_plain(modules["uvqk"], nn.Linear)
        and is_fused_output_norm(last, layer.heads, layer.v_dim)
        and is_plain(dropout, nn.Dropout)
        and is_plain(modules["output"], nn.Linear)
        and not _is_exporting()  # Stored programs get the public operators only.
    ):
        return None
    for name, value in options.items():
        if type(value) not in _OPTION_TYPES.get(name, ()) or (
            type(value) in _TENSORS and (value.is_meta or (value.requires_grad and name != "bias"))
        ):
            return None

    tensors: dict[str, Any] = {"x": x, "update": update}
    for name, (owner, kind) in _WEIGHTS.items():
        module = modules[owner] if owner else layer
        own = module._parameters
        # FSDP's flat parameter leaves plain attributes.
        tensors[name] = own[kind] if kind in own else getattr(module, kind)
    for tensor in tensors.values():
        if tensor is not None and (type(tensor) not in _TENSORS or tensor.is_meta):
            return None

    dtype = x.dtype
    if torch._C._is_any_autocast_enabled():
        if (cast := autocast_dtype(x)) is None:
            return None
        dtype = cast
        tensors |= {
            name: tensors[name].to(dtype) for name in _MATRICES if tensors[name] is not None
        }
    if tensors["uvqk_weight"].dtype != dtype or (update is not None and update.dtype != dtype):
        return None
    gate = gate_settings(last, layer.concat_output, dropout_rate(dropout))
    return {
        **tensors,
        **options,
        **gate,
        **as_constants({"input_norm_eps": first.eps}),
        "seed": draw_seed(gate["dropout"], x),
        "heads": layer.heads,
        "kv_heads": layer.kv_heads,
        "qk_dim": layer.qk_dim,
        "v_dim": layer.v_dim,
        "silu_on_u_only": layer.silu_on_u_only,
        "recompute": layer.recompute or not torch.is_grad_enabled(),
    }


def can_checkpoint(x: Tensor) -> bool:
    if isinstance(x, Proxy) or not torch.is_grad_enabled() or _is_exporting():
        return False
    return torch.compiler.is_compiling() or not torch._C._are_functorch_transforms_active()


@checked
def input_norm(
    x: Tensor,
    update: Tensor | None,
    weight: Tensor | None,
    bias: Tensor | None,
    eps: float,
    may_cast: bool,
) -> tuple[Tensor, Tensor]:
    """The norm of `x + update`, and that sum. With `may_cast` the norm has autocast's type."""
    dtype = (autocast_dtype(x) if may_cast else None) or x.dtype
    if update is not None and update.dtype == dtype:
        return hstu.add_layer_norm(x, update, weight, bias, eps=eps)
    if update is not None:
        return input_norm(x + update, None, weight, bias, eps, may_cast)
    return hstu.layer_norm(x, weight, bias, eps=eps, dtype=dtype), x


@checked
def gated_norm(
    attended: Tensor,
    u: Tensor,
    weight: Tensor | None,
    bias: Tensor | None,
    settings: dict[str, Any],
) -> Tensor:
    """Under autocast, a replaced projection or attention may return a wider type than the other."""
    dtype = torch.promote_types(attended.dtype, u.dtype)
    return hstu.gated_norm(attended.to(dtype), u.to(dtype), weight, bias, **settings)
