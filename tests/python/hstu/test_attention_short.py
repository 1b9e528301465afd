"""Sequences around the lengths at which Hopper's kernel for short ones changes its work."""

import pytest
import torch

from attention_helpers import sample_call, with_relative_bias
from helpers import BF16, FP16, assert_same_bits
from hyperfuse import hstu
from hyperfuse._cli.samples import Sampler

LENGTHS = [1, 15, 16, 17, 0, 33, 64, 112, 113, 129, 223, 224, 225, 255, 256, 257, 300]
OPTIONS = {
    "causal": {},
    "masks": {"causal": False, "max_attn_len": 40, "contextual_seq_len": 3, "spare": 2},
    "targets": {
        "targets": [length // 3 for length in LENGTHS],
        "min_full_attn_seq_len": 9,
        "max_attn_len": 20,
    },
    "relative": {"buckets": 128, "positions": 100, "query_clock": True},
    "relative targets": {
        "buckets": 40,
        "positions": 300,
        "targets": [length // 3 for length in LENGTHS],
    },
}


@pytest.mark.parametrize("dtype", [BF16, FP16], ids=str)
@pytest.mark.parametrize("options", OPTIONS)
@pytest.mark.parametrize("sizes", [(32, 32), (24, 9), (64, 64), (128, 72)], ids=str)
def test_accuracy(hopper, kernels, sizes, options, dtype):
    sample_call(Sampler(hopper), LENGTHS, 3, sizes, dtype, **OPTIONS[options]).assert_accurate()
    has_short = {name.endswith(" + short") for name in kernels.counts}
    assert has_short == {not ("relative" in options and sizes[0] > 64)}


@pytest.mark.parametrize("dtype", [BF16, FP16], ids=str)
@pytest.mark.parametrize("options", ["causal", "masks", "targets"])
@pytest.mark.parametrize("sizes", [(256, 256), (136, 40)], ids=str)
def test_the_largest_heads_have_it_in_the_backward(hopper, kernels, sizes, options, dtype):
    sample_call(Sampler(hopper), LENGTHS, 3, sizes, dtype, **OPTIONS[options]).assert_accurate()
    assert set(kernels.counts) == {"sm90 attention", "sm90 attention_backward + short"}


@pytest.mark.parametrize(
    ("size", "options", "name", "symbol"),
    [
        (64, {}, "attention + short", "short_attention_kernel"),
        (256, {}, "attention", "attention_kernel"),
        (64, {"buckets": 9}, "attention_head_groups + short", "GroupConsumer"),
        (64, {"bias": (1, 1, BF16)}, "attention_dense_tma", "dense_bias_kernel"),
    ],
)
def test_the_log_names_what_the_gpu_ran(hopper, kernels, size, options, name, symbol):
    call = sample_call(Sampler(hopper), [64, 9], 2, (size, size), BF16, **options)
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CUDA]) as profile:
        hstu.attention(**with_relative_bias(call.arguments))
        torch.cuda.synchronize()
    launched = " ".join(event.name for event in profile.events())
    assert list(kernels.counts) == [f"sm90 {name}"]
    assert symbol in launched
    assert ("short_attention_kernel" in launched) == name.endswith(" + short")


@pytest.mark.parametrize("size", [32, 64, 128, 256])
def test_a_sequence_has_the_same_bits_alone_and_among_thousands(gpu, size):
    lengths = torch.randint(270, (5000,), generator=torch.Generator().manual_seed(0)).tolist()
    *rows, offsets = Sampler(gpu).attention_inputs(lengths, 3, size, size, BF16)

    def both_ways(begin, end):
        place = slice(int(offsets[begin]), int(offsets[end]))
        leaves = [each[place].requires_grad_() for each in rows]
        out = hstu.attention(*leaves, offsets[begin : end + 1] - offsets[begin], 270, alpha=0.1)
        return out, *torch.autograd.grad(out, leaves, rows[0][place])

    in_parts = [both_ways(begin, begin + 10) for begin in range(0, 5000, 10)]
    assert_same_bits(both_ways(0, 5000), tuple(map(torch.cat, zip(*in_parts, strict=True))))


@pytest.mark.parametrize("options", ["causal", "relative"])
@pytest.mark.parametrize("size", [32, 64, 128])
def test_a_few_among_long_ones(hopper, size, options):
    lengths = [17, 2100, 200, 1, 1500]
    call = sample_call(Sampler(hopper), lengths, 4, (size, size), BF16, **OPTIONS[options])
    call.assert_accurate()
