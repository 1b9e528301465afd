"""HSTU: attention with SiLU in place of softmax, over sequences packed end to end."""

import torch
from torch import Tensor

from hyperfuse._library import call, ops, refuse_backward

__all__ = ["attention"]


def attention(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    seq_offsets: Tensor,
    max_seq_len: int,
    *,
    alpha: float = 1.0,
    scale: float | None = None,
    causal: bool = True,
) -> Tensor:
    """Returns `out[i] = scale * sum over visible j of silu(alpha q[i].k[j]) v[j]`.

    `q, k` are `[total, H, Dqk]`, and `v` and the result `[total, H, Dv]`. Sequence `b` is the rows
    from `seq_offsets[b]` up to `seq_offsets[b + 1]`; rows in no sequence come out as zero.
    `scale` is by default `1 / max_seq_len`.
    """
    if isinstance(scale, Tensor):  # PyTorch would read its value, and so wait for the GPU.
        raise ValueError("scale: expected a float or None, got a tensor")
    out: Tensor = call(
        ops.hstu_attention.default,
        _autocast(q),
        _autocast(k),
        _autocast(v),
        seq_offsets,
        max_seq_len,
        alpha,
        scale,
        causal,
    )
    return out


def _autocast(tensor: Tensor) -> Tensor:
    """The cast that autocast gives the operands of PyTorch's own attention."""
    kind = "cuda" if tensor.is_cuda else "cpu"
    eligible = tensor.is_floating_point() and tensor.dtype != torch.float64
    if eligible and torch.is_autocast_enabled(kind):
        return tensor.to(torch.get_autocast_dtype(kind))
    return tensor


@torch.library.register_fake("hyperfuse::hstu_attention")
def _attention_shapes(_q: Tensor, _k: Tensor, v: Tensor, *_: object) -> Tensor:
    return v.new_empty(v.shape)


refuse_backward("hyperfuse::hstu_attention", "hstu.attention")
