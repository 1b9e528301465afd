"""Manifold-constrained hyper-connections: `n` residual streams of width `d` a token.

Below, `...` is any number of leading dimensions, and `M = (2 + n) n`.
"""

import torch
from torch import Tensor

from hyperfuse._library import call, ops, refuse_backward

__all__ = ["post", "pre"]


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
    """Collapses the streams into a sublayer's input, and computes the coefficients for `post`.

    Takes `x [..., n, d]`, `fn [M, n d]`, `scale [3]` and `base [M]`. Returns `y [..., d]` in the
    type of `x`, and `post [..., n]` and `comb [..., n, n]` in fp32.
    """
    results: tuple[Tensor, Tensor, Tensor] = call(
        ops.mhc_pre.default, x, fn, scale, base, sinkhorn_iters, eps, norm_eps, post_mult
    )
    return results


def post(h: Tensor, x: Tensor, post: Tensor, comb: Tensor) -> Tensor:
    """Mixes the streams and adds a sublayer's output `h [..., d]`.

    Returns `x_new[j] = post[j] h + sum over i of comb[i, j] x[i]`, shaped and typed as `x`.
    """
    # Autocast gives a sublayer's output its own type, whatever the streams have.
    if h.dtype != x.dtype and h.is_floating_point() and torch.is_autocast_enabled(x.device.type):
        h = h.to(x.dtype)
    x_new: Tensor = call(ops.mhc_post.default, h, x, post, comb)
    return x_new


@torch.library.register_fake("hyperfuse::mhc_pre")
def _pre_shapes(x: Tensor, *_: object) -> tuple[Tensor, Tensor, Tensor]:
    if x.dim() < 2:
        raise ValueError(f"x: expected shape [..., n, d], got {list(x.shape)}")
    *leading, n, d = x.shape
    real = torch.promote_types(x.dtype, torch.float32)
    return (
        x.new_empty((*leading, d)),
        x.new_empty((*leading, n), dtype=real),
        x.new_empty((*leading, n, n), dtype=real),
    )


@torch.library.register_fake("hyperfuse::mhc_post")
def _post_shapes(_h: Tensor, x: Tensor, *_: object) -> Tensor:
    return x.new_empty(x.shape)


refuse_backward("hyperfuse::mhc_pre", "mhc.pre")
refuse_backward("hyperfuse::mhc_post", "mhc.post")
