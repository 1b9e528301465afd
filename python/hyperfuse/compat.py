"""The names of Huawei's Ascend operators, so that code for those runs after changing its import."""

import torch
from torch import Tensor

from hyperfuse import hstu, mhc
from hyperfuse._torch.checked import checked
from hyperfuse.hstu._attention import attention_backward_op
from hyperfuse.hstu._time_bias import sum_by_bucket_op
from hyperfuse.mhc._broadcast import distribute_backward_op

__all__ = [
    "hc_post_bmm1",
    "hc_post_bmm1_backward",
    "hc_post_bmm1_forward",
    "hc_pre",
    "mhc_post",
    "rab_time_backward_triton",
    "rab_time_forward_triton",
    "triton_hstu_attention_bwd",
    "triton_hstu_attention_fwd",
]


@checked
def hc_pre(
    x: Tensor,
    hc_fn: Tensor,
    hc_scale: Tensor,
    hc_base: Tensor,
    hc_mult: int = 4,
    sinkhorn_iters: int = 20,
    eps: float = 1e-6,
) -> tuple[Tensor, Tensor, Tensor]:
    """Calls `mhc.pre`."""
    if x.dim() >= 2 and hc_mult != x.shape[-2]:
        raise ValueError(f"hc_mult: expected the {x.shape[-2]} streams of x, got {hc_mult}")
    return mhc.pre(x, hc_fn, hc_scale, hc_base, sinkhorn_iters=sinkhorn_iters, eps=eps)


@checked
def hc_post_bmm1(h_out: Tensor, H_post: Tensor) -> Tensor:
    """Calls `mhc.distribute` on `[B, S, C]` and `[B, S, n]`."""
    _check_ranks(h_out, H_post)
    return mhc.distribute(h_out, H_post)


hc_post_bmm1_forward = hc_post_bmm1


@checked
def hc_post_bmm1_backward(h_out: Tensor, H_post: Tensor, grad_out: Tensor) -> tuple[Tensor, Tensor]:
    """Returns the gradients of `h_out` and `H_post`, both in fp32."""
    _check_ranks(h_out, H_post)
    if h_out.dtype in (torch.bfloat16, torch.float16):
        h_out = h_out.float()  # The gradient has its type.
    grads = distribute_backward_op.call(grad=grad_out, h=h_out, post=H_post)
    return grads["grad_h"], grads["grad_post"]


@checked
def mhc_post(x: Tensor, h_post: Tensor) -> Tensor:
    """Calls `mhc.broadcast`."""
    return mhc.broadcast(x, h_post)


@checked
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
    """Calls `hstu.attention`. `mask` applies only when `causal`, and `None` is fastest."""
    mask = mask if causal else None
    return hstu.attention(
        q, k, v, seq_offsets, max_seq_len, alpha=alpha, causal=causal, bias=bias, mask=mask
    )


@checked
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
    """Returns the gradients of `q`, `k` and `v`, without running the forward."""
    grads = attention_backward_op.call(
        grad_out=grad,
        q=q,
        k=k,
        v=v,
        seq_offsets=seq_offsets,
        max_seq_len=max_seq_len,
        alpha=alpha,
        causal=causal,
        bias=bias,
    )
    return grads["grad_q"], grads["grad_k"], grads["grad_v"]


@checked
def rab_time_forward_triton(
    ts_w: Tensor, timestamps: Tensor, bucketization_divisor: float
) -> Tensor:
    """Calls `hstu.time_bias` with `repeat=2`."""
    return hstu.time_bias(ts_w, timestamps, bucket_divisor=bucketization_divisor, repeat=2)


@checked
def rab_time_backward_triton(rab_time_grad: Tensor, bucket_timestamps: Tensor) -> Tensor:
    """Sums `[layers, B, s, s]` by bucket into fp32 `[layers, 128]`.

    The buckets are any tensor of `B (s/2)^2` integers, each covering a 2 x 2 block.
    """
    shape = list(rab_time_grad.shape)
    if len(shape) != 4 or shape[2] != shape[3] or shape[2] % 2:
        raise ValueError(
            f"rab_time_grad: expected shape [layers, B, s, s] with s even, got {shape}"
        )
    blocks = [shape[1], shape[2] // 2, shape[3] // 2]
    if bucket_timestamps.numel() != blocks[0] * blocks[1] * blocks[2]:
        got = list(bucket_timestamps.shape)
        raise ValueError(f"bucket_timestamps: expected as many values as {blocks}, got {got}")
    buckets = bucket_timestamps.reshape(blocks)
    if buckets.dtype in (torch.uint8, torch.int8, torch.int16):
        buckets = buckets.int()
    if buckets.dtype not in (torch.int32, torch.int64):
        raise ValueError(f"bucket_timestamps: expected integers, got {buckets.dtype}")
    return sum_by_bucket_op.call(terms=rab_time_grad, buckets=buckets, count=128, repeat=2)["sums"]


def _check_ranks(h_out: Tensor, H_post: Tensor) -> None:
    for name, tensor, axes in (("h_out", h_out, "[B, S, C]"), ("H_post", H_post, "[B, S, n]")):
        if tensor.dim() != 3:
            raise ValueError(f"{name}: expected shape {axes}, got {list(tensor.shape)}")
