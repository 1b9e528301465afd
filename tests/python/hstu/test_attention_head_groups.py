"""The relative bias where Hopper's work tiles hold several heads."""

import pytest

from attention_helpers import CLOCKS, sample_call
from helpers import BF16, FP16, assert_same_bits, padded
from hyperfuse._samples import Sampler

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
    assert kernels.names("sm90") == KERNELS


@pytest.mark.parametrize("clock", CLOCKS)
def test_any_timestamps_and_layout(hopper, clock):
    call = sample_call(
        Sampler(hopper), LENGTHS, 4, (64, 64), BF16, clock=clock, **OPTIONS["causal"]
    )
    call.assert_accurate()
    assert_same_bits(call.map(padded).run(), call.run())
