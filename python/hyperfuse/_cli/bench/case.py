"""A piece of work that is timed, and who does it."""

from abc import ABC, abstractmethod
from collections.abc import Callable

from torch import Tensor

from hyperfuse._cli.bench.peers import Contender, Results
from hyperfuse._cli.bench.timing import ROUND_SECONDS
from hyperfuse._cli.samples import Sampler, in_float64


class Case(ABC):
    times_the_host = False  # Otherwise the device's time counts.
    is_whole_model = False  # Then the eager wall time and the peak memory are measured too.
    rotates_inputs = True  # On a GPU, through more of them than its L2 holds.
    allows_tf32 = False
    round_seconds = ROUND_SECONDS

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
