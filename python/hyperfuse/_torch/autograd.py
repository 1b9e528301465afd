"""The operators' autograd kernels.

`torch.library.register_autograd` would not do: it refuses `torch.func`'s transforms, and it drops
the tangents of forward-mode AD without a word.
"""

from collections.abc import Callable, Mapping, Sequence
from functools import partial
from itertools import compress
from typing import Any, NamedTuple, NoReturn

import torch
from torch import Tensor
from torch.autograd import forward_ad

from hyperfuse._torch import private
from hyperfuse._torch.operator import Flops, Named, Operator, registry

# From the results' gradients, the names of the arguments that need one, and the forward's arguments
# and results named saved..., to the gradient grad_<name> of each of those arguments.
Gradients = Callable[[Named, set[str], Named], Named]


class Sum(NamedTuple):
    """An optional result that is one argument plus another.

    The backward takes it in place of those two, and they share a gradient.
    """

    result: str
    first: str
    second: str
    is_always_taken: bool = False  # Even without `second`, when it usually equals `first`.


def define_backward(
    forward: Operator,
    flops: Flops | None = None,
    *,
    fill: Callable[[Named, Named], Named] | None = None,
    dtype_of: Callable[[str, Tensor], torch.dtype] = lambda _, tensor: tensor.dtype,
    **options: Any,
) -> Operator:
    """Makes the operator <name>_backward the gradient of `forward`, and returns it.

    It takes the forward's arguments, grad_<result> (or `grad`), and for the optional
    gradients flags wants_<argument> or the bits `wanted`. It returns grad_<argument>, shaped as
    that argument.

    Args:
        fill: From the results' gradients and the forward's arguments, those that must not be None.
        dtype_of: The type of an argument's gradient.
        options: For `register_gradients`.
    """
    backward = Operator(f"{forward.name}_backward")
    names = [result.removeprefix("grad_") for result in backward.result_names]
    # For each optional gradient, the argument and the value that ask for it.
    flags: dict[str, tuple[str, int]] = {}
    for bit, name in enumerate(names):
        if "wanted" in backward.defaults and bit > 0:
            flags[name] = "wanted", 1 << bit
        elif (flag := f"wants_{name.removesuffix('_weights')}") in backward.defaults:
            flags[name] = flag, type(backward.defaults[flag])(1)
    given = {
        name: f"grad_{name}" for name in forward.result_names if f"grad_{name}" in backward.defaults
    } or {forward.result_names[0]: "grad"}

    def shapes(**arguments: Any) -> Named:
        is_asked = {name: arguments[flag] & value for name, (flag, value) in flags.items()}
        wanted = {name: arguments[name] for name in names if is_asked.get(name, True)}
        return {
            f"grad_{name}": like.new_empty(like.shape, dtype=dtype_of(name, like))
            for name, like in wanted.items()
            if like is not None
        }

    def gradients(form: Operator, grads: Named, wanted: set[str], kept: Named) -> Named:
        grads = grads if fill is None else grads | fill(grads, kept)
        kept.update({argument: grads[result] for result, argument in given.items()})
        for name in wanted & flags.keys():
            flag, value = flags[name]
            kept[flag] = kept.get(flag, False) | value
        return call_backward(form, kept)

    backward.register(shapes, flops)
    inference = options.pop("inference", None)
    register_gradients(forward, partial(gradients, backward), inference, **options)
    if forward.dynamic is not None and backward.dynamic is not None:
        inference = inference and inference.dynamic
        register_gradients(
            forward.dynamic, partial(gradients, backward.dynamic), inference, **options
        )
    return refuse_backward(backward, f"the gradient of {_public_name(forward)}")


def call_backward(backward: Operator, arguments: Named) -> Named:
    if not torch.is_grad_enabled():
        return backward.call(**arguments)
    # After `torch.func.vjp`, only the dispatcher sees whether a saved tensor needs a gradient.
    return backward.call_overload(backward.defaults | arguments)


def register_gradients(
    forward: Operator,
    gradients: Gradients,
    inference: Operator | None = None,
    constants: Mapping[str, str] | None = None,
    total: Sum | None = None,
    shape_only: Sequence[str] = (),
) -> None:
    """Gives `forward` its node in the autograd graph.

    Args:
        inference: `forward` without `saved`, which becomes `forward` when a gradient is needed. So
            a program that was traced under `no_grad` can still be trained.
        constants: The arguments whose gradient is not implemented, with their public names.
        shape_only: Arguments that are not saved. `gradients` gets their shapes in their place.
    """

    def record(keys: private.DispatchKeySet, values: Sequence[Any]) -> Any:
        return _record_dispatched(node, forward, keys, values)

    def record_without_saved(keys: private.DispatchKeySet, values: Sequence[Any]) -> Any:
        return forward.order_results(forward.name_results(record(keys, values)) | {"saved": None})

    def run(*values: Any) -> Any:
        with private.below_autograd():
            return private.call_boxed(handle, *values)

    handle, _ = private.handle_and_schema(forward.overload)
    node = _define_node(forward, gradients, constants, total, shape_only)
    forward.record = lambda *values: forward.name_results(node.apply(run, *values))
    _register_kernel(forward, record)
    if inference is not None:
        inference.record = forward.record
        _register_kernel(inference, record_without_saved)


def refuse_backward(operator: Operator, public_name: str) -> Operator:
    """Makes a backward raise. PyTorch would only warn, and leave the inputs without gradients."""

    def refuse(*_: object) -> NoReturn:
        raise NotImplementedError(f"{public_name} has no backward")

    for form in filter(None, (operator, operator.dynamic)):
        _register_kernel(form, partial(_record_dispatched, _define_node(form, refuse), form))
    return operator


def _public_name(operator: Operator) -> str:
    return operator.name.replace("_", ".", 1).removesuffix("_dynamic").removesuffix("_inference")


def _below_autograd(operator: Operator, keys: private.DispatchKeySet, *values: Any) -> Any:
    with private.below_autograd():
        return operator.overload.redispatch(keys & private.after_autograd_keys, *values)


def _register_kernel(
    operator: Operator, record: Callable[[private.DispatchKeySet, Sequence[Any]], Any]
) -> None:
    def kernel(keys: private.DispatchKeySet, *values: Any) -> Any:
        if private.is_forward_ad_active() and any(map(_has_tangent, values)):
            raise NotImplementedError(f"{_public_name(operator)} has no forward-mode derivative")
        if torch.is_grad_enabled() and private.any_requires_grad(*values):
            return record(keys, tuple(operator.name_arguments(values).values()))
        return _below_autograd(operator, keys, *values)

    registry.impl(operator.name, kernel, "Autograd", with_keyset=True)


def _has_tangent(value: object) -> bool:
    return isinstance(value, Tensor) and forward_ad.unpack_dual(value).tangent is not None


def _define_node(
    operator: Operator,
    gradients: Gradients,
    constants: Mapping[str, str] | None = None,
    total: Sum | None = None,
    shape_only: Sequence[str] = (),
) -> Any:
    """Returns a node whose `apply` takes a function that runs the operator, then its arguments."""
    names, tensor_names = tuple(operator.defaults), operator.tensor_names
    gradient_names = [f"grad_{name}" for name in names]
    if total is not None:
        gradient_names[names.index(total.second)] = f"grad_{total.first}"
    saved = {name: i for i, name in enumerate(operator.result_names) if name.startswith("saved")}
    tensor_names = (*(name for name in tensor_names if name not in shape_only), *saved)

    def forward(ctx: Any, run: Callable[..., Any], *values: Any) -> Any:
        kept = dict(zip(names, values, strict=True))
        for name, public_name in (constants or {}).items():
            if kept[name] is not None and kept[name].requires_grad:
                raise ValueError(
                    f"{public_name}: expected a constant, got a tensor that requires a gradient"
                )
        results = run(*values)
        if saved:
            kept |= {name: results[i] for name, i in saved.items()}
            ctx.mark_non_differentiable(*[kept[name] for name in saved if kept[name] is not None])
        if total is not None and (total.is_always_taken or kept[total.second] is not None):
            kept |= {total.first: operator.name_results(results)[total.result], total.second: None}
        for name in shape_only:
            kept[name] = None if kept[name] is None else kept[name].shape
        ctx.save_for_backward(*map(kept.pop, tensor_names))
        ctx.settings = kept
        # An unused result then costs no tensor of zeros.
        ctx.set_materialize_grads(False)
        return results

    def backward(ctx: Any, *grads: Tensor | None) -> tuple[Tensor | None, ...]:
        if all(grad is None for grad in grads):
            return (None,) * (1 + len(names))
        needs = ctx.needs_input_grad[1:]
        found = gradients(
            dict(zip(operator.result_names, grads, strict=True)),
            set(compress(names, needs)),
            dict(zip(tensor_names, ctx.saved_tensors, strict=True), **ctx.settings),
        )
        wanted = zip(gradient_names, needs, strict=True)
        return None, *[found.get(name) if is_needed else None for name, is_needed in wanted]

    methods = {"forward": staticmethod(forward), "backward": staticmethod(backward)}
    # A `Function` would enter `torch.func` again. The dispatcher calls us once for each level.
    return type(f"hyperfuse_{operator.name}", (private.SingleLevelFunction,), methods)


def _record_dispatched(
    node: Any, operator: Operator, keys: private.DispatchKeySet, values: Sequence[Any]
) -> Any:
    run = partial(_below_autograd, operator, keys)

    def run_outer_levels(*values: Any) -> Any:
        with torch.enable_grad(), private.set_forward_ad_enabled(True):  # Off in `apply`.
            return run(*values)

    if not private.are_transforms_active():
        return node.apply(run, *values)
    with private.enable_single_level_autograd_function():
        return node.apply(run_outer_levels, *values)
