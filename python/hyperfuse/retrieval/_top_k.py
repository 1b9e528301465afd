"""Exact searches of a table, with no matrix of scores."""

import torch
from torch import Tensor

from hyperfuse._torch.autocast import allows_tf32
from hyperfuse._torch.autograd import refuse_backward
from hyperfuse._torch.checked import checked
from hyperfuse._torch.operator import Named, Operator
from hyperfuse._torch.ranks import is_dtensor
from hyperfuse.retrieval._common import query_for, result_dtype
from hyperfuse.retrieval._sharded_rows import search_shards


@checked
def top_k(
    query: Tensor,
    table: Tensor,
    k: int,
    *,
    exclude: Tensor | None = None,
    exclude_offsets: Tensor | None = None,
) -> tuple[Tensor, Tensor]:
    """Returns the `k` largest of each `query[r] . table[i]`, and their rows `i`, both `[T, k]`.

    The scores are float32 and fall. Of equal ones the lower row comes first, and a NaN never wins.
    Once no row is left, the rest are -inf and -1. The scores have no gradient.

    Args:
        query: `[T, D]`. It may have 16 bits beside a float32 `table`.
        table: `[V, D]`. If it is a DTensor that is sharded by rows, every rank searches its own for
            the same queries, and gets the whole result.
        k: From 1 to 4096.
        exclude: The rows that each query must not get, as `[T, S]` with -1 for none. They may be in
            any order, and have repeats.
        exclude_offsets: `[T + 1]`. With it `exclude` is flat, and these say where each query's rows
            start.
    """
    if type(table) is not Tensor and is_dtensor(table):
        return search_shards(
            top_k, table, k, query=query, exclude=exclude, exclude_offsets=exclude_offsets
        )
    found = top_k_op.call(
        query=query_for(table, query),
        table=table,
        exclude=exclude,
        exclude_offsets=exclude_offsets,
        k=k,
        allow_tf32=allows_tf32(table),
    )
    return found["scores"], found["rows"]


@checked
def rank(
    query: Tensor,
    table: Tensor,
    targets: Tensor,
    *,
    exclude: Tensor | None = None,
    exclude_offsets: Tensor | None = None,
) -> Tensor:
    """Returns the place, from 1, that `retrieval.top_k` would give each query's target.

    It is `V + 1` for a target that is excluded, or whose score is NaN.

    Args:
        query: `[T, D]`. It may have 16 bits beside a float32 `table`.
        table: `[V, D]`.
        targets: `[T]`, rows of `table`.
        exclude, exclude_offsets: As in `retrieval.top_k`.
    """
    return rank_op.call(
        query=query_for(table, query).detach(),
        table=table.detach(),
        exclude=exclude,
        exclude_offsets=exclude_offsets,
        targets=targets,
        allow_tf32=allows_tf32(table),
    )["ranks"]


def _top_k_shapes(query: Tensor, k: int, **_: object) -> Named:
    shape = (*query.shape[:1], k)
    return {
        "scores": query.new_empty(shape, dtype=result_dtype(query)),
        "rows": query.new_empty(shape, dtype=torch.int64),
    }


def _rank_shapes(query: Tensor, **_: object) -> Named:
    return {"ranks": query.new_empty(query.shape[:1], dtype=torch.int64)}


def _flops(query: Tensor, table: Tensor, **_: object) -> int:
    return 2 * query.numel() * table.shape[0]


top_k_op = refuse_backward(
    Operator("retrieval_top_k").register(_top_k_shapes, _flops), "retrieval.top_k"
)
rank_op = Operator("retrieval_rank").register(_rank_shapes, _flops)
