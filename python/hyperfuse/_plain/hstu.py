"""HSTU, computed in the inputs' type."""

from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import silu


def visible(
    positions: Tensor,
    first_query: int = 0,
    *,
    targets: int | None = None,
    causal: bool = True,
    max_attn_len: int = 0,
    min_full_attn_seq_len: int = 0,
    contextual_seq_len: int = 0,
) -> Tensor:
    """Bool `[queries, keys]`, from one sequence's `arange`."""
    shift = max(contextual_seq_len - 1, 0)
    ids, top = (positions - shift).clamp(min=0), len(positions) - shift
    if targets is not None:
        top -= targets
        ids = ids.clamp(max=top)
    query_ids = ids[first_query:, None]
    distance = query_ids - ids if causal else (query_ids - ids).abs()
    seen = (positions[first_query:, None] == positions) | (distance > 0)
    if max_attn_len > 0:
        in_tail = (query_ids >= top - min_full_attn_seq_len) & (min_full_attn_seq_len > 0)
        seen &= (distance <= max_attn_len) | in_tail
    if contextual_seq_len > 0:
        seen |= (query_ids == 0) & (ids < top)
    return seen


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
    **masks: Any,
) -> Tensor:
    """A sequence at a time."""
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
        seen = visible(
            torch.arange(lengths[b], device=q.device), first, targets=targets[b], **masks
        )

        def entries(values: Tensor) -> Tensor:
            return values[b % len(values), :, first : lengths[b], : lengths[b]].where(seen, 0)

        scores = q[queries].transpose(0, 1) @ k[keys].permute(1, 2, 0) * alpha
        weights = silu(scores if bias is None else scores + entries(bias))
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
    q: Tensor, k: Tensor, v: Tensor, seq_offsets: Tensor, max_seq_len: int, *, alpha: float
) -> Tensor:
    """Causal, with every sequence padded to `max_seq_len`. The sequences must fill the rows."""
    rows = torch.arange(len(q), device=q.device)
    sequence = torch.searchsorted(seq_offsets, rows, right=True) - 1
    place = (sequence, rows - seq_offsets[sequence])
    batch = (len(seq_offsets) - 1, max_seq_len)
    q, k, v = (
        rows.new_zeros(batch + rows.shape[1:]).index_put_(place, rows).transpose(1, 2)
        for rows in (q, k, v)
    )
    weights = silu(q @ k.mT * alpha) / max_seq_len
    return (weights.tril() @ v).transpose(1, 2)[place]
