"""Checks a function's arguments against its annotations, and makes it a leaf for `torch.fx`."""

import inspect
from collections.abc import Callable, Iterable, Sequence
from functools import update_wrapper
from os import PathLike
from types import NoneType, UnionType
from typing import Any, TypeVar, cast, get_args, get_origin

import numpy as np
import torch
from torch import Tensor
from torch.fx.proxy import Proxy, TracerBase

from hyperfuse._torch.codegen import define
from hyperfuse._torch.private import jit_tracing_state

_Function = TypeVar("_Function", bound=Callable[..., Any])
# The types that an argument may have. A generic type stands as its origin.
_Types = tuple[Any, ...]

_NUMBERS: dict[type, _Types] = {
    bool: (bool, int, torch.SymBool),
    int: (int, torch.SymInt),
    float: (float, int, torch.SymFloat, torch.SymInt),
}
_DESCRIPTIONS = {
    Tensor: "a tensor",
    bool: "True or False",
    int: "an integer",
    float: "a number",
    str: "a string",
    NoneType: "None",
    Iterable: "an iterable",
    Sequence: "a list",
    PathLike: "a path",
}


def checked(function: _Function) -> _Function:
    """Makes a wrong type, or a meta tensor beside real ones, a ValueError with its name.

    NumPy's scalars and one-value tensors count as numbers. A call with a `torch.fx` proxy is
    recorded as one node.
    """
    parameters = inspect.signature(function).parameters
    types = {
        name: _types_of(each.annotation)
        for name, each in parameters.items()
        if each.annotation not in (each.empty, Any, object) and each.kind is not each.VAR_KEYWORD
    }
    off_by_default = {name for name, each in parameters.items() if each.default is False}

    def convert_and_call(**arguments: Any) -> Any:
        if tracer := _find_tracer(arguments.values()):
            return _record(tracer, wrapper, arguments, function.__annotations__["return"])
        for name, allowed in types.items():
            is_unset = name in off_by_default and arguments[name] is None
            arguments[name] = False if is_unset else converted(name, arguments[name], allowed)
        check_no_meta_beside_real(arguments)
        return function(**arguments)

    wrapper = _with_fast_path(function, types, convert_and_call)
    return cast(_Function, wrapper)


def check_no_meta_beside_real(arguments: dict[str, Any]) -> None:
    """Refuses a mix, since one meta tensor selects the meta kernel, which computes nothing."""
    tensors = _tensors_in(arguments)
    real = [tensor.device for tensor in tensors.values() if not tensor.is_meta]
    for name, tensor in tensors.items():
        if real and tensor.is_meta:
            raise ValueError(f"{name}: expected a tensor on {real[0]}, got one on meta")


def _with_fast_path(
    function: Callable[..., Any], types: dict[str, _Types], otherwise: Callable[..., Any]
) -> Callable[..., Any]:
    """Returns a wrapper that calls `function` if the arguments have exactly these types.

    It has the same real signature, which `torch.fx` needs.
    """
    signature = inspect.signature(function)
    plain = [
        each.replace(annotation=each.empty, default=each.empty)
        for each in signature.parameters.values()
    ]
    by_name = [
        f"**{each.name}" if each.kind is each.VAR_KEYWORD else f"{each.name}={each.name}"
        for each in plain
    ]
    passed = [
        each.name if each.kind is each.POSITIONAL_OR_KEYWORD else keyword
        for each, keyword in zip(plain, by_name, strict=True)
    ]
    classes: dict[str, type] = {"_Tensor": Tensor}
    tests = [_fast_test(name, allowed, classes) for name, allowed in types.items()]
    wrapper = define(
        function.__name__,
        str(inspect.Signature(plain))[1:-1],
        f"if {' and '.join(tests)}:\n"
        f"    return _function({', '.join(passed)})\n"
        f"return _otherwise({', '.join(by_name)})",
        _function=function,
        _otherwise=otherwise,
        **classes,
    )
    wrapper.__defaults__, wrapper.__kwdefaults__ = function.__defaults__, function.__kwdefaults__
    return update_wrapper(wrapper, function)


def _fast_test(value: str, allowed: _Types, classes: dict[str, type]) -> str:
    """Returns the source code of a type test, and adds the classes that it names to `classes`."""

    def test(kind: Any) -> str:
        if kind is NoneType:
            return f"{value} is None"
        if kind is Tensor:
            return f"isinstance({value}, _Tensor) and not {value}.is_meta"
        if kind is float:
            return f"type({value}) is float or type({value}) is int"
        if kind in _NUMBERS:
            return f"type({value}) is {kind.__name__}"
        classes[f"_{kind.__name__}"] = kind
        fields = (
            _fast_test(f"{value}.{field}", types, classes)
            for field, types in _field_types(kind).items()
        )
        return " and ".join([f"isinstance({value}, _{kind.__name__})", *fields])

    none_first = sorted(allowed, key=lambda kind: kind is not NoneType)
    return f"({' or '.join(map(test, none_first))})"


def _types_of(annotation: Any) -> _Types:
    members = get_args(annotation) if isinstance(annotation, UnionType) else (annotation,)
    return tuple(get_origin(member) or member for member in members)


def _field_types(kind: type) -> dict[str, _Types]:
    """Returns a NamedTuple's field types, and none for any other type."""
    fields = kind.__annotations__ if hasattr(kind, "_fields") else {}
    return {name: _types_of(annotation) for name, annotation in fields.items()}


def converted(name: str, value: Any, allowed: _Types) -> Any:
    for kind in allowed:
        if kind not in _NUMBERS and isinstance(value, kind):
            if fields := _field_types(kind):
                return kind(*map(converted, fields, value, fields.values()))
            return value
    is_traced_size = isinstance(value, Tensor) and value.dtype == torch.int64 and value.dim() == 0
    if (
        is_traced_size
        and int in allowed
        and not torch.compiler.is_compiling()
        and jit_tracing_state()
    ):
        return value
    number = value
    if _holds_one_number(value):  # Dynamo cannot trace `item` of a constant integer of NumPy's.
        number = (torch.as_tensor(value) if torch.compiler.is_compiling() else value).item()
    for kind in allowed:
        if isinstance(number, _NUMBERS.get(kind, ())):
            return bool(number) if kind is bool else number
    expected = " or ".join(_DESCRIPTIONS.get(kind, f"a {kind.__name__}") for kind in allowed)
    raise ValueError(f"{name}: expected {expected}, got {_describe(value)}")


def _holds_one_number(value: object) -> bool:
    if isinstance(value, Tensor):
        return value.numel() == 1 and not value.is_meta and not value.requires_grad
    return isinstance(value, (np.ndarray, np.generic)) and value.size == 1


def _describe(value: object) -> str:
    if isinstance(value, Tensor):
        gradient = " that requires a gradient" if value.requires_grad else ""
        return f"a {value.dtype} tensor {list(value.shape)} on {value.device}{gradient}"
    is_short = value is None or isinstance(value, (int, float, np.generic))
    return repr(value) if is_short else type(value).__name__


def _tensors_in(arguments: dict[str, Any]) -> dict[str, Tensor]:
    tensors = {}
    for name, value in arguments.items():
        if isinstance(value, Tensor):
            tensors[name] = value
        elif isinstance(value, tuple) and hasattr(value, "_fields"):
            tensors.update(_tensors_in(dict(zip(value._fields, value, strict=True))))
    return tensors


def _find_tracer(values: Iterable[object]) -> TracerBase | None:
    for value in values:
        if isinstance(value, Proxy):
            return value.tracer
        if isinstance(value, (tuple, list)) and (tracer := _find_tracer(value)):
            return tracer
    return None


def _record(
    tracer: TracerBase, function: Callable[..., Any], arguments: dict[str, Any], returns: Any
) -> Any:
    """A tuple of a known length stays one, so that it can be sliced and unpacked."""
    result: Any = tracer.create_proxy("call_function", function, (), arguments)
    members = get_args(returns) if get_origin(returns) is tuple else (...,)
    return result if ... in members else tuple(result[i] for i in range(len(members)))
