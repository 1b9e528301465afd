"""HSTULayer and its cache."""

from itertools import accumulate

import pytest
import torch
from torch import nn
from torch.nn.functional import layer_norm, silu
from torch.testing import assert_close

from helpers import BF16, FP32, assert_same_bits
from hyperfuse import _reference, hstu
from hyperfuse.nn import HSTULayer

D = 24


def new_layer(device="cpu", **options):
    torch.manual_seed(0)
    layer = HSTULayer(D, 2, 8, 12, **{"max_seq_len": 50} | options).to(device)
    for weight in layer.parameters():
        nn.init.normal_(weight, std=0.3)
    return layer


def offsets_of(lengths, device):
    return torch.tensor([0, *accumulate(lengths)], device=device)


@pytest.mark.parametrize(
    "masks", [{}, {"max_attn_len": 9, "contextual_seq_len": 2}, {"causal": False}], ids=str
)
def test_the_default_is_the_papers_layer(sampler, masks):
    layer = new_layer(sampler.device, **masks)
    x, times = sampler.normal(100, D), sampler.timestamps(101)
    offsets, targets = offsets_of([70, 0, 30], x.device), torch.tensor([3, 0, 1], device=x.device)

    u, v, q, k = silu(layer_norm(x, [D], eps=1e-6) @ layer.uvqk.weight.T).split([24, 24, 16, 16], 1)
    q, k, v = (rows.unflatten(1, (2, -1)) for rows in (q, k, v))
    bias = hstu.RelativeBias(layer.time_weights, times[:-1], times[1:], layer.position_weights)
    attended = _reference.attention(
        q, k, v, offsets, 50, relative_bias=bias, num_targets=targets, **masks
    )
    expected = x + layer.output(u * layer_norm(attended.flatten(1), [24], eps=1e-6))

    ours = layer(x, offsets, times[:-1], query_timestamps=times[1:], num_targets=targets)
    assert_close(ours, expected, rtol=1e-4, atol=1e-4)
    gradients = (
        torch.autograd.grad(each.sin().sum(), list(layer.parameters())) for each in (ours, expected)
    )
    assert_close(*gradients, rtol=1e-3, atol=1e-3)


def test_a_call_can_override_the_masks(sampler):
    x, times, offsets = (
        sampler.normal(20, D),
        sampler.timestamps(20),
        offsets_of([20], sampler.device),
    )
    causal = torch.ones(1, 1, 20, 20, dtype=torch.bool, device=x.device).tril()
    layer = new_layer(x.device)
    by_mask = layer(x, offsets, times, causal=False, mask=causal, max_seq_len=20)
    assert_close(by_mask, layer(x, offsets, times))


@pytest.mark.parametrize("is_cached", [False, True])
def test_a_layer_that_is_not_target_aware(sampler, is_cached):
    layer = new_layer(sampler.device, target_aware=False)
    inputs = sampler.normal(9, D), offsets_of([9], sampler.device), sampler.timestamps(9)
    cache = layer.new_cache(1, 9) if is_cached else None
    result = layer(*inputs, num_targets=torch.tensor([4], device=sampler.device), cache=cache)
    assert_close(result, new_layer(sampler.device)(*inputs))
    assert not is_cached or cache.lengths.tolist() == [5]


@pytest.mark.parametrize("is_cached", [False, True])
def test_a_candidates_score_does_not_depend_on_its_place(sampler, is_cached):
    layer, device = new_layer(sampler.device), sampler.device
    x, times = sampler.normal(30, D), sampler.timestamps(30)
    order = torch.tensor([*range(20), *range(29, 19, -1)], device=device)

    def scores(rows):
        cache = layer.new_cache(1, 30) if is_cached else None
        targets = torch.tensor([10], device=device)
        return layer(
            x[rows], offsets_of([30], device), times[rows], num_targets=targets, cache=cache
        )

    assert_close(scores(order)[order], scores(slice(None)))


def test_dropout_is_for_training():
    layer = new_layer(dropout=0.5, time_bias=False)
    inputs = torch.randn(9, D), offsets_of([9], "cpu")
    assert not torch.equal(layer(*inputs), layer(*inputs))
    assert_same_bits(layer.eval()(*inputs), new_layer(time_bias=False)(*inputs))


@pytest.mark.parametrize("dtype", [FP32, BF16], ids=str)
def test_a_cache_gives_the_rows_of_the_whole_call(sampler, dtype):
    layer, device = new_layer(sampler.device).to(dtype), sampler.device
    x, times = sampler.normal(3, 90, D, dtype=dtype), sampler.timestamps(3, 90)
    cache = layer.new_cache(3, 80)
    addresses = cache.k.data_ptr(), cache.lengths.data_ptr()
    kept = [0, 0, 0]
    for counts, targets in (
        ([70, 0, 5], [0, 0, 0]),
        ([4, 3, 0], [3, 1, 0]),
        ([9, 1, 2], [9, 0, 1]),
    ):
        ends = [sum(pair) for pair in zip(kept, counts, strict=True)]
        is_used = torch.arange(90, device=device) < torch.tensor(ends, device=device)[:, None]
        is_new = is_used & (torch.arange(90, device=device) >= cache.lengths[:, None])
        num_targets = torch.tensor(targets, device=device)
        whole = layer(x[is_used], offsets_of(ends, device), times[is_used], num_targets=num_targets)
        # Two rows of padding follow the new items.
        new_x, new_times = (torch.cat([each[is_new], each[0, -2:]]) for each in (x, times))
        new = layer(
            new_x, offsets_of(counts, device), new_times, num_targets=num_targets, cache=cache
        )
        tolerance = 1e-4 if dtype == FP32 else 0.1
        assert_close(new[:-2], whole[is_new[is_used]], rtol=tolerance, atol=tolerance)
        kept = [end - count for end, count in zip(ends, targets, strict=True)]
        assert cache.lengths.tolist() == kept
    assert (cache.k.data_ptr(), cache.lengths.data_ptr()) == addresses


def test_a_full_cache_is_an_error_and_loses_nothing(sampler, monkeypatch):
    monkeypatch.setenv("HYPERFUSE_CHECK", "1")
    layer, device = new_layer(sampler.device, time_bias=False), sampler.device
    cache = layer.new_cache(2, 10)
    layer(sampler.normal(16, D), offsets_of([8, 8], device), cache=cache)
    before = cache.k.clone()
    with pytest.raises(
        ValueError, match="cache: expected room for 15 items in sequence 0, got a capacity of 10"
    ):
        layer(sampler.normal(7, D), offsets_of([7, 0], device), cache=cache)
    assert cache.lengths.tolist() == [8, 8]
    for rows in (slice(0, 8), slice(10, 18)):
        assert_same_bits(cache.k[rows], before[rows])


@pytest.mark.large
def test_a_cached_step_replays_in_a_cuda_graph(gpu):
    layer = new_layer(gpu, time_bias=False)
    x, offsets = torch.randn(4, 2, D, device=gpu), offsets_of([1, 1], gpu)
    stepped, replayed, new = layer.new_cache(2, 4), layer.new_cache(2, 4), x[0].clone()
    layer(new, offsets, cache=layer.new_cache(2, 4))
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        result = layer(new, offsets, cache=replayed)
    for items in x:
        new.copy_(items)
        graph.replay()
        assert_close(result, layer(items, offsets, cache=stepped))


@pytest.mark.large
def test_the_layer_compiles_and_autocasts(best_sampler):
    layer = new_layer(best_sampler.device)
    torch.compiler.reset()
    compiled = torch.compile(layer, fullgraph=True, dynamic=True, backend="aot_eager")
    for lengths in ([5, 9], [20, 3, 8]):
        inputs = (
            best_sampler.normal(sum(lengths), D),
            offsets_of(lengths, best_sampler.device),
            best_sampler.timestamps(sum(lengths)),
        )
        with torch.autocast(best_sampler.device.type, BF16):
            assert_close(compiled(*inputs), layer(*inputs))
            narrow = inputs[0].to(BF16), *inputs[1:]
            assert_close(compiled(*narrow), layer(*narrow))


def test_construction_on_the_meta_device_and_the_stored_layout():
    options = {"max_seq_len": 5, "uvqk_bias": True, "affine_norms": True, "group_norm": True}
    layer = HSTULayer(D, 2, 8, 12, device="meta", dtype=BF16, **options).to_empty(device="cpu")
    for weight in layer.parameters():
        nn.init.constant_(weight, torch.nan)
    layer.reset_parameters()
    assert all(weight.dtype == BF16 and weight.isfinite().all() for weight in layer.parameters())
    assert {name: tuple(weight.shape) for name, weight in layer.state_dict().items()} == {
        "time_weights": (129,),
        "position_weights": (9,),
        "input_norm.weight": (D,),
        "input_norm.bias": (D,),
        "uvqk.weight": (80, D),
        "uvqk.bias": (80,),
        "output_norm.weight": (2,),
        "output_norm.bias": (2,),
        "output.weight": (D, 24),
        "output.bias": (D,),
    }


X, OFFSETS, TIMES = torch.zeros(3, D), torch.tensor([0, 3]), torch.arange(3)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda _: HSTULayer(D, 2, 300, 8), "qk_dim: expected an integer from 1 to 256, got 300"),
        (
            lambda layer: layer(X[None], OFFSETS, TIMES),
            r"x: expected shape \[total, 24\], got \[1, 3, 24\]",
        ),
        (
            lambda layer: layer(X.half(), OFFSETS, TIMES),
            "x: expected the layer's torch.float32, got torch.float16",
        ),
        (lambda _: HSTULayer(D, 2, 8, 8, dropout=2), "dropout: expected 0 to 1, got 2"),
        (
            lambda layer: layer.new_cache(2**20, 2**20),
            "capacity: expected .* 1 to 511, got 1048576",
        ),
        (lambda layer: layer(X, OFFSETS), "timestamps: expected a tensor"),
        (lambda layer: layer.new_cache(1, 0), "capacity: expected an integer of at least 1, got 0"),
        (
            lambda layer: layer(X, OFFSETS, TIMES, cache=layer.new_cache(2, 5)),
            "seq_offsets: expected shape",
        ),
        (
            lambda layer: layer(X, OFFSETS, TIMES / 2, cache=layer.new_cache(1, 5)),
            "timestamps: expected dtype int32, int64 or float64, got float32",
        ),
        (
            lambda layer: layer(X, OFFSETS, TIMES, cache=HSTULayer(D, 1, 8, 8).new_cache(1, 5)),
            "cache: expected rows",
        ),
        (lambda layer: layer.load_stu_state_dict({"weight": X}), "state: expected the keys"),
    ],
)
def test_errors(call, message):
    with pytest.raises(ValueError, match=message):
        call(new_layer())
