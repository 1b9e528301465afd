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
from torch._C import DispatchKeySet
from torch._functorch.utils import enable_single_level_autograd_function
from torch.autograd import forward_ad
from torch.autograd.function import _SingleLevelFunction

from hyperfuse._ops.operator import Named, Operator, registry

# From the results' gradients, the names of the arguments that need one, and the forward's arguments
# and results named saved..., to the backward's further arguments.
BackwardArguments = Callable[[Named, set[str], Named], Named]


class Sum(NamedTuple):
    """An optional result that is one argument plus another.

    The backward takes it in place of those two, and they share a gradient.
    """

    result: str
    first: str
    second: str


def register_backward(
    forward: Operator,
    backward: Operator,
    further: BackwardArguments,
    inference: Operator | None = None,
    constants: Mapping[str, str] | None = None,
    total: Sum | None = None,
) -> None:
    """`backward` takes the forward's arguments too. Its result grad_<name> is that argument's.

    `inference` is `forward` without `saved`, and becomes it when a gradient is needed. So a program
    that was traced under `no_grad` can still be trained.

    `constants` are the arguments whose gradient is not implemented, with their public names.
    """
    if forward.dynamic is not None and backward.dynamic is not None:
        dynamic_inference = inference and inference.dynamic
        register_backward(
            forward.dynamic, backward.dynamic, further, dynamic_inference, constants, total
        )

    def gradients(grads: Named, wanted: set[str], kept: Named) -> Named:
        arguments = kept | further(grads, wanted, kept)
        if not torch.is_grad_enabled():
            return backward.call(**arguments)
        # After `torch.func.vjp`, only the dispatcher sees whether a saved tensor needs a gradient.
        return backward.call_overload(backward.defaults | arguments)

    def record(keys: DispatchKeySet, values: Sequence[Any]) -> Any:
        return _record_dispatched(node, forward, keys, values)

    def record_without_saved(keys: DispatchKeySet, values: Sequence[Any]) -> Any:
        return forward.order_results(forward.name_results(record(keys, values)) | {"saved": None})

    def run(*values: Any) -> Any:
        with torch._C._AutoDispatchBelowAutograd():
            return torch._C._dispatch_call_boxed(forward.overload._handle, *values)

    node = _define_node(forward, gradients, constants, total)
    forward.record = lambda *values: forward.name_results(node.apply(run, *values))
    _register_kernel(forward, record)
    if inference is not None:
        inference.record = forward.record
        _register_kernel(inference, record_without_saved)
    _refuse_backward_of_one_form(backward, f"the gradient of {_public_name(forward)}")


def refuse_backward(operator: Operator, public_name: str) -> None:
    """Without this, PyTorch would only warn and leave the inputs without gradients."""
    for form in filter(None, (operator, operator.dynamic)):
        _refuse_backward_of_one_form(form, public_name)


def _refuse_backward_of_one_form(operator: Operator, public_name: str) -> None:
    def refuse(*_: object) -> NoReturn:
        raise NotImplementedError(f"{public_name} has no backward")

    _register_kernel(
        operator, partial(_record_dispatched, _define_node(operator, refuse), operator)
    )


def _public_name(operator: Operator) -> str:
    return operator.name.replace("_", ".", 1).removesuffix("_dynamic").removesuffix("_inference")


def _below_autograd(operator: Operator, keys: DispatchKeySet, *values: Any) -> Any:
    with torch._C._AutoDispatchBelowAutograd():
        return operator.overload.redispatch(keys & torch._C._after_autograd_keyset, *values)


def _register_kernel(
    operator: Operator, record: Callable[[DispatchKeySet, Sequence[Any]], Any]
) -> None:
    def kernel(keys: DispatchKeySet, *values: Any) -> Any:
        if forward_ad._current_level >= 0 and any(map(_has_tangent, values)):
            raise NotImplementedError(f"{_public_name(operator)} has no forward-mode derivative")
        if torch.is_grad_enabled() and torch._C._any_requires_grad(*values):
            return record(keys, tuple(operator.name_arguments(values).values()))
        return _below_autograd(operator, keys, *values)

    registry.impl(operator.name, kernel, "Autograd", with_keyset=True)


def _has_tangent(value: object) -> bool:
    return isinstance(value, Tensor) and forward_ad.unpack_dual(value).tangent is not None


def _define_node(
    operator: Operator,
    gradients: Callable[[Named, set[str], Named], Named],
    constants: Mapping[str, str] | None = None,
    total: Sum | None = None,
) -> Any:
    """Its `apply` takes a function that runs the operator, and then every argument."""
    names, tensor_names = tuple(operator.defaults), operator.tensor_names
    gradient_names = [f"grad_{name}" for name in names]
    if total is not None:
        gradient_names[names.index(total.second)] = f"grad_{total.first}"
    saved = {name: i for i, name in enumerate(operator.result_names) if name.startswith("saved")}
    tensor_names += tuple(saved)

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
        if total is not None and kept[total.second] is not None:
            kept |= {total.first: operator.name_results(results)[total.result], total.second: None}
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
    return type(f"hyperfuse_{operator.name}", (_SingleLevelFunction,), methods)


def _record_dispatched(
    node: Any, operator: Operator, keys: DispatchKeySet, values: Sequence[Any]
) -> Any:
    run = partial(_below_autograd, operator, keys)

    def run_outer_levels(*values: Any) -> Any:
        with torch.enable_grad(), forward_ad._set_fwd_grad_enabled(True):  # Off in `apply`.
            return run(*values)

    if not torch._C._are_functorch_transforms_active():
        return node.apply(run, *values)
    with enable_single_level_autograd_function():
        return node.apply(run_outer_levels, *values)
