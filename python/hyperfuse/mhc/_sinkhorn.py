"""Sinkhorn's iteration on its own."""

from torch import Tensor

from hyperfuse._torch.autograd import define_backward
from hyperfuse._torch.checked import checked
from hyperfuse._torch.operator import Operator
from hyperfuse.mhc._shapes import coefficients, gradient_dtype


@checked
def sinkhorn(
    logits: Tensor, *, iters: int = 20, eps: float = 1e-6, eps_after_softmax: bool = True
) -> Tensor:
    """Turns logits into nearly doubly stochastic matrices.

    Args:
        logits: `[..., n, n]`.
        iters: The number of iterations, from 1 to 100.
        eps: Is added to the softmax, and to each sum that divides.
        eps_after_softmax: As in `mhc.pre`.

    Returns:
        `comb [..., n, n]`, in fp32.
    """
    return sinkhorn_op.call(
        logits=logits, iters=iters, eps=eps, eps_after_softmax=eps_after_softmax
    )["comb"]


sinkhorn_op = Operator("mhc_sinkhorn").register(
    lambda logits, **_: {"comb": coefficients(logits, *logits.shape)}
)
define_backward(sinkhorn_op, dtype_of=gradient_dtype)
