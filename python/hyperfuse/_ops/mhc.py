"""The mHC operators, with their results' shapes and their backwards' arguments."""

from collections.abc import Callable
from functools import partial

import torch
from torch import Tensor

from hyperfuse._ops.autograd import BackwardArguments, register_backward
from hyperfuse._ops.library import ops
from hyperfuse._ops.operator import Named, Operator

# By the number of streams, from 1 to 8.
_SAVED_SIZES = {n: ops.saved_size(n) for n in range(1, 9)}


def _coefficients(like: Tensor, *shape: int) -> Tensor:
    return like.new_empty(shape, dtype=torch.promote_types(like.dtype, torch.float32))


def _sizes_of_streams(x: Tensor) -> tuple[list[int], int, int]:
    if x.dim() < 2:
        raise ValueError(f"x: expected shape [..., n, d], got {list(x.shape)}")
    *leading, n, d = x.shape
    return leading, n, d


def _collapse_shapes(x: Tensor, **_: object) -> Named:
    leading, _n, d = _sizes_of_streams(x)
    return {"y": x.new_empty((*leading, d))}


def _head_shapes(x: Tensor, **_: object) -> Named:
    leading, n, _d = _sizes_of_streams(x)
    if not 1 <= n <= len(_SAVED_SIZES):
        raise ValueError(f"x: expected 1 to {len(_SAVED_SIZES)} streams, got {n}")
    return _collapse_shapes(x) | {"saved": _coefficients(x, *leading, _SAVED_SIZES[int(n)])}


def _pre_shapes(
    x: Tensor, h: Tensor | None, gate: Tensor | None, mix_streams: bool, **_: object
) -> Named:
    leading, n, _d = _sizes_of_streams(x)
    return _head_shapes(x) | {
        "post": _coefficients(x, *leading, n),
        "comb": _coefficients(x, *leading, n, n if mix_streams else 0),
        "x_new": None if h is None else x.new_empty(x.shape),
        "next_gate": None if gate is None else _coefficients(x, *leading, n),
    }


def _distribute_shapes(h: Tensor, post: Tensor) -> Named:
    return {"out": _coefficients(h, *post.shape, *h.shape[-1:])}


def _broadcast_shapes(x: Tensor, weights: Tensor) -> Named:
    return {"out": x.new_empty((x.shape[0] * weights.shape[0], *x.shape[1:]))}


def _gradient_shapes(backward: Operator, wants_fn: int = 1, **arguments: Tensor | None) -> Named:
    """Those of `x` and `h` have their type, and the others that of the coefficients."""
    shapes = {}
    for result in backward.result_names:
        name = result.removeprefix("grad_")
        if (tensor := arguments[name]) is not None and (wants_fn or name != "fn"):
            is_stream = name in ("x", "h")
            shapes[result] = (
                tensor.new_empty(tensor.shape)
                if is_stream
                else _coefficients(tensor, *tensor.shape)
            )
    return shapes


def _only_grad(grads: Named, *_: object) -> Named:
    (grad,) = grads.values()
    return {"grad": grad}


def _pre_backward_arguments(grads: Named, wanted: set[str], kept: Named) -> Named:
    """The backward can do without the gradient of `x_new` only."""
    leading, n, d = _sizes_of_streams(kept["x"])

    def or_zeros(name: str, like: Tensor, *tail: int) -> Tensor:
        grad: Tensor | None = grads[name]
        return like.new_zeros((*leading, *tail)) if grad is None else grad

    saved = kept["saved"]
    return {
        "grad_y": or_zeros("y", kept["x"], d),
        "grad_post": or_zeros("post", saved, n),
        "grad_comb": or_zeros("comb", saved, n, n if kept["mix_streams"] else 0),
        "grad_x_new": grads["x_new"],
        "grad_next_gate": None if kept["gate"] is None else or_zeros("next_gate", saved, n),
        "wants_fn": int("fn" in wanted),
    }


def _with_backward(
    name: str,
    shapes: Callable[..., Named],
    further: BackwardArguments = _only_grad,
    inference: Operator | None = None,
) -> tuple[Operator, Operator]:
    forward, backward = Operator(name), Operator(f"{name}_backward")
    forward.register_shapes(shapes)
    backward.register_shapes(partial(_gradient_shapes, backward))
    register_backward(forward, backward, further, inference)
    return forward, backward


pre_inference = Operator("mhc_pre_inference")
pre_inference.register_shapes(lambda **arguments: _pre_shapes(**arguments) | {"saved": None})
pre, pre_backward = _with_backward("mhc_pre", _pre_shapes, _pre_backward_arguments, pre_inference)
head, head_backward = _with_backward(
    "mhc_head", _head_shapes, lambda grads, *_: {"grad_y": grads["y"]}
)
post, post_backward = _with_backward("mhc_post", lambda x, **_: {"x_new": x.new_empty(x.shape)})
collapse, collapse_backward = _with_backward("mhc_collapse", _collapse_shapes)
distribute, distribute_backward = _with_backward("mhc_distribute", _distribute_shapes)
broadcast, broadcast_backward = _with_backward("mhc_broadcast", _broadcast_shapes)
sinkhorn, sinkhorn_backward = _with_backward(
    "mhc_sinkhorn", lambda logits, **_: {"comb": _coefficients(logits, *logits.shape)}
)
