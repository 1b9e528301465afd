"""Attention with the relative bias, forward and backward, against float64."""

import pytest
import torch

from attention_helpers import CLOCKS, causal_or_not, each_head_size, sample_call, with_relative_bias
from helpers import BF16, FP16, FP32, assert_same_bits, by_speed, each_dtype, largest, rows_of
from hyperfuse import hstu
from hyperfuse._cli.samples import Sampler


def biased_call(sampler, size=32, dtype=BF16, **settings):
    lengths = by_speed(sampler.device, [1500, 3, 0, 333], [450, 3, 0, 133], [130, 3, 0, 40])
    settings = {"buckets": 128, "positions": 1500} | settings
    return sample_call(sampler, lengths, 2, (size, size), dtype, **settings)


@each_dtype
@each_head_size
def test_both_terms(sampler, size, dtype):
    biased_call(sampler, size, dtype).assert_accurate()


@causal_or_not
@pytest.mark.parametrize("clock", CLOCKS)
@pytest.mark.parametrize("query_clock", [False, True], ids=["own", "next"])
def test_any_timestamps(sampler, clock, query_clock, causal):
    biased_call(sampler, clock=clock, query_clock=query_clock, causal=causal).assert_accurate()


@causal_or_not
@pytest.mark.parametrize("size", [32, 128])
@pytest.mark.parametrize(
    "settings",
    [
        {"buckets": None},
        {"positions": None},
        {"buckets": 0, "positions": 1},
        {"buckets": 40, "positions": 37},
        {"buckets": 1024, "bucket_divisor": 0.02, "positions": 200},
        {"targets": [20, 3, 0, 1], "max_attn_len": 90, "min_full_attn_seq_len": 9},
        {"contextual_seq_len": 5, "scale": "one"},
        {"queries": [70, 1, 0, 40], "spare": 7},
        {"queries": [70, 1, 0, 40], "query_clock": True},
        {"bias": (1, 2, BF16), "mask": (4, 1, torch.bool), "scale": "rows"},
    ],
    ids=str,
)
def test_with_other_options(sampler, size, causal, settings):
    biased_call(sampler, size, causal=causal, **settings).assert_accurate()


def test_equal_targets_get_equal_rows(device):
    ones = torch.ones(4, 1, 8, device=device)
    out = hstu.attention(
        ones, ones, ones, torch.tensor([0, 4], device=device), 4,
        num_targets=torch.tensor([3], device=device),
        relative_bias=hstu.RelativeBias(position_weights=torch.arange(7.0, device=device)),
    )  # fmt: skip
    # Each sees the history, one back, and itself.
    score = torch.nn.functional.silu(torch.tensor([8.0 + 2, 8.0 + 3], device=device)).sum() / 4
    torch.testing.assert_close(out[1:], score.expand(3, 1, 8))


@causal_or_not
@pytest.mark.parametrize(
    ("size", "dtype"), [(32, FP32), (64, BF16), (128, FP16), (256, BF16)], ids=str
)
@pytest.mark.parametrize(
    "settings",
    [
        {},
        {"buckets": None, "positions": 37},
        {"queries": [100, 2, 0, 40], "spare": 7},
        {"bias": (1, 2, BF16), "contextual_seq_len": 3},
    ],
    ids=str,
)
def test_targets_over_several_tiles(sampler, size, dtype, causal, settings):
    targets = by_speed(sampler.device, [700, 2, 0, 333], [290, 2, 0, 133], [70, 2, 0, 40])
    biased_call(sampler, size, dtype, causal=causal, targets=targets, **settings).assert_accurate()


@causal_or_not
def test_a_history_that_ends_at_any_place_in_a_tile(sampler, causal):
    histories = [0, 1, 15, 16, 17, 31, 32, 63, 64, 65, 126, 127, 128, 129]
    settings = {"targets": [2, 19] * 7, "buckets": 128, "positions": 150, "causal": causal}
    lengths = [sum(pair) for pair in zip(histories, settings["targets"], strict=True)]
    sample_call(sampler, lengths, 1, (64, 64), FP16, **settings).assert_accurate()


@pytest.mark.parametrize("start", [1.7e12, -1e9])
def test_float64_timestamps_are_rounded_down(sampler, start):
    call = biased_call(sampler, spare=3, query_clock=True, targets=[9, 0, 0, 2])
    names = "timestamps", "query_timestamps"
    whole = {name: call.arguments[name] % 50 + int(start) for name in names}
    floats = {
        name: times + sampler.uniform(len(times)).double() / 2 for name, times in whole.items()
    }
    for times in floats.values():
        times[-3:] = torch.nan  # Padding.
    assert_same_bits(call.replaced(**floats).run(), call.replaced(**whole).run())


def test_a_sliced_history(sampler):
    settings = {"queries": [16, 1], "buckets": 128, "positions": 4000, "query_clock": True}
    sample_call(sampler, [3100, 2048], 2, (64, 64), BF16, **settings).assert_accurate()


@pytest.mark.parametrize("dtype", [BF16, FP16], ids=str)
def test_many_items_for_each_block(gpu, dtype):
    lengths = [700] * 30 + [(37 * i) % 200 for i in range(150)] + [2500]
    call = sample_call(Sampler(gpu), lengths, 4, (64, 64), dtype, buckets=128, positions=600)
    call.assert_accurate()


@pytest.mark.parametrize("dtype", [BF16, FP16], ids=str)
def test_16_bit_weights(sampler, dtype):
    call = biased_call(sampler, dtype=dtype)
    names = "time_weights", "position_weights"
    call.replaced(**{name: call.arguments[name].to(dtype) for name in names}).assert_accurate()


def test_the_weights_gradients_are_summed_before_any_rounding(sampler):
    """With alpha = 0 they are all that fp16 attention has, and should be as good as fp32's."""
    call = biased_call(sampler, dtype=FP16).replaced(alpha=0.0)
    for result, truth in zip(call.run()[-2:], call.truth()[-2:], strict=True):
        assert largest(result - truth) <= 2e-5 * largest(truth)


@pytest.mark.parametrize("frozen", ["time_weights", "position_weights"])
def test_a_frozen_table_changes_no_other_gradient(sampler, frozen):
    call = biased_call(sampler)
    expected = list(call.run())
    del expected[1 + call.trained.index(frozen)]
    call.trained.remove(frozen)
    assert_same_bits(call.run(), tuple(expected))


@each_dtype
def test_a_sequence_does_not_depend_on_its_neighbours(sampler, dtype):
    call = sample_call(sampler, [70, 333, 50], 2, (64, 64), dtype, buckets=128, positions=333)
    rows = slice(70, 403)
    clean = rows_of(call.run()[:4], rows)
    for others in (slice(70), slice(403, None)):
        call.arguments["timestamps"][others] *= -1
        for name in "qkv":
            call.arguments[name][others] = torch.nan
    assert_same_bits(rows_of(call.run()[:4], rows), clean)


def test_padding_never_reaches_the_weights(sampler):
    call = sample_call(sampler, [70, 130], 2, (32, 32), BF16, spare=30, buckets=128, positions=99)
    clean = call.run()
    for rows in (slice(70, 100), slice(230, None)):
        call.arguments["timestamps"][rows] = -(2**63)
        for tensor in (*map(call.arguments.get, "qkv"), call.grad_out):
            tensor[rows] = torch.nan
    assert_same_bits(call.run(), clean)


def test_gradcheck():
    call = sample_call(Sampler("cpu"), [5, 3], 2, (3, 2), FP32, buckets=9, positions=3)
    arguments = call.arguments | {"bucket_divisor": 2.0, "causal": False}

    def attend(*tensors):
        trained = dict(zip(call.trained, tensors, strict=True))
        return hstu.attention(**with_relative_bias(arguments | trained))

    leaves = [arguments[name].double().requires_grad_() for name in call.trained]
    assert torch.autograd.gradcheck(attend, leaves)


@pytest.mark.large
def test_one_sequence_of_65536_items_trains_in_little_memory(gpu):
    call = sample_call(Sampler(gpu), [65536], 4, (64, 64), BF16, buckets=128, positions=4096)
    call.grad_out[:-64] = 0
    before = torch.cuda.memory_allocated()
    torch.cuda.reset_peak_memory_stats()
    results = call.run()
    extra = torch.cuda.max_memory_allocated() - before - sum(t.nbytes for t in results)
    assert extra < 100 * 65536
    # Only the last 64 queries have a gradient, so they alone give the same results.
    last = call.replaced(q=call.arguments["q"][-64:], q_offsets=torch.tensor([0, 64], device=gpu))
    last.grad_out = call.grad_out[-64:]
    results = *rows_of(results[:2], slice(-64, None)), *results[2:]
    for result, truth in zip(results, last.truth(), strict=True):
        assert largest(result - truth) <= 2**-6 * largest(truth)
