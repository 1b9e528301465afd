"""Attention with the relative bias, forward and backward, against float64."""

import pytest
import torch

from attention_helpers import CLOCKS, causal_or_not, each_head_size, sample_call, with_relative_bias
from helpers import BF16, FP16, FP32, assert_same_bits, by_speed, each_dtype, largest, rows_of
from hyperfuse import hstu
from hyperfuse._samples import Sampler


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
