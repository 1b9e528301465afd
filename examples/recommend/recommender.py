"""A next-item model in the manner of the HSTU paper's, and its batches."""

from collections.abc import Sequence
from itertools import accumulate
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn.functional import cross_entropy, normalize, silu

from hyperfuse.hstu import RelativeBias
from hyperfuse.nn import HSTULayer, HSTUStack
from hyperfuse.retrieval import sampled_softmax_loss
from interactions import Histories

LONGEST = 200
TEMPERATURE = 0.05
NEGATIVES = 256


class Batch(NamedTuple):
    """Histories packed end to end. Each row is an item, and is to predict the next."""

    items: Tensor
    times: Tensor
    next_items: Tensor
    next_times: Tensor
    offsets: Tensor


def make_batch(
    histories: Histories,
    users: Sequence[int],
    longest: int,
    *,
    held_out: bool,
    device: torch.device,
) -> Batch:
    """Only with `held_out` does it reach each user's last item, as the last row's next."""
    stop = None if held_out else -1
    windows = [histories.transitions[user][:stop][-longest:] for user in users]
    offsets = torch.tensor([0, *accumulate(map(len, windows))])
    # A rank may get no user of the last batch.
    rows = torch.from_numpy(np.concatenate([np.empty((0, 4), np.int64), *windows]))
    items, times, next_items, next_times = rows.T.contiguous().to(device, non_blocking=True)
    return Batch(items, times, next_items, next_times, offsets.to(device, non_blocking=True))


class PlainHSTULayer(HSTULayer):
    """The same layer on PyTorch's own operators: padded, and with the bias in memory."""

    def forward(
        self, x: Tensor, seq_offsets: Any = None, timestamps: Tensor | None = None, **options: Any
    ) -> Tensor:
        u, *vqk = silu(self.uvqk(self.input_norm(x))).chunk(4, 1)
        v, q, k = (rows[:, None] for rows in vqk)  # There is one head.
        bias = RelativeBias(
            self.time_weights, timestamps, options["query_timestamps"], self.position_weights
        )
        attended = self.attention(q, k, v, seq_offsets, relative_bias=bias).flatten(1)
        result: Tensor = x + self.output(self.dropout(u * self.output_norm(attended)))
        return result

    def attention(
        self, q: Tensor, k: Tensor, v: Tensor, seq_offsets: Tensor, **options: Any
    ) -> Tensor:
        bias, lengths = options["relative_bias"], seq_offsets.diff()
        longest = (len(bias.position_weights) + 1) // 2
        positions = torch.arange(max(lengths.tolist(), default=0), device=q.device)
        is_used = positions < lengths[:, None]
        place = is_used.nonzero(as_tuple=True)

        def padded(rows: Tensor) -> Tensor:
            return rows.new_zeros(*is_used.shape, *rows.shape[1:]).index_put_(place, rows)

        def entries(weights: Tensor, index: Tensor) -> Tensor:
            return weights.index_select(0, index.flatten()).view(index.shape)

        gaps = (
            padded(bias.query_timestamps)[:, None, :, None] - padded(bias.timestamps)[:, None, None]
        )
        buckets = (gaps.abs().clamp(min=1).log() / bias.bucket_divisor).long()
        q, k, v = (padded(rows).transpose(1, 2) for rows in (q, k, v))
        scores = (
            q @ k.mT
            + entries(bias.time_weights, buckets.clamp(max=len(bias.time_weights) - 1))
            + entries(bias.position_weights, positions - positions[:, None] + longest - 1)
        )
        out: Tensor = (silu(scores).tril() @ v / longest).transpose(1, 2)[place]
        return out


def plain_loss(queries: Tensor, table: Tensor, targets: Tensor, others: Tensor) -> Tensor:
    """The model's loss on PyTorch's own operators."""
    right = (queries * normalize(table[targets])).sum(1, keepdim=True)
    wrong = (queries @ normalize(table[others]).T).masked_fill(
        others == targets[:, None], -torch.inf
    )
    return cross_entropy(torch.cat([right, wrong], 1), torch.zeros_like(targets), reduction="sum")


class Recommender(nn.Module):
    def __init__(
        self, item_count: int, longest: int, *, plain: bool = False, dim: int = 50
    ) -> None:
        super().__init__()
        self.plain = plain
        self.items = nn.Embedding(item_count, dim)
        nn.init.trunc_normal_(self.items.weight, std=0.02)
        self.dropout = nn.Dropout(0.2)
        kind = PlainHSTULayer if plain else HSTULayer
        self.stack = HSTUStack(
            kind(dim, 1, dim, dim, max_seq_len=longest, dropout=0.2) for _ in range(2)
        )

    def encode(self, batch: Batch) -> Tensor:
        """Returns each row's query. Its product with an item's unit vector is the item's score."""
        return self.encode_rows(self.items(batch.items), batch)

    def encode_rows(self, embeddings: Tensor, batch: Batch) -> Tensor:
        x = self.dropout(embeddings * embeddings.shape[1] ** 0.5)
        # A query knows when the next item is asked for.
        x = self.stack(x, batch.offsets, batch.times, query_timestamps=batch.next_times)
        return normalize(x) / TEMPERATURE

    def forward(self, batch: Batch) -> Tensor:
        """The sum of the rows' losses, against one sample of other items."""
        others = torch.randint(self.items.num_embeddings, (NEGATIVES,), device=batch.items.device)
        inputs = self.encode(batch), self.items.weight, batch.next_items, others
        if self.plain:
            return plain_loss(*inputs)
        return sampled_softmax_loss(*inputs, normalize=True, reduction="sum")

    def search_inputs(self, batch: Batch) -> tuple[Tensor, Tensor]:
        """The query that follows each history, and the table to search with it."""
        return self.encode(batch)[batch.offsets[1:] - 1], normalize(self.items.weight)
