"""Every form of `pre`, the step before a sublayer, and `head`."""

from functools import partial
from typing import Any

from torch import Tensor

from hyperfuse._torch.autograd import define_backward
from hyperfuse._torch.checked import checked
from hyperfuse._torch.operator import Named, Operator
from hyperfuse.mhc._post import as_streams, identity_comb, post_flops
from hyperfuse.mhc._shapes import coefficients, gradient_dtype, sizes_of_streams, y_and_saved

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

    Args:
        x: The streams, `[..., n, d]`, in bf16, fp16 or fp32.
        fn: `[M, n d]`, which projects a token's streams to the logits of its coefficients.
        scale: `[3]`, which multiplies the logits of the gates, of `post` and of `comb`.
        base: `[M]`, which is added to the scaled logits.
        sinkhorn_iters: The number of Sinkhorn's iterations, from 1 to 100.
        eps: Is added to the gates, and to Sinkhorn's sums.
        norm_eps: Is added to the streams' mean square.
        post_mult: Multiplies `post`, which is a sigmoid.
        out_norm_weight: `[d]`. If it is given, `y` goes through an RMS norm with this weight.
        out_norm_eps: The epsilon of that norm.
        mix_streams: If False, there is no Sinkhorn: `M = 2 n`, `scale` is `[2]`, and `comb` is
            None.
        post_eps: Is added to `post`.
        eps_after_softmax: If False, Sinkhorn's softmax has `eps` in its divisor, as in torchtitan.
        norm_eps_inside_sqrt: If False, `norm_eps` is added to the streams' RMS, as in
            Megatron-Core.

    Returns:
        `y [..., d]` in the type of `x`, and `post [..., n]` and `comb [..., n, n]` in fp32.
    """
    mixing = sinkhorn_iters, eps, eps_after_softmax, mix_streams, post_mult, post_eps
    norms = norm_eps, norm_eps_inside_sqrt, out_norm_weight, out_norm_eps
    results = _run(x, fn, scale, base, mixing, norms)
    return results["y"], results["post"], results["comb"]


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
    """Runs `post`, and then `pre` of its result, in one pass over the streams.

    Args:
        h, x, post, comb: As in `mhc.post`.
        fn, scale, base, sinkhorn_iters, eps, norm_eps, post_mult: As in `mhc.pre`.
        out_norm_weight, out_norm_eps, mix_streams, post_eps: As in `mhc.pre`.
        eps_after_softmax, norm_eps_inside_sqrt: As in `mhc.pre`.

    Returns:
        `x_new, y, post, comb`.
    """
    mixing = sinkhorn_iters, eps, eps_after_softmax, mix_streams, post_mult, post_eps
    norms = norm_eps, norm_eps_inside_sqrt, out_norm_weight, out_norm_eps
    results = _run(x, fn, scale, base, mixing, norms, (h, post, comb))
    return results["x_new"], results["y"], results["post"], results["comb"]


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
    """Runs `pre` in DeepSeek-V4.1's form, which collapses by the previous step's gate.

    Args:
        x: The streams, `[..., n, d]`.
        gate: `[..., n]`, the previous step's `next_gate`. A model starts from `(1, 0, 0, 0)`.
        fn, scale, base, sinkhorn_iters, eps, norm_eps, post_mult: As in `mhc.pre`.
        out_norm_weight, out_norm_eps, mix_streams, post_eps: As in `mhc.pre`.
        eps_after_softmax, norm_eps_inside_sqrt: As in `mhc.pre`.

    Returns:
        `y, post, comb, next_gate`.
    """
    mixing = sinkhorn_iters, eps, eps_after_softmax, mix_streams, post_mult, post_eps
    norms = norm_eps, norm_eps_inside_sqrt, out_norm_weight, out_norm_eps
    results = _run(x, fn, scale, base, mixing, norms, gate=gate)
    return results["y"], results["post"], results["comb"], results["next_gate"]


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
    """Runs `post`, and then `pre_shifted` of its result, in one pass over the streams.

    Args:
        h, x, post, comb: As in `mhc.post`.
        gate: As in `mhc.pre_shifted`.
        fn, scale, base, sinkhorn_iters, eps, norm_eps, post_mult: As in `mhc.pre`.
        out_norm_weight, out_norm_eps, mix_streams, post_eps: As in `mhc.pre`.
        eps_after_softmax, norm_eps_inside_sqrt: As in `mhc.pre`.

    Returns:
        `x_new, y, post, comb, next_gate`.
    """
    mixing = sinkhorn_iters, eps, eps_after_softmax, mix_streams, post_mult, post_eps
    norms = norm_eps, norm_eps_inside_sqrt, out_norm_weight, out_norm_eps
    results = _run(x, fn, scale, base, mixing, norms, (h, post, comb), gate=gate)
    return results["x_new"], results["y"], results["post"], results["comb"], results["next_gate"]


@checked
def head(
    x: Tensor,
    fn: Tensor,
    scale: Tensor,
    base: Tensor,
    *,
    eps: float = 1e-6,
    norm_eps: float = 1e-6,
    norm_eps_inside_sqrt: bool = True,
    out_norm_weight: Tensor | None = None,
    out_norm_eps: float = 1e-6,
) -> Tensor:
    """Collapses the streams after the last layer. It is `mhc.pre` without `post` and `comb`.

    Args:
        x: The streams, `[..., n, d]`.
        fn: `[n, n d]`.
        scale: `[1]`.
        base: `[n]`.
        eps, norm_eps, norm_eps_inside_sqrt, out_norm_weight, out_norm_eps: As in `mhc.pre`.

    Returns:
        `y [..., d]`, in the type of `x`.
    """
    arguments = {"x": x, "fn": fn, "scale": scale, "base": base, "eps": eps, "norm_eps": norm_eps}
    arguments["norm_eps_inside_sqrt"] = norm_eps_inside_sqrt
    if out_norm_weight is None:
        return head_op.call(**arguments)["y"]
    return head_norm_op.call(
        **arguments, out_norm_weight=out_norm_weight, out_norm_eps=out_norm_eps
    )["y"]


def _run(
    x: Tensor,
    fn: Tensor,
    scale: Tensor,
    base: Tensor,
    mixing: tuple[int, float, bool, bool, float, float],
    norms: tuple[float, bool, Tensor | None, float],
    previous: tuple[Tensor, Tensor, Tensor | None] | None = None,
    gate: Tensor | None = None,
) -> Named:
    iters, eps, eps_after_softmax, mix_streams, post_mult, post_eps = mixing
    norm_eps, norm_eps_inside_sqrt, out_norm_weight, out_norm_eps = norms
    h = post = comb = None
    if previous is not None:
        h, post, comb = previous
        h, comb = as_streams(h, x), identity_comb(post) if comb is None else comb
    results = pre_inference_op.call(
        x=x,
        fn=fn,
        scale=scale,
        base=base,
        h=h,
        post=post,
        comb=comb,
        gate=gate,
        sinkhorn_iters=iters,
        eps=eps,
        eps_after_softmax=eps_after_softmax,
        mix_streams=mix_streams,
        post_mult=post_mult,
        post_eps=post_eps,
        norm_eps=norm_eps,
        norm_eps_inside_sqrt=norm_eps_inside_sqrt,
        out_norm_weight=out_norm_weight,
        out_norm_eps=out_norm_eps,
    )
    return results if mix_streams else results | {"comb": None}


def _pre_shapes(
    x: Tensor, h: Tensor | None, gate: Tensor | None, mix_streams: bool, **_: object
) -> Named:
    leading, n, _d = sizes_of_streams(x)
    return y_and_saved(x) | {
        "post": coefficients(x, *leading, n),
        "comb": coefficients(x, *leading, n, n if mix_streams else 0),
        "x_new": None if h is None else x.new_empty(x.shape),
        "next_gate": None if gate is None else coefficients(x, *leading, n),
    }


def _flops(x: Tensor, fn: Tensor, h: Tensor | None = None, times: int = 1, **_: object) -> int:
    return times * (2 * x.numel() * (fn.shape[0] + 1) + (0 if h is None else post_flops(x)))


def _fill_gradients(grads: Named, kept: Named) -> Named:
    """Returns zeros for those that are None. The backward can do without that of `x_new`."""
    leading, n, d = sizes_of_streams(kept["x"])
    tails = {"y": [d], "post": [n], "comb": [n, n if kept["mix_streams"] else 0]}
    if kept["gate"] is not None:
        tails["next_gate"] = [n]
    return {
        name: kept["x" if name == "y" else "saved"].new_zeros(leading + tail)
        for name, tail in tails.items()
        if grads[name] is None
    }


pre_op = Operator("mhc_pre").register(_pre_shapes, _flops)
pre_inference_op = Operator("mhc_pre_inference").register(
    lambda **arguments: _pre_shapes(**arguments) | {"saved": None}, _flops
)
pre_backward_op = define_backward(
    pre_op,
    partial(_flops, times=2),
    fill=_fill_gradients,
    dtype_of=gradient_dtype,
    inference=pre_inference_op,
)
head_op = Operator("mhc_head").register(y_and_saved, _flops)
define_backward(head_op, partial(_flops, times=2), dtype_of=gradient_dtype)
head_norm_op = Operator("mhc_head_norm").register(y_and_saved, _flops)
define_backward(head_norm_op, partial(_flops, times=2), dtype_of=gradient_dtype)
