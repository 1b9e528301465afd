"""Checks that the layers share, worded as the operators' are."""

from collections.abc import Sized
from contextlib import AbstractContextManager, nullcontext
from typing import Any

import torch
from torch import Tensor
from torch.fx.experimental.symbolic_shapes import guard_scalar

from hyperfuse._arguments import checked

Device = torch.device | str | int | None


def check_count(name: str, value: int, least: int = 1, most: int | None = None) -> None:
    if value < least or (most is not None and value > most):
        expected = f"of at least {least}" if most is None else f"from {least} to {most}"
        raise ValueError(f"{name}: expected an integer {expected}, got {value!r}")


def as_constants(settings: dict[str, Any]) -> dict[str, Any]:
    """A layer's floats do not vary, but `torch.compile(dynamic=True)` would make them symbolic."""
    if not torch.compiler.is_compiling():
        return settings
    return {
        name: guard_scalar(value) if isinstance(value, float) else value
        for name, value in settings.items()
    }


def without_gradients() -> AbstractContextManager[None]:
    """An exported graph cannot change buffers under `no_grad`, so there the caller detaches."""
    return nullcontext() if torch.compiler.is_compiling() else torch.no_grad()


@checked
def without_further(x: Tensor, name: str, further: Sized) -> Tensor:
    """Returns `x`. `torch.fx` cannot pass on the `*args` or `**kwargs` of the traced root."""
    if len(further):
        raise ValueError(
            f"{name}: expected none, since this layer was traced on its own, got {len(further)}; "
            "trace a module that calls it with them"
        )
    return x
