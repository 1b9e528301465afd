"""The trained recommender with a paged cache, and the log as its requests."""

import argparse
import pickle
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor, nn
from torch.nn.functional import normalize, pad

from interactions import Histories, add_log_options, read_histories
from recommender import LONGEST, TEMPERATURE, Batch, Recommender

CANDIDATES = 200
PAGE_SIZE = 32
PAGES_PER_USER = -(-LONGEST // PAGE_SIZE)


class Request(NamedTuple):
    user: int
    # The user's recent rows of item, time, next item and its time. The last time is the request's.
    history: NDArray[np.int64]
    starts_afresh: bool  # The oldest rows were left out, so what is cached no longer holds.
    candidates: NDArray[np.int64]


class Scorer(nn.Module):
    queries: Tensor

    def __init__(self, model: Recommender, pages: int) -> None:
        super().__init__()
        self.model = model
        self.cache = model.stack.new_cache(pages, PAGE_SIZE, max_pages_per_user=PAGES_PER_USER)
        # Each user's last result, by first page, for a request with nothing new. A user without
        # pages has page -1, and so the last row.
        weight = model.items.weight
        self.register_buffer(
            "queries", weight.new_full((pages + 1, weight.shape[1]), torch.nan), False
        )
        self._cached: dict[int, int] = {}  # A hash of the rows that each user has sent.

    def forward(
        self,
        rows: Tensor,
        offsets: Tensor,
        candidates: Tensor,
        page_table: Tensor,
        cached_lengths: Tensor,
    ) -> Tensor:
        """From the users' new `rows` and their `[users, candidates]`, to those ones' scores."""
        items = self.model.items
        out = self.model.stack(
            items(rows[:, 0]) * items.embedding_dim**0.5,
            offsets,
            rows[:, 1],
            query_timestamps=rows[:, 3],
            cache=self.cache,
            page_table=page_table,
            cached_lengths=cached_lengths,
        )
        first_pages, is_new = page_table[:, 0].long(), offsets.diff()[:, None] > 0
        last = normalize(pad(out, (0, 0, 1, 0))[offsets[1:]]) / TEMPERATURE
        queries = torch.where(is_new, last, self.queries[first_pages])
        self.queries[first_pages] = queries.detach()
        return (normalize(items(candidates), dim=2) * queries[:, None]).sum(2)

    def answer(self, request: Request, score: Callable[..., Tensor]) -> tuple[Tensor, bool]:
        """The scores, and whether the user was cached. `score` stands for `forward`."""
        (known,) = self.cache.lengths([request.user])
        # As when an earlier request comes again.
        differs = self._cached.get(request.user) != hash(request.history[:known].tobytes())
        if request.starts_afresh or differs:
            self.cache.drop(request.user)
            known = 0
        rows = torch.from_numpy(request.history[known:])
        offsets, candidates = torch.tensor([0, len(rows)]), torch.from_numpy(request.candidates)
        with self.cache.extend([request.user], [len(rows)]) as (page_table, cached_lengths):
            scores = score(rows, offsets, candidates[None], page_table, cached_lengths)
        self._cached[request.user] = hash(request.history.tobytes())
        return scores[0].cpu(), known > 0

    def recompute(self, request: Request) -> Tensor:
        """Without the cache, as in evaluation."""
        device = self.model.items.weight.device
        items, times, next_items, next_times = torch.from_numpy(request.history).to(device).T
        offsets = torch.tensor([0, len(items)], device=device)
        query, table = self.model.search_inputs(
            Batch(items, times, next_items, next_times, offsets)
        )
        return (table @ query[0]).cpu()[request.candidates]


def requests(histories: Histories) -> Iterator[Request]:
    """One for each event but a user's first, in the order of time. Its item is a candidate."""
    transitions, draw = histories.transitions, np.random.default_rng(0)
    users = np.repeat(np.arange(len(transitions)), [len(rows) for rows in transitions])
    order = np.concatenate(transitions)[:, 3].argsort(kind="stable")
    begins, ends = [0] * len(transitions), [0] * len(transitions)
    for user in users[order].tolist():
        ends[user] += 1
        # The model knows histories of up to LONGEST items. Halving one leaves it room to grow.
        starts_afresh = ends[user] - begins[user] > LONGEST
        begins[user] += LONGEST // 2 * starts_afresh
        history = transitions[user][begins[user] : ends[user]]
        candidates = draw.integers(histories.item_count, size=CANDIDATES)
        candidates[0] = history[-1, 2]
        yield Request(user, history, starts_afresh, candidates)


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("file", type=Path, help="the log that the model was trained on")
    parser.add_argument("weights", type=Path, help="from train.py --save")
    add_log_options(parser)
    parser.add_argument("--pages", type=int, default=100, help=f"of {PAGE_SIZE} items each")
    parser.add_argument(
        "--device", choices=["cpu", "cuda"], help="default: the GPU if there is one"
    )


def load(parser: argparse.ArgumentParser, args: argparse.Namespace) -> tuple[Scorer, Histories]:
    if args.pages < PAGES_PER_USER:
        parser.error(f"--pages: expected at least one user's {PAGES_PER_USER}, got {args.pages}")
    try:
        histories = read_histories(args.file, args.time_format, args.columns)
    except (OSError, ValueError) as error:
        parser.error(f"{args.file}: {error}")
    model = Recommender(histories.item_count, LONGEST)
    try:
        model.load_state_dict(torch.load(args.weights, "cpu"))
    except (
        OSError,
        EOFError,
        RuntimeError,
        TypeError,
        LookupError,
        pickle.UnpicklingError,
    ) as error:
        parser.error(
            f"weights: expected train.py's for the {histories.item_count} items of this log, "
            f"got {args.weights} ({' '.join(str(error).split()):.200})"
        )
    device = args.device or ("cuda" if torch.cuda.is_available() else "cpu")
    return Scorer(model.to(device), args.pages).eval().requires_grad_(False), histories
