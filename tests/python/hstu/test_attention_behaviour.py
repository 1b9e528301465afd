"""HSTU attention is repeatable and isolated, and takes any layout and size."""

import numpy as np
import pytest
import torch
from torch.testing import assert_close

from attention_helpers import (
    AttentionCall,
    causal_or_not,
    each_head_size,
    sample_call,
    with_relative_bias,
)
from helpers import BF16, FP16, FP32, assert_same_bits, each_dtype, each_layout, rows_of
from hyperfuse import hstu
from hyperfuse._cli.samples import Sampler


def attend(q, k, v, offsets):
    return hstu.attention(q, k, v, torch.as_tensor(offsets, device=q.device), 100, alpha=0.1)


def train(q, k, v, offsets, **settings):
    """The result and the gradients. `v` is also the result's gradient."""
    offsets = torch.as_tensor(offsets, device=q.device)
    arguments = {"seq_offsets": offsets, "max_seq_len": 100, "alpha": 0.1} | settings
    return AttentionCall(v, q=q, k=k, v=v, **arguments).run()


@each_dtype
@pytest.mark.parametrize("causal", [True, False])
@pytest.mark.parametrize("size", [25, 32, 64, 128, 256])
def test_nan_stays_in_its_sequence_and_padding_is_zero(sampler, size, dtype, causal):
    q, k, v, _ = sampler.attention_inputs([400], 2, size, size, dtype)
    offsets = [5, 75, 140, 271]
    cleans = train(q, k, v, offsets, causal=causal)
    for tensor in (q, k, v):
        tensor[:5] = tensor[75:140] = tensor[271:] = torch.nan
    # Freed at once, so the results are likely to get this memory.
    [torch.full_like(v, torch.nan) for _ in cleans]
    for result, clean in zip(train(q, k, v, offsets, causal=causal), cleans, strict=True):
        for rows in (slice(5, 75), slice(140, 271)):
            assert_same_bits(result[rows], clean[rows])
        assert result[75:140].isnan().all()
        assert (result[:5] == 0).all()
        assert (result[271:] == 0).all()


@pytest.mark.parametrize("offsets", [[0], [7], [3, 3, 3]], ids=str)
def test_only_padding(sampler, offsets):
    q, k, v, _ = sampler.attention_inputs([7], 2, 32, 32, BF16)
    assert_same_bits(train(q, k, v, offsets), (torch.zeros_like(v),) * 4)


@pytest.mark.parametrize(("lengths", "heads"), [([7], 0), ([], 2)], ids=str)
def test_no_heads_or_no_sequences(sampler, lengths, heads):
    q, k, v, offsets = sampler.attention_inputs(lengths, heads, 32, 16, BF16)
    assert [t.shape for t in train(q, k, v, offsets)] == [t.shape for t in (v, q, k, v)]


@each_dtype
def test_a_sequence_does_not_depend_on_its_batch(sampler, dtype):
    q, k, v, offsets = sampler.attention_inputs([513, 150, 7], 2, 64, 64, dtype)
    whole = train(q, k, v, offsets, max_seq_len=513, scale=0.01)
    rows = slice(513, 663)
    alone = train(q[rows], k[rows], v[rows], [0, 150], max_seq_len=150, scale=0.01)
    assert_same_bits(alone, rows_of(whole, rows))


@pytest.mark.large
@each_head_size
@pytest.mark.parametrize(
    "pairs",
    [{}, {"bias": (1, 1, BF16)}, {"buckets": 128, "positions": 500}],
    ids=["plain", "shared bias", "relative"],
)
def test_the_same_bits_on_every_run(gpu, size, pairs):
    lengths = [(97 * i) % 700 for i in range(60)]
    call = sample_call(Sampler(gpu), lengths, 4, (size, size), BF16, **pairs)
    first = call.run()
    for _ in range(20):
        assert_same_bits(call.run(), first)


@each_layout
@pytest.mark.parametrize("index_dtype", [torch.int32, torch.int64], ids=str)
def test_any_layout(sampler, layout, index_dtype):
    call = sample_call(
        sampler, [130, 20], 3, (64, 32), FP16, queries=[100, 3], spare=2, targets=[5, 1],
        bias=(2, 3, FP16), mask=(2, 3, torch.bool), scale="rows",
        buckets=128, positions=50, clock="int32", query_clock=True,
    )  # fmt: skip
    moved = call.map(
        lambda t: layout(t.to(index_dtype) if not t.is_floating_point() and t.dim() == 1 else t)
    )
    assert_same_bits(moved.run(), call.run())


def test_heads_that_share_keys_or_lie_apart(sampler):
    q, k, v, offsets = sampler.attention_inputs([130, 20], 3, 64, 64, BF16)
    k = k[:, :1].expand(k.shape)
    v = v.transpose(0, 1).contiguous().transpose(0, 1)
    assert_same_bits(train(q, k, v, offsets), train(q, k.contiguous(), v.contiguous(), offsets))


def split_projection(sampler, rows):
    projection = sampler.normal(rows, 4 * 2 * 64, dtype=BF16)
    return [part.unflatten(1, (2, 64)) for part in projection.chunk(4, dim=1)[1:]]


def test_views_of_one_projection(sampler):
    parts = split_projection(sampler, 300)
    copies = [part.contiguous() for part in parts]
    assert_same_bits(train(*parts, [0, 170, 300]), train(*copies, [0, 170, 300]))


@each_dtype
def test_what_lies_between_aligned_rows_is_not_read(sampler, dtype):
    *rows, offsets = sampler.attention_inputs([130, 20], 3, 32, 32, dtype)
    copies = [tensor[..., :25].contiguous() for tensor in rows]
    for tensor in rows:
        tensor[..., 25:] = torch.nan
    views = [tensor[..., :25] for tensor in rows]
    assert_same_bits(train(*views, offsets), train(*copies, offsets))


@pytest.mark.large
def test_views_are_not_copied_and_only_the_results_take_memory(gpu):
    q, k, v = split_projection(Sampler(gpu), 16384)
    before = torch.cuda.memory_allocated()
    torch.cuda.reset_peak_memory_stats()
    results = train(q, k, v, [0, 16384])
    assert torch.cuda.max_memory_allocated() - before < 1.02 * sum(t.nbytes for t in results)


@pytest.mark.large
@pytest.mark.parametrize("at_end", [False, True])
@pytest.mark.parametrize("size", [8, 64, 192])
def test_rows_beside_unmapped_memory(gpu, size, at_end):
    """Head sizes 8 and 192 beside 200 leave whole tiles out of bounds."""
    q, _, v, offsets = Sampler(gpu).attention_inputs([200, 3], 2, size, 200, BF16)
    torch.cuda.empty_cache()
    island = [q.new_empty(2**25) for _ in range(3)][1]
    torch.cuda.empty_cache()  # Unmaps its neighbours.
    placed = (island[-q.numel() :] if at_end else island[: q.numel()]).view_as(q).copy_(q)
    assert_same_bits(train(placed, placed, v, offsets), train(q, q, v, offsets))


# For two slots of 150 rows, with 10 queries each: the argument, its values and part of the message.
BAD_VALUES = [
    ("seq_offsets", [0, 200, 100], "300 rows of k, got 100 at index 2, after 200"),
    ("seq_offsets", [0, 150, 301], "got 301 at index 2"),
    ("seq_offsets", [-1, 150, 300], "got -1 at index 0"),
    ("seq_offsets", [0, 2**40, 2**41], "got 1099511627776 at index 1"),
    ("seq_offsets", [2**62, -(2**62), 0], "at index 0"),
    ("q_offsets", [0, 10, 21], "20 rows of q, got 21 at index 2"),
    ("q_offsets", [10, 0, 20], "got 0 at index 1, after 10"),
    ("q_offsets", [0, 5, 20], "queries as the 12 items, since .*, got 15 in sequence 1"),
    ("seq_lengths", [151, 12], "150 rows of its slot, got 151 at index 0"),
    ("seq_lengths", [140, -(2**32) + 12], "got -4294967284 at index 1"),
    ("num_targets", [3, 13], "12 items of its sequence, got 13 at index 1"),
    ("num_targets", [-1, 0], "got -1 at index 0"),
    ("num_targets", [2**32, 0], "got 4294967296 at index 0"),
    ("seq_lengths", [141, 12], "max_seq_len: .* 141 items in sequence 0, got 140"),
    ("timestamps", [*[0.0] * 155, torch.nan, *[0.0] * 144], "got -?nan at index 155"),
    ("query_timestamps", [torch.inf, *[0.0] * 19], "got inf at index 0"),
    ("query_timestamps", [*[0.0] * 19, -1e19], r"got -1e\+19 at index 19"),
]
# Which sequence each of those spoils. Bad offsets spoil every row.
SPOILED = [*[None] * 7, 1, 0, 1, 1, 0, 0, 0, 1, 0, 1]


def good_and_bad(sampler, argument, values):
    good = sample_call(
        sampler, [140, 12], 2, (64, 64), BF16, queries=[10, 10], spare=[10, 138], targets=[3, 0],
        bias=(2, 1, BF16), buckets=128, positions=9, query_clock=True,
    )  # fmt: skip
    bad = torch.from_numpy(np.array(values)).to(sampler.device)
    if "timestamps" in argument:
        good = good.replaced(**{argument: torch.zeros_like(bad)})
    return good, good.replaced(**{argument: bad})


@pytest.mark.parametrize(("argument", "values", "message"), BAD_VALUES)
def test_bad_values_raise_when_checked(sampler, argument, values, message, monkeypatch):
    if sampler.device.type == "cuda":
        monkeypatch.setenv("HYPERFUSE_CHECK", "1")
    good, bad = good_and_bad(sampler, argument, values)
    pattern = message if message.startswith("max_seq_len") else f"{argument}: expected .*{message}"
    with pytest.raises(ValueError, match=pattern):
        bad.run()
    good.assert_accurate()


@pytest.mark.parametrize(("row", "spoiled"), [*zip(BAD_VALUES, SPOILED, strict=True)])
@pytest.mark.usefixtures("reports")
def test_unchecked_bad_values_spoil_only_their_sequence(gpu, row, spoiled):
    good, bad = good_and_bad(Sampler(gpu), *row[:2])
    before, results = good.run(), bad.run()
    assert_same_bits(good.run(), before)
    assert all(gradient.isfinite().all() for gradient in results[4:])
    if spoiled is None:
        assert all(result.isnan().all() for result in results[:4])
        return
    if row[:2] == ("q_offsets", [0, 5, 20]):  # The good sequence then has other queries too.
        assert results[0].isnan().flatten(1).all(1).tolist() == [False] * 5 + [True] * 15
        return
    for result, clean in zip(results[:4], before, strict=False):
        assert result.chunk(2)[spoiled].isnan().all()
        assert_same_bits(result.chunk(2)[1 - spoiled], clean.chunk(2)[1 - spoiled])


@each_dtype
@pytest.mark.parametrize("queries", [None, [1] * 1100], ids=["whole", "cached"])
@pytest.mark.usefixtures("reports")
def test_unchecked_bad_counts_among_many_sequences(gpu, dtype, queries):
    lengths = [2100, 2100, *[3] * 1098]
    good = sample_call(
        Sampler(gpu), lengths, 1, (25, 25), dtype, queries=queries, targets=[1] * 1100
    )
    is_bad = torch.isin(torch.arange(1100), torch.tensor([1, 31, 32, 1099])).to(gpu)
    bad = good.replaced(num_targets=torch.where(is_bad, 9999, 1))
    for result, clean, counts in zip(
        bad.run(), good.run(), [queries or lengths] * 2 + [lengths] * 2, strict=True
    ):
        rows = is_bad.repeat_interleave(torch.tensor(counts, device=gpu))
        assert result[rows].isnan().all()
        assert_same_bits(result[~rows], clean[~rows])


@pytest.mark.usefixtures("reports")
def test_unchecked_bad_offsets_leave_no_split_sequence_unwritten(gpu):
    call = sample_call(Sampler(gpu), [2100, 9], 2, (64, 64), BF16, queries=[4, 4])
    assert call.replaced(q_offsets=torch.tensor([0, 4, 9], device=gpu)).run()[0].isnan().all()


@pytest.mark.parametrize("q_offsets", [None, list(range(80))], ids=["whole", "cached"])
@pytest.mark.usefixtures("reports")
def test_unchecked_sequences_that_overlap_do_no_harm(gpu, q_offsets):
    """Each is valid alone, and together they are more work than the schedule has room for."""
    q, k, v, good = Sampler(gpu).attention_inputs([3000], 2, 64, 64, BF16)
    before = train(q, k, v, good)
    train(q, k, v, [0, 3000] * 40, q_offsets=q_offsets and torch.tensor(q_offsets, device=gpu))
    assert_same_bits(train(q, k, v, good), before)


@pytest.mark.large
def test_past_32_bit_offsets(gpu):
    rows = 2**21 + 200
    q = Sampler(gpu).normal(rows, 8, 128, dtype=BF16)
    offsets = [*range(0, rows, 64), rows]
    last = q[offsets[-2] :]
    assert_same_bits(
        rows_of(train(q, q, q, offsets), slice(offsets[-2], None)),
        train(last, last, last, [0, len(last)]),
    )


@pytest.mark.large
def test_sequences_of_over_a_thousand_tiles(gpu):
    q, k, v, offsets = Sampler(gpu).attention_inputs([140000, 50, 133000], 1, 32, 32, BF16)
    out = attend(q, k, v, offsets)
    for begin, end in ((0, 140000), (140050, 273050)):
        for row in (begin, end - 70000, end - 1):
            seen = slice(begin, row + 1)
            scores = k[seen, 0].double() @ q[row, 0].double() * 0.1
            truth = torch.nn.functional.silu(scores) @ v[seen, 0].double() / 100
            assert (out[row, 0] - truth).abs().max() <= 2**-6 * truth.abs().max()


@pytest.mark.parametrize(("argument", "values", "message"), BAD_VALUES)
def test_the_next_call_raises_the_cpu_s_error(gpu, argument, values, message):
    good, bad = good_and_bad(Sampler(gpu), argument, values)
    with pytest.raises(ValueError, match=message) as on_cpu:
        bad.map(torch.Tensor.cpu).run()
    out = hstu.attention(**with_relative_bias(bad.arguments))
    assert out.isnan().any()
    with pytest.raises(ValueError, match="An earlier call on the GPU caused this") as later:
        hstu.silu(out.flatten(1))
    assert str(later.value).startswith(str(on_cpu.value))
    good.assert_accurate()


@causal_or_not
@pytest.mark.parametrize(
    "options",
    [
        {},
        {"max_attn_len": 70, "min_full_attn_seq_len": 30, "targets": [1, 0, 5, 0, 2]},
        {"contextual_seq_len": 3, "max_attn_len": 9, "targets": [1, 0, 5, 0, 2]},
        {"buckets": 128, "positions": 200, "query_clock": True, "kv_heads": 1},
        {"positions": 9, "targets": [2, 0, 6, 0, 4], "target_group_size": 2},
        {"ranges": 2, "scale": "rows"},
    ],
    ids=str,
)
@pytest.mark.parametrize("dtype", [BF16, FP32], ids=str)
def test_more_queries_than_keys(sampler, causal, options, dtype):
    lengths, queries = [3, 0, 150, 40, 20], [9, 5, 400, 7, 300]
    call = sample_call(
        sampler, lengths, 2, (64, 64), dtype, queries=queries, causal=causal, **options
    )
    call.assert_accurate()


def test_surplus_queries_see_every_key_or_none(sampler):
    q, k, v = sampler.normal(9, 2, 32), sampler.normal(3, 2, 32), sampler.normal(3, 2, 32)
    offsets = torch.tensor([[0, 3], [0, 9]], device=q.device)
    full, causal = (
        hstu.attention(q, k, v, offsets[0], 3, q_offsets=offsets[1], causal=each)
        for each in (False, True)
    )
    weights = torch.nn.functional.silu(torch.einsum("ihd,jhd->hij", q, k)) / 3
    assert_close(full, torch.einsum("hij,jhd->ihd", weights, v), rtol=1e-3, atol=1e-3)
    assert_close(causal, torch.einsum("hij,jhd->ihd", weights.tril(-6), v), rtol=1e-3, atol=1e-3)
