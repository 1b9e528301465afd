"""Shares out attention's work. Every rank computes the same plan from the lengths.

A rank takes whole heads of whole sequences where it can, which moves each row once. Where that
would leave the ranks uneven, a head's queries are cut, and each part gets all its keys.
"""

import heapq
from bisect import bisect_left
from typing import Any

import numpy as np

from hyperfuse.hstu._shards.layout import Array
from hyperfuse.hstu._shards.route import Pieces

_ROUNDS = 2  # One round's rows travel during the other's attention.
_ROW_COST = 256  # Reading and moving a row takes about as long as this many pairs.
_SLACK, _LEAST_SHARE_TO_CUT = 1.05, 1 / 16


def causal_pairs(length: Any, window: int) -> Any:
    """Counts the pairs of a query and a key that it sees, for integers or an array of them."""
    near = np.minimum(length, window + 1) if window else length
    return near * (near + 1) // 2 + (length - near) * near


def share_out(
    lengths: Array, queries: Array | None, heads: int, ranks: int, causal: bool, window: int
) -> list[Pieces]:
    """Returns each round's pieces of the queries, which are the last `queries` or else all."""

    def cost_until(end: Any, length: Any) -> Any:
        keys = np.minimum(length, 2 * window + 1) if window else length
        return _ROW_COST * end + (causal_pairs(end, window) if causal else end * keys)

    costs, counts = cost_until(lengths, lengths), lengths if queries is None else queries
    costs -= cost_until(lengths - counts, lengths) - _ROW_COST * (lengths - counts)
    share = int(costs.sum()) * heads / ranks
    loads, taken, found = [(0, rank) for rank in range(ranks)], [0] * ranks, []

    def give(rank: int, *piece: int) -> None:
        found.append((taken[rank] % _ROUNDS, rank, *piece))
        taken[rank] += 1

    for sequence in np.argsort(-costs, kind="stable")[: np.count_nonzero(lengths)].tolist():
        whole, count = int(costs[sequence]), int(counts[sequence])
        may_cut = queries is None and whole > _LEAST_SHARE_TO_CUT * share
        for head in range(heads):
            begin, done = 0, 0
            while may_cut and len(loads) > 1 and loads[0][0] + whole - done > _SLACK * share:
                reach = done + share - loads[0][0]
                end = bisect_left(range(count), reach, key=lambda end: cost_until(end, count))
                if not begin < end < count:
                    break
                give(heapq.heappop(loads)[1], sequence, head, begin, end)  # That rank is full.
                begin, done = end, int(cost_until(end, count))
            load, rank = loads[0]
            heapq.heapreplace(loads, (load + whole - done, rank))
            give(rank, sequence, head, begin, count)
    table = np.array(sorted(found), np.int64).reshape(-1, 1 + len(Pieces._fields))
    rounds = range(max(min(max(taken), _ROUNDS), 1))
    return [Pieces(*table[table[:, 0] == number, 1:].T) for number in rounds]
