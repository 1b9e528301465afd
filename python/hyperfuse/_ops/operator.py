"""A compiled operator, with its arguments and results by name."""

from collections.abc import Callable, Mapping, Sequence
from sys import intern
from typing import Any

import torch

from hyperfuse._arguments import check_no_meta_beside_real
from hyperfuse._ops.batching import register_batching
from hyperfuse._ops.dynamic import define_dynamic, needs_dynamic
from hyperfuse._ops.eager import define_call
from hyperfuse._ops.library import ops, reraise

# Arguments or results. A tensor that is absent is None.
Named = dict[str, Any]

# Holds this package's registrations, which last as long as it does.
registry = torch.library.Library("hyperfuse", "FRAGMENT")


class Operator:
    """The names, their order and the defaults come from the operator's argument table, in C++."""

    def __init__(self, name: str, schema: torch.FunctionSchema | None = None) -> None:
        self.name = name
        self.overload = getattr(ops, name).default
        is_dynamic = schema is not None
        schema = schema or torch._C.parse_schema(ops.verbose_schema(name))
        # Python matches a keyword by its address if it is interned, and otherwise by its text.
        self.defaults: Named = {intern(each.name): each.default_value for each in schema.arguments}
        self.result_names = tuple(intern(each.name) for each in schema.returns)
        types = {each.name: str(each.type) for each in schema.arguments}
        self.float_names = tuple(key for key in types if "float" in types[key])
        self.dynamic: Operator | None = None
        if self.float_names and not is_dynamic:
            dynamic_name = define_dynamic(self.overload, self._run_dynamic, registry)
            self.dynamic = Operator(dynamic_name, schema)
        registered = self.overload._schema.arguments
        self.tensor_names = tuple(
            intern(each.name) for each in registered if "Tensor" in str(each.type)
        )
        # Runs it and adds its node to the autograd graph. `register_backward` sets it.
        self.record: Callable[..., Named] | None = None
        # Takes keywords. One that is left out has the default of the C++ struct.
        self.call = define_call(
            self.overload,
            self.defaults,
            self.tensor_names,
            self.result_names,
            self.call_overload,
            self._record,
        )
        register_batching(self.overload, registry)

    def call_overload(self, arguments: Named) -> Named:
        """Through `torch.ops`, with every argument and in their order."""
        if self.dynamic is not None and needs_dynamic(arguments, self.defaults, self.float_names):
            one = torch.ones((), dtype=torch.float64, device="cpu")
            for name in self.float_names:
                arguments[name] = None if arguments[name] is None else one * arguments[name]
            return self.dynamic.call_overload(arguments)
        try:
            return self.name_results(self.overload(*arguments.values()))
        except RuntimeError as error:
            reraise(error, arguments)

    def name_arguments(self, values: Sequence[Any]) -> Named:
        """The dispatcher leaves out the last arguments if they have their defaults."""
        return self.defaults | dict(zip(self.defaults, values, strict=False))

    def name_results(self, results: Any) -> Named:
        names = self.result_names
        return dict(zip(names, results if len(names) > 1 else [results], strict=True))

    def order_results(self, results: Mapping[str, Any]) -> Any:
        ordered = tuple(results.get(name) for name in self.result_names)
        return ordered if len(ordered) > 1 else ordered[0]

    def register_shapes(self, shapes: Callable[..., Named]) -> None:
        """`shapes` takes the arguments by name, and returns empty results."""

        def fake(*values: Any) -> Any:
            arguments = self.name_arguments(values)
            check_no_meta_beside_real(arguments | dict.fromkeys(self.float_names))
            return self.order_results(shapes(**arguments))

        for operator in filter(None, (self, self.dynamic)):
            torch.library.register_fake(operator.overload, fake, lib=registry)

    def _record(self, *values: Any) -> Named:
        if self.record is None or torch._C._get_tracing_state():
            return self.call_overload(dict(zip(self.defaults, values, strict=True)))
        return self.record(*values)

    def _run_dynamic(self, *values: Any) -> Any:
        named = self.name_arguments(values)
        floats = {name: float(named[name]) for name in self.float_names if named[name] is not None}
        return self.order_results(self.call(**named | floats))
