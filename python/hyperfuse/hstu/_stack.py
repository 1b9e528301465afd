"""Layers with the same settings as one operator, for steps that wait for the host."""

import math
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from hyperfuse._torch import private
from hyperfuse._torch.autocast import allows_tf32
from hyperfuse._torch.autograd import Sum, refuse_backward, register_gradients
from hyperfuse._torch.operator import Named, Operator
from hyperfuse.hstu import _layer
from hyperfuse.hstu._layer import AttentionSettings, Batch, LayerSettings, LayerWeights
from hyperfuse.hstu._norm import draw_seed
from hyperfuse.hstu._targets import Targets, target_layer

# Past this size of x the device is slower than the host. A call for each layer then frees memory
# sooner, and lets DDP send one layer's gradients during the next one's backward.
_MOST_ELEMENTS = 2**22
# The weights are copied side by side, which must take less time than the calls that it saves.
_MOST_GPU_WEIGHTS, _MOST_CPU_WEIGHTS = 2**20, 2**16


def may_stack(x: Tensor, batch: Batch) -> bool:
    """A traced graph gains nothing from it."""
    return (
        not torch.compiler.is_compiling()
        and type(x) is Tensor
        and x.numel() <= _MOST_ELEMENTS
        and batch.bias is None
        and not (private.are_transforms_active() or private.jit_tracing_state())
    )


def layers(
    x: Tensor,
    weights: Sequence[LayerWeights],
    settings: Sequence[LayerSettings],
    attention: AttentionSettings,
    batch: Batch,
    product_dtype: torch.dtype | None,
    is_transposed: bool = False,
    targets: Targets | None = None,
) -> Tensor:
    """Runs layers one after another: in one call if that helps and they are alike.

    Args:
        product_dtype: The type to which the matrices and their biases are cast, if any.
        is_transposed: Each `uvqk_weight` is `[dim, columns]`, as the hosts keep it.
        targets: The last layer computes and returns only these rows.
    """

    def as_taken(own: LayerWeights) -> LayerWeights:
        own = own._replace(uvqk_weight=own.uvqk_weight.mT) if is_transposed else own
        return own if product_dtype is None else own.with_products_in(product_dtype)

    count, update = len(weights) - (targets is not None), None
    whole = weights[:count], settings[:count]
    if count > 1 and may_stack(x, batch) and _are_small_and_alike(x, *whole):
        kinds: Any = zip(*whole[0], strict=True)
        of_kinds: list[Any] = [None if each[0] is None else torch.stack(each) for each in kinds]
        stacked = LayerWeights(*of_kinds)
        # Otherwise each layer's gradient would be copied into its weight's layout.
        if is_transposed and stacked.uvqk_weight.requires_grad:
            stacked.uvqk_weight.register_hook(_contiguous)
        x, update = _stack(x, as_taken(stacked), settings[0], attention, batch)
    else:
        for own, own_settings in zip(*whole, strict=True):
            x, update = _layer.layer(x, update, as_taken(own), own_settings, attention, batch)
    if targets is None:
        return _layer.total(x, update)
    return target_layer(x, update, as_taken(weights[-1]), settings[-1], attention, batch, targets)


def _stack(
    x: Tensor,
    stacked: LayerWeights,
    settings: LayerSettings,
    attention: AttentionSettings,
    batch: Batch,
) -> tuple[Tensor, Tensor]:
    # A draw for each, as in a loop over the layers. One draw of all gives other numbers.
    seeds: list[Any] = [draw_seed(settings.dropout, x) for _ in range(len(stacked.uvqk_weight))]
    results = stack_op.call(
        x,
        None,
        None if seeds[0] is None else torch.stack(seeds),
        *stacked,
        *settings,
        *attention,
        *batch,
        allow_tf32=allows_tf32(stacked.uvqk_weight),
        has_backward=torch.is_grad_enabled() and private.any_requires_grad(x, *stacked),
    )
    return results["x_new"], results["next_update"]


def _are_small_and_alike(
    x: Tensor, weights: Sequence[LayerWeights], settings: Sequence[LayerSettings]
) -> bool:
    most = max(x.numel(), _MOST_GPU_WEIGHTS if x.is_cuda else _MOST_CPU_WEIGHTS)
    if weights[0].uvqk_weight.numel() > most or len(set(settings)) > 1:
        return False
    kinds = (
        {None if each is None else (each.shape, each.dtype, each.device) for each in of_layers}
        for of_layers in zip(*weights, strict=True)
    )
    return all(len(kind) == 1 for kind in kinds)


def _contiguous(grad: Tensor | None) -> Tensor | None:
    return None if grad is None else grad.contiguous()


def _rows_of(like: Tensor, count: int, shape: Sequence[int]) -> Tensor:
    """Returns a result with an aligned row for each layer."""
    return like.new_empty((count, (math.prod(shape) + 7) // 8 * 8))


def _first_layer(arguments: Named) -> Named:
    return arguments | {name: arguments[name][0] for name in ("uvqk_weight", "output_weight")}


def _shapes(has_backward: bool, **arguments: Any) -> Named:
    count, x = arguments["uvqk_weight"].shape[0], arguments["x"]
    of_one = _layer.layer_shapes(**_first_layer(arguments))
    results = {name: of_one.pop(name) for name in ("x_new", "next_update")}
    if not has_backward:
        return results
    saved = {
        name: _rows_of(each, count, each.shape) for name, each in of_one.items() if each is not None
    }
    return results | saved | {"saved_inputs": _rows_of(x, count - 1, x.shape)}


def _gradient_shapes(x: Tensor, wanted: int, **arguments: Any) -> Named:
    weights = {name: arguments[name] for name, bit in _WANTED.items() if wanted & bit}
    return {"grad_x": x.new_empty(x.shape)} | {
        f"grad_{name}": _rows_of(each, each.shape[0], each.shape[1:])
        for name, each in weights.items()
    }


def _gradients(grads: Named, wanted: set[str], kept: Named) -> Named:
    grads |= _layer.fill_gradients(grads, kept)
    del kept["has_backward"]
    kept |= {f"grad_{name}": grads[name] for name in ("x_new", "next_update")}
    kept["wanted"] = sum(_WANTED.get(name, 0) for name in wanted)
    found = stack_backward_op.call(**kept)
    for name in wanted & _WANTED.keys():
        shape = kept[name].shape
        found[f"grad_{name}"] = found[f"grad_{name}"].narrow(1, 0, math.prod(shape[1:])).view(shape)
    return found


def _for_all_layers(flops: Any) -> Any:
    return lambda **arguments: len(arguments["uvqk_weight"]) * flops(**_first_layer(arguments))


stack_op = Operator("hstu_stack").register(_shapes, _for_all_layers(_layer.layer_flops))
stack_backward_op = refuse_backward(
    Operator("hstu_stack_backward").register(
        _gradient_shapes, _for_all_layers(_layer.backward_flops)
    ),
    "the gradient of hstu.stack",
)
_WANTED = {
    name.removeprefix("grad_"): 1 << bit
    for bit, name in enumerate(stack_backward_op.result_names)
    if bit
}
register_gradients(stack_op, _gradients, total=Sum("x_new", "x", "update", is_always_taken=True))
stack_op.take_by_position(_layer.BY_POSITION)
