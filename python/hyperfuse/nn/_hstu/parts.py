"""An HSTU layer by parts. It calls each submodule for which no fused operator can stand in.

`torch.fx` records each `@checked` function as one node.
"""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn
from torch.fx import Proxy
from torch.nn.functional import silu
from torch.utils.checkpoint import checkpoint

from hyperfuse import hstu
from hyperfuse._torch.autocast import autocast_dtype
from hyperfuse._torch.checked import checked
from hyperfuse._torch.library import MAX_NORM_WIDTH
from hyperfuse._torch.private import are_transforms_active, is_plain
from hyperfuse.hstu._layer import AttentionSettings, Batch, Pages
from hyperfuse.hstu._norm import (
    CONCATS,
    GATES,
    concat_number,
    draw_seed,
    dtype_number,
    gated_norm_op,
    layer_norm_op,
    number_of,
)
from hyperfuse.hstu._targets import Targets, of_targets, queries_first, take_rows, targets_batch
from hyperfuse.nn._cache.layer_pages import LayerPages, page_arguments
from hyperfuse.nn._checks import as_constants, is_exporting, refuse_while_traced
from hyperfuse.nn._hstu.inputs import Inputs, checked_offsets

_GATES: list[Callable[[Tensor], Tensor]] = [silu, torch.sigmoid, torch.clone]


def step(
    layer: Any, x: Tensor, update: Tensor | None, inputs: Inputs, settings: AttentionSettings
) -> tuple[Tensor, Tensor]:
    """Returns what `hstu._layer.layer` does."""

    def run(x: Tensor, update: Tensor | None = None) -> tuple[Tensor, Tensor]:
        x, u, *qkv = project(layer, x, update, inputs.batch)
        return x, output(layer, attend(layer, qkv, inputs, settings), u)

    if not checkpoints(layer, x):
        return run(x, update)
    x = x if update is None else x + update
    return x, checkpoint(lambda x: run(x)[1], x, use_reentrant=False)


def step_on_targets(
    layer: Any,
    x: Tensor,
    update: Tensor | None,
    inputs: Inputs,
    settings: AttentionSettings,
    targets: Targets,
) -> Tensor:
    """Returns what `hstu._targets.target_layer` does."""
    rows = targets.rows
    settings = settings._replace(scale=of_targets("scale", settings.scale, x, rows))
    further = inputs.further | {"q_offsets": targets.q_offsets}
    of_queries = inputs._replace(batch=targets_batch(inputs.batch, x, rows), further=further)

    def run(x: Tensor, update: Tensor | None) -> Tensor:
        x, u, *qkv = project_for_targets(layer, x, update, inputs.batch, rows)
        return take_rows(x, rows) + output(layer, attend(layer, qkv, of_queries, settings), u, rows)

    result: Tensor = (
        checkpoint(run, x, update, use_reentrant=False) if checkpoints(layer, x) else run(x, update)
    )
    return result


def attend_paged(
    layer: Any, qkv: list[Tensor], inputs: Inputs, settings: AttentionSettings, cache: LayerPages
) -> Tensor:
    q, k, v = qkv
    pages = zip(Pages._fields, (*page_arguments(k, cache), *inputs.paging), strict=True)
    options: dict[str, Any] = _attention_options(layer, inputs, settings) | dict(pages)
    options |= {"target_aware": layer.target_aware, "saturate": False}
    offsets: Any = inputs.batch.seq_offsets
    return hstu.paged_attention(q, k, v, checked_offsets(offsets), **options)


def project(layer: Any, x: Tensor, update: Tensor | None, batch: Batch) -> tuple[Tensor, ...]:
    """Returns `x + update`, `u` before its SiLU, and `q, k, v` by heads."""
    normed, x = _normalise(layer, x, update, batch)
    widths = layer._vqk_widths()
    u, vqk = _linear(layer, layer._modules["uvqk"], normed).split_with_sizes(
        [layer.heads * layer.v_dim, sum(widths)], 1
    )
    v, q, k = _activate(layer, vqk).split_with_sizes(widths, 1)
    return x, u, *_by_heads(layer, q, k, v)


def project_for_targets(
    layer: Any, x: Tensor, update: Tensor | None, batch: Batch, rows: Tensor
) -> tuple[Tensor, ...]:
    """Like `project`, but `u` and `q` have only these rows."""
    uvqk = layer._modules["uvqk"]
    is_subclass = hasattr(uvqk._parameters.get("weight"), "__tensor_flatten__")
    if is_subclass or not is_plain(uvqk, nn.Linear):  # Its product cannot be cut.
        x, u, q, k, v = project(layer, x, update, batch)
        return x, take_rows(u, rows), take_rows(q, rows), k, v
    normed, x = _normalise(layer, x, update, batch)
    v_width, q_width, k_width = layer._vqk_widths()
    u_width, sizes = (
        layer.heads * layer.v_dim,
        (layer.heads, layer.kv_heads, layer.qk_dim, layer.v_dim),
    )
    weights = [
        each if each is None else queries_first(each, *sizes) for each in (uvqk.weight, uvqk.bias)
    ]

    def product(rows: Tensor, columns: slice) -> Tensor:
        linear: Any = linear_as if layer._casts_weights else nn.functional.linear
        result: Tensor = linear(
            rows, *(each if each is None else each[columns] for each in weights)
        )
        return result

    uq = product(take_rows(normed, rows), slice(u_width + q_width))
    u, q = uq.split_with_sizes([u_width, q_width], 1)
    vk = _activate(layer, product(normed, slice(u_width + q_width, None)))
    v, k = vk.split_with_sizes([v_width, k_width], 1)
    return x, u, *_by_heads(layer, _activate(layer, q), k, v)


def _normalise(layer: Any, x: Tensor, update: Tensor | None, batch: Batch) -> tuple[Tensor, Tensor]:
    norm = layer._modules["input_norm"]
    rows: tuple[Any, Any, Any] = batch.seq_offsets, batch.seq_lengths, batch.num_targets
    if not is_fused_layer_norm(norm, layer.dim):
        x = x if update is None else x + update
        return norm(with_finite_spare_rows(x, *rows)), x
    eps, may_cast = (
        as_constants({"eps": norm.eps})["eps"],
        is_plain(layer._modules["uvqk"], nn.Linear),
    )
    bias, rms = getattr(norm, "bias", None), isinstance(norm, nn.RMSNorm)
    return input_norm(x, update, norm.weight, bias, eps, may_cast, *rows, rms=rms)


def _activate(layer: Any, columns: Tensor) -> Tensor:
    return columns if layer.silu_on_u_only else hstu.silu(columns)


def _by_heads(layer: Any, q: Tensor, k: Tensor, v: Tensor) -> tuple[Tensor, ...]:
    k, v = (torch.unflatten(each, 1, (layer.kv_heads, -1)) for each in (k, v))
    return torch.unflatten(q, 1, (layer.heads, -1)), k, v


def attend(layer: Any, qkv: list[Tensor], inputs: Inputs, settings: AttentionSettings) -> Tensor:
    options = _attention_options(layer, inputs, settings)
    if not layer.target_aware:
        options.pop("num_targets", None)
    attended: Tensor = layer.attention(*qkv, inputs.batch.seq_offsets, **options)
    return attended


def _attention_options(layer: Any, inputs: Inputs, settings: AttentionSettings) -> dict[str, Any]:
    """Returns the keywords of `hstu.attention`. It leaves out what the batch does not have."""
    options: dict[str, Any] = dict(zip(AttentionSettings._fields, settings, strict=True))
    _, times, query_times, *rest = inputs.batch
    relative = layer.time_weights, times, query_times, layer.position_weights
    options["relative_bias"] = hstu.RelativeBias(*relative, options.pop("bucket_divisor"))
    for name, value in zip(Batch._fields[3:], rest, strict=True):
        is_default = name == "target_group_size" and type(value) is int and value == 1
        if value is not None and not is_default:
            options[name] = value
    return options | inputs.further


def output(layer: Any, attended: Tensor, u: Tensor, rows: Tensor | None = None) -> Tensor:
    """`rows` are these rows' numbers in the whole batch, if they are only some."""
    concat, gate = (
        concat_number("concat_output", layer.concat_output),
        number_of("gate", layer.gate, GATES),
    )
    norm, dropout = layer._modules["output_norm"], layer._modules["dropout"]
    if is_fused_output_norm(norm, layer.heads, layer.v_dim):
        # A graph from `torch.fx` must still follow `train` and `eval`.
        drops = is_plain(dropout, nn.Dropout) and not isinstance(u, Proxy)
        settings = {
            "eps": norm.eps,
            "group_norm": isinstance(norm, nn.GroupNorm),
            "rms": isinstance(norm, nn.RMSNorm),
            "concat": bool(layer.concat_output),
            "concat_parts": concat,
            "gate": gate,
            "dropout": dropout_rate(dropout) if drops else 0.0,
        }
        bias = getattr(norm, "bias", None)
        gated = gated_norm(attended, u, norm.weight, bias, as_constants(settings), rows)
    else:
        drops, u, flat = False, _GATES[gate](u), attended.flatten(1)
        normed = norm(attended if isinstance(norm, nn.GroupNorm) else flat).flatten(1)
        before = [{"u": u, "x": flat, "a": normed}[letter] for letter in CONCATS[concat]]
        gated = torch.cat([*before, u * normed], 1) if layer.concat_output else u * normed
    return _linear(layer, layer._modules["output"], gated if drops else dropout(gated))


def _linear(layer: Any, linear: nn.Linear, x: Tensor) -> Tensor:
    casts = layer._casts_weights and is_plain(linear, nn.Linear)
    return linear_as(x, linear.weight, linear.bias) if casts else linear(x)


def is_fused_layer_norm(norm: nn.Module, width: int) -> bool:
    if isinstance(norm, nn.RMSNorm):
        return width <= MAX_NORM_WIDTH and is_plain(norm, nn.RMSNorm) and norm.eps is not None
    return width <= MAX_NORM_WIDTH and is_plain(norm, nn.LayerNorm)


def is_fused_output_norm(norm: nn.Module, heads: int, v_dim: int) -> bool:
    if isinstance(norm, nn.GroupNorm):
        return is_plain(norm, nn.GroupNorm) and norm.num_groups == heads
    return is_fused_layer_norm(norm, heads * v_dim)


def dropout_rate(dropout: nn.Dropout) -> float:
    return dropout.p if dropout.training else 0.0


def product_dtype(x: Tensor) -> torch.dtype | None:
    """Returns autocast's type, if it is on and our norm can give that type from this residual."""
    dtype = None if x.is_meta else autocast_dtype(x)
    return dtype if x.dtype in (dtype, torch.float32) else None


def checkpoints(layer: Any, x: Tensor) -> bool:
    if not layer.recompute:
        return False
    if layer.training:
        refuse_while_traced("recompute", x)
    if isinstance(x, Proxy) or not torch.is_grad_enabled() or is_exporting():
        return False
    return torch.compiler.is_compiling() or not are_transforms_active()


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
    rms: bool = False,
) -> tuple[Tensor, Tensor]:
    """Returns the norm of `x + update`, and that sum. `may_cast` allows autocast's type."""
    dtype = (product_dtype(x) if may_cast else None) or x.dtype
    if update is not None and update.dtype != dtype:
        x, update = x + update, None
        dtype = (product_dtype(x) if may_cast else None) or x.dtype
    results = layer_norm_op.call(
        x=x,
        update=update,
        weight=weight,
        bias=bias,
        eps=eps,
        dtype=dtype_number(dtype) if update is None else None,
        seq_offsets=seq_offsets,
        seq_lengths=seq_lengths,
        num_targets=num_targets,
        rms=rms,
    )
    return results["y"], x if update is None else results["x_new"]


@checked
def with_finite_spare_rows(
    x: Tensor, seq_offsets: Tensor, seq_lengths: Tensor | None, num_targets: Tensor | None
) -> Tensor:
    """Zeroes each row of padding and each target that is not finite, as our own norm would."""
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
    rows: Tensor | None = None,
) -> Tensor:
    """Under autocast, a replaced projection or attention may return a wider type than the other."""
    dtype = torch.promote_types(attended.dtype, u.dtype)
    x, u, seed = attended.to(dtype), u.to(dtype), draw_seed(settings["dropout"], u)
    return gated_norm_op.call(
        x=x, u=u, weight=weight, bias=bias, seed=seed, dropout_rows=rows, **settings
    )["y"]
