"""A compiled operator, with its arguments and results by name."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor
from torch._C import _any_requires_grad, _are_functorch_transforms_active
from torch.autograd import forward_ad

from hyperfuse._ops.library import ops, reraise

# Arguments or results. A tensor that is absent is None.
Named = dict[str, Any]

# Holds this package's registrations, which last as long as it does.
registry = torch.library.Library("hyperfuse", "FRAGMENT")


class Operator:
    """The names, their order and the defaults come from the operator's argument table, in C++."""

    def __init__(self, name: str) -> None:
        self.name = name
        self.overload = getattr(ops, name).default
        schema = torch._C.parse_schema(ops.verbose_schema(name))
        self.defaults: Named = {each.name: each.default_value for each in schema.arguments}
        self.result_names = tuple(each.name for each in schema.returns)

    def __call__(self, **arguments: Any) -> dict[str, Tensor]:
        """An argument that is left out has the default of the C++ struct."""
        values = (self.defaults | arguments).values()
        try:
            if torch.compiler.is_compiling() or _may_need_autograd(*values):
                results = self.overload(*values)
            else:
                # The autograd kernel is Python, and takes longer than a small launch.
                with torch._C._AutoDispatchBelowAutograd():
                    results = self.overload(*values)
        except RuntimeError as error:
            reraise(error)
        return self.name_results(results)

    def name_arguments(self, values: Sequence[Any]) -> Named:
        """The dispatcher leaves out the last arguments if they have their defaults."""
        return self.defaults | dict(zip(self.defaults, values, strict=False))

    def name_results(self, results: Any) -> Named:
        names = self.result_names
        return dict(zip(names, results, strict=True)) if len(names) > 1 else {names[0]: results}

    def order_results(self, results: Mapping[str, Any]) -> Any:
        ordered = tuple(results.get(name) for name in self.result_names)
        return ordered if len(ordered) > 1 else ordered[0]

    def register_shapes(self, shapes: Callable[..., Named]) -> None:
        """`shapes` takes the arguments by name, and returns empty results."""

        def fake(*values: Any) -> Any:
            return self.order_results(shapes(**self.name_arguments(values)))

        torch.library.register_fake(self.overload, fake, lib=registry)


def _may_need_autograd(*values: Tensor | float | None) -> bool:
    return (
        (torch.is_grad_enabled() and _any_requires_grad(*values))
        or forward_ad._current_level >= 0
        or _are_functorch_transforms_active()
    )
