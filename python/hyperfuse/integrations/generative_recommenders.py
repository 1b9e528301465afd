"""Drop-in replacements for `generative_recommenders.ops.hstu_attention`.

`kernel`, `sort_by_length` and `enable_tma` choose how a result is computed, not what it is. Any of
their values gives hyperfuse's kernels, which sort by length and use TMA where they can.
"""

import torch
from torch import Tensor

from hyperfuse import hstu
from hyperfuse._arguments import checked

__all__ = ["delta_hstu_mha", "hstu_mha"]


@checked
def hstu_mha(
    max_seq_len: int,
    alpha: float,
    q: Tensor,
    k: Tensor,
    v: Tensor,
    seq_offsets: Tensor,
    causal: bool = True,
    dropout_pr: float = 0.0,
    training: bool = True,
    num_targets: Tensor | None = None,
    attn_scale: Tensor | None = None,
    max_attn_len: int = 0,
    contextual_seq_len: int = 0,
    min_full_attn_seq_len: int = 0,
    sort_by_length: bool = False,
    kernel: object = None,
    enable_tma: bool = False,
) -> Tensor:
    """`hstu.attention`. Dropout while training is refused, and so is training `attn_scale`."""
    if dropout_pr != 0 and training:
        raise ValueError(
            f"dropout_pr: expected 0, since attention has no dropout, got {dropout_pr}"
        )
    if attn_scale is not None and attn_scale.requires_grad and torch.is_grad_enabled():
        raise ValueError("attn_scale: expected a constant, got a tensor that requires a gradient")
    return hstu.attention(
        q,
        k,
        v,
        seq_offsets,
        max_seq_len,
        alpha=alpha,
        scale=None if attn_scale is None else attn_scale.to(q.device, torch.float32),
        causal=causal,
        num_targets=num_targets,
        max_attn_len=max_attn_len,
        min_full_attn_seq_len=min_full_attn_seq_len,
        contextual_seq_len=contextual_seq_len,
    )


@checked
def delta_hstu_mha(
    max_seq_len: int,
    alpha: float,
    delta_q: Tensor,
    k: Tensor,
    v: Tensor,
    seq_offsets: Tensor,
    num_targets: Tensor | None = None,
    max_attn_len: int = 0,
    contextual_seq_len: int = 0,
    kernel: object = None,
    enable_tma: bool = False,
) -> Tensor:
    """`delta_q` holds the same number of last positions of every sequence."""
    rows, sequences = delta_q.shape[0], seq_offsets.shape[0] - 1
    each = rows // max(sequences, 1)
    if each * sequences != rows:
        raise ValueError(
            f"delta_q: expected as many rows for each of {sequences} sequences, got {rows} in all"
        )
    return hstu.attention(
        delta_q,
        k,
        v,
        seq_offsets,
        max_seq_len,
        alpha=alpha,
        num_targets=num_targets,
        max_attn_len=max_attn_len,
        contextual_seq_len=contextual_seq_len,
        q_offsets=torch.arange(sequences + 1, device=seq_offsets.device) * each,
    )
