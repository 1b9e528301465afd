"""`assign`: the slowest rank's training step over the mean, beside dealing sequences in turn."""

import statistics

import torch

from hyperfuse.distributed import assign
from ranking_step import milliseconds, new_stack, training_step

RANKS, SEQUENCES, LONGEST = 16, 512, 4096


def report() -> None:
    # A length's chance falls as 1 / length.
    lengths = 1 + torch.multinomial(1 / torch.arange(1.0, LONGEST + 1), SEQUENCES, replacement=True)
    (own_time,) = milliseconds([lambda: assign(lengths, RANKS)])
    print(f"assign takes {own_time:.2f} ms")
    stack = new_stack()
    for name, ranks in (
        ("assign", assign(lengths, RANKS)),
        ("in turn", torch.arange(SEQUENCES) % RANKS),
    ):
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
        print(f"{name}: the slowest rank takes {max(times):.2f} ms, {ratio:.3f} times the mean")
