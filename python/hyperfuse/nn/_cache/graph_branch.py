"""Work that a CUDA graph may do beside the rest."""

from collections.abc import Callable

import torch
from torch import Tensor


class Branch:
    """It starts where it is made, so what it runs need not wait for what is captured meanwhile."""

    def __init__(self) -> None:
        self._stream = torch.cuda.Stream()
        self._stream.wait_stream(torch.cuda.current_stream())

    def run(self, work: Callable[[], Tensor]) -> Tensor:
        with torch.cuda.stream(self._stream):
            return work()

    def join(self) -> None:
        torch.cuda.current_stream().wait_stream(self._stream)


def branch_if_captured(x: object) -> Branch | None:
    """Eagerly the GPU waits for the host, and a branch would gain nothing."""
    if torch.compiler.is_compiling() or type(x) is not Tensor or not x.is_cuda:
        return None
    return Branch() if torch.cuda.is_current_stream_capturing() else None
