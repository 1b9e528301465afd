"""Loads the compiled operators."""

import re
from collections.abc import Callable
from pathlib import Path
from typing import Any, NoReturn

import torch

_PATH = Path(__file__).with_name("_kernels.so")
if not _PATH.exists():
    raise ImportError(f"hyperfuse is not built: {_PATH} is missing. Run `make build`.")
torch.ops.load_library(_PATH)

ops: Any = torch.ops.hyperfuse

MaybeTensors = tuple[torch.Tensor | None, ...]


def call(operator: Any, *arguments: object) -> Any:
    """Gives the exceptions their types back: PyTorch's stable interface makes RuntimeErrors."""
    try:
        return operator(*arguments)
    except RuntimeError as error:
        if re.match(r"\w+: expected .*, got ", str(error)):
            raise ValueError(str(error)) from None
        if "out of memory. hyperfuse" in str(error):
            raise torch.OutOfMemoryError(str(error)) from None
        raise


def built_backends() -> list[str]:
    return str(ops.built_backends()).split()


def active_backend(device: torch.device) -> str:
    if device.type == "cpu":
        return str(call(ops.active_backend, None))
    index = torch.cuda.current_device() if device.index is None else device.index
    return str(call(ops.active_backend, index))


def default_device() -> torch.device:
    """The GPU if both PyTorch and this build can use one."""
    usable = "cuda" in built_backends() and torch.cuda.is_available()
    return torch.device(
        "cuda" if usable and torch.cuda.get_device_capability() >= (8, 0) else "cpu"
    )


def save_inputs(ctx: Any, inputs: tuple[Any, ...], *extra: torch.Tensor) -> None:
    """Every operator takes its tensors, and then settings of which the first is never None."""
    is_setting = [value is not None and not isinstance(value, torch.Tensor) for value in inputs]
    count = [*is_setting, True].index(True)
    ctx.save_for_backward(*extra, *inputs[:count])
    ctx.settings = inputs[count:]


def refuse_backward(operator: str, public_name: str) -> None:
    """Without this, PyTorch would only warn and leave the inputs without gradients."""

    def backward(*_: Any) -> NoReturn:
        raise NotImplementedError(f"{public_name} has no backward")

    torch.library.register_autograd(operator, backward)


def register_with_backward(
    family: str,
    name: str,
    shapes: Callable[..., object],
    gradient_shapes: Callable[..., object],
    backward: Callable[..., MaybeTensors],
    setup_context: Callable[..., None] | None = None,
) -> None:
    """For an operator and its `_backward`. By default the inputs are saved."""
    operator = f"hyperfuse::{family}_{name}"
    torch.library.register_fake(operator, shapes)
    torch.library.register_fake(f"{operator}_backward", gradient_shapes)
    setup_context = setup_context or (lambda ctx, inputs, output: save_inputs(ctx, inputs))
    torch.library.register_autograd(operator, backward, setup_context=setup_context)
    refuse_backward(f"{operator}_backward", f"the gradient of {family}.{name}")
