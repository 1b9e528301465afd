"""Gives `post` and the next `pre` the backward of `post_pre`, in a host that calls them apart.

Apart, their backwards and the sum of the streams' two gradients move nearly twice the bytes. Each
call leaves a note on a result, so a host that replaces that tensor gets the separate backwards.
The streams are flat here: `[..., n d]`.
"""

from typing import Any

import torch
from torch import Tensor
from torch.compiler import is_compiling

from hyperfuse import mhc
from hyperfuse._torch import private
from hyperfuse.mhc._pre import pre_backward_op, pre_op

_POST_INPUTS = "_hyperfuse_post_inputs"  # On `x_new`.
_RESIDUAL = "_hyperfuse_residual"  # On `comb`: the streams, and their alias for the next `post`.
_WEIGHTS = ("fn", "scale", "base", "out_norm_weight")
_PREVIOUS = ("h", "x", "post", "comb")


def _may_fuse() -> bool:
    """Hooks on saved tensors would offload them twice, or find others when they recompute."""
    return not (
        is_compiling()
        or not torch.is_grad_enabled()
        or private.are_transforms_active()
        or private.top_saved_tensors_hooks(True)
    )


def _is_gradient_read(x_new: Tensor) -> bool:
    """Says whether a hook, `autograd.grad` or `backward(inputs=...)` may read the gradient."""
    is_partial = not private.is_whole_backward()
    return private.has_gradient_hooks(x_new) or x_new.retains_grad or is_partial


class _PreAfterPost(torch.autograd.Function):
    """Its backward skips `x_new` and goes to `post`'s inputs, unless that gradient is read."""

    @staticmethod
    def forward(ctx: Any, settings: dict[str, Any], x_new: Tensor, *tensors: Tensor) -> Any:
        named = dict(zip(_WEIGHTS + _PREVIOUS, tensors, strict=True))
        weights = {name: named[name] for name in _WEIGHTS}
        results = pre_op.call(x=x_new.view_as(named["x"]), **weights, **settings)
        ctx.save_for_backward(results["saved"], x_new, *tensors)
        ctx.settings = settings
        return x_new.view_as(x_new), results["y"], results["post"], results["comb"]

    @staticmethod
    def backward(ctx: Any, grad_residual: Tensor, *grads: Tensor) -> Any:
        saved, x_new, *tensors = ctx.saved_tensors
        named = dict(zip(_WEIGHTS + _PREVIOUS, tensors, strict=True))
        shape = named["x"].shape
        arguments = {"saved": saved, "wants_fn": int(ctx.needs_input_grad[2]), **ctx.settings}
        arguments.update(zip(("grad_y", "grad_post", "grad_comb"), grads, strict=True))
        if _is_gradient_read(x_new):
            weights = {name: named[name] for name in _WEIGHTS}
            found = pre_backward_op.call(x=x_new.view(shape), **weights, **arguments)
            grad_x_new = grad_residual + found.pop("grad_x").flatten(-2)
        else:
            later = grad_residual.reshape(shape)
            found = pre_backward_op.call(grad_x_new=later, **named, **arguments)
            grad_x_new = None
        return None, grad_x_new, *(found.get(f"grad_{name}") for name in named)


def pre(
    x: Tensor,
    streams: int,
    *weights: Tensor,
    out_norm_weight: Tensor | None = None,
    **settings: Any,
) -> tuple[Tensor, ...]:
    """Returns `y, post, comb`."""
    previous: Any
    node, previous = (None, None) if is_compiling() else vars(x).pop(_POST_INPUTS, (None, None))
    # The fused backward recomputes `x` and skips its node. So nothing may have changed it in place,
    # nor given it another node, as a reentrant checkpoint does to its results.
    is_from_post = previous is not None and x.grad_fn is node and private.version_of(x) == 0
    if not (is_from_post and _may_fuse()) or previous[1].shape[-2] != streams:
        return mhc.pre(
            x.unflatten(-1, (streams, -1)), *weights, out_norm_weight=out_norm_weight, **settings
        )
    residual, y, post, comb = _PreAfterPost.apply(settings, x, *weights, out_norm_weight, *previous)
    vars(comb)[_RESIDUAL] = x, x.grad_fn, residual
    return y, post, comb


def post(h: Tensor, x: Tensor, post: Tensor, comb: Tensor) -> Tensor:
    may_fuse = _may_fuse()
    if not is_compiling():
        source, node, residual = vars(comb).pop(_RESIDUAL, (None, None, None))
        x = residual if may_fuse and x is source and x.grad_fn is node else x
    inputs = h, x.unflatten(-1, (post.shape[-1], -1)), post, comb
    # Not `flatten`: Megatron-Core replaces a layer's result if that is a view.
    x_new: Tensor = private.unsafe_view(mhc.post(*inputs), x.shape)
    if may_fuse and x_new.requires_grad:
        vars(x_new)[_POST_INPUTS] = x_new.grad_fn, inputs
    return x_new
