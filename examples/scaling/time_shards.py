"""Context parallelism: each rank's training step, beside its share of one device's."""

from functools import partial
from types import SimpleNamespace
from typing import Any
from unittest import mock

import torch
from torch import Tensor, distributed
from torch.profiler import ProfilerActivity, profile

from hyperfuse.distributed import SequenceShards
from ranking_step import Work, milliseconds, new_stack, offsets_of, peak_mebibytes, training_step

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
    stack, offsets, total = new_stack(**options), offsets_of(lengths), int(lengths.sum())

    def step_of(rank: int, step: Any) -> None:
        group.rank, group.sent = rank, 0
        with group.patched():
            step(shards=SequenceShards(offsets))

    counts = map(len, torch.arange(total).tensor_split(RANKS))
    steps = (training_step(stack, lengths, count) for count in counts)
    return [training_step(stack, lengths, total), *(partial(step_of, *x) for x in enumerate(steps))]


def compare(title: str, lengths: Tensor, group: OneRank, **options: Any) -> None:
    steps, sent = steps_of(lengths, group, **options), []
    walls, kernels, peaks = milliseconds(steps), [*map(kernel_milliseconds, steps)], []
    for step in steps:
        peaks.append(peak_mebibytes(step))
        sent.append(group.sent)
    print(f"{title}: a rank sends up to {max(sent[1:]) / 2**20:.0f} MiB")
    figures = {"kernels, ms": kernels, "wall clock, ms": walls, "peak, MiB": peaks}
    for name, (whole, *own) in figures.items():
        ratio = max(own) * RANKS / whole
        print(
            f"  {name}: one device {whole:.1f}, the worst rank {max(own):.1f}, {ratio:.2f} shares"
        )


def report() -> None:
    lengths = torch.cat([torch.full((4,), 32768), torch.randint(1, 2049, (60,))])
    group = OneRank()
    compare("4 sequences of 32768 among 60 of up to 2048", lengths, group)
    compare("the same with recompute", lengths, group, recompute=True)
    compare("the same with 3 heads", lengths, group, heads=3)
    compare("one sequence of 131072 with 1 head", torch.tensor([131072]), group, heads=1)
