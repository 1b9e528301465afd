"""Replays a log as requests to the trained recommender, whose cache has room for few users."""

import argparse
import sys
import time
from itertools import islice

import numpy as np
import torch
from torch import Tensor
from tqdm import tqdm

from recommender import LONGEST
from scorer import CANDIDATES, PAGES_PER_USER, Scorer, add_arguments, load, requests

CHECKED_EVERY = 100
TOLERANCE = 1e-3  # Scores are from -20 to 20.


class GraphedScorer:
    """`Scorer.forward` for one user, from a CUDA graph. Each takes so many rows, with padding."""

    ROWS = (1, 32, LONGEST)

    def __init__(self, scorer: Scorer) -> None:
        # Rows, offsets and candidates lie together, so that one copy in the graph brings them.
        sizes = [4 * LONGEST, 2, CANDIDATES]
        self._staged = torch.zeros(sum(sizes), dtype=torch.int64, pin_memory=True)
        self._parts = self._staged.split(sizes)
        self._inputs = self._staged.cuda()
        self._table = torch.zeros(1, PAGES_PER_USER, dtype=torch.int32, device="cuda")
        self._lengths = self._table.new_zeros(1)
        rows, offsets, candidates = self._inputs.split(sizes)

        def score(count: int) -> Tensor:
            self._inputs.copy_(self._staged, non_blocking=True)
            new = rows.view(-1, 4)[:count]
            return scorer.forward(new, offsets, candidates[None], self._table, self._lengths)

        self._graphs = {}
        for count in self.ROWS:
            score(count)  # With offsets of 0, this warm-up stores nothing.
            graph = torch.cuda.CUDAGraph()
            with torch.cuda.graph(graph):
                self._graphs[count] = graph, score(count)

    def __call__(self, *inputs: Tensor) -> Tensor:
        """The caller must read the scores before its next call."""
        *on_host, page_table, cached_lengths = inputs
        for part, given in zip(self._parts, on_host, strict=True):
            part[: given.numel()] = given.flatten()
        self._table.copy_(page_table)
        self._lengths.copy_(cached_lengths)
        graph, scores = self._graphs[min(count for count in self.ROWS if count >= len(inputs[0]))]
        graph.replay()
        return scores


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    add_arguments(parser)
    parser.add_argument("--requests", type=int, help="stop after so many")
    args = parser.parse_args()
    if args.requests is not None and args.requests < 1:
        parser.error(f"--requests: expected at least 1, got {args.requests}")
    scorer, histories = load(parser, args)
    device = scorer.model.items.weight.device
    score = GraphedScorer(scorer) if device.type == "cuda" else scorer

    total = min(sum(map(len, histories.transitions)), args.requests or sys.maxsize)
    latencies, hits, errors, users = [], 0, [], set()
    for number, request in enumerate(tqdm(islice(requests(histories), total), total=total)):
        start = time.perf_counter()
        scores, was_cached = scorer.answer(request, score)
        latencies.append(time.perf_counter() - start)
        hits += was_cached
        users.add(request.user)
        if number % CHECKED_EVERY == 0:
            errors.append(float((scores - scorer.recompute(request)).abs().max()))

    median, tail = np.percentile(latencies, [50, 99]) * 1e6
    kept = np.count_nonzero(scorer.cache.lengths(list(users)))
    print(f"{total} requests of {CANDIDATES} candidates each, one at a time on {device}")
    print(f"{len(users)} users came, and {args.pages} pages keep the last {kept}")
    print(f"requests a second: {total / sum(latencies):.0f}")
    print(f"latency: median {median:.0f} us, 99th percentile {tail:.0f} us")
    print(f"cache hit rate: {hits / total:.1%}")
    print(f"largest difference from recomputing, in {len(errors)} requests: {np.max(errors):.1e}")
    if not np.max(errors) <= TOLERANCE:
        sys.exit(f"That is more than {TOLERANCE}.")


if __name__ == "__main__":
    main()
