"""The relative bias where a work tile holds several heads."""

import pytest
import torch
from torch.testing import assert_close

from attention_helpers import CLOCKS, sample_call
from helpers import BF16, FP16, FP32, assert_same_bits, padded
from hyperfuse._cli.samples import Sampler

LENGTHS = [700, 0, 257, 30, 385]
OPTIONS = {
    "causal": {"buckets": 128, "positions": 700, "query_clock": True},
    "time alone": {"buckets": 1024, "bucket_divisor": 0.05, "causal": False},
    "positions alone": {"positions": 90, "max_attn_len": 150, "contextual_seq_len": 3, "spare": 2},
    "targets": {"buckets": 40, "positions": 300, "targets": [length // 3 for length in LENGTHS]},
}
KERNELS = {"attention_head_groups", "attention_head_groups_backward"}


@pytest.mark.parametrize("dtype", [BF16, FP16], ids=str)
@pytest.mark.parametrize("options", OPTIONS)
@pytest.mark.parametrize(
    ("heads", "sizes"), [(8, (32, 32)), (4, (9, 24)), (2, (64, 64)), (6, (16, 50))], ids=str
)
def test_accuracy(hopper, kernels, heads, sizes, options, dtype):
    sample_call(Sampler(hopper), LENGTHS, heads, sizes, dtype, **OPTIONS[options]).assert_accurate()
    assert kernels.names("sm90") == KERNELS | {f"{name} + short" for name in KERNELS}


@pytest.mark.parametrize("clock", CLOCKS)
def test_any_timestamps_and_layout(hopper, clock):
    call = sample_call(
        Sampler(hopper), LENGTHS, 4, (64, 64), BF16, clock=clock, **OPTIONS["causal"]
    )
    call.assert_accurate()
    assert_same_bits(call.map(padded).run(), call.run())


# Enough sequences that the threads need not split the heads up.
def cpu_lengths(first):
    return [*first, *[5] * 4 * torch.get_num_threads()]


@pytest.mark.parametrize("dtype", [BF16, FP32], ids=str)
@pytest.mark.parametrize(
    "options",
    [
        {"buckets": 128, "positions": 300, "query_clock": True},
        {"positions": 90, "max_attn_len": 150, "causal": False, "spare": 2},
        {"buckets": 40, "mask": (1, 11, torch.bool), "scale": "rows"},
    ],
    ids=["causal", "window", "mask"],
)
@pytest.mark.parametrize("sizes", [(32, 32), (9, 50), (70, 24)], ids=str)
def test_accuracy_on_the_cpu_with_a_smaller_last_group(simd, sizes, options, dtype):
    lengths = cpu_lengths([300, 0, 129, 30])
    sample_call(Sampler(simd), lengths, 11, sizes, dtype, **options).assert_accurate()


@pytest.mark.parametrize("queries", [2100, 9])
def test_a_head_has_the_same_bits_alone_on_the_cpu(simd, queries):
    """A group's gradient of q is too large for one task here, and a single head's is not."""
    lengths = cpu_lengths([2100])
    options = {"buckets": 128, "positions": 300, "queries": [queries, *lengths[1:]]}
    call = sample_call(Sampler(simd), lengths, 4, (64, 64), BF16, **options)
    together = call.run()
    alone = [
        call.map(lambda rows, head=head: rows[:, [head]] if rows.dim() == 3 else rows).run()
        for head in range(4)
    ]
    by_result = list(zip(*alone, strict=True))
    assert_same_bits(together[:4], tuple(torch.cat(heads, 1) for heads in by_result[:4]))
    for ours, heads in zip(together[4:], by_result[4:], strict=True):
        assert_close(ours, sum(heads), rtol=0, atol=1e-5 * float(ours.abs().max()))
