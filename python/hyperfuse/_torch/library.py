"""Loads the compiled library, and asks it about back ends."""

import re
from pathlib import Path
from typing import Any, NoReturn

import torch
from torch import Tensor

from hyperfuse._torch.private import has_primary_context

_PATH = Path(__file__).parents[1] / "_kernels.so"
if not _PATH.exists():
    raise ImportError(f"hyperfuse is not built: {_PATH} is missing. Run `make build`.")
torch.ops.load_library(_PATH)

ops: Any = torch.ops.hyperfuse

MAX_COUNT: int = ops.query("max_count")  # Of rows times heads, of sequences, and of pages.
MAX_HEAD_SIZE: int = ops.query("max_head_size")
MAX_NORM_WIDTH: int = ops.query("max_norm_width")
MAX_RETRIEVAL_WIDTH: int = ops.query("max_retrieval_width")
MAX_SINKHORN_ITERS: int = ops.query("max_sinkhorn_iters")
MAX_STREAMS: int = ops.query("max_streams")
MAX_TOP_K: int = ops.query("max_top_k")


def reraise(error: RuntimeError, arguments: dict[str, Any] | None = None) -> NoReturn:
    """Gives an exception its type back: PyTorch's stable interface makes RuntimeErrors."""
    if re.match(r"[\w\[\]]+: expected .*, got ", str(error)):
        raise ValueError(str(error)) from None
    if "out of memory. hyperfuse" in str(error):
        raise torch.OutOfMemoryError(str(error)) from None
    for name, value in (arguments or {}).items():
        if isinstance(value, int) and value.bit_length() > 63:
            got = f"one of {value.bit_length()} bits"
            raise ValueError(f"{name}: expected an integer within 2^63 of 0, got {got}") from None
    raise error


def check() -> None:
    """Waits for the GPUs in use, and raises the ValueError of a bad value that a kernel met."""
    used = range(torch.cuda.device_count() if torch.cuda.is_initialized() else 0)
    for gpu in filter(has_primary_context, used) if used else ():
        torch.cuda.synchronize(gpu)
    try:
        ops.check_errors(-1)
    except RuntimeError as error:
        reraise(error)


def may_check_values(tensor: Tensor) -> bool:
    """Says whether the operators would raise at once for this tensor's bad values."""
    if torch.compiler.is_compiling() or type(tensor) is not Tensor:
        return False
    if not tensor.is_cuda:
        return tensor.is_cpu
    return bool(ops.query("checks_gpu_values")) and not torch.cuda.is_current_stream_capturing()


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


def why_no_gpu() -> str:
    """Returns "" if both PyTorch and this build can use the current GPU."""
    if "cuda" not in built_backends():
        return "this was built without CUDA: it was turned off, or nvcc or a GPU was missing"
    if not torch.cuda.is_available():
        return "PyTorch finds none"
    try:
        active_backend(torch.device("cuda"))
    except ValueError as error:
        if not str(error).startswith("device"):
            raise
        return (
            "PyTorch finds one, but hyperfuse needs compute capability 8.0 or later, a build for "
            "that GPU, and a driver for the CUDA that built it (580 or later for CUDA 13)"
        )
    return ""


def default_device() -> torch.device:
    return torch.device("cpu" if why_no_gpu() else "cuda")
