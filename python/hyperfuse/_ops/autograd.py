"""The operators' autograd kernels.

`torch.library.register_autograd` would not do: it refuses `torch.func`'s transforms, and it drops
the tangents of forward-mode AD without a word.
"""

from collections.abc import Callable, Mapping
from typing import Any, NoReturn

import torch
from torch import Tensor
from torch._C import DispatchKeySet
from torch._functorch.utils import enable_single_level_autograd_function
from torch.autograd import forward_ad
from torch.autograd.function import _SingleLevelFunction

from hyperfuse._ops.operator import Named, Operator, registry

# From the results' gradients, the names of the arguments that need one, and the forward's arguments
# and `saved`, to the backward's further arguments.
BackwardArguments = Callable[[Named, set[str], Named], Named]


def register_backward(
    forward: Operator,
    backward: Operator,
    further: BackwardArguments,
    inference: Operator | None = None,
    constants: Mapping[str, str] | None = None,
) -> None:
    """`backward` takes the forward's arguments too. Its result grad_<name> is that argument's.

    `inference` is `forward` without `saved`, and becomes it when a gradient is needed. So a program
    that was traced under `no_grad` can still be trained.

    `constants` are the arguments whose gradient is not implemented, with their public names.
    """
    if forward.dynamic is not None and backward.dynamic is not None:
        dynamic_inference = inference and inference.dynamic
        register_backward(forward.dynamic, backward.dynamic, further, dynamic_inference, constants)

    def gradients(grads: Named, wanted: set[str], kept: Named) -> Named:
        arguments = kept | further(grads, wanted, kept)
        if not torch.is_grad_enabled():
            return backward.call(**arguments)
        # After `torch.func.vjp`, only the dispatcher sees whether a saved tensor needs a gradient.
        return backward.call_overload(backward.defaults | arguments)

    def record_without_saved(keys: DispatchKeySet, arguments: Named) -> Any:
        results = forward.name_results(record(keys, arguments))
        return forward.order_results(results | {"saved": None})

    def record(keys: DispatchKeySet, arguments: Named) -> Any:
        for name, public_name in (constants or {}).items():
            if arguments[name] is not None and arguments[name].requires_grad:
                raise ValueError(
                    f"{public_name}: expected a constant, got a tensor that requires a gradient"
                )
        return record_node(keys, arguments)

    record_node = _recorder(forward, gradients)
    _register_kernel(forward, record)
    if inference is not None:
        _register_kernel(inference, record_without_saved)
    refuse_backward(backward, f"the gradient of {_public_name(forward)}")


def refuse_backward(operator: Operator, public_name: str) -> None:
    """Without this, PyTorch would only warn and leave the inputs without gradients."""

    def refuse(*_: object) -> NoReturn:
        raise NotImplementedError(f"{public_name} has no backward")

    _register_kernel(operator, _recorder(operator, refuse))


def _public_name(operator: Operator) -> str:
    return operator.name.replace("_", ".", 1).removesuffix("_dynamic").removesuffix("_inference")


def _below_autograd(operator: Operator, keys: DispatchKeySet, *values: Any) -> Any:
    with torch._C._AutoDispatchBelowAutograd():
        return operator.overload.redispatch(keys & torch._C._after_autograd_keyset, *values)


def _register_kernel(operator: Operator, record: Callable[[DispatchKeySet, Named], Any]) -> None:
    def kernel(keys: DispatchKeySet, *values: Any) -> Any:
        if forward_ad._current_level >= 0 and any(map(_has_tangent, values)):
            raise NotImplementedError(f"{_public_name(operator)} has no forward-mode derivative")
        if torch.is_grad_enabled() and torch._C._any_requires_grad(*values):
            return record(keys, operator.name_arguments(values))
        return _below_autograd(operator, keys, *values)

    registry.impl(operator.name, kernel, "Autograd", with_keyset=True)


def _has_tangent(value: object) -> bool:
    return isinstance(value, Tensor) and forward_ad.unpack_dual(value).tangent is not None


def _recorder(
    operator: Operator, gradients: Callable[[Named, set[str], Named], Named]
) -> Callable[[DispatchKeySet, Named], Any]:
    """A function that runs the operator and adds its node to the autograd graph."""
    names = tuple(operator.defaults)

    def forward(ctx: Any, run: Callable[..., Any], *values: Any) -> Any:
        results = run(*values)
        kept = dict(zip(names, values, strict=True))
        if (saved := operator.name_results(results).get("saved")) is not None:
            ctx.mark_non_differentiable(saved)
            kept["saved"] = saved
        ctx.tensor_names = [name for name, value in kept.items() if isinstance(value, Tensor)]
        ctx.save_for_backward(*map(kept.pop, ctx.tensor_names))
        ctx.settings = kept
        # An unused result then costs no tensor of zeros.
        ctx.set_materialize_grads(False)
        return results

    def backward(ctx: Any, *grads: Tensor | None) -> tuple[Tensor | None, ...]:
        if all(grad is None for grad in grads):
            return (None,) * (1 + len(names))
        needs = zip(names, ctx.needs_input_grad[1:], strict=True)
        found = gradients(
            dict(zip(operator.result_names, grads, strict=True)),
            {name for name, needed in needs if needed},
            ctx.settings | dict(zip(ctx.tensor_names, ctx.saved_tensors, strict=True)),
        )
        return None, *(found.get(f"grad_{name}") for name in names)

    methods = {"forward": staticmethod(forward), "backward": staticmethod(backward)}
    # A `Function` would enter `torch.func` again. The dispatcher calls us once for each level.
    node: Any = type(f"hyperfuse_{operator.name}", (_SingleLevelFunction,), methods)

    def record(keys: DispatchKeySet, arguments: Named) -> Any:
        def run(*values: Any) -> Any:
            return _below_autograd(operator, keys, *values)

        def run_outer_levels(*values: Any) -> Any:
            with torch.enable_grad(), forward_ad._set_fwd_grad_enabled(True):  # Off in `apply`.
                return run(*values)

        if not torch._C._are_functorch_transforms_active():
            return node.apply(run, *arguments.values())
        with enable_single_level_autograd_function():
            return node.apply(run_outer_levels, *arguments.values())

    return record
