"""Loads the compiled library, and asks it about back ends."""

import re
from pathlib import Path
from typing import Any, NoReturn

import torch

_PATH = Path(__file__).parents[1] / "_kernels.so"
if not _PATH.exists():
    raise ImportError(f"hyperfuse is not built: {_PATH} is missing. Run `make build`.")
torch.ops.load_library(_PATH)

ops: Any = torch.ops.hyperfuse


def reraise(error: RuntimeError) -> NoReturn:
    """Gives an exception its type back: PyTorch's stable interface makes RuntimeErrors."""
    if re.match(r"\w+: expected .*, got ", str(error)):
        raise ValueError(str(error)) from None
    if "out of memory. hyperfuse" in str(error):
        raise torch.OutOfMemoryError(str(error)) from None
    raise error


def built_backends() -> list[str]:
    return str(ops.built_backends()).split()


def active_backend(device: torch.device) -> str:
    gpu = None
    if device.type != "cpu":
        gpu = torch.cuda.current_device() if device.index is None else device.index
    try:
        return str(ops.active_backend(gpu))
    except RuntimeError as error:
        reraise(error)


def default_device() -> torch.device:
    """The GPU if both PyTorch and this build can use one."""
    usable = "cuda" in built_backends() and torch.cuda.is_available()
    return torch.device(
        "cuda" if usable and torch.cuda.get_device_capability() >= (8, 0) else "cpu"
    )
