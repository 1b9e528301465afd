"""The loss and the searches, with every gathered row and every score in memory."""

import torch
from torch import Tensor
from torch.nn.functional import embedding, pad

__all__ = ["rank", "sampled_softmax_loss", "top_k"]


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
    def unit(rows: Tensor) -> Tensor:
        rows = rows / rows.norm(dim=-1, keepdim=True).clamp(min=eps) if normalize else rows
        return rows.to(query.dtype)

    query = query.to(table.dtype)
    sampled = torch.arange(len(table), device=table.device) if sampled is None else sampled
    positive = unit(embedding(targets, table) if positives is None else positives)
    negatives = unit(embedding(sampled, table))
    right = _widened((query * positive).sum(1, keepdim=True)) / temperature
    dots = query @ negatives.T if sampled.dim() == 1 else (negatives @ query[:, :, None])[..., 0]
    wrong = _widened(dots) / temperature
    if log_q is not None:
        right, wrong = right - log_q[targets, None], wrong - log_q[sampled]
    ids = sampled if table_ids is None else table_ids[sampled]
    wrong = wrong.masked_fill(ids == targets[:, None], -torch.inf)
    losses = -torch.cat([right, wrong], 1).log_softmax(1)[:, 0]
    weights = torch.ones_like(losses) if weights is None else weights.to(losses.dtype)
    losses = losses * weights
    if reduction == "none":
        return losses
    total = weights.sum() if reduction == "mean" else losses.new_ones(())
    return losses.sum() / total.where(total != 0, torch.inf)


def top_k(
    query: Tensor,
    table: Tensor,
    k: int,
    *,
    exclude: Tensor | None = None,
    exclude_offsets: Tensor | None = None,
) -> tuple[Tensor, Tensor]:
    scores, rows = _in_order(query, table, exclude, exclude_offsets)
    missing = (0, k - len(table))
    return pad(scores, missing, value=-torch.inf), pad(rows, missing, value=-1)


def rank(
    query: Tensor,
    table: Tensor,
    targets: Tensor,
    *,
    exclude: Tensor | None = None,
    exclude_offsets: Tensor | None = None,
) -> Tensor:
    is_target = _in_order(query, table, exclude, exclude_offsets)[1] == targets[:, None]
    return pad(is_target, (0, 1), value=True).int().argmax(1) + 1


def _widened(values: Tensor) -> Tensor:
    return values.to(torch.promote_types(values.dtype, torch.float32))


def _in_order(
    query: Tensor, table: Tensor, exclude: Tensor | None, offsets: Tensor | None
) -> tuple[Tensor, Tensor]:
    """Returns all scores and rows, with -inf and -1 at the end for those that have no place."""
    scores = _widened(query.to(table.dtype) @ table.T)
    is_out = pad(scores.isnan(), (0, 1))  # The last column takes each -1.
    if exclude is not None:
        owners = torch.arange(len(query), device=query.device)
        if offsets is None:
            is_out[owners[:, None], exclude] = True
        else:
            used = exclude[int(offsets[0]) : int(offsets[-1])]
            is_out[owners.repeat_interleave(offsets.diff()), used] = True
    rows = scores.argsort(dim=1, descending=True, stable=True)
    is_out, order = is_out.gather(1, rows).sort(dim=1, stable=True)
    rows = rows.gather(1, order)
    return scores.gather(1, rows).masked_fill(is_out, -torch.inf), rows.masked_fill(is_out, -1)
