"""PagedCache: its users and pages, what failures leave, and how it is deployed."""

import copy
import pickle
import random

import numpy as np
import pytest
import torch
from torch.profiler import ProfilerActivity, profile
from torch.testing import assert_close

from helpers import BF16, FP32, assert_same_bits, by_speed, reported
from hyperfuse._cli.samples import Sampler
from hyperfuse.nn import HSTULayer, HSTUStack
from paged_helpers import FP8
from paged_service import DEPLOYMENTS, D, Served, Service, fail, new_stack


class Expected:
    """A model of the cache: each user's length, the least recently used first."""

    def __init__(self, host_pages, window):
        self.host_pages, self.window, self.kept, self.on_host = host_pages, window, {}, {}

    def freed(self, length):
        return max((length - self.window) // 16 - 1, 0) if self.window else 0

    def pages(self, lengths):
        return sum(-(-length // 16) - self.freed(length) for length in lengths.values())

    def everyone(self):
        return self.on_host | self.kept

    def needed(self, after):
        lengths = self.everyone()
        return sum(-(-n // 16) - self.freed(lengths.get(user, 0)) for user, n in after.items())

    def make_room(self, after):
        room, arriving, evicted = 12 - self.needed(after), {}, []
        own = {user: self.kept.pop(user) for user in after if user in self.kept}
        own |= {user: self.on_host.pop(user) for user in after if user in self.on_host}
        while self.pages(self.kept) > room:
            evicted.append((user := next(iter(self.kept)), self.kept.pop(user)))
        for user, length in reversed(evicted):
            if self.pages(arriving | {user: length}) <= self.host_pages:
                arriving = {user: length} | arriving
        self.kept |= own
        self.on_host |= arriving
        while self.pages(self.on_host) > self.host_pages:
            del self.on_host[next(iter(self.on_host))]

    def load(self, lengths):
        self.kept, self.on_host = dict(lengths), {}
        while self.pages(self.kept) > 12:
            user = next(iter(self.kept))
            self.on_host[user] = self.kept.pop(user)


@pytest.mark.parametrize(("host_pages", "window"), [(0, 0), (9, 0), (0, 20), (9, 20)])
def test_thousands_of_mixed_operations(device, tmp_path, host_pages, window):
    service = Service(new_stack(device, max_attn_len=window), pages=12, host_pages=host_pages)
    draw, expected = random.Random(0), Expected(host_pages, window)
    everyone, path, saved = [*range(6), *"abc0"], tmp_path / "cache", None
    actions = {"request": 75, "fail": 10, "drop": 9, "save": 2, "load": 2, "copy": 2}

    for _ in range(by_speed(device, 2000, 2000, 300)):
        action = draw.choices([*actions], [*actions.values()])[0]
        users = draw.sample(everyone, draw.randint(1, 4))
        counts = [draw.choice([0, 1, 1, draw.randint(0, 50)]) for _ in users]
        after = {u: expected.everyone().get(u, 0) + n for u, n in zip(users, counts, strict=True)}
        if action == "drop":
            service.cache.drop(users[0])
            expected.kept.pop(users[0], None)
            expected.on_host.pop(users[0], None)
        elif action == "save":
            service.cache.save(path)
            saved = expected.everyone(), dict(service.items)
        elif action == "load":
            if saved:
                service.cache.load(path)
                expected.load(saved[0])
                service.items = dict(saved[1])
        elif action == "copy":
            service.cache = pickle.loads(pickle.dumps(service.cache))
        elif expected.needed(after) > 12:
            with pytest.raises(ValueError, match=r"^new_counts: expected histories that fit"):
                service.request(users, counts)
        else:
            expected.make_room(after)
            if action == "fail":
                with pytest.raises(KeyboardInterrupt):
                    service.request(users, counts, then=fail)
            else:
                service.check(users, counts, [draw.randint(0, 3) for _ in users])
                expected.kept |= {user: length for user, length in after.items() if length}
        lengths = expected.everyone()
        assert service.cache.lengths(everyone) == [lengths.get(user, 0) for user in everyone]
        assert service.cache.free_pages == 12 - expected.pages(expected.kept)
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


def test_a_block_that_stores_nothing_advances_nothing(device):
    service = Service(new_stack(device), pages=2)
    service.check(["first"], [32])
    with service.cache.extend(["second"], [20]):
        pass
    assert service.cache.lengths(["first", "second"]) == [0, 0]
    service.check(["second"], [20])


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
        (
            {"page_table": torch.tensor([[8]])},
            "page_table: expected the pages and cached_lengths that",
        ),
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


def test_autocast_needs_pages_of_its_type_which_a_cache_made_under_it_has(device):
    made_outside = Service(new_stack(device))
    with torch.autocast(device.type, BF16):
        with pytest.raises(
            ValueError, match=r"^cache: expected pages of the keys' torch\.bfloat16"
        ):
            call_with(made_outside)
        service = Service(new_stack(device))
        assert service.stack.layers[0].new_cache(1, 1).k.dtype == BF16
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
        with service.cache.extend([4, 5], [33, 1]) as paging:
            model(*buffers[:4], *paging)
    finally:
        torch.cuda.set_sync_debug_mode("default")


@pytest.mark.large
def test_a_cached_layer_is_eight_kernels_and_a_call_two_more(hopper):
    stack = HSTUStack([HSTULayer(512, 8, 64, 64) for _ in range(2)]).to(hopper, BF16).eval()
    cache, sampler = stack.new_cache(100), Sampler(hopper)
    offsets = torch.tensor([0, 100], device=hopper)
    inputs = sampler.normal(100, 512, dtype=BF16), offsets, sampler.timestamps(100)
    with cache.extend([0], [100]) as (table, lengths):
        paging = {"cache": cache, "page_table": table, "cached_lengths": lengths}
        expected = stack(*inputs, **paging)
        with profile(activities=[ProfilerActivity.CUDA]) as trace:
            out = stack(*inputs, **paging)
            torch.cuda.synchronize()
    kernels = [event.name for event in trace.events() if event.device_type.name == "CUDA"]
    assert 0 < len(kernels) <= 2 * 8 + 2, kernels
    assert_same_bits(out, expected)


@pytest.mark.large
def test_a_cuda_graph_stores_only_inside_a_block_and_a_skipped_replay_is_found(gpu):
    service = Service(new_stack(gpu), pages=1, max_pages_per_user=1)
    x, times = service.sampler.normal(4, D), service.sampler.timestamps(4)
    counts = [service.integers(each) for each in ([0, 0], [0], [[0]], [0])]
    model, graph = Served(service), torch.cuda.CUDAGraph()
    model(x, counts[0], times, *counts[1:])
    with torch.cuda.graph(graph):
        out = model(x, counts[0], times, *counts[1:])
    service.check(["b"], [9])
    counts[0][1] = 4
    with reported("^page_table: expected one from the cache's open"):
        graph.replay()
    assert out.isnan().all()
    service.check(["b"], [1])
    with service.cache.extend(["c"], [4]):
        pass
    counts[3][0] = 4
    with reported("^cached_lengths: expected at most the 0"), service.cache.extend(["c"], [4]):
        graph.replay()
    assert out.isnan().all()
    assert service.cache.lengths(["c"]) == [0]
