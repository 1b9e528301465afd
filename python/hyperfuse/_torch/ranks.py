"""What operators on several ranks share: checks that raise on all of them, and collectives."""

import zlib
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from importlib import import_module
from typing import Any

import numpy as np
import torch
from torch import Tensor, distributed

if distributed.is_available():
    dtensor: Any = import_module("torch.distributed.tensor")

Facts = dict[str, object]  # By argument, what every rank must have alike.


def has_group() -> bool:
    return distributed.is_available() and distributed.is_initialized()


def is_dtensor(value: object) -> bool:
    return distributed.is_available() and isinstance(value, dtensor.DTensor)


def digest(values: Any) -> str:
    """Describes an array in a few words that differ if its values do."""
    values = np.ascontiguousarray(values)
    return f"{list(values.shape)} values with the checksum {zlib.crc32(values.data):08x}"


def agree(group: Any, facts: Facts, own: object = None) -> list[Any]:
    """Returns every rank's `own`. All ranks raise if their facts differ, or if one has failed."""
    found = _gather_reports(group, None, facts, own)
    for rank, (error, _, _) in enumerate(found):
        if error is not None:
            raise ValueError(f"{error}, on rank {rank} of the group")
    first = found[0][1]
    for rank, (_, other, _) in enumerate(found):
        for name in first | other:
            if first.get(name) != other.get(name):
                raise ValueError(
                    f"{name}: expected the same on every rank, got {first.get(name)} on rank 0 "
                    f"and {other.get(name)} on rank {rank}"
                )
    return [each for *_, each in found]


@contextmanager
def sharing_errors(group: Any) -> Iterator[None]:
    """Hands an exception to the other ranks' next `agree`, where they would wait for this one."""
    try:
        yield
    except Exception as error:
        _gather_reports(group, str(error), {}, None)
        raise


def _gather_reports(group: Any, *report: object) -> list[Any]:
    found: list[Any] = [None] * distributed.get_world_size(group)
    distributed.all_gather_object(found, report, group)
    return found


def all_gather(group: Any, x: Tensor, rows: int) -> Tensor:
    """Returns `[ranks, rows, ...]`, where `x` has at most that many. Any type travels as bytes."""
    size = distributed.get_world_size(group)
    own, every = x.new_zeros(rows, *x.shape[1:]), x.new_empty(size, rows, *x.shape[1:])
    own[: len(x)] = x
    if own.numel():
        parts = every.view(size, -1).view(torch.uint8).unbind()
        distributed.all_gather(list(parts), own.view(-1).view(torch.uint8), group)
    return every


def start_all_to_all(
    group: Any, sent: Tensor, sent_counts: list[int], received_counts: list[int]
) -> Callable[[], Tensor]:
    """Sends rows `[n, width]`, and returns a function that waits for those received."""
    received = sent.new_empty(sum(received_counts), sent.shape[1])
    work: Any = distributed.all_to_all_single(
        received.view(torch.uint8),
        sent.view(torch.uint8),
        received_counts,
        sent_counts,
        group,
        async_op=True,
    )

    def wait() -> Tensor:
        work.wait()
        return received

    return wait
