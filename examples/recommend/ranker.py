"""A ranking model in the manner of Meta's DlrmHSTU: will this user like these candidates?"""

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from hyperfuse import hstu, jagged
from hyperfuse.nn import HSTULayer, HSTUStack
from interactions import MOST_STARS, Histories

LONGEST = 100  # Of a history.
LIKED = 4  # Stars.


class Request(NamedTuple):
    """Rows packed end to end. A user's sequence is the context, the history and the candidates."""

    contexts: Tensor  # The user's number, unless the cache has it already.
    context_offsets: Tensor
    items: Tensor
    actions: Tensor  # Each item's whole stars.
    history_offsets: Tensor
    candidates: Tensor
    candidate_offsets: Tensor


class Window(NamedTuple):
    """Parts of one user's log."""

    user: int
    history: range
    candidates: range
    has_context: bool = True

    @classmethod
    def around(cls, user: int, candidates: range) -> "Window":
        return cls(user, range(max(candidates.start - LONGEST, 0), candidates.start), candidates)


def make_request(
    histories: Histories, windows: Sequence[Window], device: torch.device
) -> tuple[Request, Tensor]:
    """Also returns whether each candidate was liked."""

    def packed(of_users: list[Tensor], parts: list[range]) -> Tensor:
        pairs = zip(windows, parts, strict=True)
        return torch.cat([of_users[each.user][part.start : part.stop] for each, part in pairs])

    def offsets(lengths: list[int]) -> Tensor:
        return jagged.lengths_to_offsets(torch.tensor(lengths))

    past, next_ones = [each.history for each in windows], [each.candidates for each in windows]
    request = Request(
        torch.tensor([each.user for each in windows if each.has_context], dtype=torch.int64),
        offsets([int(each.has_context) for each in windows]),
        packed(histories.items, past),
        packed(histories.ratings, past).long(),
        offsets([*map(len, past)]),
        packed(histories.items, next_ones),
        offsets([*map(len, next_ones)]),
    )
    is_liked = packed(histories.ratings, next_ones) >= LIKED
    return Request(*(each.to(device) for each in request)), is_liked.to(device)


class Ranker(nn.Module):
    def __init__(self, user_count: int, item_count: int, dim: int = 32) -> None:
        super().__init__()
        self.users, self.items = nn.Embedding(user_count, dim), nn.Embedding(item_count, dim)
        self.actions = nn.Embedding(MOST_STARS + 1, dim)
        self.positions = nn.Parameter(torch.empty(LONGEST + 2, dim))
        for weight in self.parameters():
            nn.init.normal_(weight, std=0.02)
        self.stack = HSTUStack(
            HSTULayer.stu(dim, 2, dim // 2, dim // 2, max_seq_len=LONGEST, dropout=0.3)
            for _ in range(2)
        )
        self.hidden, self.norm, self.head = (
            nn.Linear(dim, dim),
            nn.LayerNorm(dim),
            nn.Linear(dim, 1),
        )

    def forward(self, request: Sequence[Tensor], **paging: Any) -> Tensor:
        """Returns each candidate's logit. With `paging`, the request has only what is new."""
        contexts, of_contexts, items, actions, of_history, candidates, of_candidates = request
        x, offsets = jagged.concat(
            [
                self.users(contexts),
                self.items(items) + self.actions(actions),
                self.items(candidates),
            ],
            [of_contexts, of_history, of_candidates],
        )
        targets = of_candidates.diff()
        # Without times, new items leave the earlier rows as they are, so those can be cached.
        x = hstu.encode_positions(
            x,
            offsets,
            self.positions,
            alpha=self.items.embedding_dim**0.5,
            num_targets=targets,
            start=paging.get("cached_lengths"),
            dropout=0.3 * self.training,
        )
        x = self.stack(x, offsets, num_targets=targets, targets_only=candidates.shape[0], **paging)
        x = hstu.swish_layer_norm(self.hidden(x), self.norm.weight, self.norm.bias)
        logits: Tensor = self.head(x)[:, 0]
        return logits
