"""HSTUCache: what a bad call leaves in it, who may use it, and how it is deployed."""

import copy
import gc
import pickle

import numpy as np
import pytest
import torch
from torch import nn
from torch._dynamo.testing import CompileCounterWithBackend
from torch.testing import assert_close

from helpers import BF16, FP32, assert_same_bits, reported
from hyperfuse._cli.samples import Sampler
from hyperfuse.hstu._cache_rows import cache_rows_op
from hyperfuse.nn import HSTULayer

D = 16


class Served(nn.Module):
    """Two layers, each with its cache of two slots."""

    def __init__(self, capacity=10, layers=2):
        super().__init__()
        torch.manual_seed(0)
        self.layers = nn.ModuleList(HSTULayer(D, 2, 8, 8, max_seq_len=9) for _ in range(layers))
        self.caches = nn.ModuleList(layer.new_cache(2, capacity) for layer in self.layers)
        for weight in self.parameters():
            nn.init.normal_(weight, std=0.3)

    def forward(self, x, offsets, times, targets=None):
        for layer, cache in zip(self.layers, self.caches, strict=True):
            x = layer(x, offsets, times, num_targets=targets, cache=cache)
        return x

    def lengths(self):
        return [cache.lengths.tolist() for cache in self.caches]


def new_items(device, first, second, seed=0, dtype=FP32):
    sampler, total = Sampler(device, seed), first + second
    offsets = torch.tensor([0, first, total], device=device)
    return sampler.normal(total, D, dtype=dtype), offsets, sampler.timestamps(total)


def slots_of(cache):
    return tuple(tensor[:-1].clone() for tensor in (cache.k, cache.v, cache.timestamps))


@pytest.mark.parametrize("dtype", [FP32, BF16], ids=str)
@pytest.mark.usefixtures("reports")
def test_a_full_slot_spoils_only_its_own_sequence(gpu, dtype):
    model, roomy = (Served(capacity).to(gpu, dtype) for capacity in (8, 20))
    first, second = (new_items(gpu, 2, 5, seed, dtype) for seed in (0, 1))
    assert_same_bits(model(*first), roomy(*first))
    before = slots_of(model.caches[0])
    result = model(*second)
    assert_same_bits(result[:2], roomy(*second)[:2])
    assert result[2:].isnan().all()
    assert model.lengths() == [[4, 5]] * 2
    for now, then in zip(slots_of(model.caches[0]), before, strict=True):
        assert_same_bits(now[8:], then[8:])
    assert model(*new_items(gpu, 1, 3, 2, dtype)).isfinite().all()


# For 2 and 3 new items after 2 and 5: the argument, its value, and the message. Only sequence 1
# is bad, unless the offsets are.
BAD_VALUES = [
    ("num_targets", [0, 9], "num_targets: expected 0 to the 8 items .*got 9 at index 1"),
    ("num_targets", [0, -1], "num_targets: .*got -1 at index 1"),
    ("timestamps", [1.0, 2, 3, torch.nan, 5], "timestamps: expected finite .*got -?nan at index 3"),
    ("query_timestamps", [1.0, 2, 3, 4, 1e19], r"query_timestamps: .*got 1e\+19 at index 4"),
    ("mask", np.ones((1, 1, 7, 7), bool), "max_seq_len: .*8 items in sequence 1, got 7"),
    ("lengths", [2, 8], "cache: expected room for 11 items in sequence 1, got a capacity of 10"),
    ("lengths", [2, -1], "cache: expected lengths from 0 to its capacity of 10, got -1 at index 1"),
    ("lengths", [2, 2**63 - 1], "cache: expected lengths from 0 to"),
    ("seq_offsets", [0, 4, 3], "seq_offsets: expected .*got 3 at index 2, after 4"),
    ("seq_offsets", [-(2**62), 2, 2**62], "seq_offsets: expected .* 5 rows of x"),
]


def good_and_bad(device, argument, value):
    """The good call's result, the cache before it, and the bad call."""
    model = Served(layers=1).to(device)
    model(*new_items(device, 2, 5))
    (layer,), (cache,) = model.layers, model.caches
    x, offsets, times = new_items(device, 2, 3, 1)
    arguments = {"x": x, "seq_offsets": offsets, "timestamps": times, "max_seq_len": 7, "scale": 1}
    bad = torch.from_numpy(np.asarray(value)).to(device)
    if "timestamps" in argument:
        arguments[argument] = torch.arange(1, 6, device=device)
    neutral = {"mask": bad.new_ones(1, 1, 8, 8), "max_seq_len": 8} if argument == "mask" else {}
    good = layer(**arguments | neutral, cache=copy.deepcopy(cache))
    if argument == "lengths":
        cache.lengths.copy_(bad)
    else:
        arguments[argument] = bad
    return good, cache, lambda: layer(**arguments, cache=cache)


@pytest.mark.parametrize(("argument", "value", "message"), BAD_VALUES)
def test_a_checked_bad_value_changes_nothing(device, argument, value, message, monkeypatch):
    monkeypatch.setenv("HYPERFUSE_CHECK", "1")
    _, cache, bad_call = good_and_bad(device, argument, value)
    before = (*slots_of(cache), cache.lengths.clone())
    with pytest.raises(ValueError, match=message):
        bad_call()
    assert_same_bits((*slots_of(cache), cache.lengths), before)


@pytest.mark.parametrize(("argument", "value"), [row[:2] for row in BAD_VALUES])
@pytest.mark.usefixtures("reports")
def test_an_unchecked_bad_value_gives_nan_and_stores_nothing(gpu, argument, value):
    good, cache, bad_call = good_and_bad(gpu, argument, value)
    before, lengths = slots_of(cache), cache.lengths.tolist()
    result, good_rows = bad_call(), 0 if argument == "seq_offsets" else 2
    assert_same_bits(result[:good_rows], good[:good_rows])
    assert result[good_rows:].isnan().all()
    assert cache.lengths.tolist() == [2 + good_rows, lengths[1]]
    for now, then in zip(slots_of(cache), before, strict=True):
        assert_same_bits(now[2 + good_rows :], then[2 + good_rows :])


def test_the_rows_of_many_sequences(gpu):
    counts = torch.arange(3000) % 7 * (torch.arange(3000) % 500 == 1).mul(99).add(1)
    offsets = torch.nn.functional.pad(counts.cumsum(0), (1, 0)) + 300
    rows = int(offsets[-1]) + 700
    tensors = {"lengths": torch.arange(3000) % 5, "seq_offsets": offsets.int()}
    tensors |= {"num_targets": counts // 2, "timestamps": torch.randn(rows).double() * 1e12}
    on_cpu, on_gpu = (
        cache_rows_op.call(**{name: each.to(device) for name, each in tensors.items()},
                   rows=rows, capacity=700, longest=700)
        for device in ("cpu", gpu)
    )  # fmt: skip
    assert_close(on_gpu, on_cpu, rtol=0, atol=0, check_device=False)


@pytest.mark.large
@pytest.mark.parametrize("fault", ["full", "late"])
def test_a_compiled_call_that_raises_keeps_the_lengths(best_device, fault, monkeypatch):
    """A "late" fault is one that only attention finds, after the new items are written."""
    monkeypatch.setenv("HYPERFUSE_CHECK", "1")
    model = Served(layers=1).to(best_device)
    (layer,), (cache,) = model.layers, model.caches
    torch.compiler.reset()
    compiled = torch.compile(layer, fullgraph=True)
    compiled(*new_items(best_device, 2, 6), cache=cache)
    counts, options = ((2, 6), {}) if fault == "full" else ((2, 2), {"max_attn_len": -1})
    with pytest.raises((ValueError, RuntimeError), match=r"(cache|max_attn_len): expected"):
        compiled(*new_items(best_device, *counts), cache=cache, **options)
    assert cache.lengths.tolist() == [2, 6]


def test_a_call_that_fails_after_attention_keeps_the_lengths():
    model = Served(layers=1)
    model.layers[0].output.register_forward_hook(lambda *_: 1 / 0)
    with pytest.raises(ZeroDivisionError):
        model(*new_items("cpu", 2, 6))
    assert model.lengths() == [[0, 0]]


@pytest.mark.parametrize("argument", ["seq_lengths", "q_offsets", "relative_bias"])
def test_what_the_cache_decides_is_refused(argument):
    model = Served(layers=1)
    x, offsets, times = new_items("cpu", 2, 6)
    with pytest.raises(ValueError, match=f"{argument}: expected none"):
        model.layers[0](x, offsets, times, cache=model.caches[0], **{argument: offsets})


@pytest.mark.parametrize("mode", ["eager", "compile", "export", "fx"])
def test_two_layers_cannot_share_a_cache(mode):
    model, inputs = Served(), new_items("cpu", 2, 2)
    model.caches[1] = model.caches[0]
    torch.compiler.reset()
    runs = {
        "eager": lambda: model(*inputs),
        "compile": lambda: torch.compile(model, backend="aot_eager")(*inputs),
        "export": lambda: torch.export.export(model, inputs),
        "fx": lambda: torch.fx.symbolic_trace(model),
    }
    with pytest.raises(ValueError, match="cache: expected one for each layer"):
        runs[mode]()


def test_layers_that_are_compiled_apart_share_their_graphs_but_no_cache():
    model, eager, inputs = Served(layers=5), Served(layers=5), new_items("cpu", 2, 2)
    torch.compiler.reset()
    counter = CompileCounterWithBackend("aot_eager")
    for layer in model.layers:
        layer.compile(backend=counter)
    for _ in range(2):
        assert_close(model(*inputs), eager(*inputs))
    assert (
        counter.frame_count <= 4
    )  # The first layer and the others, with a new cache and a used one.
    with pytest.raises(ValueError, match="cache: expected one for each layer"):
        model.layers[1](*inputs, cache=model.caches[0])


def test_a_cache_can_pass_to_another_layer_once_it_is_free():
    model, inputs = Served(), new_items("cpu", 2, 2)
    model(*inputs)
    cache, second = model.caches[0], model.layers[1]
    with pytest.raises(ValueError, match="present weights and settings wrote"):
        second(*inputs, cache=copy.deepcopy(cache))
    cache.lengths.zero_()
    second(*inputs, cache=cache)
    reloaded = copy.deepcopy(second)
    del model, second
    gc.collect()
    reloaded(*inputs, cache=cache)
    assert cache.lengths.tolist() == [4, 4]


def test_float64_timestamps_are_rounded_down(device):
    model, expected = Served().to(device), Served().to(device)
    for seed in (0, 1):
        x, offsets, times = new_items(device, 2, 3, seed)
        assert_same_bits(
            model(x, offsets, times.double() * 1000 + 0.75), expected(x, offsets, times * 1000)
        )


def test_it_is_a_module_that_stays_out_of_checkpoints(best_device):
    model, expected = Served(), Served().to(best_device)
    assert not [key for key in model.state_dict() if "cache" in key]
    first = new_items("cpu", 2, 3)
    model(*first)
    expected(*(tensor.to(best_device) for tensor in first))
    moved = pickle.loads(pickle.dumps(model)).to(best_device)
    second = new_items(best_device, 4, 1, 1)
    assert_close(moved(*second), expected(*second), rtol=1e-4, atol=1e-4)
    cache = moved.to(BF16).caches[0]
    assert (cache.k.dtype, cache.timestamps.dtype, moved.lengths()[0]) == (
        BF16,
        torch.int64,
        [6, 4],
    )


def test_construction_on_the_meta_device():
    cache = HSTULayer(D, 2, 8, 8, device="meta").new_cache(2, np.int64(64)).to_empty(device="cpu")
    cache.lengths[:] = cache.offsets[:] = -1
    cache.reset_parameters()
    assert (cache.lengths.tolist(), cache.offsets.tolist()) == ([0, 0], [0, 64, 128])


def exported(model, inputs, **options):
    total = torch.export.Dim("total", max=99)
    shapes = ({0: total}, None, {0: total}, None)
    return torch.export.export(model, inputs, dynamic_shapes=shapes, **options)


def ahead_of_time(model, inputs, folder):
    path = torch._inductor.aoti_compile_and_package(
        exported(model, inputs), package_path=str(folder / "model.pt2")
    )
    return torch._inductor.aoti_load_package(path)


def saved_and_loaded(model, inputs, folder):
    torch.export.save(exported(model, inputs), folder / "model.pt2")
    return torch.export.load(folder / "model.pt2").module()


DEPLOYMENTS = {
    "fx": lambda model, *_: torch.fx.symbolic_trace(model),
    "compile": lambda model, *_: torch.compile(model, fullgraph=True, dynamic=True),
    "export": saved_and_loaded,
    "strict export": lambda model, inputs, _: exported(model, inputs, strict=True).module(),
    "decomposed": lambda model, inputs, _: exported(model, inputs).run_decompositions().module(),
    "AOTInductor": ahead_of_time,
}


@pytest.mark.large
@pytest.mark.parametrize("deployment", DEPLOYMENTS)
def test_calls_in_a_row_of_a_deployed_model(best_device, deployment, tmp_path):
    def call(first, second, *targets):
        items = new_items(best_device, first, second, first)
        return *items, torch.tensor(targets, device=best_device)

    torch.compiler.reset()
    eager = Served().to(best_device).eval()
    deployed = DEPLOYMENTS[deployment](Served().to(best_device).eval(), call(3, 2, 0, 0), tmp_path)
    for inputs in (call(3, 2, 0, 0), call(4, 3, 3, 0), call(1, 5, 0, 5)):
        result = deployed(*inputs)
        assert_close(result, eager(*inputs), rtol=1e-4, atol=1e-4)


@pytest.mark.large
def test_a_full_slot_in_a_cuda_graph(gpu):
    model, eager, inputs = Served(8).to(gpu), Served(8).to(gpu), new_items(gpu, 2, 5)
    Served().to(gpu)(*inputs)
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        result = model(*inputs)
    graph.replay()
    assert_close(result, eager(*inputs))
    with reported("cache: expected room for 10 items in sequence 1"):
        graph.replay()
    assert result.isnan().any(1).tolist() == [False] * 2 + [True] * 5
    assert model.lengths() == [[4, 5]] * 2
