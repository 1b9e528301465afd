"""The names of Huawei's Ascend operators, so that code for those runs after changing its import."""

from typing import Any

import torch
from torch import Tensor

from hyperfuse import hstu, mhc
from hyperfuse._torch.checked import checked
from hyperfuse.hstu._attention import attention_backward_op
from hyperfuse.hstu._time_bias import sum_by_bucket_op
from hyperfuse.mhc._broadcast import distribute_backward_op
from hyperfuse.mhc._shapes import sizes_of_streams

__all__ = [
    "hc_post_bmm1",
    "hc_post_bmm1_backward",
    "hc_post_bmm1_forward",
    "hc_pre",
    "mhc_post",
    "npu_mhc_post",
    "npu_mhc_pre",
    "npu_mhc_sinkhorn",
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
    """Calls `mhc.pre`.

    Args:
        x, sinkhorn_iters, eps: As in `mhc.pre`.
        hc_fn, hc_scale, hc_base: As `fn`, `scale` and `base` there.
        hc_mult: It must equal the number of streams.
    """
    if x.dim() >= 2 and hc_mult != x.shape[-2]:
        raise ValueError(f"hc_mult: expected the {x.shape[-2]} streams of x, got {hc_mult}")
    return mhc.pre(x, hc_fn, hc_scale, hc_base, sinkhorn_iters=sinkhorn_iters, eps=eps)


@checked
def hc_post_bmm1(h_out: Tensor, H_post: Tensor) -> Tensor:
    """Calls `mhc.distribute`.

    Args:
        h_out: `[B, S, C]`.
        H_post: `[B, S, n]`.
    """
    _check_ranks(h_out, H_post)
    return mhc.distribute(h_out, H_post)


hc_post_bmm1_forward = hc_post_bmm1
"""Another name for `compat.hc_post_bmm1`."""


@checked
def hc_post_bmm1_backward(h_out: Tensor, H_post: Tensor, grad_out: Tensor) -> tuple[Tensor, Tensor]:
    """Returns the gradients of `h_out` and `H_post`, in fp32 and never rounded to 16 bits.

    Args:
        h_out, H_post: As in `compat.hc_post_bmm1`.
        grad_out: The result's gradient, `[B, S, n, C]`.
    """
    _check_ranks(h_out, H_post)
    if h_out.dtype in (torch.bfloat16, torch.float16):
        h_out = h_out.float()  # The gradient has its type.
    grads = distribute_backward_op.call(grad=grad_out, h=h_out, post=H_post)
    return grads["grad_h"], grads["grad_post"]


@checked
def mhc_post(x: Tensor, h_post: Tensor) -> Tensor:
    """Calls `mhc.broadcast`.

    Args:
        x: `[B, S, d]`.
        h_post: The weights, `[N]`.
    """
    return mhc.broadcast(x, h_post)


@checked
def npu_mhc_pre(
    x: Tensor,
    phi: Tensor,
    alpha: Tensor,
    bias: Tensor,
    *,
    gamma: Tensor | None = None,
    norm_eps: float = 1e-6,
    hc_eps: float = 1e-6,
    out_flag: int = 0,
    inner_precise: int = 0,
) -> tuple[Any, ...]:
    """Calls `mhc.logits` and `mhc.collapse`.

    Args:
        x: The streams.
        phi, alpha, bias: As `fn`, `scale` and `base` in `mhc.pre`.
        gamma: A weight for the norm of the streams.
        norm_eps: Is added to the streams' mean square.
        hc_eps: Is added to the gates.
        out_flag: Without it, the last three results are None.
        inner_precise: Either value computes in fp32.

    Returns:
        `h_in, h_post, h_res, inv_rms, h_mix, h_pre`. `h_res` has not been through Sinkhorn, and is
        a single zero if `alpha` has two entries.
    """
    _check_flags(out_flag=out_flag, inner_precise=inner_precise)
    _leading, n, d = sizes_of_streams(x)
    if alpha.shape not in ((2,), (3,)):
        raise ValueError(f"alpha: expected shape [2] or [3], got {list(alpha.shape)}")
    sizes = [n, n, n * n][: len(alpha)]
    shapes = (
        ("phi", phi, [sum(sizes), n * d]),
        ("bias", bias, [sum(sizes)]),
        ("gamma", gamma, [n, d]),
    )
    for name, tensor, shape in shapes:
        if tensor is not None and list(tensor.shape) != shape:
            raise ValueError(f"{name}: expected shape {shape}, got {list(tensor.shape)}")
    if gamma is not None:
        phi = phi.to(torch.promote_types(phi.dtype, torch.float32)) * gamma.flatten()
    mixes = mhc.logits(x, phi, norm_eps=norm_eps)
    parts = zip(mixes.split(sizes, -1), alpha.unbind(), bias.split(sizes), strict=True)
    pre, post, *res = (mix * scale + base for mix, scale, base in parts)
    h_pre, h_post = pre.sigmoid() + hc_eps, 2 * post.sigmoid() + (0 if res else hc_eps)
    h_res = res[0].unflatten(-1, (n, n)) if res else mixes.new_zeros(1)
    results = mhc.collapse(x, h_pre), h_post, h_res
    if not out_flag:
        return *results, None, None, None
    length = torch.linalg.vector_norm(x, dim=(-2, -1), dtype=mixes.dtype)
    inv_rms = torch.rsqrt(length.square() / (n * d) + norm_eps)
    return *results, inv_rms, mixes / inv_rms.unsqueeze(-1), h_pre


@checked
def npu_mhc_sinkhorn(
    x: Tensor, *, eps: float = 1e-6, num_iters: int = 20, out_flag: int = 0
) -> tuple[Tensor, None, None]:
    """Calls `mhc.sinkhorn`.

    Args:
        x: The logits, `[..., n, n]`.
        eps: As in `mhc.sinkhorn`.
        num_iters: The number of iterations.
        out_flag: Autograd needs no history, so the last two results are None with either value.
    """
    _check_flags(out_flag=out_flag)
    return mhc.sinkhorn(x, iters=num_iters, eps=eps), None, None


@checked
def npu_mhc_post(x: Tensor, h_res: Tensor | None, h_out: Tensor, h_post: Tensor) -> Tensor:
    """Calls `mhc.post`.

    Args:
        x: The streams.
        h_res: The mixing matrices, which are `comb` there.
        h_out: The sublayer's output, which is `h` there.
        h_post: Its weight in each stream, which is `post` there.
    """
    return mhc.post(h_out, x, h_post, h_res)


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
    """Calls `hstu.attention`.

    Args:
        q, k, v, seq_offsets, max_seq_len, alpha, causal, bias: As in `hstu.attention`.
        mask: It applies only when `causal`, and None is fastest.
    """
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
    """Returns the gradients of `q`, `k` and `v`, without running the forward.

    Args:
        grad: The result's gradient.
        q, k, v, seq_offsets, max_seq_len, alpha, causal, bias: As in `hstu.attention`.
    """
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
    """Calls `hstu.time_bias` with `repeat=2`.

    Args:
        ts_w: The weights, `[K + 1, layers]`.
        timestamps: `[B, S]`.
        bucketization_divisor: This is `bucket_divisor` there.
    """
    return hstu.time_bias(ts_w, timestamps, bucket_divisor=bucketization_divisor, repeat=2)


@checked
def rab_time_backward_triton(rab_time_grad: Tensor, bucket_timestamps: Tensor) -> Tensor:
    """Sums the time bias's gradient by bucket, into fp32 `[layers, 128]`.

    Args:
        rab_time_grad: `[layers, B, s, s]`.
        bucket_timestamps: Any tensor of `B (s/2)^2` integers from 0 to 127, each of which covers a
            2 x 2 block.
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


def _check_flags(**flags: int) -> None:
    for name, value in flags.items():
        if value not in (0, 1):
            raise ValueError(f"{name}: expected 0 or 1, got {value}")
