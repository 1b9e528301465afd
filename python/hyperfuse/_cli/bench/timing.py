"""Clocks. On the GPU calls are replayed from a CUDA graph, so that nobody pays for Python."""

import statistics
import timeit
from collections.abc import Callable, Sequence

import torch

ROUNDS = 7
ROUND_SECONDS = 0.02

Call = Callable[[], object]


class Timer:
    """Times `calls`, which do the same work on different inputs."""

    def __init__(
        self,
        calls: Sequence[Call],
        device: torch.device,
        *,
        graph: bool = True,
        round_seconds: float = ROUND_SECONDS,
    ) -> None:
        self._calls = calls  # They own the inputs that the graph reads.
        self._on_gpu = device.type == "cuda"
        self._run: Call = self._call_all
        self._run()
        if self._on_gpu and graph:
            captured = torch.cuda.CUDAGraph()
            with torch.cuda.graph(captured):
                self._run()
            self._run = captured.replay
        self._repeats = max(1, round(round_seconds / self._seconds(1)))

    def microseconds(self) -> float:
        """Returns the time of one call."""
        return 1e6 * self._seconds(self._repeats) / (self._repeats * len(self._calls))

    def eager(self, device: torch.device) -> "Timer":
        """Times it with no graph, so the GPU waits for the CPU as it would for a user."""
        return Timer(self._calls[:1], device, graph=False)

    def peak_bytes(self) -> int:
        return peak_bytes(self._calls[0])

    def _call_all(self) -> list[object]:
        # The results are kept to the end, so that they too go to different memory.
        return [call() for call in self._calls]

    def _seconds(self, repeats: int) -> float:
        if not self._on_gpu:
            return timeit.timeit(self._run, number=repeats)
        start, stop = (torch.cuda.Event(enable_timing=True) for _ in range(2))
        self._run()  # Keeps the GPU busy while the timed runs are queued.
        start.record()
        for _ in range(repeats):
            self._run()
        stop.record()
        stop.synchronize()
        return float(start.elapsed_time(stop)) / 1e3


def peak_bytes(call: Call) -> int:
    """Returns the most GPU memory that one call takes, beyond its inputs."""
    torch.cuda.reset_peak_memory_stats()
    before = torch.cuda.memory_allocated()
    call()
    return torch.cuda.max_memory_allocated() - before


def median_times(timers: Sequence[Timer]) -> list[float]:
    """Runs the timers in turns, so that a drift in clock speed falls on all of them."""
    rounds = [[timer.microseconds() for timer in timers] for _ in range(ROUNDS)]
    return [statistics.median(times) for times in zip(*rounds, strict=True)]


def copy_rate(device: torch.device) -> float:
    """Bytes read plus bytes written a second, by a `copy_` far larger than any cache."""
    source = torch.rand(2**28 if device.type == "cuda" else 2**26, device=device)
    target = torch.empty_like(source)
    # In a graph, a copy may go to a slower engine.
    (microseconds,) = median_times([Timer([lambda: target.copy_(source)], device, graph=False)])
    return 2 * source.nbytes / (microseconds * 1e-6)


def mm_rate() -> float:
    """FLOPs a second of a large fp32 `torch.mm` on the CPU."""
    side = 3072
    left, right, result = torch.rand(3, side, side)
    timer = Timer([lambda: torch.mm(left, right, out=result)], result.device)
    return 2 * side**3 / (median_times([timer])[0] * 1e-6)
