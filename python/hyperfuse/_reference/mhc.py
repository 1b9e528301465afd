"""mHC, computed in fp32 or wider."""

from typing import Any

import torch
from torch import Tensor


def _widened(tensor: Tensor) -> Tensor:
    return tensor.to(torch.promote_types(tensor.dtype, torch.float32))


def sinkhorn(
    logits: Tensor, *, iters: int = 20, eps: float = 1e-6, eps_after_softmax: bool = True
) -> Tensor:
    if eps_after_softmax:
        comb = logits.softmax(-1) + eps
    else:
        comb = (logits - logits.max(-1, keepdim=True).values).exp()
        comb = comb / (comb.sum(-1, keepdim=True) + eps)
    comb = comb / (comb.sum(-2, keepdim=True) + eps)
    for _ in range(iters - 1):
        comb = comb / (comb.sum(-1, keepdim=True) + eps)
        comb = comb / (comb.sum(-2, keepdim=True) + eps)
    return comb


def _mixes(x: Tensor, fn: Tensor, norm_eps: float, inside_sqrt: bool = True) -> Tensor:
    flat = _widened(x).flatten(-2)
    if not inside_sqrt:
        rms: Tensor = torch.linalg.vector_norm(flat, dim=-1, keepdim=True) / flat.shape[-1] ** 0.5
        return flat @ fn.T / (rms + norm_eps)
    return flat @ fn.T * torch.rsqrt(flat.square().mean(-1, keepdim=True) + norm_eps)


def logits(x: Tensor, fn: Tensor, *, norm_eps: float = 1e-6) -> Tensor:
    return _mixes(x, fn, norm_eps)


def _out_norm(y: Tensor, weight: Tensor | None, eps: float) -> Tensor:
    if weight is None:
        return y
    wide = _widened(y)
    return (wide * torch.rsqrt(wide.square().mean(-1, keepdim=True) + eps) * weight).to(y.dtype)


def collapse(
    x: Tensor, gate: Tensor, *, out_norm_weight: Tensor | None = None, out_norm_eps: float = 1e-6
) -> Tensor:
    y = (gate.unsqueeze(-1) * _widened(x)).sum(-2).to(x.dtype)
    return _out_norm(y, out_norm_weight, out_norm_eps)


def head(
    x: Tensor,
    fn: Tensor,
    scale: Tensor,
    base: Tensor,
    *,
    eps: float = 1e-6,
    norm_eps: float = 1e-6,
    norm_eps_inside_sqrt: bool = True,
    **out_norm: Any,
) -> Tensor:
    mixes = _mixes(x, fn, norm_eps, norm_eps_inside_sqrt)
    return collapse(x, torch.sigmoid(mixes * scale + base) + eps, **out_norm)


def pre_shifted(
    x: Tensor,
    gate: Tensor | None,
    fn: Tensor,
    scale: Tensor,
    base: Tensor,
    *,
    sinkhorn_iters: int = 20,
    eps: float = 1e-6,
    norm_eps: float = 1e-6,
    post_mult: float = 2.0,
    out_norm_weight: Tensor | None = None,
    out_norm_eps: float = 1e-6,
    mix_streams: bool = True,
    post_eps: float = 0.0,
    eps_after_softmax: bool = True,
    norm_eps_inside_sqrt: bool = True,
) -> tuple[Any, ...]:
    """Computes the shifted `pre`. Without a `gate`, `y` uses the one computed here."""
    n = x.shape[-2]
    streams = _widened(x)
    mixes = _mixes(streams, fn, norm_eps, norm_eps_inside_sqrt)
    next_gate = torch.sigmoid(mixes[..., :n] * scale[0] + base[:n]) + eps
    post = post_mult * torch.sigmoid(mixes[..., n : 2 * n] * scale[1] + base[n : 2 * n])
    comb = None
    if mix_streams:
        logits = (mixes[..., 2 * n :] * scale[2] + base[2 * n :]).unflatten(-1, (n, n))
        comb = sinkhorn(logits, iters=sinkhorn_iters, eps=eps, eps_after_softmax=eps_after_softmax)
    y = collapse(streams, next_gate if gate is None else gate).to(x.dtype)
    y = _out_norm(y, out_norm_weight, out_norm_eps)
    return y, post + post_eps if post_eps else post, comb, next_gate


def pre(x: Tensor, *weights: Tensor, **settings: Any) -> tuple[Tensor, ...]:
    return pre_shifted(x, None, *weights, **settings)[:3]


def distribute(h: Tensor, post: Tensor) -> Tensor:
    return post.unsqueeze(-1) * _widened(h).unsqueeze(-2)


def post(h: Tensor, x: Tensor, post: Tensor, comb: Tensor | None) -> Tensor:
    mixed = x if comb is None else (comb.unsqueeze(-1) * _widened(x).unsqueeze(-2)).sum(-3)
    return (distribute(h, post) + mixed).to(x.dtype)


def post_pre(*inputs: Tensor, **settings: Any) -> tuple[Tensor, ...]:
    x_new = post(*inputs[:4])
    return x_new, *pre(x_new, *inputs[4:], **settings)


def post_pre_shifted(*inputs: Tensor, **settings: Any) -> tuple[Tensor, ...]:
    x_new = post(*inputs[:4])
    return x_new, *pre_shifted(x_new, *inputs[4:], **settings)


def broadcast(x: Tensor, weights: Tensor) -> Tensor:
    return (_widened(x).unsqueeze(1) * weights.reshape(-1, 1, 1)).flatten(0, 1).to(x.dtype)
