"""Attention over sequences that are packed end to end."""

from functools import partial
from typing import Any, NamedTuple

from torch import Tensor

from hyperfuse._torch.autocast import allows_tf32, autocast
from hyperfuse._torch.autograd import define_backward
from hyperfuse._torch.checked import checked
from hyperfuse._torch.nested import Jagged, refuse_given
from hyperfuse._torch.operator import Named, Operator
from hyperfuse._torch.private import is_any_autocast_enabled, is_fake
from hyperfuse._torch.ranks import is_dtensor
from hyperfuse.hstu._sharded_heads import attend_by_heads
from hyperfuse.hstu._shards.attention import sharded_attention
from hyperfuse.hstu._shards.shards import SequenceShards


class RelativeBias(NamedTuple):
    """A learned bias by time gap and by distance, which is the same for every head.

    The score of query `i` and key `j` gains
    `time_weights[bucket(query_timestamps[i] - timestamps[j])]` and
    `position_weights[P - 1 + clamp(p(j) - p(i), 1 - P, P - 1)]`. Either term may be absent. `p(i)`
    is an item's position. Every target, or group of targets, stands right after the history.

    Attributes:
        time_weights: `[K + 1]`, of any floating type.
        timestamps: One for each row of `k`, in any order. They are int32, int64, or float64, which
            is rounded down.
        query_timestamps: One for each row of `q`, and by default the same events' timestamps. The
            paper's models pass the next event's, and for the last query the time of the request.
        position_weights: `[2 P - 1]`, with P up to 2^24.
        bucket_divisor: `bucket(gap) = min(trunc(log(max(|gap|, 1)) / bucket_divisor), K)`.
    """

    time_weights: Tensor | None = None
    timestamps: Tensor | None = None
    query_timestamps: Tensor | None = None
    position_weights: Tensor | None = None
    bucket_divisor: float = 0.301


NO_RELATIVE_BIAS = RelativeBias()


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
    shards: SequenceShards | None = None,
) -> Tensor:
    """Computes `out[i] = scale * sum over visible j of mask * silu(alpha q[i].k[j] + bias) v[j]`.

    Offsets and counts are int32 or int64, on the device of `q`. `q`, `k` and `v` may also be jagged
    nested tensors `[B, j, H, D]`, and then so is the result.

    Args:
        q: `[total, H, Dqk]`, in bf16, fp16 or fp32.
        k: `[total, Hk, Dqk]`. `Hk` divides `H`, and head `h` reads key head `h // (H / Hk)`.
        v: `[total, Hk, Dv]`.
        seq_offsets: `[B + 1]`. Sequence `b` is the rows from `seq_offsets[b]` up to
            `seq_offsets[b + 1]`. It may be None for nested tensors.
        max_seq_len: Decides the default `scale`, and the size N of `bias` and `mask`. Without those
            two, a longer sequence is still computed in full.
        alpha: Multiplies the products of `q` and `k`.
        scale: A float, or an fp32 tensor of one value or of one for each row of `q`. By default it
            is `1 / max_seq_len`. It must not require a gradient.
        causal: Whether an item sees only itself and earlier items.
        num_targets: `[B]`. The last `num_targets[b]` items see only the history and themselves.
        max_attn_len: An item sees at most this many items back. With 0 there is no limit.
        min_full_attn_seq_len: That limit does not apply to this number of items at the end of the
            history, or to the targets.
        contextual_seq_len: The number of items at the start that see the whole history.
        q_offsets: `[B + 1]`. `q` and the result hold only the last positions of each sequence.
        seq_lengths: `[B]`. Only the first `seq_lengths[b]` rows of each slot are in use.
        bias: `[B or 1, H or 1, N, N]`, of any floating type.
        mask: Shaped as `bias`, and bool or floating. It must not require a gradient.
        relative_bias: Is added to the scores like `bias`, but is never held in memory.
        num_contexts: `[B]`, one context length for each sequence. It replaces `contextual_seq_len`.
        target_group_size: The number of consecutive targets that continue the history together.
        key_ranges: `[rows of q, R, 2]`. A query sees only keys in one of its `[start, end)`.
        shards: For context parallelism. Each tensor with a row for each query or key then has only
            this rank's rows, from `shards.split`.

    Returns:
        `[total, H, Dv]`. Rows in no sequence are zero.
    """
    relative = NO_RELATIVE_BIAS if relative_bias is None else relative_bias
    queries = q_lengths = None
    if q.is_nested or k.is_nested or v.is_nested:
        refuse_given(q_offsets=q_offsets, seq_lengths=seq_lengths, shards=shards)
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
    if is_any_autocast_enabled():
        q, k, v = autocast(q), autocast(k), autocast(v)
    scale, scale_tensor = (
        (None, scale) if scale is not None and isinstance(scale, Tensor) else (scale, None)
    )
    run = attention_op.call if shards is None else partial(sharded_attention, shards)
    if type(q) is not Tensor and is_dtensor(q):
        run = partial(attend_by_heads, run)
    out = run(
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
        allow_tf32=allows_tf32(q),
    )["out"]
    return out if queries is None else queries.nest(out)


def attention_shapes(q: Tensor, v: Tensor, **_: object) -> Named:
    return {"out": v.new_empty((*q.shape[:-1], *v.shape[-1:]))}


def attention_flops(q: Tensor, v: Tensor, seq_offsets: Tensor, causal: bool, **counts: Any) -> int:
    def twice_the_pairs(queries: int, keys: int) -> int:
        return queries * (2 * keys - (queries if causal else 0))

    keys = queries = seq_offsets.diff() if counts["seq_lengths"] is None else counts["seq_lengths"]
    if counts["q_offsets"] is not None:
        queries = (
            counts["q_offsets"].diff() if counts.get("q_lengths") is None else counts["q_lengths"]
        )
    if counts.get("cached_lengths") is not None:
        keys = keys + counts["cached_lengths"]
    if keys.is_meta or is_fake(keys):  # No values, so all count as equally long.
        count = twice_the_pairs(q.shape[0], v.shape[0]) // max(keys.shape[0], 1)
    else:
        count = sum(map(twice_the_pairs, queries.tolist(), keys.tolist()))
    return count * q.shape[1] * (q.shape[2] + v.shape[2])


attention_op = Operator("hstu_attention").register(attention_shapes, attention_flops)
attention_backward_op = define_backward(
    attention_op,
    lambda **arguments: attention_flops(**arguments) * 5 // 2,
    constants={"scale_tensor": "scale", "mask": "mask"},
)
