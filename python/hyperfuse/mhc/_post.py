"""`post`, the step after a sublayer."""

from torch import Tensor

from hyperfuse._torch.autocast import autocast_dtype
from hyperfuse._torch.autograd import define_backward
from hyperfuse._torch.checked import checked
from hyperfuse._torch.operator import Operator
from hyperfuse.mhc._shapes import gradient_dtype


@checked
def post(h: Tensor, x: Tensor, post: Tensor, comb: Tensor | None) -> Tensor:
    """Mixes the streams, and adds a sublayer's output to each.

    Args:
        h: The sublayer's output, `[..., d]`. Under autocast it is cast to the type of `x`.
        x: The streams, `[..., n, d]`.
        post: `[..., n]`, from `mhc.pre`.
        comb: `[..., n, n]`, from `mhc.pre`. None is the identity.

    Returns:
        `x_new[j] = post[j] h + sum over i of comb[i, j] x[i]`, with the shape and type of `x`.
    """
    comb = identity_comb(post) if comb is None else comb
    return post_op.call(h=as_streams(h, x), x=x, post=post, comb=comb)["x_new"]


def identity_comb(post: Tensor) -> Tensor:
    """The schemas need a tensor, so they take a `comb` of shape `[..., n, 0]` for the identity."""
    return post.detach().unsqueeze(-1).narrow(-1, 0, 0)


def as_streams(h: Tensor, x: Tensor) -> Tensor:
    """Autocast gives a sublayer's output its own type, whatever the streams have."""
    if h.dtype != x.dtype and h.is_floating_point() and autocast_dtype(x):
        return h.to(x.dtype)
    return h


def post_flops(x: Tensor, **_: object) -> int:
    return 2 * x.numel() * (x.shape[-2] + 1)


post_op = Operator("mhc_post").register(lambda x, **_: {"x_new": x.new_empty(x.shape)}, post_flops)
define_backward(post_op, lambda x, **_: 2 * post_flops(x), dtype_of=gradient_dtype)
