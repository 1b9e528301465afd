"""Masks, biases, scales and cached histories, forward and backward, against float64."""

from itertools import product

import pytest
import torch

from attention_helpers import causal_or_not, each_head_size, sample_call
from helpers import BF16, FP16, FP32, assert_same_bits, by_speed, each_dtype
from hyperfuse import _reference, hstu
from hyperfuse._cli.samples import Sampler
from hyperfuse._torch.library import active_backend

# A row is a query and a column a key, for 2 items of context, 4 more of history and 2 targets.
PICTURE = """
    x x x x x x . .
    x x x x x x . .
    x x x . . . . .
    . . x x . . . .
    . . . x x . . .
    x x x x x x . .
    x x x x x x x .
    x x x x x x . x
"""


def test_what_each_query_sees(device):
    """With every score the same and `v` the identity, the result is the mask."""
    expected = torch.tensor([mark == "x" for mark in PICTURE.split()], device=device).view(8, 8)
    masks = {"max_attn_len": 1, "min_full_attn_seq_len": 1, "contextual_seq_len": 2}
    ones, identity = torch.ones(8, 1, 1, device=device), torch.eye(8, device=device)[:, None]
    offsets, targets = torch.tensor([0, 8], device=device), torch.tensor([2], device=device)
    out = hstu.attention(ones, ones, identity, offsets, 8, num_targets=targets, **masks)
    assert torch.equal(out[:, 0] != 0, expected)
    assert torch.equal(
        _reference.visible(torch.arange(8, device=device), targets=2, **masks), expected
    )


@causal_or_not
@pytest.mark.parametrize(
    ("targets", "window", "context"),
    list(product([None, [150, 3, 0, 70]], [(0, 0), (40, 0), (40, 140)], [0, 6])),
    ids=str,
)
def test_every_combination_of_masks(sampler, causal, targets, window, context):
    longest, size = by_speed(sampler.device, (900, 64), (900, 8), (300, 8))
    sample_call(
        sampler, [longest, 3, 130, 74], 2, (size, size), BF16, causal=causal, targets=targets,
        max_attn_len=window[0], min_full_attn_seq_len=window[1], contextual_seq_len=context,
    ).assert_accurate()  # fmt: skip


def test_counts_past_32_bits_are_no_limit(sampler):
    call = sample_call(sampler, [70, 3], 2, (32, 32), BF16)
    assert_same_bits(call.replaced(max_attn_len=2**32 + 1).run(), call.run())
    call.replaced(contextual_seq_len=2**32 + 1).assert_accurate()


@each_dtype
@each_head_size
def test_bias_and_mask(sampler, size, dtype):
    lengths = [131, 0, by_speed(sampler.device, 300, 300, 20)]
    pairs = {"bias": (3, 2, dtype), "mask": (3, 2, dtype)}
    sample_call(sampler, lengths, 2, (size, size), dtype, **pairs).assert_accurate()


@pytest.mark.parametrize("shared", [(3, 1), (1, 4), (1, 1)], ids=str)
@pytest.mark.parametrize("bias_dtype", [BF16, FP16, FP32], ids=str)
def test_a_shared_bias_gets_the_sum_of_its_gradients(sampler, shared, bias_dtype):
    pairs = {"bias": (*shared, bias_dtype), "mask": (*shared, torch.bool)}
    sample_call(sampler, [70, 129, 5], 4, (32, 32), BF16, **pairs).assert_accurate()


@pytest.mark.parametrize(("sequences", "length"), [(700, 60), (3, 3000)])
def test_a_bias_with_many_sharers_or_many_entries(gpu, sequences, length):
    lengths = [length - i % 7 for i in range(sequences)]
    sample_call(Sampler(gpu), lengths, 4, (32, 32), BF16, bias=(1, 1, BF16)).assert_accurate()


@each_dtype
@causal_or_not
def test_entries_that_are_not_visible_may_be_nan(sampler, dtype, causal):
    masks = {"causal": causal, "max_attn_len": 50}
    pairs = {"bias": (2, 2, dtype), "mask": (2, 1, FP32)}
    call = sample_call(sampler, [200, 70], 2, (32, 32), dtype, queries=[150, 70], **pairs, **masks)
    clean = call.run()
    seen = _reference.visible(torch.arange(200, device=sampler.device), **masks).repeat(2, 1, 1, 1)
    seen[0, :, :50] = seen[1, :, 70:] = seen[1, :, :, 70:] = False
    for name in pairs:
        call.arguments[name].masked_fill_(~seen, torch.nan)
    assert_same_bits(call.run(), clean)
    assert not clean[-1].masked_fill(seen, 0).any()


@each_dtype
@pytest.mark.parametrize("scale", ["one", "rows"])
@pytest.mark.parametrize("queries", [None, [40, 5]], ids=str)
def test_scale_as_a_tensor(sampler, dtype, scale, queries):
    call = sample_call(sampler, [200, 70], 2, (32, 32), dtype, scale=scale, queries=queries)
    call.assert_accurate()


@each_dtype
@each_head_size
def test_new_items_against_a_cache(sampler, size, dtype):
    """The first histories are cut into slices."""
    lengths = [2048, 4100, 3071, 2500, 2100, 300, 16, 50]
    queries = [16, 1, 64, 17, 65, 200, 16, 0]
    if active_backend(sampler.device) == "reference":
        lengths, queries = [300, 16, 50], [17, 16, 0]
    targets = [count // 2 for count in queries]
    call = sample_call(
        sampler, lengths, 2, (size, size), dtype, queries=queries, targets=targets, spare=9
    )
    call.assert_accurate()


@pytest.mark.parametrize(
    "settings",
    [{"max_attn_len": 700}, {"causal": False, "scale": "rows"}, {"bias": (1, 1, BF16)}],
    ids=str,
)
def test_sliced_histories_with_other_options(sampler, settings):
    call = sample_call(sampler, [3100, 2048], 2, (24, 25), BF16, queries=[3, 9], **settings)
    call.assert_accurate()


def test_a_cached_sequence_does_not_depend_on_its_batch(sampler):
    call = sample_call(sampler, [2500, 3100], 2, (32, 32), BF16, queries=[70, 9], scale=0.01)
    q, k, v, offsets, q_offsets = map(
        call.arguments.get, ["q", "k", "v", "seq_offsets", "q_offsets"]
    )
    settings = {"alpha": 32**-0.5, "scale": 0.01, "q_offsets": q_offsets[1:] - 70}
    alone = hstu.attention(q[70:], k[2500:], v[2500:], offsets[1:] - 2500, 1, **settings)
    assert_same_bits(alone, hstu.attention(**call.arguments)[70:])


@pytest.mark.parametrize("queries", [None, [5, 0], [0, 0]], ids=str)
def test_the_unused_rows_of_a_slot_are_padding(sampler, queries):
    call = sample_call(sampler, [70, 130], 2, (32, 32), BF16, queries=queries, spare=30)
    call.assert_accurate()
    clean = call.run()
    for name in "kv" if queries else "qkv":
        call.arguments[name][70:100] = call.arguments[name][230:] = torch.nan
    assert_same_bits(call.run(), clean)
    assert not clean[2][70:100].any()
