"""A stack with a `PagedCache`, its clients, and the ways to deploy it."""

from itertools import accumulate

import numpy as np
import torch
from torch import nn
from torch.testing import assert_close

from hyperfuse._cli.samples import Sampler
from hyperfuse.nn import HSTULayer, HSTUStack
from paged_helpers import as_bytes

D = 16


def new_stack(device="cpu", seed=0, **options):
    torch.manual_seed(seed)
    layers = (
        HSTULayer(D, 2, 8, 8, max_seq_len=30, **options),
        HSTULayer(D, 4, 5, 6, kv_heads=2, **options),
    )
    stack = HSTUStack(layers)
    for weight in stack.parameters():
        nn.init.normal_(weight, std=0.3)
    return stack.to(device).eval()


class Service:
    """A stack with a cache, and every item that each user has ever sent."""

    def __init__(self, stack, pages=8, **options):
        self.stack, self.cache = stack, stack.new_cache(pages, 16, **options)
        weight = next(stack.parameters())
        self.sampler, self.dtype, self.items = Sampler(weight.device), weight.dtype, {}

    def integers(self, values):
        return torch.tensor(values, dtype=torch.int64, device=self.sampler.device)

    def packed(self, parts):
        x, times = map(torch.cat, zip(*parts, strict=True))
        return x, self.integers([0, *accumulate(len(rows) for rows, _ in parts)]), times

    def request(self, users, counts, targets=None, then=lambda: None, serve=None):
        """The cached result, and that of recomputing."""
        targets = targets or [0] * len(users)
        sizes = [sum(pair) for pair in zip(counts, targets, strict=True)]
        new = [
            (self.sampler.normal(n, D, dtype=self.dtype), self.sampler.timestamps(n)) for n in sizes
        ]
        whole = []
        for user, length, part in zip(users, self.cache.lengths(users), new, strict=True):
            earlier = self.items.get(user, part)
            whole.append([torch.cat([a[:length], b]) for a, b in zip(earlier, part, strict=True)])
        options = {"num_targets": self.integers(targets)}
        with self.cache.extend(users, counts) as (table, lengths):
            paging = {"page_table": table, "cached_lengths": lengths}
            if serve is None:
                out = self.stack(*self.packed(new), **options, cache=self.cache, **paging)
            else:
                out = serve(*self.packed(new), *options.values(), table, lengths)
            then()
        self.items |= dict(zip(users, whole, strict=True))
        with torch.no_grad():
            parts = self.stack(*self.packed(whole), **options).split([len(x) for x, _ in whole])
        return out, torch.cat([part[len(part) - n :] for part, n in zip(parts, sizes, strict=True)])

    def check(self, *arguments, **options):
        assert_close(*self.request(*arguments, **options), rtol=1e-3, atol=1e-3)

    def assert_each_page_has_one_owner(self):
        for tier in self.cache._pool.tiers():
            allocator = tier.allocator
            numbers = np.append(np.frombuffer(allocator.free, np.int32), allocator.used_pages())
            assert sorted(numbers) == list(range(allocator.pages))

    def state(self):
        allocator = self.cache._pool.allocator
        contents = [as_bytes(buffer).tolist() for buffer in self.cache.buffers()]
        return [*allocator.histories.items()], bytes(allocator.free), contents


def fail():
    raise KeyboardInterrupt


class Served(nn.Module):
    def __init__(self, service):
        super().__init__()
        self.stack, self.cache = service.stack, service.cache

    def forward(self, x, offsets, times, targets, table, lengths):
        paging = {"cache": self.cache, "page_table": table, "cached_lengths": lengths}
        return self.stack(x, offsets, times, num_targets=targets, **paging)


def exported(model, strict=False):
    device = model.cache.layers[0].k_pages.device
    counts = torch.tensor([0, 4, 9, *[0] * 12], device=device)
    table, lengths = counts[3:11].int().view(2, 4), counts[11:13].int()
    inputs = torch.zeros(9, D, device=device), counts[:3], counts[3:12], counts[13:], table, lengths
    total = {0: torch.export.Dim("total")}
    shapes = total, None, total, None, None, None
    inputs = tuple(each.clone() for each in inputs)
    return torch.export.export(model, inputs, dynamic_shapes=shapes, strict=strict)


def ahead_of_time(model, folder):
    path = str(folder / "model.pt2")
    torch._inductor.aoti_compile_and_package(exported(model), package_path=path)
    return torch._inductor.aoti_load_package(path)


def saved_and_loaded(model, folder):
    torch.export.save(exported(model), folder / "model.pt2")
    return torch.export.load(folder / "model.pt2").module()


DEPLOYMENTS = {
    "fx": lambda model, _: torch.fx.symbolic_trace(model),
    "compile": lambda model, _: torch.compile(model, fullgraph=True, dynamic=True),
    "export": saved_and_loaded,
    "strict export": lambda model, _: exported(model, strict=True).module(),
    "AOTInductor": ahead_of_time,
}
