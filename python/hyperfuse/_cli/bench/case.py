"""A piece of work that is timed, and who does it."""

from abc import ABC, abstractmethod
from collections.abc import Callable

import torch
from torch import Tensor

from hyperfuse._cli.bench.peers import Contender, Results
from hyperfuse._cli.samples import Sampler, in_float64


class Case(ABC):
    times_the_host = False  # Otherwise the device's time counts.
    is_whole_model = False  # Then the eager wall time and the peak memory are measured too.

    @property
    def is_captured(self) -> bool:
        """Says whether the GPU's calls are replayed from a CUDA graph."""
        return True

    @property
    @abstractmethod
    def name(self) -> str: ...

    @abstractmethod
    def inputs(self, sampler: Sampler) -> tuple[Tensor, ...]: ...

    @abstractmethod
    def exact(self, *inputs: Tensor) -> Results:
        """Returns the formula, which takes float64 inputs."""

    @abstractmethod
    def contenders(self) -> dict[str, Callable[[], Contender]]:
        """Returns their makers by name. One raises ImportError if its package is missing."""

    def truth(self, inputs: tuple[Tensor, ...], contender: Contender) -> Results:
        return (contender.exact or self.exact)(*in_float64(inputs))

    @property
    def least_bytes(self) -> int | None:
        """Returns the bytes that must move, if the work is bound by memory."""
        return None

    @property
    def flops(self) -> int | None:
        """Returns the operations needed, if the work is bound by arithmetic."""
        return None


def with_gradients(function: Callable[..., Results], count: int) -> Callable[..., Results]:
    """Maps `count` inputs and then the results' gradients to the floating inputs' gradients."""

    def run(*tensors: Tensor) -> Results:
        inputs = [t.detach().requires_grad_(t.is_floating_point()) for t in tensors[:count]]
        leaves = [tensor for tensor in inputs if tensor.requires_grad]
        return torch.autograd.grad(function(*inputs), leaves, tensors[count:])

    return run
