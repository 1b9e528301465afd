"""`pre`'s projection on its own."""

from functools import partial

from torch import Tensor

from hyperfuse._torch.autograd import define_backward
from hyperfuse._torch.checked import checked
from hyperfuse._torch.operator import Named, Operator
from hyperfuse.mhc._shapes import coefficients, gradient_dtype, sizes_of_streams


@checked
def logits(x: Tensor, fn: Tensor, *, norm_eps: float = 1e-6) -> Tensor:
    """Projects each token's normalised streams, for coefficients of your own making.

    Args:
        x: The streams, `[..., n, d]`.
        fn: `[M, n d]`, for any M up to 128.
        norm_eps: Is added to the streams' mean square.

    Returns:
        `(fn . f) / sqrt(mean(f^2) + norm_eps)` as `[..., M]` in fp32, where `f` is a token's `n d`
        values.
    """
    return logits_op.call(x=x, fn=fn, norm_eps=norm_eps)["logits"]


def _shapes(x: Tensor, fn: Tensor, **_: object) -> Named:
    leading, _n, _d = sizes_of_streams(x)
    if fn.dim() != 2:
        raise ValueError(f"fn: expected shape [M, n d], got {list(fn.shape)}")
    rows = fn.shape[0]
    return {"logits": coefficients(x, *leading, rows), "saved": coefficients(x, *leading, rows + 1)}


def _flops(x: Tensor, fn: Tensor, times: int = 1, **_: object) -> int:
    return times * 2 * x.numel() * fn.shape[0]


logits_op = Operator("mhc_logits").register(_shapes, _flops)
define_backward(logits_op, partial(_flops, times=2), dtype_of=gradient_dtype)
