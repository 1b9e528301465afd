"""Shares a batch's sequences out so that no rank waits for another."""

import heapq
from collections.abc import Iterator
from typing import Any

import numpy as np
import torch
from numpy.typing import ArrayLike
from torch import Tensor, distributed
from torch.utils.data import Sampler

from hyperfuse._torch.checked import checked, converted
from hyperfuse._torch.library import MAX_COUNT
from hyperfuse._torch.ranks import has_group
from hyperfuse.hstu._shards.layout import Array
from hyperfuse.hstu._shards.plan import causal_pairs
from hyperfuse.nn._checks import check_count

# In a training step on an H100, the rest of a layer takes as long for one row as attention does
# for this many times `dim` pairs.
_PAIRS_PER_ROW_AND_DIM = 3.5


def assign(
    lengths: ArrayLike,
    world_size: int,
    *,
    dim: int = 512,
    max_attn_len: int = 0,
    num_targets: ArrayLike | None = None,
) -> Tensor:
    """Returns a rank for each sequence, as int64 on the CPU, so that the ranks' work is level.

    The work is causal attention's and the matrix products'. The result depends on nothing else.

    Args:
        lengths: Each sequence's rows, its targets included.
        world_size: The number of ranks.
        dim: The layers' width.
        max_attn_len, num_targets: As in `hstu.attention`.
    """
    world_size = _checked_count("world_size", world_size)
    costs = _costs(lengths, dim, max_attn_len, num_targets)
    return torch.from_numpy(_least_loaded(costs, world_size))


class BalancedBatchSampler(Sampler[list[int]]):
    """A `DataLoader`'s `batch_sampler` that yields this rank's share of each global batch.

    The global batches do not depend on the number of ranks, and hold every sequence once. The
    shares differ in size, and the last batch's may be empty, so average with
    `distributed.mean_over_ranks`.

    Args:
        lengths, dim, max_attn_len, num_targets: As in `distributed.assign`, for the whole data set.
        batch_size: The sequences of a global batch.
        world_size, rank: By default the default process group's.
        shuffle, seed, drop_last: As in PyTorch's `DistributedSampler`.
    """

    @checked
    def __init__(
        self,
        lengths: Any,
        batch_size: int,
        *,
        world_size: int | None = None,
        rank: int | None = None,
        shuffle: bool = True,
        seed: int = 0,
        drop_last: bool = False,
        dim: int = 512,
        max_attn_len: int = 0,
        num_targets: Any = None,
    ) -> None:
        if world_size is None and rank is None:
            world_size, rank = (
                (distributed.get_world_size(), distributed.get_rank()) if has_group() else (1, 0)
            )
        if world_size is None or rank is None:
            raise ValueError("world_size: expected it and `rank`, or neither, got one of them")
        check_count("world_size", world_size)
        check_count("rank", rank, least=0, most=world_size - 1)
        check_count("batch_size", batch_size, least=world_size)
        self.batch_size, self.world_size, self.rank = batch_size, world_size, rank
        self.shuffle, self.seed, self.drop_last, self.epoch = shuffle, seed, drop_last, 0
        self._costs = _costs(lengths, dim, max_attn_len, num_targets)

    @checked
    def set_epoch(self, epoch: int) -> None:
        """Chooses the order of the next pass. Call it before each epoch.

        Args:
            epoch: The same number on every rank.
        """
        self.epoch = epoch

    def __len__(self) -> int:
        whole, rest = divmod(len(self._costs), self.batch_size)
        return whole + (rest > 0 and not self.drop_last)

    def __iter__(self) -> Iterator[list[int]]:
        order = np.arange(len(self._costs))
        if self.shuffle:
            generator = torch.Generator().manual_seed(self.seed + self.epoch)
            order = torch.randperm(len(order), generator=generator, device="cpu").numpy()
        for first in range(0, len(self) * self.batch_size, self.batch_size):
            batch = order[first : first + self.batch_size]
            yield batch[_least_loaded(self._costs[batch], self.world_size) == self.rank].tolist()


@checked
def mean_over_ranks(losses: Tensor, group: Any = None) -> Tensor:
    """Returns the mean of every rank's losses.

    Once DDP or FSDP2 has averaged the weights' gradients over that group, they are this mean's.

    Args:
        losses: This rank's, of which there may be any number.
        group: A process group; by default all ranks.
    """
    own = losses.sum(dtype=torch.promote_types(losses.dtype, torch.float32))
    sums = torch.stack(
        [own.detach().double(), own.new_full((), losses.numel(), dtype=torch.float64)]
    )
    size = 1
    if has_group():
        distributed.all_reduce(sums, group=group)
        size = distributed.get_world_size(group)
    total, count = sums.to(own.dtype).unbind()
    return (total + size * (own - own.detach())) / count.clamp(min=1)


def _costs(lengths: Any, dim: int, window: int, num_targets: Any) -> Array:
    dim, window = _checked_count("dim", dim), _checked_count("max_attn_len", window, least=0)
    rows = _checked_counts("lengths", lengths)
    targets = 0 * rows if num_targets is None else _checked_counts("num_targets", num_targets)
    if targets.shape != rows.shape:
        raise ValueError(f"num_targets: expected {len(rows)}, one a sequence, got {len(targets)}")
    if (is_over := targets > rows).any():
        index = is_over.argmax()
        raise ValueError(
            f"num_targets: expected 0 to {rows[index]}, got {targets[index]} at index {index}"
        )
    history = rows - targets
    pairs = causal_pairs(history, window) + targets * (1 + history.clip(0, window or None))
    costs: Array = 1 + pairs + int(_PAIRS_PER_ROW_AND_DIM * dim) * rows
    return costs


def _least_loaded(costs: Array, world_size: int) -> Array:
    """Gives each sequence, the largest first, to the rank with the least work so far."""
    order, chosen = np.argsort(-costs, kind="stable"), []
    loads = [(0, rank) for rank in range(min(world_size, len(costs)))]
    for cost in costs[order].tolist():
        load, rank = loads[0]
        heapq.heapreplace(loads, (load + cost, rank))
        chosen.append(rank)
    ranks = np.empty(len(costs), np.int64)
    ranks[order] = chosen
    return ranks


def _checked_count(name: str, value: object, least: int = 1) -> int:
    count: int = converted(name, value, (int,))
    check_count(name, count, least=least, most=MAX_COUNT)
    return count


def _checked_counts(name: str, values: Any) -> Array:
    counts = values.cpu().numpy() if isinstance(values, Tensor) else np.asarray(values)
    if counts.ndim != 1 or (len(counts) and counts.dtype.kind not in "iu"):
        raise ValueError(
            f"{name}: expected a list of integers, got {counts.dtype} {[*counts.shape]}"
        )
    if (is_bad := (counts < 0) | (counts > MAX_COUNT)).any():
        raise ValueError(f"{name}: expected 0 to {MAX_COUNT}, got {counts[is_bad][0]}")
    return counts.astype(np.int64)
