"""Which kernels a call gets."""

from collections.abc import Callable
from contextvars import ContextVar
from typing import Any, NamedTuple

import torch

from hyperfuse._torch.library import active_backend, ops
from hyperfuse._torch.private import TorchDispatchMode


class KernelChoice(NamedTuple):
    """What ran for one operator, or for one part of a whole layer.

    Attributes:
        operator: Its name in `torch.ops.hyperfuse`.
        backend: As in `HYPERFUSE_BACKEND`.
        kernel: A name for people to read, which may change between releases.
        reason: Why no faster kernel ran. Empty if this is the fastest for these sizes.
    """

    operator: str
    backend: str
    kernel: str
    reason: str


class _Recorder(TorchDispatchMode):
    def __init__(self) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self.choices: list[KernelChoice] = []

    def __torch_dispatch__(
        self, func: Any, types: Any, args: Any = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        if func.namespace != "hyperfuse":
            return func(*args, **kwargs or {})
        ops.take_last_kernel()  # Meta tensors run none, and must not report an earlier one.
        results = func(*args, **kwargs or {})
        for line in ops.take_last_kernel().splitlines():
            self.choices.append(KernelChoice(func.overloadpacket.__name__, *line.split("\t")))
        return results


_recorder: ContextVar[_Recorder | None] = ContextVar("recorder", default=None)


def note_route(operator: str, x: object, route: str, reason: str) -> None:
    """Tells a running `explain` why a layer does not use its fused operator."""
    if (
        not torch.compiler.is_compiling()
        and (recorder := _recorder.get())
        and isinstance(x, torch.Tensor)
        and not x.is_meta
    ):
        recorder.choices.append(KernelChoice(operator, active_backend(x.device), route, reason))


def explain(function: Callable[..., object], /, *args: Any, **kwargs: Any) -> list[KernelChoice]:
    """Makes a call, and says which kernel each of our operators got, and why.

    Args:
        function: One operator, a layer, or a whole training step with its backward.
        *args, **kwargs: The arguments of `function`.

    Returns:
        An entry for each operator that ran, and for each part of a whole layer.
    """
    if not callable(function):
        raise ValueError(f"function: expected a callable, got {type(function).__name__}")
    with _Recorder() as recorder:
        token = _recorder.set(recorder)
        try:
            function(*args, **kwargs)
        finally:
            _recorder.reset(token)
    choices: list[KernelChoice] = recorder.choices
    return choices
