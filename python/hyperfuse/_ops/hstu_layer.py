"""The whole layer and its parts, with their results' shapes and their backwards' arguments."""

from functools import partial
from typing import Any

import torch
from torch import Tensor

from hyperfuse._ops.autograd import Sum, refuse_backward, register_backward
from hyperfuse._ops.operator import Named, Operator

# In the order of the C++ DType.
_DTYPES = (torch.bfloat16, torch.float16, torch.float32, torch.float64)


def dtype_number(dtype: torch.dtype | None) -> int | None:
    if dtype is not None and dtype not in _DTYPES:
        raise ValueError(f"dtype: expected bfloat16, float16, float32 or float64, got {dtype}")
    return None if dtype is None else _DTYPES.index(dtype)


def _empty(like: Tensor, shape: Any, dtype: int | None = None) -> Tensor:
    return like.new_empty(shape, dtype=like.dtype if dtype is None else _DTYPES[dtype])


def _layer_norm_shapes(x: Tensor, update: Tensor | None, dtype: int | None, **_: object) -> Named:
    if update is None:
        return {"y": _empty(x, x.shape, dtype)}
    return {"y": _empty(update, x.shape, dtype), "x_new": _empty(x, x.shape)}


def _gated_norm_shapes(u: Tensor, concat: bool, **_: object) -> Named:
    if u.dim() != 2:
        raise ValueError(f"u: expected shape [total, H Dv], got {list(u.shape)}")
    return {"y": _empty(u, (u.shape[0], u.shape[1] * (3 if concat else 1)))}


def _layer_shapes(x: Tensor, uvqk_weight: Tensor, output_weight: Tensor, **arguments: Any) -> Named:
    def rows(*sizes: int) -> Tensor:
        return _empty(uvqk_weight, (x.shape[0], *sizes))

    heads, v_dim, width = arguments["heads"], arguments["v_dim"], uvqk_weight.shape[0]
    shapes = {
        "x_new": _empty(x, x.shape),
        "next_update": rows(x.shape[1]),
        "saved_attended": rows(heads, v_dim),
    }
    if arguments["recompute"]:
        return shapes
    return shapes | {
        "saved_normed": rows(x.shape[1]),
        "saved_uvqk": rows(width),
        "saved_activated": None if arguments["silu_on_u_only"] else rows(width - heads * v_dim),
        "saved_gated": rows(output_weight.shape[1]),
    }


def _gradient_shapes(backward: Operator, **arguments: Any) -> Named:
    names = (result.removeprefix("grad_") for result in backward.result_names)
    wanted = (name for name in names if arguments.get(f"wants_{name}", True))
    return {f"grad_{name}": _empty(arguments[name], arguments[name].shape) for name in wanted}


def _norm_backward_arguments(grads: Named, wanted: set[str], _kept: Named) -> Named:
    return {
        "grad_y": grads["y"],
        "wants_weight": "weight" in wanted,
        "wants_bias": "bias" in wanted,
    }


def _layer_norm_backward_arguments(grads: Named, wanted: set[str], kept: Named) -> Named:
    if grads["y"] is None:
        grads = grads | {"y": torch.zeros_like(kept["x"])}
    return _norm_backward_arguments(grads, wanted, kept) | {"grad_x_new": grads["x_new"]}


def _layer_backward_arguments(grads: Named, wanted: set[str], kept: Named) -> Named:
    grad = grads["next_update"]
    if grad is None:
        grad = kept["uvqk_weight"].new_zeros(kept["x"].shape)
    flags = {flag: name in wanted for name, flag in _LAYER_WANTS.items()}
    return {"grad_x_new": grads["x_new"], "grad_next_update": grad, **flags}


def _backward(name: str) -> Operator:
    backward = Operator(name)
    backward.register_shapes(partial(_gradient_shapes, backward))
    return backward


layer_norm, layer_norm_backward = Operator("hstu_layer_norm"), _backward("hstu_layer_norm_backward")
layer_norm.register_shapes(_layer_norm_shapes)
register_backward(
    layer_norm,
    layer_norm_backward,
    _layer_norm_backward_arguments,
    total=Sum("x_new", "x", "update"),
)

silu, silu_backward = Operator("hstu_silu"), _backward("hstu_silu_backward")
silu.register_shapes(lambda x: {"y": _empty(x, x.shape)})
register_backward(silu, silu_backward, lambda grads, *_: {"grad_y": grads["y"]})

gated_norm, gated_norm_backward = Operator("hstu_gated_norm"), _backward("hstu_gated_norm_backward")
gated_norm.register_shapes(_gated_norm_shapes)
register_backward(gated_norm, gated_norm_backward, _norm_backward_arguments)

bias_gradient = Operator("hstu_bias_gradient")
bias_gradient.register_shapes(
    lambda grad_y, dtype: {"grad_bias": _empty(grad_y, grad_y.shape[1:], dtype)}
)
refuse_backward(bias_gradient, "hstu.bias_gradient")

layer, layer_backward = Operator("hstu_layer"), _backward("hstu_layer_backward")
layer.register_shapes(_layer_shapes)
_LAYER_WANTS = {
    name.removeprefix("wants_"): name
    for name in layer_backward.defaults
    if name.startswith("wants_")
}
register_backward(
    layer, layer_backward, _layer_backward_arguments, total=Sum("x_new", "x", "update")
)

paged_layer = Operator("hstu_paged_layer")
paged_layer.register_shapes(_layer_shapes)
refuse_backward(paged_layer, "a layer with a cache")
