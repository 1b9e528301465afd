"""Contexts by sequence, groups of targets, key ranges and fewer key heads, both ways."""

import pytest
import torch

from attention_helpers import causal_or_not, each_head_size, sample_call
from helpers import BF16, FP16, FP32, assert_same_bits, by_speed, each_dtype
from hyperfuse import hstu
from hyperfuse._cli.samples import Sampler

# 2 items of context, 2 more of history, and 5 targets in groups of 2. The last query may see
# only keys 1, 3 and 8.
PICTURE = """
    x x x x . . . . .
    x x x x . . . . .
    x x x . . . . . .
    x x x x . . . . .
    x x x x x . . . .
    x x x x x x . . .
    x x x x . . x . .
    x x x x . . x x .
    . x . x . . . . x
"""
BIASES = pytest.mark.parametrize(
    "bias",
    [{}, {"buckets": 64, "positions": 200}, {"bias": (1, 1, BF16)}],
    ids=["unbiased", "relative", "dense"],
)


def lengths_for(sampler):
    return [by_speed(sampler.device, 1100, 500, 140), 0, 77, 130]


def test_what_each_query_sees(device):
    expected = torch.tensor([mark == "x" for mark in PICTURE.split()], device=device).view(9, 9)
    ones, identity = torch.ones(9, 1, 1, device=device), torch.eye(9, device=device)[:, None]
    counts = torch.tensor([0, 9, 2, 5], device=device)
    ranges = torch.tensor([[[0, 9], [5, 2]]] * 8 + [[[3, 99], [1, 2]]], device=device)
    out = hstu.attention(
        ones, ones, identity, counts[:2], 9, num_contexts=counts[2:3], num_targets=counts[3:],
        target_group_size=2, key_ranges=ranges,
    )  # fmt: skip
    assert torch.equal(out[:, 0] != 0, expected)


@causal_or_not
@BIASES
@pytest.mark.parametrize("window", [0, 40])
@pytest.mark.parametrize("group", [1, 3, 200])
def test_contexts_and_groups(sampler, causal, bias, window, group):
    lengths = lengths_for(sampler)
    sample_call(
        sampler, lengths, 2, (32, 32), BF16, causal=causal, max_attn_len=window, **bias,
        contexts=[6, 3, 70, 0], targets=[lengths[0] // 3, 0, 20, 130], target_group_size=group,
    ).assert_accurate()  # fmt: skip


@each_head_size
def test_contexts_and_groups_in_short_sequences(sampler, size):
    sample_call(
        sampler, [100, 50, 17], 4, (size, size), FP16, contexts=[20, 1, 40], targets=[37, 50, 2],
        target_group_size=5,
    ).assert_accurate()  # fmt: skip


def test_equal_contexts_are_the_one_number(sampler):
    call = sample_call(sampler, [300, 9], 2, (32, 32), BF16, contexts=[4, 4])
    assert_same_bits(call.run(), call.replaced(num_contexts=None, contextual_seq_len=4).run())


@each_head_size
@BIASES
@pytest.mark.parametrize("count", [1, 8])
def test_key_ranges(sampler, size, bias, count):
    call = sample_call(sampler, lengths_for(sampler), 2, (size, size), BF16, ranges=count, **bias)
    call.assert_accurate()


@each_dtype
@causal_or_not
def test_key_ranges_of_new_queries(sampler, dtype, causal):
    lengths = [by_speed(sampler.device, 4200, 900, 200), 300, 40]
    sample_call(
        sampler, lengths, 2, (64, 64), dtype, ranges=3, queries=[9, 170, 0], targets=[4, 100, 0],
        spare=5, causal=causal,
    ).assert_accurate()  # fmt: skip


def test_key_ranges_in_a_very_long_sequence(gpu):
    """There a bit of the block mask stands for several tiles."""
    sampler = Sampler(gpu)
    sample_call(sampler, [70000], 1, (32, 32), BF16, ranges=8, queries=[700]).assert_accurate()


def test_key_ranges_at_the_ends_of_int64(sampler):
    call = sample_call(sampler, [300, 9], 2, (32, 32), BF16)
    ranges = torch.tensor([-(2**63), 2**63 - 1], device=sampler.device).expand(309, 1, 2)
    call.replaced(key_ranges=ranges).assert_accurate()
    assert not any(each.any() for each in call.replaced(key_ranges=ranges.flip(2)).run())


@each_head_size
@BIASES
@pytest.mark.parametrize("kv_heads", [1, 2])
def test_fewer_key_heads(sampler, size, bias, kv_heads):
    lengths = [by_speed(sampler.device, 700, 200, 70), 0, 33]
    sample_call(
        sampler, lengths, 6, (size, size), BF16, kv_heads=kv_heads, **bias
    ).assert_accurate()


@each_dtype
def test_fewer_key_heads_with_everything(sampler, dtype):
    sample_call(
        sampler, [by_speed(sampler.device, 2300, 300, 100), 90], 4, (40, 24), dtype, kv_heads=2,
        queries=[20, 70], targets=[9, 30], target_group_size=2, contexts=[3, 30], ranges=2,
        bias=(2, 4, FP32), buckets=20, positions=9,
    ).assert_accurate()  # fmt: skip


@pytest.mark.parametrize(
    ("name", "change"),
    [
        ("k", lambda given: {"k": given["q"][:, :3], "v": given["q"][:, :3]}),
        ("v", lambda given: {"v": given["q"]}),
        ("num_contexts", lambda _: {"contextual_seq_len": 1}),
        ("num_contexts", lambda given: {"num_contexts": -given["num_contexts"]}),
        ("num_contexts", lambda given: {"num_contexts": given["num_contexts"][:1]}),
        ("target_group_size", lambda _: {"target_group_size": 0}),
        ("key_ranges", lambda given: {"key_ranges": given["key_ranges"].repeat(1, 9, 1)}),
        ("key_ranges", lambda given: {"key_ranges": given["key_ranges"][:, :0]}),
        ("key_ranges", lambda given: {"key_ranges": given["key_ranges"][1:]}),
        ("key_ranges", lambda given: {"key_ranges": given["key_ranges"][:, 0]}),
    ],
)
def test_a_wrong_argument_is_named(sampler, monkeypatch, name, change):
    monkeypatch.setenv("HYPERFUSE_CHECK", "1")
    given = sample_call(
        sampler, [5, 3], 4, (8, 8), BF16, kv_heads=2, contexts=[1, 2], ranges=1
    ).arguments
    with pytest.raises(ValueError, match=f"^{name}: expected .*, got "):
        hstu.attention(**given | change(given))


@pytest.mark.usefixtures("reports")
def test_unchecked_a_negative_context_spoils_only_its_own_sequence(gpu):
    call = sample_call(Sampler(gpu), [300, 40], 2, (32, 32), BF16, contexts=[2, 3])
    bad = call.replaced(num_contexts=torch.tensor([2, -1], device=gpu))
    for result, expected in zip(bad.run(), call.run(), strict=True):
        assert_same_bits(result[:300], expected[:300])
        assert result[300:].isnan().all()
