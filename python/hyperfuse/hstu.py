"""HSTU: attention with SiLU in place of softmax, over sequences packed end to end."""

from typing import NamedTuple

import torch
from torch import Tensor

from hyperfuse._arguments import checked
from hyperfuse._hstu_layer import add_layer_norm, bias_gradient, gated_norm, layer_norm, silu
from hyperfuse._ops import hstu as _ops

__all__ = [
    "RelativeBias",
    "add_layer_norm",
    "attention",
    "bias_gradient",
    "gated_norm",
    "layer_norm",
    "silu",
    "time_bias",
    "time_buckets",
]


class RelativeBias(NamedTuple):
    """A learned bias by time gap and by distance, the same for every head.

    `relative(i, j) = time_weights[bucket(query_timestamps[i] - timestamps[j])]
    + position_weights[P - 1 + clamp(p(j) - p(i), 1 - P, P - 1)]`. Either term may be absent.
    `p(i) = min(i, length - num_targets)`: every target stands right after the history.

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
    seq_offsets: Tensor,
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
) -> Tensor:
    """Returns `out[i] = scale * sum over visible j of mask * silu(alpha q[i].k[j] + bias) v[j]`.

    `q, k` are `[total, H, Dqk]`, and `v` and the result `[total, H, Dv]`. Sequence `b` is the rows
    from `seq_offsets[b]` up to `seq_offsets[b + 1]`; rows in no sequence come out as zero.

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
    """
    relative = _NO_RELATIVE_BIAS if relative_bias is None else relative_bias
    if torch._C._is_any_autocast_enabled():
        q, k, v = _autocast(q), _autocast(k), _autocast(v)
    scale, scale_tensor = (
        (None, scale) if scale is not None and isinstance(scale, Tensor) else (scale, None)
    )
    return _ops.attention.call(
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
