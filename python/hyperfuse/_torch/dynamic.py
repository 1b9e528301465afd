"""Float settings that vary under `torch.compile`.

A schema's floats are never symbolic, so each new value would compile a new graph. An operator with
floats therefore has a second form, <name>_dynamic, which takes them as tensors on the CPU.
"""

import re
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.fx.experimental.symbolic_shapes import guard_or_true, has_static_value

from hyperfuse._torch.private import handle_and_schema


def define_dynamic(overload: Any, run: Callable[..., Any], registry: torch.library.Library) -> str:
    """Registers the second form with `run` as its kernel, and returns its name."""

    def as_tensor(argument: re.Match[str]) -> str:
        return f"Tensor? {argument[1]}{'=None' if argument[2] else ''}"

    name = f"{overload.overloadpacket.__name__}_dynamic"
    signature = str(handle_and_schema(overload)[1]).removeprefix(overload.name())
    signature = re.sub(r"\bfloat\?? (\w+)(=[^,)]*)?", as_tensor, signature)
    # A replayed graph would not read the values again.
    registry.define(name + signature, tags=(torch.Tag.cudagraph_unsafe,))
    registry.impl(name, run, "CompositeExplicitAutograd")
    return name


def needs_dynamic(
    arguments: dict[str, Any], defaults: dict[str, Any], float_names: Sequence[str]
) -> bool:
    """With `dynamic=True` even a default is symbolic, so those are taken as constants."""
    if not torch.compiler.is_compiling():
        return False
    tensors = (value for value in arguments.values() if isinstance(value, Tensor))
    if any(hasattr(tensor, "placements") for tensor in tensors):
        return False  # DTensor's rules are for the first form.
    for name in float_names:
        value, default = arguments[name], defaults[name]
        is_symbolic = value is not None and not has_static_value(value)
        if is_symbolic and (default is None or guard_or_true(value != default)):
            return True
    return False
