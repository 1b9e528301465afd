"""Manifold-constrained hyper-connections: `n` residual streams of width `d` a token.

Below, `...` is any number of leading dimensions, and `M = (2 + n) n`. Every function is
differentiable in every tensor.
"""

from typing import Any

import torch
from torch import Tensor

from hyperfuse._arguments import checked
from hyperfuse._ops import mhc as _ops

__all__ = [
    "broadcast",
    "collapse",
    "distribute",
    "head",
    "post",
    "post_pre",
    "post_pre_shifted",
    "pre",
    "pre_shifted",
    "sinkhorn",
]

# None without `mix_streams`. `Tensor | None` would make every typed caller test for that.
_Comb = Any


@checked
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
    out_norm_weight: Tensor | None = None,
    out_norm_eps: float = 1e-6,
    mix_streams: bool = True,
    post_eps: float = 0.0,
    eps_after_softmax: bool = True,
    norm_eps_inside_sqrt: bool = True,
) -> tuple[Tensor, Tensor, _Comb]:
    """Collapses the streams into a sublayer's input, and computes the coefficients for `post`.

    Takes `x [..., n, d]`, `fn [M, n d]`, `scale [3]` and `base [M]`. Returns `y [..., d]` in the
    type of `x`, and `post [..., n]` and `comb [..., n, n]` in fp32. With `out_norm_weight [d]`, `y`
    goes through an RMS norm with that weight. `post_eps` is added to `post`.

    Without `mix_streams`, `M = 2 n`, `scale` is `[2]`, and `comb` is None. Without
    `eps_after_softmax`, as in torchtitan, Sinkhorn's softmax has `eps` in its divisor. Without
    `norm_eps_inside_sqrt`, as in Megatron-Core, `norm_eps` is added to the streams' RMS.
    """
    results = _ops.pre_inference.call(
        x=x,
        fn=fn,
        scale=scale,
        base=base,
        sinkhorn_iters=sinkhorn_iters,
        eps=eps,
        norm_eps=norm_eps,
        post_mult=post_mult,
        out_norm_weight=out_norm_weight,
        out_norm_eps=out_norm_eps,
        mix_streams=mix_streams,
        post_eps=post_eps,
        eps_after_softmax=eps_after_softmax,
        norm_eps_inside_sqrt=norm_eps_inside_sqrt,
    )
    comb = results["comb"] if mix_streams else None
    return results["y"], results["post"], comb


@checked
def post(h: Tensor, x: Tensor, post: Tensor, comb: Tensor | None) -> Tensor:
    """Mixes the streams and adds a sublayer's output `h [..., d]`.

    Returns `x_new[j] = post[j] h + sum over i of comb[i, j] x[i]`, shaped and typed as `x`.
    `comb=None` is the identity.
    """
    comb = _identity(post) if comb is None else comb
    return _ops.post.call(h=_as_streams(h, x), x=x, post=post, comb=comb)["x_new"]


@checked
def post_pre(
    h: Tensor,
    x: Tensor,
    post: Tensor,
    comb: Tensor | None,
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
) -> tuple[Tensor, Tensor, Tensor, _Comb]:
    """`post`, then `pre` of its result, in one pass. Returns `x_new, y, post, comb`."""
    results = _ops.pre_inference.call(
        h=_as_streams(h, x),
        x=x,
        post=post,
        comb=_identity(post) if comb is None else comb,
        fn=fn,
        scale=scale,
        base=base,
        sinkhorn_iters=sinkhorn_iters,
        eps=eps,
        norm_eps=norm_eps,
        post_mult=post_mult,
        out_norm_weight=out_norm_weight,
        out_norm_eps=out_norm_eps,
        mix_streams=mix_streams,
        post_eps=post_eps,
        eps_after_softmax=eps_after_softmax,
        norm_eps_inside_sqrt=norm_eps_inside_sqrt,
    )
    comb = results["comb"] if mix_streams else None
    return results["x_new"], results["y"], results["post"], comb


@checked
def pre_shifted(
    x: Tensor,
    gate: Tensor,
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
) -> tuple[Tensor, Tensor, _Comb, Tensor]:
    """`pre` with `y` collapsed by the given `gate [..., n]`. Returns `y, post, comb, next_gate`."""
    results = _ops.pre_inference.call(
        x=x,
        gate=gate,
        fn=fn,
        scale=scale,
        base=base,
        sinkhorn_iters=sinkhorn_iters,
        eps=eps,
        norm_eps=norm_eps,
        post_mult=post_mult,
        out_norm_weight=out_norm_weight,
        out_norm_eps=out_norm_eps,
        mix_streams=mix_streams,
        post_eps=post_eps,
        eps_after_softmax=eps_after_softmax,
        norm_eps_inside_sqrt=norm_eps_inside_sqrt,
    )
    comb = results["comb"] if mix_streams else None
    return results["y"], results["post"], comb, results["next_gate"]


@checked
def post_pre_shifted(
    h: Tensor,
    x: Tensor,
    post: Tensor,
    comb: Tensor | None,
    gate: Tensor,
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
) -> tuple[Tensor, Tensor, Tensor, _Comb, Tensor]:
    """`post`, then `pre_shifted` of its result. Returns `x_new, y, post, comb, next_gate`."""
    results = _ops.pre_inference.call(
        h=_as_streams(h, x),
        x=x,
        post=post,
        comb=_identity(post) if comb is None else comb,
        gate=gate,
        fn=fn,
        scale=scale,
        base=base,
        sinkhorn_iters=sinkhorn_iters,
        eps=eps,
        norm_eps=norm_eps,
        post_mult=post_mult,
        out_norm_weight=out_norm_weight,
        out_norm_eps=out_norm_eps,
        mix_streams=mix_streams,
        post_eps=post_eps,
        eps_after_softmax=eps_after_softmax,
        norm_eps_inside_sqrt=norm_eps_inside_sqrt,
    )
    comb = results["comb"] if mix_streams else None
    return results["x_new"], results["y"], results["post"], comb, results["next_gate"]


@checked
def collapse(x: Tensor, gate: Tensor) -> Tensor:
    """Returns `y = sum over i of gate[i] x[i]`, for `x [..., n, d]` and `gate [..., n]`."""
    return _ops.collapse.call(x=x, gate=gate)["y"]


@checked
def head(
    x: Tensor, fn: Tensor, scale: Tensor, base: Tensor, *, eps: float = 1e-6, norm_eps: float = 1e-6
) -> Tensor:
    """The `y` of `pre` alone, for after the last layer: `fn [n, n d]`, `scale [1]`, `base [n]`."""
    return _ops.head.call(x=x, fn=fn, scale=scale, base=base, eps=eps, norm_eps=norm_eps)["y"]


@checked
def sinkhorn(
    logits: Tensor, *, iters: int = 20, eps: float = 1e-6, eps_after_softmax: bool = True
) -> Tensor:
    """Turns `logits [..., n, n]` into nearly doubly stochastic fp32 matrices."""
    return _ops.sinkhorn.call(
        logits=logits, iters=iters, eps=eps, eps_after_softmax=eps_after_softmax
    )["comb"]


@checked
def distribute(h: Tensor, post: Tensor) -> Tensor:
    """Returns `out[..., j, :] = post[..., j] h` in fp32, for `h [..., d]` and `post [..., n]`."""
    return _ops.distribute.call(h=h, post=post)["out"]


@checked
def broadcast(x: Tensor, weights: Tensor) -> Tensor:
    """Returns `out[b N + j] = x[b] weights[j]`, for `x [B, S, d]` and `weights [N]`."""
    return _ops.broadcast.call(x=x, weights=weights)["out"]


def _identity(post: Tensor) -> Tensor:
    """To the operators, whose schemas need a tensor, that is a `comb` of shape `[..., n, 0]`."""
    return post.detach().unsqueeze(-1).narrow(-1, 0, 0)


def _as_streams(h: Tensor, x: Tensor) -> Tensor:
    """Autocast gives a sublayer's output its own type, whatever the streams have."""
    if h.dtype != x.dtype and h.is_floating_point() and torch.is_autocast_enabled(x.device.type):
        return h.to(x.dtype)
    return h
