"""PagedCache: its users and pages, what failures leave, its file, and how it is deployed."""

import copy
import pickle
import random
from itertools import accumulate

import numpy as np
import pytest
import torch
from torch import nn
from torch.profiler import ProfilerActivity, profile
from torch.testing import assert_close

from helpers import BF16, FP32, assert_same_bits, by_speed
from hyperfuse._samples import Sampler
from hyperfuse.nn import HSTULayer, HSTUStack
from paged_helpers import FP8, as_bytes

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
        allocator = self.cache._allocator
        owned = [pages for _, pages in allocator.histories.values()]
        numbers = np.frombuffer(b"".join([allocator.free, *owned]), np.int32)
        assert sorted(numbers) == list(range(self.cache.pages))

    def state(self):
        allocator = self.cache._allocator
        contents = [as_bytes(buffer).tolist() for buffer in self.cache.buffers()]
        return [*allocator.histories.items()], bytes(allocator.free), contents


def fail():
    raise KeyboardInterrupt


def test_thousands_of_mixed_operations(device, tmp_path):
    """`kept` is a model of the cache: each user's length, the least recently used first."""
    service, draw, kept = Service(new_stack(device), pages=12), random.Random(0), {}
    everyone, path, saved = [*range(6), *"abc0"], tmp_path / "cache", None

    def pages(lengths):
        return sum(-(-length // 16) for length in lengths)

    for _ in range(by_speed(device, 2000, 2000, 300)):
        action = draw.choices(["request", "fail", "drop", "save", "load"], [75, 10, 11, 2, 2])[0]
        users = draw.sample(everyone, draw.randint(1, 4))
        counts = [draw.choice([0, 1, 1, draw.randint(0, 50)]) for _ in users]
        after = {user: kept.get(user, 0) + n for user, n in zip(users, counts, strict=True)}
        if action == "drop":
            service.cache.drop(users[0])
            kept.pop(users[0], None)
        elif action == "save":
            service.cache.save(path)
            saved = dict(kept), dict(service.items)
        elif action == "load":
            if saved:
                service.cache.load(path)
                kept, service.items = map(dict, saved)
        elif pages(after.values()) > 12:
            with pytest.raises(ValueError, match=r"^new_counts: expected histories that fit"):
                service.request(users, counts)
        else:
            kept |= {user: kept.pop(user) for user in users if user in kept}
            while pages((kept | after).values()) > 12:
                del kept[next(iter(kept))]
            if action == "fail":
                with pytest.raises(KeyboardInterrupt):
                    service.request(users, counts, then=fail)
            else:
                service.check(users, counts, [draw.randint(0, 3) for _ in users])
                kept |= {user: length for user, length in after.items() if length}
        assert service.cache.lengths(everyone) == [kept.get(user, 0) for user in everyone]
        assert service.cache.free_pages == 12 - pages(kept.values())
        service.assert_each_page_has_one_owner()


@pytest.mark.parametrize(
    "options",
    [{"target_aware": False}, {"time_bias": False}, {"max_attn_len": 9, "silu_on_u_only": True}],
    ids=str,
)
@pytest.mark.parametrize("is_hooked", [False, True], ids=["whole", "by parts"])
def test_layers_options(device, options, is_hooked):
    service = Service(new_stack(device, **options))
    if is_hooked:
        for module in (service.stack.layers[0], service.stack.layers[1].uvqk):
            module.register_forward_hook(lambda *_: None)
    service.check([1, 2], [20, 3], [0, 4])
    service.check([2, 1], [17, 0], [2, 5])
    assert not service.request([1], [1])[0].requires_grad


def test_a_user_may_come_twice_to_score():
    service = Service(new_stack(), pages=2)
    service.check([7], [30])
    service.check([7, 7], [0, 0], [2, 3])


def test_users_and_counts_from_arrays():
    service = Service(new_stack())
    service.check([1, "1"], [5, 9])
    with service.cache.extend(torch.tensor([1, 2]), np.array([0, 0])) as (table, lengths):
        assert (table.tolist(), lengths.tolist()) == ([[0], [-1]], [5, 0])
    assert service.cache.lengths([np.str_("1"), np.int64(1), torch.tensor(1)]) == [9, 5, 5]
    with service.cache.extend([], []) as (table, lengths):
        assert (table.shape, lengths.shape) == ((0, 1), (0,))


@pytest.mark.parametrize(
    ("users", "counts", "message"),
    [
        (["new", "a"], [64, 45], "new_counts: expected histories that fit the cache's 8 pages"),
        (["a"], [61], r"new_counts: expected at most 5 pages for a user .*got 6 for 'a'"),
        (["a"], [2**80], "new_counts: "),
        (["a", "a"], [1, 0], "users: expected a user with new items once, got 'a' 2 times"),
        (["a"], [1, 2], "new_counts: expected 1, one a user, got 2"),
        (["a"], [-1], "new_counts: expected at least 0, got -1"),
        (["a"], [1.0], "new_counts: expected integers, got 1.0"),
        ([1.0], [1], "users: expected integers or strings, got 1.0"),
        ([True], [1], "users: expected integers or strings, got True"),
        ("ab", [1, 1], "users: expected a list of integers or strings, got str"),
    ],
)
def test_a_refused_extend_changes_nothing(users, counts, message):
    service = Service(new_stack(), max_pages_per_user=5)
    service.check(["a", "b"], [20, 70])
    before = service.state()
    with pytest.raises(ValueError, match=f"^{message}"), service.cache.extend(users, counts):
        pass
    assert service.state() == before


def test_nothing_else_changes_the_users_within_a_block(tmp_path):
    service = Service(new_stack())
    cache = service.cache
    cache.save(tmp_path / "cache")
    for action in (
        lambda: service.request([2], [1]),
        lambda: cache.drop(1),
        lambda: cache.load(tmp_path / "cache"),
        cache.reset_parameters,
    ):
        with pytest.raises(ValueError, match=r"^cache: expected one outside any `extend` block"):
            service.request([1], [5], then=action)
    service.check([1], [5])


def test_items_that_never_came_are_nan_and_not_another_user_s(device):
    service = Service(new_stack(device), pages=2)
    service.check(["first"], [32])
    with service.cache.extend(["second"], [20]):
        pass
    service.items["second"] = service.items["first"]
    assert service.request(["second"], [1])[0].isnan().all()


def call_with(service, stack=None, rows=3, **changes):
    device = service.sampler.device
    with service.cache.extend([1], [3]) as (table, lengths):
        paging = {"cache": service.cache, "page_table": table, "cached_lengths": lengths}
        x, times = torch.ones(rows, D, device=device), torch.arange(rows, device=device)
        return (stack or service.stack)(x, service.integers([0, rows]), times, **paging | changes)


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"stack": new_stack(seed=1)}, "cache: expected one from this stack's new_cache"),
        ({"stack": new_stack(alpha=2.0)}, "cache: expected one from this stack's new_cache"),
        ({"cache": None}, "cache: expected a PagedCache, from new_cache, got None"),
        ({"page_table": None}, "page_table: expected a tensor"),
        ({"rows": 2}, "seq_offsets: expected new_counts' 3 items beside the targets in sequence 0"),
        ({"num_targets": torch.tensor([1])}, "seq_offsets: expected new_counts' 3 items"),
        ({"mask": torch.ones(1, 1, 30, 30)}, "mask: expected none with this cache"),
        ({"page_table": torch.tensor([[8]])}, "page_table: expected numbers of the 8 pages"),
    ],
)
def test_a_wrong_call_harms_nobody(changes, message):
    service = Service(new_stack())
    service.check([1, 2], [5, 20])
    with pytest.raises(ValueError, match=f"^{message}"):
        call_with(service, **changes)
    assert service.cache.lengths([1, 2]) == [5, 20]
    service.check([1, 2], [5, 20])


def test_a_layer_refuses_a_stack_s_cache_and_a_replaced_attention_refuses_pages():
    service = Service(new_stack())
    with pytest.raises(ValueError, match=r"^cache: expected a HSTUCache .*got PagedCache"):
        call_with(service, service.stack.layers[0])
    service.stack.layers[1].attention = lambda *_, **__: None
    with pytest.raises(ValueError, match=r"^cache: expected none, since a layer replaces"):
        call_with(service)


def test_autocast_needs_pages_of_its_type(device):
    with torch.autocast(device.type, BF16):
        with pytest.raises(
            ValueError, match=r"^cache: expected pages of the keys' torch\.bfloat16"
        ):
            call_with(Service(new_stack(device)))
        service = Service(new_stack(device), dtype=BF16)
        for _ in range(2):
            assert_close(*service.request([1, 2], [20, 3]), rtol=0.05, atol=0.1)


def test_fp8_pages_stay_so_and_are_close(device, tmp_path):
    service = Service(new_stack(), dtype=FP8)
    service.cache.layers[0].v_scale.fill_(0.1)
    service.cache.to(device, BF16)
    assert {buffer.dtype for buffer in service.cache.buffers()} == {FP8, FP32, torch.int64}
    service.stack.to(device)
    service.sampler = Sampler(device)
    service.check([1], [40])
    service.cache.save(tmp_path / "cache")
    service.cache.reset_parameters()
    service.cache.load(tmp_path / "cache")
    out, exact = service.request([1], [9])
    assert 0 < (out - exact).norm() < 0.1 * exact.norm()


def test_it_stays_out_of_the_checkpoint_and_goes_with_copies():
    service = Service(new_stack())
    service.check([1, "a"], [20, 3])
    assert not service.cache.state_dict()
    assert not [*service.cache.parameters()]
    original = service.stack, service.cache
    for service.stack, service.cache in (
        copy.deepcopy(original),
        [pickle.loads(pickle.dumps(each)) for each in original],
    ):
        service.check([1, "a"], [0, 1], [2, 2])
    assert original[1].lengths(["a"]) == [3]


def test_a_file_opens_in_a_larger_pool_after_a_restart(device, tmp_path):
    service = Service(new_stack(device))
    service.check([2**70, "\udc80é", 3], [20, 3, 40])
    service.cache.drop(2**70)
    service.cache.save(str(tmp_path / "cache"))
    service.stack = new_stack(device)
    service.cache = service.stack.new_cache(20, 16)
    service.cache.load(tmp_path / "cache")
    assert service.cache.lengths([2**70, "\udc80é", 3]) == [0, 3, 40]
    service.check([3, "\udc80é"], [9, 9])


def rewritten(**changes):
    def change(path):
        torch.save(torch.load(path) | changes, path)

    return change


def with_a_flipped_bit(path):
    data = bytearray(path.read_bytes())
    start = data.index(torch.load(path)["buffers"]["layers.0.k_pages"].numpy().tobytes())
    data[start] ^= 1
    path.write_bytes(data)


def saved_by(stack, pages=8, page_size=16, count=5, **options):
    def change(path):
        cache = stack.new_cache(pages, page_size, **options)
        with cache.extend([1], [count]):
            pass
        cache.save(path)

    return change


BAD_FILES = {
    "empty": (lambda path: path.write_bytes(b""), "a whole file"),
    "cut off": (lambda path: path.write_bytes(path.read_bytes()[:-30]), "a whole file"),
    "damaged": (with_a_flipped_bit, "a whole file.*is damaged"),
    "a checkpoint": (lambda path: torch.save(new_stack().state_dict(), path), ".*something else"),
    "a pickled cache": (lambda path: torch.save(new_stack().new_cache(1), path), "a whole file"),
    "a later version": (rewritten(version=2), ".*it has version 2"),
    "a user twice": (rewritten(users="[[1, 16], [1, 16]]"), ".*not valid"),
    "too few pages": (rewritten(users="[[1, 99]]"), ".*do not match"),
    "another model": (saved_by(new_stack(seed=1)), "a cache of this model"),
    "another page size": (saved_by(new_stack(), page_size=32), r"this cache's .*\[16, 2, 8\], got"),
    "another type": (saved_by(new_stack(), dtype=BF16), "this cache's .*float32.*got .*bfloat16"),
    "too large": (saved_by(new_stack(), pages=9, count=9 * 16), "at most 8 pages"),
}


@pytest.mark.parametrize("kind", BAD_FILES)
def test_a_bad_file_is_refused_and_changes_nothing(tmp_path, kind):
    service, path, (spoil, message) = Service(new_stack()), tmp_path / "cache", BAD_FILES[kind]
    service.check([1], [20])
    service.cache.save(path)
    service.check([2], [20])
    spoil(path)
    before = service.state()
    with pytest.raises(ValueError, match=f"^path: expected {message}"):
        service.cache.load(path)
    assert service.state() == before


def test_a_failed_save_leaves_the_earlier_file(tmp_path, monkeypatch):
    def fill_the_disk(_, file):
        file.write(b"half")
        raise OSError("No space left on device")

    cache, path = new_stack().new_cache(2), tmp_path / "cache"
    cache.save(path)
    earlier = path.read_bytes()
    monkeypatch.setattr(torch, "save", fill_the_disk)
    with pytest.raises(OSError, match="No space"):
        cache.save(path)
    assert {each: each.read_bytes() for each in tmp_path.iterdir()} == {path: earlier}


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


@pytest.mark.large
@pytest.mark.parametrize("deployment", DEPLOYMENTS)
def test_calls_in_a_row_of_a_deployed_model(best_device, deployment, tmp_path):
    torch.compiler.reset()
    service = Service(new_stack(best_device), pages=6, max_pages_per_user=4)
    serve = DEPLOYMENTS[deployment](Served(service), tmp_path)
    for users, counts in (([1, 2], [20, 3]), ([2, 1], [30, 0]), ([3, 2], [33, 1])):
        service.check(users, counts, [2, 3], serve=serve)


@pytest.mark.large
def test_one_cuda_graph_serves_every_request_without_synchronising(gpu):
    service = Service(new_stack(gpu), pages=6, max_pages_per_user=4)
    model, graph = Served(service), torch.cuda.CUDAGraph()
    shapes = (3,), (64,), (2,), (2, 4), (2,)
    buffers = [torch.zeros(64, D, device=gpu)]
    buffers += [torch.zeros(shape, dtype=torch.int64, device=gpu) for shape in shapes]
    model(*buffers)
    with torch.cuda.graph(graph):
        out = model(*buffers)

    def replay(*inputs):
        for buffer, given in zip(buffers, inputs, strict=True):
            buffer[: len(given)] = given
        graph.replay()
        return out[: len(inputs[0])]

    for users, counts in (([1, 2], [20, 3]), ([2, 1], [30, 0]), ([3, 2], [33, 1])):
        service.check(users, counts, [2, 3], serve=replay)
    torch.cuda.set_sync_debug_mode("error")
    try:
        with service.cache.extend([4, 5], [20, 0]) as paging:
            model(*buffers[:4], *paging)
    finally:
        torch.cuda.set_sync_debug_mode("default")


@pytest.mark.large
def test_a_cached_layer_is_eight_kernels(hopper):
    stack = HSTUStack([HSTULayer(512, 8, 64, 64)]).to(hopper, BF16).eval()
    cache, sampler = stack.new_cache(100), Sampler(hopper)
    counts = torch.tensor([0, 100, 100, 3000], device=hopper)
    inputs = sampler.normal(100, 512, dtype=BF16), counts[:2], sampler.timestamps(100)
    paging = {"page_table": torch.arange(100, device=hopper)[None], "cached_lengths": counts[3:]}
    expected = stack(*inputs, num_targets=counts[2:3], cache=cache, **paging)
    with profile(activities=[ProfilerActivity.CUDA]) as trace:
        out = stack(*inputs, num_targets=counts[2:3], cache=cache, **paging)
        torch.cuda.synchronize()
    kernels = [event.name for event in trace.events() if event.device_type.name == "CUDA"]
    assert 0 < len(kernels) <= 8, kernels
    assert_same_bits(out, expected)
