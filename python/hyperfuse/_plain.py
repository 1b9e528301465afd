"""The formulas in plain PyTorch operators.

On float64 inputs they are the truth that tests and benchmarks compare with. On other inputs they
are what a model without this library runs: mHC in fp32, attention in the inputs' type.
"""

from itertools import pairwise

import torch
from torch import Tensor
from torch.nn.functional import silu


def _widened(tensor: Tensor) -> Tensor:
    return tensor.to(torch.promote_types(tensor.dtype, torch.float32))


def sinkhorn(logits: Tensor, *, iters: int = 20, eps: float = 1e-6) -> Tensor:
    comb = logits.softmax(-1) + eps
    comb = comb / (comb.sum(-2, keepdim=True) + eps)
    for _ in range(iters - 1):
        comb = comb / (comb.sum(-1, keepdim=True) + eps)
        comb = comb / (comb.sum(-2, keepdim=True) + eps)
    return comb


def pre(
    x: Tensor,
    fn: Tensor,
    scale: Tensor,
    base: Tensor,
    *,
    sinkhorn_iters: int = 20,
    eps: float = 1e-6,
    norm_eps: float = 1e-6,
    post_mult: float = 2.0,
) -> tuple[Tensor, Tensor, Tensor]:
    n = x.shape[-2]
    streams = _widened(x)
    flat = streams.flatten(-2)
    mixes = flat @ fn.T * torch.rsqrt(flat.square().mean(-1, keepdim=True) + norm_eps)
    gate = torch.sigmoid(mixes[..., :n] * scale[0] + base[:n]) + eps
    post = post_mult * torch.sigmoid(mixes[..., n : 2 * n] * scale[1] + base[n : 2 * n])
    logits = (mixes[..., 2 * n :] * scale[2] + base[2 * n :]).unflatten(-1, (n, n))
    y = (gate.unsqueeze(-1) * streams).sum(-2).to(x.dtype)
    return y, post, sinkhorn(logits, iters=sinkhorn_iters, eps=eps)


def post(h: Tensor, x: Tensor, post: Tensor, comb: Tensor) -> Tensor:
    mixed = (comb.unsqueeze(-1) * _widened(x).unsqueeze(-2)).sum(-3)
    return (post.unsqueeze(-1) * _widened(h).unsqueeze(-2) + mixed).to(x.dtype)


def dense_attention(
    q: Tensor, k: Tensor, v: Tensor, *, alpha: float, scale: float, causal: bool
) -> Tensor:
    """Over `[..., L, H, D]`."""
    q, k, v = (tensor.transpose(-2, -3) for tensor in (q, k, v))
    weights = silu(q @ k.mT * alpha) * scale
    return ((weights.tril() if causal else weights) @ v).transpose(-2, -3)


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
    """A sequence at a time."""
    scale = 1 / max_seq_len if scale is None else scale
    out = v.new_zeros(v.shape)
    for begin, end in pairwise(seq_offsets.tolist()):
        rows = slice(begin, end)
        out[rows] = dense_attention(
            q[rows], k[rows], v[rows], alpha=alpha, scale=scale, causal=causal
        )
    return out


def padded_attention(
    q: Tensor, k: Tensor, v: Tensor, seq_offsets: Tensor, max_seq_len: int, *, alpha: float
) -> Tensor:
    """Causal, with every sequence padded to `max_seq_len`. The sequences must fill the rows."""
    rows = torch.arange(len(q), device=q.device)
    sequence = torch.searchsorted(seq_offsets, rows, right=True) - 1
    place = (sequence, rows - seq_offsets[sequence])
    batch = (len(seq_offsets) - 1, max_seq_len)
    q, k, v = (rows.new_zeros(batch + rows.shape[1:]).index_put_(place, rows) for rows in (q, k, v))
    return dense_attention(q, k, v, alpha=alpha, scale=1 / max_seq_len, causal=True)[place]
