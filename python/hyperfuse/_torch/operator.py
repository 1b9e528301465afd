"""A compiled operator, with its arguments and results by name."""

from collections.abc import Callable, Mapping, Sequence
from sys import intern
from typing import Any

import torch
from torch import Tensor
from torch.fx import Proxy
from torch.utils.flop_counter import register_flop_formula

from hyperfuse._torch.batching import register_batching
from hyperfuse._torch.checked import check_no_meta_beside_real
from hyperfuse._torch.dynamic import define_dynamic, needs_dynamic
from hyperfuse._torch.eager import define_call
from hyperfuse._torch.jit_trace import call_traced
from hyperfuse._torch.library import ops, reraise
from hyperfuse._torch.private import handle_and_schema, jit_tracing_state, parse_schema

# Arguments or results. A tensor that is absent is None.
Named = dict[str, Any]
# What `FlopCounterMode` counts. docs/behaviour.md has the formulas.
Flops = Callable[..., int]

# Holds this package's registrations, which last as long as it does.
registry = torch.library.Library("hyperfuse", "FRAGMENT")
operators: dict[str, "Operator"] = {}


class Operator:
    """The names, their order and the defaults come from the operator's argument table, in C++."""

    def __init__(self, name: str, schema: torch.FunctionSchema | None = None) -> None:
        self.name = name
        self.overload = getattr(ops, name).default
        is_dynamic = schema is not None
        schema = schema or parse_schema(ops.verbose_schema(name))
        # Python matches a keyword by its address if it is interned, and otherwise by its text.
        self.defaults: Named = {intern(each.name): each.default_value for each in schema.arguments}
        self.result_names = tuple(intern(each.name) for each in schema.returns)
        types = {each.name: str(each.type) for each in schema.arguments}
        self.float_names = tuple(key for key in types if "float" in types[key])
        self.dynamic: Operator | None = None
        if self.float_names and not is_dynamic:
            dynamic_name = define_dynamic(self.overload, self._run_dynamic, registry)
            self.dynamic = Operator(dynamic_name, schema)
        registered = handle_and_schema(self.overload)[1].arguments
        self.tensor_names = tuple(
            intern(each.name) for each in registered if "Tensor" in str(each.type)
        )
        # Runs it and adds its node to the autograd graph. `register_backward` sets it.
        self.record: Callable[..., Named] | None = None
        # Takes keywords. One that is left out has the default of the C++ struct.
        self.call: Callable[..., dict[str, Tensor]] = self._define_call(())
        register_batching(self.overload, registry)

    def take_by_position(self, names: Sequence[str]) -> None:
        """Lets `call` take these arguments first, by position, since many keywords are slow."""
        self.call = self._define_call(names)

    def _define_call(self, names: Sequence[str]) -> Callable[..., Named]:
        return define_call(
            self.overload,
            self.defaults,
            self.tensor_names,
            self.result_names,
            self.call_overload,
            self._record,
            names,
        )

    def call_overload(self, arguments: Named) -> Named:
        """Calls it through `torch.ops`. It needs every argument, in their order."""
        if self.dynamic is not None and needs_dynamic(arguments, self.defaults, self.float_names):
            one = torch.ones((), dtype=torch.float64, device="cpu")
            for name in self.float_names:
                arguments[name] = None if arguments[name] is None else one * arguments[name]
            return self.dynamic.call_overload(arguments)
        function = self.overload
        try:
            if not torch.compiler.is_compiling():
                if jit_tracing_state():
                    names = self.tensor_names, self.result_names
                    return call_traced(self.name, arguments, *names, self._shapes)
                # TorchScript could not compile an overload in a graph from `torch.fx`.
                if any(isinstance(each, Proxy) for each in arguments.values()):
                    function = function.overloadpacket
            return self.name_results(function(*arguments.values()))
        except RuntimeError as error:
            reraise(error, arguments)

    def name_arguments(self, values: Sequence[Any]) -> Named:
        """Names them, and adds the last ones, which the dispatcher omits if they are defaults."""
        return self.defaults | dict(zip(self.defaults, values, strict=False))

    def name_results(self, results: Any) -> Named:
        names = self.result_names
        if len(names) == 1:
            return {names[0]: results}
        return {name: results[i] for i, name in enumerate(names)}  # A proxy has no length.

    def order_results(self, results: Mapping[str, Any]) -> Any:
        ordered = tuple(results.get(name) for name in self.result_names)
        return ordered if len(ordered) > 1 else ordered[0]

    def register(self, shapes: Callable[..., Named], flops: Flops | None = None) -> "Operator":
        """Registers functions that take the arguments by name. `shapes` returns empty results."""

        def fake(*values: Any) -> Any:
            arguments = self.name_arguments(values)
            check_no_meta_beside_real(arguments | dict.fromkeys(self.float_names))
            return self.order_results(shapes(**arguments))

        def count(*values: Any, **_: object) -> int:
            return flops(**self.name_arguments(values)) if flops else 0

        for form in filter(None, (self, self.dynamic)):
            torch.library.register_fake(form.overload, fake, lib=registry)
            if flops:
                register_flop_formula(form.overload.overloadpacket, get_raw=True)(count)
        self._shapes, operators[self.name] = shapes, self
        return self

    def _record(self, *values: Any) -> Named:
        if self.record is None:
            return self.call_overload(dict(zip(self.defaults, values, strict=True)))
        return self.record(*values)

    def _run_dynamic(self, *values: Any) -> Any:
        named = self.name_arguments(values)
        floats = {name: float(named[name]) for name in self.float_names if named[name] is not None}
        return self.order_results(self.call(**named | floats))


def detached(arguments: Named) -> Named:
    return {
        name: value.detach() if isinstance(value, Tensor) and value.requires_grad else value
        for name, value in arguments.items()
    }
