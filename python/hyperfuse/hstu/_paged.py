"""Attention over keys and values that lie in pages."""

from typing import Any

import torch
from torch import Tensor

from hyperfuse._torch.autocast import autocast
from hyperfuse._torch.autograd import refuse_backward
from hyperfuse._torch.checked import checked
from hyperfuse._torch.operator import Operator, detached
from hyperfuse._torch.private import is_any_autocast_enabled
from hyperfuse.hstu._attention import (
    NO_RELATIVE_BIAS,
    RelativeBias,
    attention_flops,
    attention_shapes,
)


@checked
def paged_attention(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    q_offsets: Tensor,
    k_pages: Tensor,
    v_pages: Tensor,
    page_table: Tensor,
    cached_lengths: Tensor,
    max_seq_len: int,
    *,
    append: bool = True,
    timestamp_pages: Tensor | None = None,
    k_scale: Tensor | None = None,
    v_scale: Tensor | None = None,
    alpha: float = 1.0,
    scale: float | Tensor | None = None,
    causal: bool = True,
    num_targets: Tensor | None = None,
    max_attn_len: int = 0,
    min_full_attn_seq_len: int = 0,
    contextual_seq_len: int = 0,
    relative_bias: RelativeBias | None = None,
    num_contexts: Tensor | None = None,
    target_group_size: int = 1,
    key_ranges: Tensor | None = None,
    target_aware: bool = True,
    saturate: bool = True,
) -> Tensor:
    """Returns the new rows of `hstu.attention`, given the earlier items in pages.

    Sequence `b` is its `cached_lengths[b]` cached items, and then its new rows. The result has no
    gradient.

    Args:
        q, k, v: The new rows, shaped as in `hstu.attention`.
        q_offsets: `[B + 1]`, where each sequence's new rows start.
        k_pages, v_pages: `[pages, page_size, Hk, Dqk or Dv]`, of `k`'s type or `float8_e4m3fn`.
            `page_size` is 16, 32, 64, 128 or 256.
        page_table: `[B, any]`. Item `i` is row `i % page_size` of page
            `page_table[b, i // page_size]`.
        cached_lengths: `[B]`, the items that each sequence has in its pages. It does not change.
        append: Writes the new rows, except the targets, after the cached ones.
        timestamp_pages: int64 `[pages, page_size]`, the cached items' times, for a time bias.
            `relative_bias.timestamps` has those of the new rows.
        k_scale, v_scale: fp32 `[Hk]`. A value in FP8 pages stands for itself times this. The call
            uses its new rows unrounded.
        target_aware: If False, `num_targets` decides only what is appended.
        saturate: Appending clamps a value that is too large for FP8. If False, that is an error.
        max_seq_len, alpha, scale, causal, num_targets, max_attn_len: As in `hstu.attention`.
        min_full_attn_seq_len, contextual_seq_len, relative_bias: As in `hstu.attention`.
        num_contexts, target_group_size, key_ranges: As in `hstu.attention`.
    """
    relative = NO_RELATIVE_BIAS if relative_bias is None else relative_bias
    if is_any_autocast_enabled():
        q, k, v = autocast(q), autocast(k), autocast(v)
    arguments = {
        "q": q,
        "k": k,
        "v": v,
        "q_offsets": q_offsets,
        "k_pages": k_pages,
        "v_pages": v_pages,
        "page_table": page_table,
        "cached_lengths": cached_lengths,
        "timestamp_pages": timestamp_pages,
        "k_scale": k_scale,
        "v_scale": v_scale,
        "scale_tensor" if isinstance(scale, Tensor) else "scale": scale,
        "num_targets": num_targets,
        "num_contexts": num_contexts,
        "key_ranges": key_ranges,
        "time_weights": relative.time_weights,
        "timestamps": relative.timestamps,
        "query_timestamps": relative.query_timestamps,
        "position_weights": relative.position_weights,
    }
    if q.is_nested or k.is_nested or v.is_nested:
        name = "q" if q.is_nested else "k" if k.is_nested else "v"
        raise ValueError(f"{name}: expected packed rows, got a nested tensor; pass its values()")
    return (paged_append_op if append else paged_op).call(
        **(detached(arguments) if torch.is_grad_enabled() else arguments),
        max_seq_len=max_seq_len,
        append=append,
        target_aware=target_aware,
        saturate=saturate,
        alpha=alpha,
        causal=causal,
        max_attn_len=max_attn_len,
        min_full_attn_seq_len=min_full_attn_seq_len,
        contextual_seq_len=contextual_seq_len,
        target_group_size=target_group_size,
        bucket_divisor=relative.bucket_divisor,
    )["out"]


def _flops(
    k_pages: Tensor, page_offsets: Tensor | None, last_page_lengths: Tensor, **arguments: Any
) -> int:
    offsets, targets, lengths = arguments["q_offsets"], arguments["num_targets"], None
    if page_offsets is not None:
        in_pages = (page_offsets.diff() - 1) * k_pages.shape[1] + last_page_lengths
        lengths = in_pages.clamp(min=0) + (0 if targets is None else targets)
    return attention_flops(seq_offsets=offsets, seq_lengths=lengths, **arguments)


paged_op, paged_append_op = (
    refuse_backward(Operator(name).register(attention_shapes, _flops), "hstu.paged_attention")
    for name in ("hstu_paged_attention", "hstu_paged_attention_append")
)
