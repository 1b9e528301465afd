"""The shortest way from Python into an operator."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from hyperfuse._torch import private
from hyperfuse._torch.codegen import define
from hyperfuse._torch.library import reraise


def define_call(
    overload: Any,
    defaults: dict[str, Any],
    tensors: Sequence[str],
    result_names: Sequence[str],
    call_overload: Callable[..., object],
    record: Callable[..., object],
    by_position: Sequence[str] = (),
) -> Callable[..., dict[str, Tensor]]:
    """Returns a function from arguments to results, both by name. `tensors` are argument names.

    Where nothing would intercept the call, it goes straight to the dispatcher, or to `record` if it
    needs a gradient: the autograd kernel is Python, and it and `torch.ops` take longer than a small
    launch. The arguments that are named in `by_position` come first, in that order.
    """
    names = ", ".join(defaults)
    keywords = [name for name in defaults if name not in by_position]
    by_name = "{" + ", ".join(f"{name!r}: {name}" for name in defaults) + "}"
    needs_gradient = " or ".join(f"({x} is not None and {x}.requires_grad)" for x in tensors)
    results = ", ".join(f"_{name}" for name in result_names)
    call = define(
        overload.overloadpacket.__name__,
        ", ".join([*by_position, *(["*", *keywords] if keywords else [])]),
        f"""
if (
    _is_compiling()
    or _is_forward_ad_active()
    or _has_transforms()
    or _is_jit_tracing()
    or _has_torch_function({", ".join(tensors)})
):
    return _call_overload({by_name})
try:
    if _is_grad_enabled() and ({needs_gradient}):
        return _record({names})
    with _below_autograd():
        {results} = _call_boxed(_handle, {names})
except RuntimeError as _error:
    _reraise(_error, {by_name})
return {{{", ".join(f"{name!r}: _{name}" for name in result_names)}}}""",
        _is_compiling=torch.compiler.is_compiling,
        _is_grad_enabled=torch.is_grad_enabled,
        _is_forward_ad_active=private.is_forward_ad_active,
        _is_jit_tracing=private.jit_tracing_state,
        _has_transforms=private.are_transforms_active,
        _has_torch_function=torch.overrides.has_torch_function_variadic,
        _call_overload=call_overload,
        _record=record,
        _below_autograd=private.below_autograd,
        _call_boxed=private.call_boxed,
        _handle=private.handle_and_schema(overload)[0],
        _reraise=reraise,
    )
    call.__defaults__ = tuple(defaults[name] for name in by_position)
    call.__kwdefaults__ = defaults
    return call
