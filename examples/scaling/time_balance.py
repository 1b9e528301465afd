"""`assign`: the slowest rank's training step over the mean, beside dealing sequences in turn."""

import statistics
from functools import partial

import torch

from hyperfuse.distributed import assign
from ranking_step import Rows, milliseconds, new_stack, training_step

RANKS, SEQUENCES, LONGEST = 16, 512, 4096


def measure() -> Rows:
    # A length's chance falls as 1 / length.
    lengths = 1 + torch.multinomial(1 / torch.arange(1.0, LONGEST + 1), SEQUENCES, replacement=True)
    stack = new_stack()
    for name, deal in (
        ("assign", partial(assign, lengths, RANKS)),
        ("in turn", partial(torch.remainder, torch.arange(SEQUENCES), RANKS)),
    ):
        ranks, (dealing,) = deal(), milliseconds([deal])
        shares = [lengths[ranks == rank] for rank in range(RANKS)]
        steps = [training_step(stack, each, int(each.sum())) for each in shares]
        # Eager steps this small would all wait alike for the CPU, and so look level.
        graphs = [torch.cuda.CUDAGraph() for _ in steps]
        for graph, step in zip(graphs, steps, strict=True):
            step()
            with torch.cuda.graph(graph):
                step()
        times = milliseconds([graph.replay for graph in graphs])
        ratio = max(times) / statistics.mean(times)
        yield name, {"slowest rank, ms": max(times), "over the mean": ratio, "dealing, ms": dealing}
