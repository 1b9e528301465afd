"""HSTU: attention with SiLU in place of softmax, over sequences packed end to end."""

import torch
from torch import Tensor

from hyperfuse._hstu_ops import AttentionArguments
from hyperfuse._library import call, ops

__all__ = ["attention"]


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
) -> Tensor:
    """Returns `out[i] = scale * sum over visible j of mask * silu(alpha q[i].k[j] + bias) v[j]`.

    `q, k` are `[total, H, Dqk]`, and `v` and the result `[total, H, Dv]`. Sequence `b` is the rows
    from `seq_offsets[b]` up to `seq_offsets[b + 1]`; rows in no sequence come out as zero.

    Args:
        scale: A float, or an fp32 tensor of one value or one for each row of `q`. By default
            `1 / max_seq_len`.
        num_targets: `[B]`. The last so many items see the history and themselves, not each other.
        max_attn_len: How far an item sees; 0 is no limit.
        min_full_attn_seq_len: The last so many items of a history, and the targets, have no limit.
        contextual_seq_len: The first so many items see the whole history.
        q_offsets: `[B + 1]`. `q` and the result hold only the last positions of each sequence.
        seq_lengths: `[B]`. Only the first so many rows of each sequence's slot are in use.
        bias: `[B or 1, H or 1, max_seq_len, max_seq_len]`, floating.
        mask: Shaped as `bias`, bool or floating. It has no gradient.
    """
    arguments = AttentionArguments(
        _autocast(q),
        _autocast(k),
        _autocast(v),
        bias,
        seq_offsets,
        q_offsets,
        seq_lengths,
        num_targets,
        mask,
        scale if isinstance(scale, Tensor) else None,
        max_seq_len,
        alpha,
        None if isinstance(scale, Tensor) else scale,
        causal,
        max_attn_len,
        min_full_attn_seq_len,
        contextual_seq_len,
    )
    out: Tensor = call(ops.hstu_attention.default, *arguments)
    return out


def _autocast(tensor: Tensor) -> Tensor:
    """The cast that autocast gives the operands of PyTorch's own attention."""
    kind = "cuda" if tensor.is_cuda else "cpu"
    eligible = tensor.is_floating_point() and tensor.dtype != torch.float64
    if eligible and torch.is_autocast_enabled(kind):
        return tensor.to(torch.get_autocast_dtype(kind))
    return tensor
