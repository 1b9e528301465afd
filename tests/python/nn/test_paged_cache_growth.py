"""A PagedCache with more users or items than fit: the host's pages, and windows."""

import copy
import gc

import pytest
import torch

import hyperfuse
from helpers import BF16, assert_same_bits
from hyperfuse.nn import HSTULayer, HSTUStack
from paged_helpers import FP8
from paged_service import DEPLOYMENTS, D, Served, Service, new_stack


def with_one_on_the_host(device, **options):
    service = Service(new_stack(device), pages=4, host_pages=4, **options)
    for user in "ab":
        service.request([user], [60])
    return service


def host_is_blank(service):
    host, _ = service.cache._pool.tiers()
    return not any(each.view(torch.uint8).any() for each in (host.records, *host.pools()))


@pytest.mark.parametrize("dtype", [None, FP8])
def test_users_come_back_with_the_same_bits(device, dtype):
    """Neither side has a page to spare."""
    small = with_one_on_the_host(device, dtype=dtype)
    large = Service(new_stack(device), pages=8, dtype=dtype)
    for user in "ab":
        large.request([user], [60])
    for user in "abab":
        assert_same_bits(*(each.request([user], [1], [3])[0] for each in (small, large)))
    assert small.cache.lengths(["a", "b"]) == [62, 62]


def test_a_returning_user_may_be_scored_twice_in_a_batch(device):
    service = with_one_on_the_host(device)
    service.check(["a", "a"], [0, 0], [2, 3])
    service.assert_each_page_has_one_owner()


def test_a_user_that_is_larger_than_the_host_s_pages_harms_no_other(device):
    service = Service(new_stack(device), pages=4, host_pages=2)
    for user, count in (("small", 20), ("large", 60), ("next", 60)):
        service.check([user], [count])
    assert service.cache.lengths(["small", "large", "next"]) == [20, 0, 60]


@pytest.mark.parametrize("how", ["drop", "drop after its return", "reset", "weights"])
def test_the_host_s_pages_are_wiped(device, how):
    service = with_one_on_the_host(device)
    assert not host_is_blank(service)
    if how == "drop after its return":
        service.cache.drop("b")
        service.check(["a"], [1])
    if how == "reset":
        service.cache.reset_parameters()
    elif how == "weights":
        torch.nn.init.normal_(service.stack.layers[0].uvqk.weight)
    else:
        service.cache.drop("a")
    assert service.cache.lengths(["a"]) == [0]
    assert host_is_blank(service)


def test_a_hidden_change_of_the_weights_is_found_in_a_returning_user(device):
    service = with_one_on_the_host(device)
    service.cache.lengths(["a"])
    service.stack.layers[0].uvqk.weight.data.add_(1)
    with pytest.raises(ValueError, match="present weights"):  # noqa: PT012
        service.request(["a"], [1])
        hyperfuse.check()


def test_a_file_fills_both_kinds_of_memory(device, tmp_path):
    service = with_one_on_the_host(device)
    service.cache.save(tmp_path / "cache")
    with pytest.raises(ValueError, match=r"^path: expected at most 4 and 3 pages"):
        service.stack.new_cache(4, 16, host_pages=3).load(tmp_path / "cache")
    for pages, host_pages in ((8, 0), (5, 6)):
        service.cache = service.stack.new_cache(pages, 16, host_pages=host_pages)
        service.cache.load(tmp_path / "cache")
        assert service.cache.lengths(["a", "b"]) == [60, 60]
        for user in "ab":
            service.check([user], [0], [2])


def test_a_damaged_file_leaves_the_host_s_users(device, tmp_path):
    service, path = with_one_on_the_host(device), tmp_path / "cache"
    service.cache.save(path)
    content = bytearray(path.read_bytes())
    content[len(content) // 2] ^= 1
    path.write_bytes(content)
    with pytest.raises(ValueError, match=r"^path: expected a whole file"):
        service.cache.load(path)
    assert service.cache.lengths(["a", "b"]) == [60, 60]
    service.check(["a"], [2])


def test_the_host_s_pages_follow_copies_and_conversions(device):
    service = with_one_on_the_host(device)
    original, items = service.cache, dict(service.items)
    service.cache = copy.deepcopy(original).cpu().to(BF16).float().to(device)
    torch.testing.assert_close(*service.request(["a"], [2]), rtol=0.05, atol=0.2)
    assert service.cache.lengths(["a", "b"]) == [62, 60]
    service.cache, service.items = original, items
    gc.collect()
    service.check(["a"], [1])
    assert original.to_empty(device=device).lengths(["a", "b"]) == [0, 0]


def test_copies_wait_for_the_calls_that_use_their_pages(device):
    if torch.device(device).type != "cuda":
        pytest.skip("needs a GPU")
    results = []
    for pages in (8, 16):
        service = Service(new_stack(device), pages=pages, host_pages=16)
        batches = [
            service.packed([(service.sampler.normal(n, D), service.sampler.timestamps(n))])
            for n in [50] * 4 + [1] * 12
        ]
        results.append([])
        for user, batch in zip("abcdabcdacbdaabc", batches, strict=True):
            with torch.no_grad(), service.cache.extend([user], [len(batch[0])]) as (table, lengths):
                torch.cuda._sleep(10**7)
                paging = {"cache": service.cache, "page_table": table, "cached_lengths": lengths}
                results[-1].append(service.stack(*batch, **paging))
    assert_same_bits(*map(torch.cat, results))


@pytest.mark.parametrize("value", [-1, 1.5, "3"])
def test_bad_host_pages(value):
    with pytest.raises(ValueError, match=r"^host_pages: expected"):
        new_stack().new_cache(4, host_pages=value)


@pytest.mark.parametrize("options", [{}, {"target_aware": False}, {"contextual_seq_len": 40}])
@pytest.mark.parametrize("window", [1, 16, 33])
def test_a_history_outgrows_the_pool(device, window, options):
    stack = new_stack(device, max_attn_len=window, **options)
    service = Service(HSTUStack(stack.layers[:1]) if "contextual_seq_len" in options else stack, 9)
    service.check([1], [41])
    for count in [15, 1, 16, 31] * 4:
        service.check([1], [count], [3])
    assert service.cache.lengths([1]) == [293]


@pytest.mark.parametrize("how", ["compile", "export"])
def test_a_deployed_stack_frees_pages(device, how, tmp_path):
    service = Service(new_stack(device, max_attn_len=5), pages=3, max_pages_per_user=4)
    serve = DEPLOYMENTS[how](Served(service), tmp_path)
    for _ in range(8):
        service.check([1, 2], [8, 0], [1, 1], serve=serve)
    assert service.cache.lengths([1]) == [64]


def test_a_cuda_graph_frees_pages_and_brings_users_back(device):
    if torch.device(device).type != "cuda":
        pytest.skip("needs a GPU")
    service = Service(new_stack(device, max_attn_len=5), 3, max_pages_per_user=8, host_pages=4)
    model, graph, static = Served(service), torch.cuda.CUDAGraph(), []

    def replay(*inputs):
        if not static:
            static.extend(each.clone() for each in inputs)
            model(*static)
            with torch.cuda.graph(graph):
                static.append(model(*static))
        for target, source in zip(static, inputs, strict=False):
            target.copy_(source)
        graph.replay()
        return static[-1].clone()

    with torch.no_grad():
        for user in "ab" * 7:
            service.check([user], [16], [1], serve=replay)
    assert service.cache.lengths(["a", "b"]) == [112, 112]


def single_layer(device, **options):
    return HSTUStack([HSTULayer(D, 2, 8, 8, time_bias=False, **options)]).to(device).eval()


def call(stack, cache, rows, items, **options):
    x = torch.randn(rows, D, device=next(stack.parameters()).device)
    with torch.no_grad(), cache.extend([1], [items]) as (table, lengths):
        paging = {"cache": cache, "page_table": table, "cached_lengths": lengths}
        return stack(x, torch.tensor([0, rows], device=x.device), **paging, **options)


@pytest.mark.parametrize(
    ("of_layer", "of_call"),
    [
        ({}, {}),
        ({"max_attn_len": 4, "min_full_attn_seq_len": 2}, {}),
        ({"max_attn_len": 4}, {"max_attn_len": 0}),
    ],
)
def test_pages_that_can_still_be_seen_are_kept(device, of_layer, of_call):
    stack = single_layer(device, **of_layer)
    cache = stack.new_cache(8, 16)
    call(stack, cache, 100, 100, **of_call)
    assert cache.free_pages == 1


@pytest.mark.parametrize("name", ["max_attn_len", "min_full_attn_seq_len", "num_targets"])
def test_a_call_that_would_see_freed_pages_raises(device, name):
    stack = single_layer(device, max_attn_len=4)
    cache = stack.new_cache(8, 16)
    call(stack, cache, 100, 100)
    assert cache.free_pages == 6
    value = torch.tensor([50], device=device) if name == "num_targets" else 50
    with pytest.raises(ValueError, match=r"num_targets|options"):  # noqa: PT012
        call(stack, cache, 1, int(name != "num_targets"), **{name: value})
        hyperfuse.check()
