"""HSTU attention is repeatable and isolated, and takes any layout and size."""

import pytest
import torch

from helpers import BF16, FP16, assert_same_bits, each_dtype, each_layout
from hyperfuse import hstu
from hyperfuse._samples import Sampler


def attend(q, k, v, offsets, **settings):
    return hstu.attention(
        q, k, v, torch.as_tensor(offsets, device=q.device), 100, alpha=0.1, **settings
    )


@each_dtype
@pytest.mark.parametrize("causal", [True, False])
@pytest.mark.parametrize("size", [25, 32, 64, 128, 256])
def test_nan_stays_in_its_sequence_and_padding_is_zero(sampler, size, dtype, causal):
    q, k, v, _ = sampler.attention_inputs([400], 2, size, size, dtype)
    offsets = [5, 75, 140, 271]
    clean = attend(q, k, v, offsets, causal=causal)
    for tensor in (q, k, v):
        tensor[:5] = tensor[75:140] = tensor[271:] = torch.nan
    torch.full_like(v, torch.nan)  # Freed at once, so the result is likely to get this memory.
    out = attend(q, k, v, offsets, causal=causal)
    for rows in (slice(5, 75), slice(140, 271)):
        assert_same_bits(out[rows], clean[rows])
    assert out[75:140].isnan().all()
    assert (out[:5] == 0).all()
    assert (out[271:] == 0).all()


@pytest.mark.parametrize("offsets", [[0], [7], [3, 3, 3]], ids=str)
def test_only_padding(sampler, offsets):
    q, k, v, _ = sampler.attention_inputs([7], 2, 32, 32, BF16)
    assert_same_bits(attend(q, k, v, offsets), torch.zeros_like(v))


def test_no_heads(sampler):
    assert attend(*sampler.attention_inputs([7], 0, 32, 16, BF16)).shape == (7, 0, 16)


@each_dtype
def test_a_sequence_does_not_depend_on_its_batch(sampler, dtype):
    q, k, v, offsets = sampler.attention_inputs([513, 150, 7], 2, 64, 64, dtype)
    whole = hstu.attention(q, k, v, offsets, 513, scale=0.01)
    rows = slice(513, 663)
    alone = hstu.attention(q[rows], k[rows], v[rows], offsets[1:3] - 513, 150, scale=0.01)
    assert_same_bits(alone, whole[rows])


@pytest.mark.large
@pytest.mark.parametrize("size", [32, 64, 128, 256])
def test_the_same_bits_on_every_run(gpu, size):
    inputs = Sampler(gpu).attention_inputs([(97 * i) % 700 for i in range(60)], 4, size, size, BF16)
    first = attend(*inputs)
    for _ in range(20):
        assert_same_bits(attend(*inputs), first)


@each_layout
@pytest.mark.parametrize("index_dtype", [torch.int32, torch.int64], ids=str)
def test_any_layout(sampler, layout, index_dtype):
    *rows, offsets = sampler.attention_inputs([130, 20], 3, 64, 32, FP16)
    assert_same_bits(attend(*map(layout, [*rows, offsets.to(index_dtype)])), attend(*rows, offsets))


def test_heads_that_share_keys_or_lie_apart(sampler):
    q, k, v, offsets = sampler.attention_inputs([130, 20], 3, 64, 64, BF16)
    k = k[:, :1].expand(k.shape)
    v = v.transpose(0, 1).contiguous().transpose(0, 1)
    assert_same_bits(attend(q, k, v, offsets), attend(q, k.contiguous(), v.contiguous(), offsets))


def split_projection(sampler, rows):
    projection = sampler.normal(rows, 4 * 2 * 64, dtype=BF16)
    return [part.unflatten(1, (2, 64)) for part in projection.chunk(4, dim=1)[1:]]


def test_views_of_one_projection(sampler):
    parts = split_projection(sampler, 300)
    copies = [part.contiguous() for part in parts]
    assert_same_bits(attend(*parts, [0, 170, 300]), attend(*copies, [0, 170, 300]))


@pytest.mark.large
def test_views_of_one_projection_are_not_copied(gpu):
    q, k, v = split_projection(Sampler(gpu), 4096)
    before = torch.cuda.memory_allocated()
    torch.cuda.reset_peak_memory_stats()
    out = attend(q, k, v, [0, 4096])
    assert torch.cuda.max_memory_allocated() - before < 1.1 * out.nbytes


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
    assert_same_bits(attend(placed, placed, v, offsets), attend(q, q, v, offsets))


BAD_OFFSETS = [
    [0, 200, 100, 300],
    [0, 301],
    [-1, 300],
    [0, 2**40],
    [2**62, -(2**62)],
    [0, 300] * 40,
]


@pytest.mark.parametrize("offsets", BAD_OFFSETS, ids=lambda offsets: str(offsets[:4]))
def test_bad_offsets_raise_when_checked(sampler, offsets, monkeypatch):
    if sampler.device.type == "cuda":
        monkeypatch.setenv("HYPERFUSE_CHECK", "1")
    q, k, v, good = sampler.attention_inputs([300], 2, 64, 64, BF16)
    with pytest.raises(
        ValueError, match=r"seq_offsets: expected .* 300 rows .* got -?\d+ at index"
    ):
        attend(q, k, v, offsets)
    assert attend(q, k, v, good).isfinite().all()


@pytest.mark.parametrize("offsets", BAD_OFFSETS, ids=lambda offsets: str(offsets[:4]))
def test_unchecked_bad_offsets_do_no_harm(gpu, offsets):
    q, k, v, good = Sampler(gpu).attention_inputs([300], 2, 64, 64, BF16)
    before = attend(q, k, v, good)
    attend(q, k, v, offsets)
    assert_same_bits(attend(q, k, v, good), before)


@pytest.mark.large
def test_past_32_bit_offsets(gpu):
    rows = 2**21 + 200
    q = Sampler(gpu).normal(rows, 8, 128, dtype=BF16)
    offsets = [*range(0, rows, 64), rows]
    last = q[offsets[-2] :]
    assert_same_bits(
        attend(q, q, q, offsets)[offsets[-2] :], attend(last, last, last, [0, len(last)])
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
