"""The names of Huawei's Ascend operators, so that code for those runs after changing its import."""

import torch
from torch import Tensor

from hyperfuse import hstu, mhc
from hyperfuse._hstu_ops import AttentionArguments, attention_gradients
from hyperfuse._library import call, ops

__all__ = [
    "hc_post_bmm1",
    "hc_post_bmm1_backward",
    "hc_post_bmm1_forward",
    "hc_pre",
    "mhc_post",
    "triton_hstu_attention_bwd",
    "triton_hstu_attention_fwd",
]


def hc_pre(
    x: Tensor,
    hc_fn: Tensor,
    hc_scale: Tensor,
    hc_base: Tensor,
    hc_mult: int = 4,
    sinkhorn_iters: int = 20,
    eps: float = 1e-6,
) -> tuple[Tensor, Tensor, Tensor]:
    """`mhc.pre`."""
    if x.dim() >= 2 and hc_mult != x.shape[-2]:
        raise ValueError(f"hc_mult: expected the {x.shape[-2]} streams of x, got {hc_mult}")
    return mhc.pre(x, hc_fn, hc_scale, hc_base, sinkhorn_iters=sinkhorn_iters, eps=eps)


def hc_post_bmm1(h_out: Tensor, H_post: Tensor) -> Tensor:
    """`mhc.distribute` on `[B, S, C]` and `[B, S, n]`."""
    _check_ranks(h_out, H_post)
    return mhc.distribute(h_out, H_post)


hc_post_bmm1_forward = hc_post_bmm1


def hc_post_bmm1_backward(h_out: Tensor, H_post: Tensor, grad_out: Tensor) -> tuple[Tensor, Tensor]:
    """The gradients of `h_out` and `H_post`, both fp32."""
    _check_ranks(h_out, H_post)
    if h_out.dtype in (torch.bfloat16, torch.float16):
        h_out = h_out.float()  # The gradient has its type.
    grad_h, grad_post = call(ops.mhc_distribute_backward.default, grad_out, h_out, H_post)
    return grad_h, grad_post


def mhc_post(x: Tensor, h_post: Tensor) -> Tensor:
    """`mhc.broadcast`."""
    return mhc.broadcast(x, h_post)


def triton_hstu_attention_fwd(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    seq_offsets: Tensor,
    max_seq_len: int,
    alpha: float,
    causal: bool,
    mask: Tensor | None,
    bias: Tensor | None = None,
) -> Tensor:
    """`hstu.attention`. `mask` applies only when `causal`, and `None` is fastest."""
    mask = mask if causal else None
    return hstu.attention(
        q, k, v, seq_offsets, max_seq_len, alpha=alpha, causal=causal, bias=bias, mask=mask
    )


def triton_hstu_attention_bwd(
    grad: Tensor,
    q: Tensor,
    k: Tensor,
    v: Tensor,
    seq_offsets: Tensor,
    max_seq_len: int,
    alpha: float,
    causal: bool,
    bias: Tensor | None = None,
) -> tuple[Tensor, Tensor, Tensor]:
    """The gradients of `q`, `k` and `v`, without running the forward."""
    arguments = AttentionArguments(
        q, k, v, bias, seq_offsets, max_seq_len=max_seq_len, alpha=alpha, causal=causal
    )
    return attention_gradients(grad, arguments)[:3]


def _check_ranks(h_out: Tensor, H_post: Tensor) -> None:
    for name, tensor, axes in (("h_out", h_out, "[B, S, C]"), ("H_post", H_post, "[B, S, n]")):
        if tensor.dim() != 3:
            raise ValueError(f"{name}: expected shape {axes}, got {list(tensor.shape)}")
