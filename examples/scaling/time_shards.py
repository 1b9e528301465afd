"""Context parallelism: each rank's training step, beside its share of one device's."""

from functools import partial
from types import SimpleNamespace
from typing import Any
from unittest import mock

import torch
from torch import Tensor, distributed
from torch.profiler import ProfilerActivity, profile

from hyperfuse._cli.bench.timing import peak_bytes
from hyperfuse.distributed import SequenceShards
from hyperfuse.jagged import lengths_to_offsets
from ranking_step import Figures, Rows, Work, milliseconds, new_stack, training_step

RANKS = 8


class OneRank:
    """Stands in for `torch.distributed`. It counts the bytes sent, and delivers random rows."""

    def __init__(self) -> None:
        self.rank = self.sent = 0
        self._random = torch.randn(2**28, device="cuda", dtype=torch.bfloat16).view(torch.uint8)

    def all_to_all(
        self, received: Tensor, sent: Tensor, _: Any, counts: list[int], *__: Any, **___: Any
    ) -> Any:
        self.sent += (sum(counts) - counts[self.rank]) * sent.shape[1]
        received.view(-1).copy_(self._random[: received.numel()])
        return SimpleNamespace(wait=lambda: None)

    def patched(self) -> Any:
        def all_agree(found: list[Any], own: Any, _: Any) -> None:
            found[:] = [own] * RANKS

        return mock.patch.multiple(
            distributed,
            is_initialized=lambda: True,
            get_rank=lambda _: self.rank,
            get_world_size=lambda _: RANKS,
            all_gather_object=all_agree,
            all_to_all_single=self.all_to_all,
        )


def kernel_milliseconds(work: Work) -> float:
    with profile(activities=[ProfilerActivity.CUDA]) as profiler:
        work()
        torch.cuda.synchronize()
    return float(sum(each.device_time_total for each in profiler.key_averages())) / 1e3


def steps_of(lengths: Tensor, group: OneRank, **options: Any) -> list[Work]:
    """Returns one device's step, and then each rank's. Those plan anew, as for a new batch."""
    stack, offsets, total = new_stack(**options), lengths_to_offsets(lengths), int(lengths.sum())

    def step_of(rank: int, step: Any) -> None:
        group.rank, group.sent = rank, 0
        with group.patched():
            step(shards=SequenceShards(offsets))

    counts = map(len, torch.arange(total).tensor_split(RANKS))
    steps = (training_step(stack, lengths, count) for count in counts)
    return [training_step(stack, lengths, total), *(partial(step_of, *x) for x in enumerate(steps))]


def compare(lengths: Tensor, group: OneRank, **options: Any) -> Figures:
    steps, sent = steps_of(lengths, group, **options), []
    walls, kernels, peaks = milliseconds(steps), [*map(kernel_milliseconds, steps)], []
    for step in steps:
        peaks.append(peak_bytes(step) / 2**20)
        sent.append(group.sent)
    figures: Figures = {}
    for name, unit, (whole, *own) in (
        ("kernels", "ms", kernels),
        ("wall clock", "ms", walls),
        ("peak", "MiB", peaks),
    ):
        figures |= {f"{name}, {unit}": max(own), f"{name}, shares": max(own) * RANKS / whole}
    return figures | {"sent, MiB": max(sent[1:]) / 2**20}


def measure() -> Rows:
    lengths = torch.cat([torch.full((4,), 32768), torch.randint(1, 2049, (60,))])
    group = OneRank()
    yield "8 heads", compare(lengths, group)
    yield "8 heads, with recompute", compare(lengths, group, recompute=True)
    yield "3 heads", compare(lengths, group, heads=3)
    yield "1 head, and one sequence of 131072", compare(torch.tensor([131072]), group, heads=1)
