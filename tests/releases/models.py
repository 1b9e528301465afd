"""Models that hold a cache. The releases' pickles name these classes."""

from torch import nn

USERS, COUNTS = ["ann", 17], [6, 3]


class WithSlots(nn.Module):
    def __init__(self, layer, cache):
        super().__init__()
        self.layer, self.cache = layer, cache

    def forward(self, x, offsets, times):
        return self.layer(x, offsets, times, cache=self.cache)


class WithPages(nn.Module):
    def __init__(self, stack, cache):
        super().__init__()
        self.stack, self.cache = stack, cache

    def forward(self, x, offsets, times, table, lengths):
        paging = {"cache": self.cache, "page_table": table, "cached_lengths": lengths}
        return self.stack(x, offsets, times, **paging)


def serve(model, cache, inputs):
    with cache.extend(USERS, COUNTS) as paging:
        return model(*inputs, *paging)
