"""Drop-in replacements for `generative_recommenders.ops.hstu_attention`.

`kernel`, `sort_by_length` and `enable_tma` choose how a result is computed, not what it is. Any of
their values gives hyperfuse's kernels, which sort by length and use TMA where they can.

`attn_func` and `scaling_seqlen` are TorchEasyRec's additions.
"""

import torch
from torch import Tensor

from hyperfuse import hstu
from hyperfuse._torch.checked import checked
from hyperfuse.integrations._mask_function import key_ranges_of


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
    attn_func: Tensor | None = None,
    scaling_seqlen: int = -1,
) -> Tensor:
    """Calls `hstu.attention`, with the arguments of Meta's and TorchEasyRec's function.

    Args:
        max_seq_len: It only divides. A longer sequence is computed in full, and is not cut off.
        alpha, q, k, v, seq_offsets, causal, num_targets: As in `hstu.attention`.
        max_attn_len, contextual_seq_len, min_full_attn_seq_len: As in `hstu.attention`.
        dropout_pr: It is refused unless it is 0 or `training` is False.
        training: Whether `dropout_pr` would apply.
        attn_scale: This is `scale` there. It is refused if it requires a gradient.
        sort_by_length, kernel, enable_tma: It chooses how a result is computed, not what it is.
            Every value gives our kernels.
        attn_func: TorchEasyRec's name for NVIDIA's `func`. It is the whole mask within the causal
            one, and replaces the context's and the targets'. It needs `causal` and no
            `max_attn_len`.
        scaling_seqlen: TorchEasyRec's divisor, in place of `max_seq_len` unless it is -1.
    """
    if dropout_pr != 0 and training:
        raise ValueError(
            f"dropout_pr: expected 0, since attention has no dropout, got {dropout_pr}"
        )
    if attn_scale is not None and attn_scale.requires_grad and torch.is_grad_enabled():
        raise ValueError("attn_scale: expected a constant, got a tensor that requires a gradient")
    scale: float | Tensor | None = scale_of(scaling_seqlen)
    if attn_scale is not None:
        if scale is not None:
            raise ValueError(f"scaling_seqlen: expected -1 with attn_scale, got {scaling_seqlen}")
        scale = attn_scale.to(q.device, torch.float32)
    key_ranges = None
    if attn_func is not None:
        key_ranges = key_ranges_of("attn_func", attn_func, q)
        if not causal:
            raise ValueError("causal: expected True with attn_func, got False")
        if max_attn_len != 0:
            raise ValueError(f"max_attn_len: expected 0 with attn_func, got {max_attn_len}")
        num_targets, contextual_seq_len = None, 0
    return hstu.attention(
        q,
        k,
        v,
        seq_offsets,
        max_seq_len,
        alpha=alpha,
        scale=scale,
        causal=causal,
        num_targets=num_targets,
        max_attn_len=max_attn_len,
        min_full_attn_seq_len=min_full_attn_seq_len,
        contextual_seq_len=contextual_seq_len,
        key_ranges=key_ranges,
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
    scaling_seqlen: int = -1,
) -> Tensor:
    """Attends with only the last positions of every sequence, as Meta's function does.

    Args:
        delta_q: The queries of those positions, of which every sequence has the same number.
        alpha, k, v, seq_offsets, num_targets: As in `hstu.attention`.
        max_attn_len, contextual_seq_len: As in `hstu.attention`.
        max_seq_len, kernel, enable_tma, scaling_seqlen: As in `hstu_mha`.
    """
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
        scale=scale_of(scaling_seqlen),
        num_targets=num_targets,
        max_attn_len=max_attn_len,
        contextual_seq_len=contextual_seq_len,
        q_offsets=torch.arange(sequences + 1, device=seq_offsets.device) * each,
    )


def scale_of(scaling_seqlen: int) -> float | None:
    if scaling_seqlen < 1 and scaling_seqlen != -1:
        raise ValueError(f"scaling_seqlen: expected -1 or at least 1, got {scaling_seqlen}")
    return None if scaling_seqlen == -1 else 1 / scaling_seqlen
