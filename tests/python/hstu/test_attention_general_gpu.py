"""The 16-bit kernels that every GPU runs: large tiles, and a shortcut for the time bias."""

import pytest
import torch

from attention_helpers import sample_call
from helpers import BF16, FP16

LENGTHS = [1, 31, 32, 33, 0, 127, 128, 129, 257, 700]
OPTIONS = {
    "causal": {},
    "masks": {"causal": False, "max_attn_len": 140, "contextual_seq_len": 3, "spare": 2},
    "targets": {"targets": [length // 3 for length in LENGTHS], "contextual_seq_len": 1},
    "shared keys": {"kv_heads": 2},
}

pytestmark = pytest.mark.parametrize("device", ["cuda"], indirect=True)


@pytest.mark.parametrize("dtype", [BF16, FP16], ids=str)
@pytest.mark.parametrize("options", OPTIONS)
@pytest.mark.parametrize("sizes", [(32, 32), (24, 9), (64, 40), (128, 128), (201, 256)], ids=str)
def test_large_tiles(sampler, kernels, sizes, options, dtype):
    sample_call(sampler, LENGTHS, 4, sizes, dtype, **OPTIONS[options]).assert_accurate()
    assert set(kernels.counts) == {"cuda attention_long", "cuda attention_long_backward"}


@pytest.mark.parametrize("size", [32, 128, 256])
@pytest.mark.parametrize("order", ["rising", "falling", "a spike", "around the queries"])
def test_rows_with_one_time_bucket(sampler, order, size):
    """Both ends of a step's columns may have one bucket, though some between them do not."""
    options = {"buckets": 128, "positions": 100, "query_clock": True}
    call = sample_call(sampler, [900], 2, (size, size), BF16, **options)
    places = torch.arange(900, device=sampler.device)
    times = {"falling": -places, "a spike": places + (places % 50 == 7) * 10**6}.get(order, places)
    query_times = times
    if order == "around the queries":
        times, query_times = places % 32 * 2, places * 0 + 31
    call.arguments |= {"timestamps": times, "query_timestamps": query_times}
    call.assert_accurate()
