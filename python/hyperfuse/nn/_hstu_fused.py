"""How the fused operators stand in for an HSTU layer's submodules, and when they may."""

from sys import intern
from typing import Any

import torch
from torch import Tensor, nn
from torch.fx import Proxy

from hyperfuse import hstu
from hyperfuse._arguments import checked
from hyperfuse._hooks import is_plain
from hyperfuse._hstu_layer import draw_seed
from hyperfuse._ops import hstu_layer as _ops
from hyperfuse.nn._checks import as_constants, is_exporting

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
        and not is_exporting()  # Stored programs get the public operators only.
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
    if layer._casts_weights or torch._C._is_any_autocast_enabled():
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
    if isinstance(x, Proxy) or not torch.is_grad_enabled() or is_exporting():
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
    seq_offsets: Tensor | None = None,
    seq_lengths: Tensor | None = None,
    num_targets: Tensor | None = None,
) -> tuple[Tensor, Tensor]:
    """The norm of `x + update`, and that sum. With `may_cast` the norm has autocast's type."""
    dtype = (autocast_dtype(x) if may_cast else None) or x.dtype
    if update is not None and update.dtype != dtype:
        x, update = x + update, None
        dtype = (autocast_dtype(x) if may_cast else None) or x.dtype
    results = _ops.layer_norm.call(
        x=x,
        update=update,
        weight=weight,
        bias=bias,
        eps=eps,
        dtype=_ops.dtype_number(dtype) if update is None else None,
        seq_offsets=seq_offsets,
        seq_lengths=seq_lengths,
        num_targets=num_targets,
    )
    return results["y"], x if update is None else results["x_new"]


@checked
def with_finite_spare_rows(
    x: Tensor, seq_offsets: Tensor, seq_lengths: Tensor | None, num_targets: Tensor | None
) -> Tensor:
    """For a norm that is not ours: zeros for a row of padding or a target that is not finite."""
    counts = [each for each in (seq_lengths, num_targets) if each is not None]
    if seq_offsets.dim() != 1 or any(each.shape != seq_offsets[1:].shape for each in counts):
        return x  # Attention names the argument.
    ends = seq_offsets[1:] if seq_lengths is None else seq_offsets[:-1] + seq_lengths
    ends = torch.cat(
        [ends.new_zeros(1), ends if num_targets is None else ends - num_targets, ends.new_zeros(1)]
    )
    rows = torch.arange(x.shape[0], device=x.device)
    is_spare = rows >= ends[torch.searchsorted(seq_offsets.contiguous(), rows, right=True)]
    return x.masked_fill((is_spare & ~x.isfinite().all(1))[:, None], 0)


@checked
def linear_as(x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    return nn.functional.linear(x, weight.to(x.dtype), None if bias is None else bias.to(x.dtype))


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
