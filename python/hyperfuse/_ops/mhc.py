"""The mHC operators' result shapes, for tracing, and their autograd formulas."""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.library import register_fake

from hyperfuse._ops.library import MaybeTensors, call, ops, register_with_backward, save_inputs


def _coefficients(like: Tensor, *shape: int) -> Tensor:
    return like.new_empty(shape, dtype=torch.promote_types(like.dtype, torch.float32))


def _sizes_of_streams(x: Tensor) -> tuple[list[int], int, int]:
    if x.dim() < 2:
        raise ValueError(f"x: expected shape [..., n, d], got {list(x.shape)}")
    *leading, n, d = x.shape
    return leading, n, d


def _collapse_shape(x: Tensor, *_: object) -> Tensor:
    leading, _n, d = _sizes_of_streams(x)
    return x.new_empty((*leading, d))


def _saved_shape(x: Tensor) -> Tensor:
    leading, n, _d = _sizes_of_streams(x)
    return _coefficients(x, *leading, ((2 + n) * n + 4) // 4 * 4)


def _pre_shapes(saves: bool, x: Tensor, *arguments: Any) -> MaybeTensors:
    h, _post, _comb, gate = arguments[3:7]
    leading, n, _d = _sizes_of_streams(x)
    return (
        _collapse_shape(x),
        _coefficients(x, *leading, n),
        _coefficients(x, *leading, n, n),
        None if h is None else x.new_empty(x.shape),
        None if gate is None else _coefficients(x, *leading, n),
        _saved_shape(x) if saves else None,
    )


def _gradient_shapes(x: Tensor, tensors: MaybeTensors, like_x: tuple[int, ...]) -> MaybeTensors:
    """Those at the positions `like_x` have the type of `x`, and the others are coefficients."""

    def gradient(position: int, tensor: Tensor) -> Tensor:
        return x.new_empty(tensor.shape) if position in like_x else _coefficients(x, *tensor.shape)

    return tuple(None if t is None else gradient(i, t) for i, t in enumerate(tensors))


def _pre_backward_shapes(*arguments: Any) -> MaybeTensors:
    wants_fn, x, fn, *others = arguments[6:16]
    return _gradient_shapes(x, (x, fn if wants_fn else None, *others), like_x=(0, 4))


def _save_with_sums(ctx: Any, inputs: tuple[Any, ...], output: tuple[Any, ...]) -> None:
    ctx.mark_non_differentiable(output[-1])
    # An unused x_new then costs no tensor of zeros.
    ctx.set_materialize_grads(False)
    save_inputs(ctx, inputs, output[-1])


def _for_all_inputs(ctx: Any, gradients: Any) -> MaybeTensors:
    gradients = (gradients,) if isinstance(gradients, Tensor) else gradients
    return *gradients, *(None for _ in ctx.settings)


def _pre_backward(ctx: Any, *grads: Tensor | None) -> MaybeTensors:
    saved, x, *weights_and_options = ctx.saved_tensors
    gate = weights_and_options[-2]
    leading, n, d = _sizes_of_streams(x)
    grad_y, grad_post, grad_comb, grad_x_new, grad_next_gate, _ = grads

    def or_zeros(grad: Tensor | None, like: Tensor, *tail: int) -> Tensor:
        return like.new_zeros((*leading, *tail)) if grad is None else grad

    gradients = call(
        ops.mhc_pre_backward.default,
        or_zeros(grad_y, x, d),
        or_zeros(grad_post, saved, n),
        or_zeros(grad_comb, saved, n, n),
        grad_x_new,
        None if gate is None else or_zeros(grad_next_gate, saved, n),
        saved,
        int(ctx.needs_input_grad[1]),
        x,
        *weights_and_options,
        *ctx.settings,
    )
    return _for_all_inputs(ctx, gradients)


def _register(
    name: str,
    shapes: Callable[..., object],
    gradient_shapes: Callable[..., object],
    setup_context: Callable[..., None] | None = None,
    backward: Callable[..., MaybeTensors] | None = None,
) -> None:
    """By default a backward takes the first result's gradient, then all that was saved."""

    def from_first_result(ctx: Any, grad: Tensor | None, *_: object) -> MaybeTensors:
        if grad is None:
            return (None,) * len(ctx.needs_input_grad)
        operator = getattr(ops, f"mhc_{name}_backward").default
        return _for_all_inputs(ctx, call(operator, grad, *ctx.saved_tensors, *ctx.settings))

    backward = backward or from_first_result
    register_with_backward("mhc", name, shapes, gradient_shapes, backward, setup_context)


def _first_like_x(_grad: Tensor, *tensors: Tensor) -> MaybeTensors:
    return _gradient_shapes(tensors[0], tensors, like_x=(0,))


register_fake("hyperfuse::mhc_pre_inference", partial(_pre_shapes, False))
_register("pre", partial(_pre_shapes, True), _pre_backward_shapes, _save_with_sums, _pre_backward)
_register(
    "head",
    lambda x, *_: (_collapse_shape(x), _saved_shape(x)),
    lambda grad, _saved, *inputs: _first_like_x(grad, *inputs[:4]),
    _save_with_sums,
)
_register(
    "post",
    lambda _h, x, *_: x.new_empty(x.shape),
    lambda _grad, *tensors: _gradient_shapes(tensors[1], tensors, like_x=(0, 1)),
)
_register("collapse", _collapse_shape, _first_like_x)
_register("distribute", lambda h, post: _coefficients(h, *post.shape, h.shape[-1]), _first_like_x)
_register(
    "broadcast",
    lambda x, weights: x.new_empty((x.shape[0] * weights.shape[0], *x.shape[1:])),
    _first_like_x,
)
_register(
    "sinkhorn",
    lambda logits, *_: _coefficients(logits, *logits.shape),
    lambda _grad, logits, *_: _coefficients(logits, *logits.shape),
)
