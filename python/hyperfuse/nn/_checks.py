"""Checks that the layers share, worded as the operators' are."""

import math
import os
from collections.abc import Sequence, Sized
from typing import Any

import torch
from torch import Tensor
from torch.fx import Proxy
from torch.fx.experimental.symbolic_shapes import guard_scalar

from hyperfuse._torch.autocast import autocast_dtype
from hyperfuse._torch.checked import checked
from hyperfuse._torch.private import assume_constant_result

Device = torch.device | str | int | None


def check_count(name: str, value: int, least: int = 1, most: int | None = None) -> None:
    if value < least or (most is not None and value > most):
        expected = f"of at least {least}" if most is None else f"from {least} to {most}"
        raise ValueError(f"{name}: expected an integer {expected}, got {value!r}")


# torch 2.10 and 2.11 trace that call as True in `torch.compile` too, so have it run instead.
@assume_constant_result
def is_exporting() -> bool:
    return torch.compiler.is_exporting()


def refuse_while_traced(option: str, x: object) -> None:
    """Refuses an option of training that graphs from `torch.fx` and `torch.export` cannot hold."""
    if isinstance(x, Proxy) or (torch.compiler.is_compiling() and is_exporting()):
        raise ValueError(
            f"{option}: expected it off, since neither torch.fx nor torch.export can recompute, "
            "got it on. For inference, call eval() before tracing"
        )


def constant(value: Any) -> Any:
    """A layer's floats do not vary, but `torch.compile(dynamic=True)` would make them symbolic."""
    return guard_scalar(value) if isinstance(value, float) else value


def as_constants(settings: dict[str, Any]) -> dict[str, Any]:
    if not torch.compiler.is_compiling():
        return settings
    return {name: constant(value) for name, value in settings.items()}


def keys_dtype(weight: Tensor) -> torch.dtype:
    """Returns the type of the keys that a projection with this weight makes now."""
    return (weight.dtype != torch.float64 and autocast_dtype(weight)) or weight.dtype


def zeros(sizes: Sequence[int], device: Device, dtype: torch.dtype | None) -> Tensor:
    """Makes a buffer for any mode. The CPU's allocator has no error of its own for a large one."""
    like = torch.empty(0, device=device, dtype=dtype)
    # A system that overcommits would grant it, and then kill the process.
    needed = math.prod(sizes) * like.itemsize
    memory = os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")
    if like.is_cpu and needed > memory:
        raise torch.OutOfMemoryError(
            f"CPU out of memory. A buffer needs {needed} bytes, and this machine has {memory}"
        )
    try:
        with torch.inference_mode(False):
            return torch.zeros(sizes, device=device, dtype=dtype)
    except RuntimeError as error:
        if "can't allocate memory" in str(error):
            raise torch.OutOfMemoryError(f"CPU out of memory. {error}") from None
        raise


@checked
def without_further(x: Tensor, name: str, further: Sized) -> Tensor:
    """Returns `x`. `torch.fx` cannot pass on the `*args` or `**kwargs` of the traced root."""
    if len(further):
        raise ValueError(
            f"{name}: expected none, since this layer was traced on its own, got {len(further)}; "
            "trace a module that calls it with them"
        )
    return x
