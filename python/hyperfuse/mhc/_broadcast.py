"""Weighted sums and copies between a token's row and its streams."""

from torch import Tensor

from hyperfuse._torch.autograd import define_backward
from hyperfuse._torch.checked import checked
from hyperfuse._torch.operator import Named, Operator
from hyperfuse.mhc._shapes import coefficients, gradient_dtype, sizes_of_streams, y_and_saved


@checked
def collapse(
    x: Tensor, gate: Tensor, *, out_norm_weight: Tensor | None = None, out_norm_eps: float = 1e-6
) -> Tensor:
    """Sums the streams with given gates: `y = sum over i of gate[i] x[i]`.

    Args:
        x: The streams, `[..., n, d]`.
        gate: `[..., n]`.
        out_norm_weight, out_norm_eps: As in `mhc.pre`.

    Returns:
        `y [..., d]`, in the type of `x`.
    """
    if out_norm_weight is None:
        return collapse_op.call(x=x, gate=gate)["y"]
    return collapse_norm_op.call(
        x=x, gate=gate, out_norm_weight=out_norm_weight, out_norm_eps=out_norm_eps
    )["y"]


@checked
def distribute(h: Tensor, post: Tensor) -> Tensor:
    """Scales a sublayer's output for each stream: `out[..., j, :] = post[..., j] h`.

    Args:
        h: `[..., d]`.
        post: `[..., n]`.

    Returns:
        `[..., n, d]`, always in fp32.
    """
    return distribute_op.call(h=h, post=post)["out"]


@checked
def broadcast(x: Tensor, weights: Tensor) -> Tensor:
    """Copies each sequence into `N` weighted streams: `out[b N + j] = x[b] weights[j]`.

    Args:
        x: `[B, S, d]`.
        weights: `[N]`.

    Returns:
        `[B N, S, d]`, in the type of `x`.
    """
    return broadcast_op.call(x=x, weights=weights)["out"]


def _collapse_shapes(x: Tensor, **_: object) -> Named:
    leading, _n, d = sizes_of_streams(x)
    return {"y": x.new_empty((*leading, d))}


collapse_op = Operator("mhc_collapse").register(_collapse_shapes, lambda x, **_: 2 * x.numel())
define_backward(collapse_op, lambda x, **_: 4 * x.numel(), dtype_of=gradient_dtype)
collapse_norm_op = Operator("mhc_collapse_norm").register(y_and_saved, lambda x, **_: 2 * x.numel())
define_backward(collapse_norm_op, lambda x, **_: 4 * x.numel(), dtype_of=gradient_dtype)
distribute_op = Operator("mhc_distribute").register(
    lambda h, post: {"out": coefficients(h, *post.shape, *h.shape[-1:])}
)
distribute_backward_op = define_backward(distribute_op, dtype_of=gradient_dtype)
broadcast_op = Operator("mhc_broadcast").register(
    lambda x, weights: {"out": x.new_empty((x.shape[0] * weights.shape[0], *x.shape[1:]))}
)
define_backward(broadcast_op, dtype_of=gradient_dtype)
