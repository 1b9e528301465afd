"""The benchmarks' ranking stack, and how its steps are timed."""

import statistics
import time
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch
from torch import Tensor

from hyperfuse.jagged import lengths_to_offsets
from hyperfuse.nn import HSTULayer, HSTUStack

DIM, ROUNDS = 512, 7
Work = Callable[[], object]
Figures = dict[str, float]  # By name and unit.
Rows = Iterator[tuple[str, Figures]]


def new_stack(heads: int = 8, **options: Any) -> HSTUStack:
    layers = (HSTULayer.stu(DIM, heads, 64, 64, dropout=0.2, **options) for _ in range(3))
    return HSTUStack(layers).to("cuda", torch.bfloat16)


def random_rows(count: int) -> Tensor:
    return torch.randn(count, DIM, device="cuda", dtype=torch.bfloat16)


def training_step(stack: HSTUStack, lengths: Tensor, rows: int) -> Callable[..., object]:
    """Each sequence has one target. The step's keywords go to the stack."""
    x, grad = random_rows(rows).requires_grad_(), random_rows(rows)
    offsets, targets = lengths_to_offsets(lengths).cuda(), lengths.clamp(max=1).cuda()

    def step(**options: Any) -> object:
        out = stack(x, offsets, num_targets=targets, **options)
        return torch.autograd.grad(out, [x, *stack.parameters()], grad)

    return step


def milliseconds(works: Sequence[Work], prepare: Work = lambda: None) -> list[float]:
    """Returns each one's median by the wall clock. They take turns, after a round to warm up."""

    def once(work: Work) -> float:
        prepare()
        torch.cuda.synchronize()
        start = time.perf_counter()
        work()
        torch.cuda.synchronize()
        return (time.perf_counter() - start) * 1e3

    rounds = [[*map(once, works)] for _ in range(1 + ROUNDS)]
    return [*map(statistics.median, zip(*rounds[1:], strict=True))]
