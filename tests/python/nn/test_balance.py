"""How work is shared among ranks. None of it needs a second process."""

from collections import Counter

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch.utils.data import DataLoader

from hyperfuse.distributed import BalancedBatchSampler, SequenceShards, assign, mean_over_ranks
from hyperfuse.hstu._shards.layout import Layout
from hyperfuse.hstu._shards.plan import causal_pairs, share_out

LENGTHS = np.random.default_rng(0).zipf(1.2, 512).clip(max=4096)
BATCHES = st.lists(st.sampled_from([0, 1, 2, 17, 300, 5000]), max_size=6).map(
    lambda lengths: np.array(lengths, np.int64)
)


@pytest.mark.parametrize("window", [0, 1, 7, 100])
def test_pairs(window):
    distances = torch.arange(30)[:, None] - torch.arange(30)
    assert causal_pairs(30, window) == ((distances >= 0) & (distances <= (window or 30))).sum()


@pytest.mark.parametrize("dim", [64, 512])
def test_assign_levels_the_flops(dim):
    flops = 14 * dim * LENGTHS**2 / 2 + 42 * dim**2 * LENGTHS
    loads = np.bincount(assign(LENGTHS, 16, dim=dim), flops)
    in_turn = np.bincount(np.arange(512) % 16, flops)
    assert loads.max() / loads.mean() < 1.03 < 1.3 < in_turn.max() / in_turn.mean()


def test_assign_counts_each_kind_of_work():
    lengths = [4000, 1000, 1000, 1000, 1000, 1000, 1000]
    for options, beside_the_longest in (
        ({"dim": 1}, 0),
        ({"dim": 1, "max_attn_len": 10}, 1),
        ({"dim": 1, "num_targets": [4000] + [0] * 6}, 3),
        ({"dim": 10**5}, 1),
    ):
        ranks = assign(lengths, 2, **options)
        assert (ranks == ranks[0]).sum() == 1 + beside_the_longest


def test_assign_takes_any_kind_of_list():
    assert assign([], 3).tolist() == []
    for lengths in ([0, 5, 0], np.uint8([0, 5, 0]), torch.tensor([0, 5, 0], dtype=torch.int32)):
        assert assign(lengths, np.int64(10**9)).tolist() == [1, 0, 2]


@pytest.mark.parametrize(
    ("name", "value"),
    [
        *(("lengths", each) for each in ([1.5], [[1]], [-1], "12", None)),
        *(("world_size", each) for each in (0, 2.5)),
        *(("num_targets", each) for each in ([1], [1, 9], [-1, 0])),
        ("dim", 0),
        ("max_attn_len", -1),
    ],
)
def test_assign_refuses(name, value):
    with pytest.raises(ValueError, match=rf"^{name}: expected"):
        assign(**{"lengths": [3, 4], "world_size": 2, name: value})


@pytest.mark.parametrize("options", [{}, {"shuffle": False}, {"drop_last": True, "seed": 3}])
def test_the_global_batches_keep_their_members(options):
    def batches(epoch, **place):
        sampler = BalancedBatchSampler(LENGTHS, 102, **place, **options)
        sampler.set_epoch(epoch)
        found = list(DataLoader(range(512), batch_sampler=sampler, collate_fn=list))
        assert len(found) == len(sampler) == 6 - options.get("drop_last", 0)
        return found

    whole, shares = batches(1), [batches(1, world_size=3, rank=rank) for rank in range(3)]
    for batch, *own in zip(whole, *shares, strict=True):
        ranks = assign(LENGTHS[batch], 3).numpy()
        assert own == [np.array(batch)[ranks == rank].tolist() for rank in range(3)]
    assert len({index for batch in whole for index in batch}) == 512 - 2 * ("drop_last" in options)
    assert (whole == batches(2)) == ("shuffle" in options)


@pytest.mark.parametrize(
    ("name", "options"),
    [
        ("world_size", {"rank": 1}),
        ("rank", {"world_size": 2, "rank": 2}),
        ("batch_size", {"world_size": 5, "rank": 0}),
    ],
)
def test_the_sampler_refuses(name, options):
    with pytest.raises(ValueError, match=rf"^{name}: expected"):
        BalancedBatchSampler(LENGTHS, 4, **options)


def test_one_process():
    losses = torch.tensor([1.0, 2.0], requires_grad=True)
    mean = mean_over_ranks(losses)
    assert (mean.item(), torch.autograd.grad(mean, losses)[0].tolist()) == (1.5, [0.5, 0.5])
    assert mean_over_ranks(losses[:0]) == 0
    with pytest.raises(ValueError, match=r"^group: expected"):
        SequenceShards(torch.tensor([0, 1]))


@given(BATCHES, st.integers(1, 9))
def test_every_sequence_is_spread_evenly(lengths, ranks):
    layout = Layout.spread(lengths, ranks)
    assert layout.lengths.tolist() == lengths.tolist()
    assert max(layout.counts) - min(layout.counts) <= 1
    assert (np.ptp(layout.sizes, axis=1) <= 1).all()


@given(BATCHES, st.integers(1, 5), st.integers(1, 9), st.booleans(), st.sampled_from([0, 50]))
def test_each_query_has_one_rank(lengths, heads, ranks, causal, window):
    seen, places = np.zeros((len(lengths), heads, 5000), int), Counter()
    for pieces in share_out(lengths, None, heads, ranks, causal, window):
        for rank, sequence, head, begin, end in zip(*pieces, strict=True):
            seen[sequence, head, begin:end] += 1
            places[rank, sequence, head] += 1
    assert (seen == (np.arange(5000) < lengths[:, None, None])).all()
    assert set(places.values()) <= {1}


@pytest.mark.parametrize("heads", [1, 3, 8])
@pytest.mark.parametrize("lengths", [[32768], [32768] * 4 + [1000] * 60])
def test_attention_is_level_for_any_number_of_heads(lengths, heads):
    rounds = share_out(np.array(lengths), None, heads, 8, True, 0)
    loads = sum(np.bincount(x.rank, x.end**2 - x.begin**2, 8) for x in rounds)
    assert loads.max() < 1.07 * loads.mean()
