"""The sampled-softmax loss."""

import math

import torch
from torch import Tensor

from hyperfuse._torch.autocast import allows_tf32
from hyperfuse._torch.autograd import define_backward
from hyperfuse._torch.checked import checked
from hyperfuse._torch.operator import Named, Operator
from hyperfuse.retrieval._common import query_for, result_dtype

_REDUCTIONS = ("none", "mean", "sum")  # In the order of the C++ enum.


@checked
def sampled_softmax_loss(
    query: Tensor,
    table: Tensor,
    targets: Tensor,
    sampled: Tensor | None,
    *,
    temperature: float = 1.0,
    normalize: bool = False,
    eps: float = 1e-6,
    weights: Tensor | None = None,
    positives: Tensor | None = None,
    table_ids: Tensor | None = None,
    log_q: Tensor | None = None,
    reduction: str = "mean",
) -> Tensor:
    """Returns the cross-entropy of each query's target among its negatives, in float32.

    An item's score is `query . table[item] / temperature - log_q[item]`. A negative that is the
    row's own target is left out, and a repeated one counts each time. The gradients of `query`,
    `table` and `positives` have the same bits on every run.

    Args:
        query: `[T, D]`. It may have 16 bits beside a float32 `table`.
        table: `[V, D]`.
        targets: `[T]`, rows of `table`.
        sampled: The negatives' rows: `[T, R]`, or `[R]` for all queries alike, or None for the
            whole table.
        temperature: Divides the scores.
        normalize: Divides each item by its L2 norm. The query is never normalised.
        eps: The least norm by which an item is divided.
        weights: `[T]`, which multiply the losses. A row of weight 0 affects nothing, whatever it
            holds.
        positives: `[T, D]`, in place of `table[targets]`.
        table_ids: `[V]`, for negatives from the batch. `targets` are then ids, and a negative is
            left out if it has its row's id. It needs `positives`.
        log_q: `[V]`, the logarithm of each item's chance of being sampled. It cannot go with
            `table_ids`.
        reduction: "mean" divides the weighted sum by the sum of the weights, and gives 0 if that is
            0. The others are "sum" and "none".
    """
    if reduction not in _REDUCTIONS:
        raise ValueError(f"reduction: expected 'mean', 'sum' or 'none', got {reduction!r}")
    if weights is not None and weights.dtype == torch.bool:
        weights = weights.float()
    return loss_op.call(
        query=query_for(table, query),
        table=table,
        targets=targets,
        sampled=sampled,
        weights=weights,
        positives=None if positives is None else query_for(table, positives),
        table_ids=table_ids,
        log_q=log_q,
        temperature=temperature,
        normalize=normalize,
        eps=eps,
        reduction=_REDUCTIONS.index(reduction),
        allow_tf32=allows_tf32(table),
    )["loss"]


def _shapes(query: Tensor, sampled: Tensor | None, reduction: int, **_: object) -> Named:
    scores = sampled.shape[1] if sampled is not None and sampled.dim() == 2 else 0
    rows = query.shape[:1]
    saved = query.numel() + math.prod(rows) * (scores + 3) + 1
    return {
        "loss": query.new_empty(rows if reduction == 0 else (), dtype=result_dtype(query)),
        "saved": query.new_empty(saved, dtype=result_dtype(query)),
    }


def _flops(query: Tensor, table: Tensor, sampled: Tensor | None, **_: object) -> int:
    return 2 * query.numel() * (1 + (table.shape[0] if sampled is None else sampled.shape[-1]))


loss_op = Operator("retrieval_sampled_softmax_loss").register(_shapes, _flops)
define_backward(
    loss_op,
    lambda **arguments: _flops(**arguments) * (1 + arguments["wants_table"]),
    constants={"weights": "weights", "log_q": "log_q"},
)
