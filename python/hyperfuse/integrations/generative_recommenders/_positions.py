"""The host's position embedding as a slice, since a lookup's backward sorts its indices."""

from typing import Any

import torch
from torch import Tensor, nn

from hyperfuse._torch.private import is_plain


def is_plain_lookup(embedding: Any) -> bool:
    """Says whether its rows and their gradients are just those of its `weight`."""
    return is_plain(embedding, nn.Embedding) and not (
        embedding.sparse or embedding.scale_grad_by_freq or embedding.max_norm is not None
    )


def forward(
    self: Any,
    past_lengths: Tensor,
    past_ids: Tensor,
    past_embeddings: Tensor,
    past_payloads: object,
) -> Any:
    table, length = self._pos_emb, past_ids.shape[1]
    if not is_plain_lookup(table) or table.padding_idx is not None or length > table.num_embeddings:
        return NotImplemented
    summed = torch.add(table.weight[:length], past_embeddings, alpha=self._embedding_dim**0.5)
    is_used = (past_ids != 0)[..., None]
    return past_lengths, self._emb_dropout(summed) * is_used, is_used.float()
