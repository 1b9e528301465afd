"""`top_k` in a DTensor: each rank searches its own rows, and the ranks merge what they found."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from hyperfuse._torch import ranks
from hyperfuse._torch.private import outside_graphs

_Found = tuple[Tensor, Tensor]


@outside_graphs
@torch.no_grad()
def search_shards(search: Callable[..., _Found], table: Any, k: int, **given: Any) -> _Found:
    """`given` are `query` and the exclusions. Every rank gets the whole results."""
    mesh, by_rows = table.device_mesh, ranks.dtensor.Shard(0)
    placements = [x if x == by_rows else ranks.dtensor.Replicate() for x in table.placements]
    axes = [axis for axis, placement in enumerate(placements) if placement == by_rows]
    own, total = table.redistribute(mesh, placements).to_local(), len(table)
    first, count = 0, total
    for axis in axes:  # As `torch.chunk` cuts.
        step = -(-count // mesh.size(axis))
        skipped = min(step * mesh.get_local_rank(axis), count)
        first, count = first + skipped, min(step, count - skipped)
    given = {name: x.full_tensor() if ranks.is_dtensor(x) else x for name, x in given.items()}
    facts = {name: x if x is None else _digest(x) for name, x in given.items()}
    for axis in axes:
        ranks.agree(mesh.get_group(axis), facts | {"k": k})
    if (exclude := given["exclude"]) is not None:  # A row outside the whole table stays a bad one.
        is_own, is_row = (
            (exclude >= first) & (exclude < first + count),
            (exclude >= 0) & (exclude < total),
        )
        given["exclude"] = torch.where(is_own, exclude - first, exclude.masked_fill(is_row, -1))
    scores, rows = search(table=own, k=k, **given)
    rows = torch.where(rows < 0, rows, rows + first)
    for axis in reversed(axes):
        scores, rows = (
            ranks.all_gather(mesh.get_group(axis), each, len(each)).transpose(0, 1).flatten(1)
            for each in (scores, rows)
        )
        # Equal scores stay in the ranks' order, which is their rows', with -1 last.
        order = (rows < 0).argsort(dim=1, stable=True)
        order = order.gather(
            1, scores.gather(1, order).argsort(dim=1, descending=True, stable=True)[:, :k]
        )
        scores, rows = scores.gather(1, order), rows.gather(1, order)
    return scores, rows


def _digest(x: Tensor) -> str:
    return f"{x.dtype} {ranks.digest(x.cpu().double().numpy())}"
