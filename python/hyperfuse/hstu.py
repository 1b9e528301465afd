"""HSTU: attention with SiLU in place of softmax, over sequences packed end to end."""

from typing import NamedTuple

import torch
from torch import Tensor

from hyperfuse._arguments import checked
from hyperfuse._hstu_layer import add_layer_norm, bias_gradient, gated_norm, layer_norm, silu
from hyperfuse._nested import Jagged, refuse_given
from hyperfuse._ops import hstu as _ops

__all__ = [
    "RelativeBias",
    "add_layer_norm",
    "attention",
    "bias_gradient",
    "gated_norm",
    "layer_norm",
    "paged_attention",
    "silu",
    "time_bias",
    "time_buckets",
]


class RelativeBias(NamedTuple):
    """A learned bias by time gap and by distance, the same for every head.

    `relative(i, j) = time_weights[bucket(query_timestamps[i] - timestamps[j])]
    + position_weights[P - 1 + clamp(p(j) - p(i), 1 - P, P - 1)]`. Either term may be absent.
    `p(i) = min(i, length - num_targets)`: every target, or group of targets, stands right after
    the history.

    Attributes:
        time_weights: `[K + 1]`.
        timestamps: int32, int64 or float64 (rounded down), one for each row of `k`, in any order.
        query_timestamps: One for each row of `q`; by default the same events' timestamps.
        position_weights: `[2 P - 1]`.
        bucket_divisor: `bucket(gap) = min(trunc(log(max(|gap|, 1)) / bucket_divisor), K)`.
    """

    time_weights: Tensor | None = None
    timestamps: Tensor | None = None
    query_timestamps: Tensor | None = None
    position_weights: Tensor | None = None
    bucket_divisor: float = 0.301


_NO_RELATIVE_BIAS = RelativeBias()


@checked
def attention(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    seq_offsets: Tensor | None,
    max_seq_len: int,
    *,
    alpha: float = 1.0,
    scale: float | Tensor | None = None,
    causal: bool = True,
    num_targets: Tensor | None = None,
    max_attn_len: int = 0,
    min_full_attn_seq_len: int = 0,
    contextual_seq_len: int = 0,
    q_offsets: Tensor | None = None,
    seq_lengths: Tensor | None = None,
    bias: Tensor | None = None,
    mask: Tensor | None = None,
    relative_bias: RelativeBias | None = None,
    num_contexts: Tensor | None = None,
    target_group_size: int = 1,
    key_ranges: Tensor | None = None,
) -> Tensor:
    """Returns `out[i] = scale * sum over visible j of mask * silu(alpha q[i].k[j] + bias) v[j]`.

    `q, k` are `[total, H, Dqk]`, and `v` and the result `[total, H, Dv]`. Sequence `b` is the rows
    from `seq_offsets[b]` up to `seq_offsets[b + 1]`; rows in no sequence come out as zero.
    `k` and `v` may have fewer heads, a divisor of `H`. All three may be jagged nested tensors
    `[B, j, H, D]`; then so is the result, and `seq_offsets` may be None.

    Args:
        scale: A float, or an fp32 tensor of one value or one for each row of `q`. By default
            `1 / max_seq_len`. It must not require a gradient.
        num_targets: `[B]`. The last so many items see the history and themselves, not each other.
        max_attn_len: How far an item sees; 0 is no limit.
        min_full_attn_seq_len: The last so many items of a history, and the targets, have no limit.
        contextual_seq_len: The first so many items see the whole history.
        q_offsets: `[B + 1]`. `q` and the result hold only the last positions of each sequence.
        seq_lengths: `[B]`. Only the first so many rows of each sequence's slot are in use.
        bias: `[B or 1, H or 1, max_seq_len, max_seq_len]`, floating.
        mask: Shaped as `bias`, bool or floating. It must not require a gradient.
        relative_bias: Added to the scores like `bias`, but never held in memory.
        num_contexts: `[B]`, in place of `contextual_seq_len`.
        target_group_size: So many targets in a row continue the history together.
        key_ranges: `[rows of q, R, 2]`. A query sees only keys in one of its `[start, end)`.
    """
    relative = _NO_RELATIVE_BIAS if relative_bias is None else relative_bias
    queries = q_lengths = None
    if q.is_nested or k.is_nested or v.is_nested:
        refuse_given(q_offsets=q_offsets, seq_lengths=seq_lengths)
        queries, keys = Jagged("q", q, "[B, j, H, Dqk]"), Jagged("k", k, "[B, j, Hk, Dqk]")
        Jagged("v", v, "[B, j, Hk, Dv]")
        keys.require("seq_offsets", seq_offsets, keys.offsets)
        of_queries = keys if keys.is_shared_by(queries) else queries
        q, k, v = q.values(), k.values(), keys.rows("v", v)
        scale, key_ranges = (
            of_queries.rows("scale", scale),
            of_queries.rows("key_ranges", key_ranges),
        )
        relative = relative._replace(
            timestamps=keys.rows("timestamps", relative.timestamps),
            query_timestamps=of_queries.rows("query_timestamps", relative.query_timestamps),
        )
        seq_offsets, seq_lengths = keys.offsets, keys.lengths
        if of_queries is queries:
            q_offsets, q_lengths = queries.offsets, queries.lengths
    elif seq_offsets is None:
        raise ValueError("seq_offsets: expected a tensor, since q is not nested, got None")
    if torch._C._is_any_autocast_enabled():
        q, k, v = _autocast(q), _autocast(k), _autocast(v)
    scale, scale_tensor = (
        (None, scale) if scale is not None and isinstance(scale, Tensor) else (scale, None)
    )
    out = _ops.attention.call(
        q=q,
        k=k,
        v=v,
        seq_offsets=seq_offsets,
        max_seq_len=max_seq_len,
        alpha=alpha,
        scale=scale,
        scale_tensor=scale_tensor,
        causal=causal,
        num_targets=num_targets,
        max_attn_len=max_attn_len,
        min_full_attn_seq_len=min_full_attn_seq_len,
        contextual_seq_len=contextual_seq_len,
        q_offsets=q_offsets,
        seq_lengths=seq_lengths,
        bias=bias,
        mask=mask,
        time_weights=relative.time_weights,
        timestamps=relative.timestamps,
        query_timestamps=relative.query_timestamps,
        position_weights=relative.position_weights,
        bucket_divisor=relative.bucket_divisor,
        num_contexts=num_contexts,
        target_group_size=target_group_size,
        key_ranges=key_ranges,
        q_lengths=q_lengths,
    )["out"]
    return out if queries is None else queries.nest(out)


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
    """The new rows of `attention` on sequences whose earlier items lie in pages. No gradient.

    Sequence `b` is its `cached_lengths[b]` cached items, and then the rows of `q, k, v` from
    `q_offsets[b]` up to `q_offsets[b + 1]`. Item `i` is row `i % page_size` of page
    `page_table[b, i // page_size]`. The other keywords are `attention`'s.

    Args:
        k_pages, v_pages: `[pages, page_size, Hk, Dqk or Dv]`, of `k`'s type or `float8_e4m3fn`.
        append: Writes the new rows, but the targets, after the cached ones.
        timestamp_pages: int64 `[pages, page_size]`, the cached items' times, for a time bias.
        k_scale, v_scale: fp32 `[Hk]`. A value in FP8 pages stands for itself times this.
        target_aware: If False, `num_targets` decides only what is appended.
        saturate: If False, a new value that is too large for FP8 pages is an error.
    """
    relative = _NO_RELATIVE_BIAS if relative_bias is None else relative_bias
    if torch._C._is_any_autocast_enabled():
        q, k, v = _autocast(q), _autocast(k), _autocast(v)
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
    return (_ops.paged_attention_append if append else _ops.paged_attention).call(
        **(_ops.detached(arguments) if torch.is_grad_enabled() else arguments),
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


@checked
def time_bias(
    weights: Tensor, timestamps: Tensor, *, bucket_divisor: float = 0.301, repeat: int = 1
) -> Tensor:
    """Returns `out[l, b, i, j] = weights[the bucket of events i // repeat and j // repeat, l]`.

    `weights` is `[K + 1, layers]` and `timestamps` `[B, S]`, integer or floating. The result is
    `[layers, B, repeat S, repeat S]`, in the weights' type.
    """
    return _ops.time_bias.call(
        weights=weights, timestamps=timestamps, bucket_divisor=bucket_divisor, repeat=repeat
    )["out"]


@checked
def time_buckets(
    timestamps: Tensor, *, num_buckets: int = 128, bucket_divisor: float = 0.301
) -> Tensor:
    """From `[B, S]` to each pair's bucket, from 0 to `num_buckets`, as int32 `[B, S, S]`."""
    return _ops.time_buckets.call(
        timestamps=timestamps, num_buckets=num_buckets, bucket_divisor=bucket_divisor
    )["out"]


def _autocast(tensor: Tensor) -> Tensor:
    """The cast that autocast gives the operands of PyTorch's own attention."""
    kind = "cuda" if tensor.is_cuda else "cpu"
    eligible = tensor.is_floating_point() and tensor.dtype != torch.float64
    if eligible and torch.is_autocast_enabled(kind):
        return tensor.to(torch.get_autocast_dtype(kind))
    return tensor
