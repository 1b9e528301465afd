"""HSTU, computed in the inputs' type."""

import operator
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import silu

RelativeBias = Any  # A `hstu.RelativeBias`. These formulas import nothing of the package.


def query_positions(positions: Tensor, first_query: int) -> Tensor:
    """Returns the queries' positions, which are negative for those beyond the number of keys."""
    return torch.arange(first_query, len(positions), device=positions.device)


def time_between(later: Tensor, earlier: Tensor) -> Tensor:
    """Returns the difference of the times, which saturates for integers."""
    difference = later - earlier
    if difference.is_floating_point():
        return difference
    return difference.masked_fill((later ^ earlier) & (later ^ difference) < 0, 2**63 - 1)


def visible(
    positions: Tensor,
    first_query: int = 0,
    *,
    targets: int | None = None,
    causal: bool = True,
    max_attn_len: int = 0,
    min_full_attn_seq_len: int = 0,
    contextual_seq_len: int = 0,
    target_group_size: int = 1,
) -> Tensor:
    """Returns a bool `[queries, keys]`, from one sequence's `arange`."""
    shift, history = max(contextual_seq_len - 1, 0), len(positions) - (targets or 0)
    queries = query_positions(positions, first_query)[:, None]
    top = len(positions) - shift - (targets or 0)

    def id_of(places: Tensor) -> Tensor:
        ids = (places - shift).clamp(min=0)
        if targets is not None:
            ids = ids.clamp(max=top) + (places - history).clamp(min=0) % target_group_size
        return ids + places.clamp(max=0)

    ids, query_ids = id_of(positions), id_of(queries)
    distance = query_ids - ids if causal else (query_ids - ids).abs()
    seen = (queries == positions) | (distance > 0)
    if targets and target_group_size > 1:
        groups, query_groups = ((x - history) // target_group_size for x in (positions, queries))
        seen &= (query_groups < 0) | (groups < 0) | (query_groups == groups)
    if max_attn_len > 0:
        in_tail = (query_ids >= top - min_full_attn_seq_len) & (min_full_attn_seq_len > 0)
        seen &= (distance <= max_attn_len) | in_tail
    if contextual_seq_len > 0:
        seen |= (query_ids == 0) & (ids < top)
    return seen


def bucket(between: Tensor, last: int, divisor: float) -> Tensor:
    # PyTorch's fp32 logarithm is not correctly rounded, and on a GPU it would multiply by a
    # number's reciprocal rather than divide.
    logarithm = between.float().abs().clamp(min=1).double().log().float()
    return (logarithm / logarithm.new_full((), divisor)).clamp(max=last).long()


def time_buckets(
    timestamps: Tensor, *, num_buckets: int = 128, bucket_divisor: float = 0.301
) -> Tensor:
    times = timestamps.double() if timestamps.is_floating_point() else timestamps.long()
    return bucket(
        time_between(times[:, :, None], times[:, None]), num_buckets, bucket_divisor
    ).int()


def time_bias(
    weights: Tensor, timestamps: Tensor, *, bucket_divisor: float = 0.301, repeat: int = 1
) -> Tensor:
    times = timestamps.repeat_interleave(repeat, 1)
    buckets = time_buckets(times, num_buckets=len(weights) - 1, bucket_divisor=bucket_divisor)
    return weights.T[:, buckets]


def _relative(
    bias: RelativeBias,
    between: Tensor | None,
    distances: Tensor,
    look_up: Callable[[Tensor, Tensor], Tensor] = operator.getitem,
) -> list[Tensor]:
    """Returns the bias's terms, from the times between the events and from `p(j) - p(i)`."""
    terms = []
    if bias.time_weights is not None and between is not None:
        last = len(bias.time_weights) - 1
        terms.append(look_up(bias.time_weights, bucket(between, last, bias.bucket_divisor)))
    if bias.position_weights is not None:
        reach = len(bias.position_weights) // 2
        terms.append(look_up(bias.position_weights, distances.clamp(-reach, reach) + reach))
    return terms


def _index_select(weights: Tensor, index: Tensor) -> Tensor:
    """As in Meta's code. Where most indices repeat, the backward of `[]` is far slower."""
    return weights.index_select(0, index.flatten()).view(index.shape)


def attention(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    seq_offsets: Tensor,
    max_seq_len: int,
    *,
    alpha: float = 1.0,
    scale: float | Tensor | None = None,
    num_targets: Tensor | None = None,
    q_offsets: Tensor | None = None,
    seq_lengths: Tensor | None = None,
    bias: Tensor | None = None,
    mask: Tensor | None = None,
    relative_bias: RelativeBias | None = None,
    num_contexts: Tensor | None = None,
    key_ranges: Tensor | None = None,
    **masks: Any,
) -> Tensor:
    """Computes attention for one sequence at a time."""
    if k.shape[1] != q.shape[1]:
        k, v = (rows.repeat_interleave(q.shape[1] // k.shape[1], 1) for rows in (k, v))
    scale = 1 / max_seq_len if scale is None else scale
    starts = seq_offsets.tolist()
    lengths = (seq_offsets.diff() if seq_lengths is None else seq_lengths).tolist()
    query_starts = starts if q_offsets is None else q_offsets.tolist()
    counts = lengths if q_offsets is None else q_offsets.diff().tolist()
    targets = [None] * len(lengths) if num_targets is None else num_targets.tolist()

    def one_sequence(b: int) -> Tensor:
        keys = slice(starts[b], starts[b] + lengths[b])
        queries = slice(query_starts[b], query_starts[b] + counts[b])
        first = lengths[b] - counts[b]
        positions = torch.arange(lengths[b], device=q.device)
        context: dict[str, Any] = (
            {} if num_contexts is None else {"contextual_seq_len": int(num_contexts[b])}
        )
        seen = visible(positions, first, targets=targets[b], **masks | context)
        if key_ranges is not None:
            start, end = key_ranges[queries, ..., None].unbind(2)
            seen &= ((start <= positions) & (positions < end)).any(1)

        def entries(values: Tensor) -> Tensor:
            return values[b % len(values), :, first : lengths[b], : lengths[b]].where(seen, 0)

        scores = q[queries].transpose(0, 1) @ k[keys].permute(1, 2, 0) * alpha
        if bias is not None:
            scores = scores + entries(bias)
        if relative_bias is not None:
            times, now, between = relative_bias.timestamps, relative_bias.query_timestamps, None
            if times is not None:
                now = times[keys][first:] if now is None else now[queries]
                between = time_between(now[:, None].floor().long(), times[keys].floor().long())
            history = lengths[b] - (targets[b] or 0)
            in_group = (positions - history).clamp(min=0) % masks.get("target_group_size", 1)
            places = positions.clamp(max=history) + in_group
            of_queries = torch.cat(
                [query_positions(positions[:0], min(first, 0)), places[max(first, 0) :]]
            )
            scores = sum(_relative(relative_bias, between, places - of_queries[:, None]), scores)
        weights = silu(scores)
        if mask is not None:
            weights = weights * entries(mask)
        weights = weights * (
            scale.flatten().expand(len(q))[queries, None] if isinstance(scale, Tensor) else scale
        )
        return (weights.where(seen, 0).to(v.dtype) @ v[keys].transpose(0, 1)).transpose(0, 1)

    pieces, rows = [], 0
    for b, count in enumerate(counts):
        pieces += [v.new_zeros((query_starts[b] - rows, *v.shape[1:])), one_sequence(b)]
        rows = query_starts[b] + count
    return torch.cat([*pieces, v.new_zeros((len(q) - rows, *v.shape[1:]))])


def padded_attention(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    seq_offsets: Tensor,
    max_seq_len: int,
    *,
    alpha: float,
    relative_bias: RelativeBias | None = None,
) -> Tensor:
    """Computes causal attention padded to `max_seq_len`. The sequences must fill the rows."""
    rows = torch.arange(len(q), device=q.device)
    sequence = torch.searchsorted(seq_offsets, rows, right=True) - 1
    place = (sequence, rows - seq_offsets[sequence])

    def padded(rows: Tensor) -> Tensor:
        shape = (len(seq_offsets) - 1, max_seq_len, *rows.shape[1:])
        return rows.new_zeros(shape).index_put_(place, rows)

    q, k, v = (padded(rows).transpose(1, 2) for rows in (q, k, v))
    scores = q @ k.mT * alpha
    if relative_bias is not None:
        between = None
        if relative_bias.timestamps is not None:
            times = padded(relative_bias.timestamps)[:, None]
            between = times[..., None] - times[..., None, :]
        positions = torch.arange(max_seq_len, device=q.device)
        distances = positions - positions[:, None]
        scores = sum(_relative(relative_bias, between, distances, _index_select), scores)
    weights = silu(scores) / max_seq_len
    return (weights.tril().to(v.dtype) @ v).transpose(1, 2)[place]
