"""Checks and times one case's contenders."""

import gc
import math
import multiprocessing
from collections.abc import Sequence
from concurrent.futures import ProcessPoolExecutor
from concurrent.futures.process import BrokenProcessPool
from dataclasses import dataclass
from functools import partial

import torch
from torch import Tensor

from hyperfuse._cli.bench.case import Case
from hyperfuse._cli.bench.peers import GPU_ONLY, ISOLATED, Contender, Results
from hyperfuse._cli.bench.timing import Timer, median_times
from hyperfuse._cli.samples import Sampler, as_tuple

# Several bf16 roundings of the largest result. This tells wrong from right; the tests are stricter.
TOLERANCE = 2**-5
# The GPU's inputs rotate until they fill its L2 several times, as a model's layers do.
_ROTATED_BYTES = 200 * 2**20
_MOST_INPUT_SETS = 128


@dataclass
class Measurement:
    contender: str
    status: str = "ok"
    error: float | None = None
    microseconds: float | None = None
    wall_microseconds: float | None = None
    peak_bytes: int | None = None


def measure_case(case: Case, device: torch.device, names: Sequence[str]) -> list[Measurement]:
    """Measures those of `names` that have an entry in the case, in that order."""
    names = [name for name in names if name in case.contenders()]
    found = _measure_here(case, device, [name for name in names if name not in ISOLATED])
    gc.collect()
    torch.cuda.empty_cache()
    found += [_measure_in_child(case, device, name) for name in names if name in ISOLATED]
    return sorted(found, key=lambda measurement: names.index(measurement.contender))


def largest_error(results: Results, truths: Results) -> float:
    """Returns it as a share of each result's largest true value. NaN counts as infinite."""
    shares = [
        float((result - truth).abs_().max() / truth.abs().max())
        for result, truth in zip(as_tuple(results), as_tuple(truths), strict=True)
    ]
    return math.inf if any(map(math.isnan, shares)) else max(shares)


def _input_sets(case: Case, device: torch.device) -> list[tuple[Tensor, ...]]:
    sampler = Sampler(device)
    first = case.inputs(sampler)
    wanted = math.ceil(_ROTATED_BYTES / sum(tensor.nbytes for tensor in first))
    count = min(wanted, _MOST_INPUT_SETS) if device.type == "cuda" and case.rotates_inputs else 1
    return [first, *(case.inputs(sampler) for _ in range(count - 1))]


def _measure_here(case: Case, device: torch.device, names: Sequence[str]) -> list[Measurement]:
    torch.backends.cuda.matmul.allow_tf32 = case.allows_tf32
    input_sets = _input_sets(case, device)
    found = [Measurement(name) for name in names]
    timers: list[Timer | None] = [None] * len(found)
    for index, measurement in enumerate(found):
        if device.type == "cpu" and measurement.contender in GPU_ONLY:
            measurement.status = "needs a GPU"
            continue
        try:
            make = case.contenders()[measurement.contender]
            timers[index] = _check(case, device, input_sets, make(), measurement)
        except ImportError as error:
            measurement.status = f"not installed ({error.name})"
        except torch.OutOfMemoryError:
            measurement.status = "out of memory"
        except Exception as error:  # A peer's failure is a finding, and the others still run.
            message = str(error).strip().partition("\n")[0]
            measurement.status = f"failed ({type(error).__name__}: {message})"
    _time(case, device, [(each, timer) for each, timer in zip(found, timers, strict=True) if timer])
    # Megatron-Core keeps the traceback of a failed import, and so this frame. The inputs would stay
    # in memory, and the graphs would be destroyed at exit, which crashes.
    del input_sets, timers
    return found


def _time(case: Case, device: torch.device, timed: Sequence[tuple[Measurement, Timer]]) -> None:
    times = median_times([timer for _, timer in timed])
    for (measurement, _), microseconds in zip(timed, times, strict=True):
        measurement.microseconds = microseconds
    if case.is_whole_model and device.type == "cuda":
        eager = [timer.eager(device) for _, timer in timed]
        walls = median_times(eager) if case.is_captured else times
        for (measurement, _), timer, wall in zip(timed, eager, walls, strict=True):
            measurement.wall_microseconds, measurement.peak_bytes = wall, timer.peak_bytes()


def _check(
    case: Case,
    device: torch.device,
    input_sets: Sequence[tuple[Tensor, ...]],
    contender: Contender,
    measurement: Measurement,
) -> Timer | None:
    """Returns a timer, if the contender's result is right."""
    prepared = [contender.prepare(*inputs) for inputs in input_sets]
    calls = [partial(contender.run, *arguments) for arguments in prepared]
    results = (contender.check or contender.run)(*prepared[0])
    error = largest_error(results, case.truth(input_sets[0], contender))
    if error > TOLERANCE:
        measurement.status = f"wrong (error {error:.1e})"
        return None
    measurement.error = error
    del results
    if case.times_the_host:
        return Timer(calls[:1], torch.device("cpu"))
    return Timer(calls, device, graph=case.is_captured, round_seconds=case.round_seconds)


def _measure_in_child(case: Case, device: torch.device, name: str) -> Measurement:
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as child:
        try:
            return child.submit(_measure_here, case, device, [name]).result()[0]
        except BrokenProcessPool:
            return Measurement(name, "crashed")
