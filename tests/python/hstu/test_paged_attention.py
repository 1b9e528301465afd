"""`paged_attention` against `attention` on the whole sequences, and what it does to the pages."""

import pytest
import torch
from torch.testing import assert_close
from torch.utils.flop_counter import FlopCounterMode

from attention_helpers import CLOCKS, each_head_size, sample_call, with_relative_bias
from helpers import BF16, FP16, FP32, assert_same_bits, by_speed, each_dtype, each_layout
from hyperfuse import hstu
from hyperfuse._cli.samples import Sampler
from hyperfuse.hstu._paged import paged_append_op, paged_op
from paged_helpers import FP8, PagedCall, as_bytes

wide_or_fp8 = pytest.mark.parametrize("fp8", [False, True], ids=["wide", "fp8"])


def small_call(sampler, dtype=BF16, fp8=False, **options):
    options = {"queries": [20, 3, 9], "targets": [2, 3, 0], "buckets": 20} | options
    return PagedCall(sample_call(sampler, [50, 35, 9], 2, (32, 16), dtype, **options), 16, fp8)


@each_dtype
@each_head_size
@wide_or_fp8
def test_values(sampler, dtype, size, fp8):
    longest = by_speed(sampler.device, 4100, 1100, 200)
    lengths, queries = [longest, 0, 70, longest - 67, 33, 64, 150], [16, 0, 70, 1, 0, 32, 131]
    targets = [8, 0, 3, 1, 5, 40, 0]
    call = sample_call(sampler, lengths, 2, (size, size), dtype, queries=queries, targets=targets)
    PagedCall(call, fp8=fp8).assert_accurate()


@each_head_size
@wide_or_fp8
def test_many_candidates(gpu, size, fp8):
    counts = [300, 256, 700, 1, 129]
    call = sample_call(
        Sampler(gpu), [2500, 1256, 700, 3000, 900], 8, (size, size), BF16, queries=counts,
        targets=[290, 256, 0, 1, 100], kv_heads=4, buckets=128, positions=300,
    )  # fmt: skip
    PagedCall(call, fp8=fp8).assert_accurate()


@pytest.mark.parametrize("page_size", [16, 32, 64, 128, 256])
@pytest.mark.parametrize("sizes", [(64, 64), (25, 50), (1, 136)], ids=str)
@wide_or_fp8
def test_page_and_head_sizes(sampler, page_size, sizes, fp8):
    call = sample_call(sampler, [600, 256, 257], 3, sizes, FP16, queries=[90, 1, 1], buckets=30)
    PagedCall(call, page_size, fp8, scales=page_size != 64).assert_accurate()


@pytest.mark.parametrize(
    "options",
    [
        {"kv_heads": 1},
        {"kv_heads": 2, "scale": "rows"},
        {"kv_heads": 3, "ranges": 3, "scale": "one"},
        {"causal": False, "max_attn_len": 100},
        {"max_attn_len": 70, "min_full_attn_seq_len": 4, "contextual_seq_len": 3},
        {"contexts": [5, 0, 12], "target_group_size": 4, "positions": 40},
        {"buckets": 128, "positions": 500, "query_clock": True},
        *({"buckets": 128, "clock": clock} for clock in CLOCKS),
    ],
    ids=str,
)
def test_options(sampler, options):
    longest = by_speed(sampler.device, 2700, 700, 200)
    call = sample_call(
        sampler, [longest, 90, 40], 6, (32, 32), BF16, queries=[21, 30, 40], targets=[14, 9, 0],
        **options,
    )  # fmt: skip
    PagedCall(call).assert_accurate()


def test_float64_on_the_cpu():
    call = sample_call(Sampler("cpu"), [50, 9], 2, (8, 8), torch.float64, queries=[20, 9])
    assert_close(PagedCall(call).run(), hstu.attention(**call.arguments))


@wide_or_fp8
def test_without_append_nothing_is_written_and_new_rows_need_no_room(sampler, fp8):
    call = small_call(sampler, fp8=fp8)
    table = call.arguments["page_table"][:, :2].clone()
    table[2] = -1
    call.assert_accurate(append=False, page_table=table)


def test_targets_may_decide_only_what_is_stored(sampler):
    call = small_call(sampler, positions=9)
    del call.whole["num_targets"]
    call.assert_accurate(target_aware=False)


def test_appending_to_fp8_saturates_and_rounds_as_pytorch(sampler):
    every = torch.arange(-(2**15), 2**15, device=sampler.device).short().view(FP16)
    v = every.view(256, 1, 256)
    pages = torch.zeros(2, 1, 256, 1, 256, device=v.device).to(FP8)
    integers = torch.tensor([0, 256], device=v.device)
    zeros = torch.zeros_like(v)
    hstu.paged_attention(zeros, zeros, v, integers, *pages, integers[None, :1], integers[:1], 1)
    expected = v.float().clamp(-448, 448).to(FP8).float()
    assert_close(pages[1, 0].float(), expected, rtol=0, atol=0, equal_nan=True)


@each_layout
@wide_or_fp8
def test_any_layout(sampler, layout, fp8):
    def changed(tensor):
        return layout(tensor.view(torch.int8)).view(FP8) if tensor.dtype == FP8 else layout(tensor)

    call = small_call(sampler, fp8=fp8)
    expected = call.run(append=False)
    call.arguments |= {k: changed(v) for k, v in call.arguments.items() if torch.is_tensor(v)}
    call.assert_accurate()
    assert_same_bits(call.run(), expected)


def test_int32_and_keys_beside_values(sampler):
    call = PagedCall(sample_call(sampler, [90, 35], 2, (64, 64), BF16, queries=[20, 3]))
    given = call.arguments
    given |= {name: given[name].int() for name in ("q_offsets", "page_table", "cached_lengths")}
    given["k_pages"], given["v_pages"] = torch.stack(
        [given["k_pages"], given["v_pages"]], 1
    ).unbind(1)
    call.assert_accurate()


def test_sequences_may_share_pages_and_rows_may_be_padding(sampler):
    call = PagedCall(sample_call(sampler, [70], 2, (32, 32), BF16, queries=[6], targets=[6]))
    alone, given = call.run(), call.arguments
    twice = {
        name: torch.cat([given[name]] * 2)
        for name in ("page_table", "cached_lengths", "num_targets")
    }
    rows = {name: torch.cat([given[name] * torch.nan, *[given[name]] * 3]) for name in "qkv"}
    out = call.run(**twice, **rows, q_offsets=torch.tensor([6, 12, 18], device=alone.device))
    assert_same_bits(out, torch.cat([alone * 0, alone, alone, alone * 0]))


@pytest.mark.parametrize("size", [64, 128])
def test_a_sequence_s_bits_do_not_depend_on_its_batch(sampler, size):
    lengths, queries = by_speed(
        sampler.device, *[([2500, 3000], [9, 3000])], *[([200, 90], [9, 90])] * 2
    )
    call = PagedCall(sample_call(sampler, lengths, 4, (size, size), BF16, queries=queries))
    first = {name: call.arguments[name][:9] for name in "qkv"}
    first |= {name: call.arguments[name][:1] for name in ("page_table", "cached_lengths")}
    assert_same_bits(call.run(**first, q_offsets=call.arguments["q_offsets"][:2]), call.run()[:9])


def test_nothing_to_do(sampler):
    call = small_call(sampler, queries=[0, 0, 0], targets=[0, 0, 0])
    call.assert_accurate()
    empty = {
        name: call.arguments[name][:0] for name in ("page_table", "cached_lengths", "num_targets")
    }
    assert call.run(**empty, q_offsets=call.arguments["q_offsets"][:1]).shape == (0, 2, 16)


def test_an_empty_pool_serves_targets(sampler):
    call = PagedCall(sample_call(sampler, [5], 2, (32, 32), BF16, queries=[5], targets=[5]))
    empty = {name: call.arguments[name][:0] for name in ("k_pages", "v_pages")}
    assert_same_bits(call.run(**empty, page_table=call.arguments["page_table"][:, :0]), call.run())


def with_entry(name, index, value):
    def change(arguments):
        changed = arguments[name].double() if isinstance(value, float) else arguments[name].clone()
        changed[index] = value
        return {name: changed}

    return change


# Each spoils the first sequence.
BAD_VALUES = {
    "a page past the pool": (with_entry("page_table", (0, 1), 8), "page_table.*8 pages, got 8 "),
    "a page past 32 bits": (with_entry("page_table", (0, 0), 2**32 + 1), "page_table"),
    "no page to append to": (with_entry("page_table", (0, 2), -1), "page_table.*got -1 for page 2"),
    "a short table": (
        lambda given: {"page_table": given["page_table"][:, :2]},
        "page_table: expected 3 pages for the 48 items in sequence 0, got rows of 2",
    ),
    "a negative length": (with_entry("cached_lengths", 0, -1), "cached_lengths.*got -1"),
    "a vast length": (with_entry("cached_lengths", 0, 2**62), "cached_lengths"),
    "too many targets": (with_entry("num_targets", 0, 51), "num_targets.*got 51"),
    "a time that is not finite": (with_entry("timestamps", 3, torch.inf), "timestamps.*got inf"),
}


@pytest.mark.parametrize("kind", BAD_VALUES)
def test_a_bad_value_raises_and_nothing_is_written(sampler, monkeypatch, kind):
    monkeypatch.setenv("HYPERFUSE_CHECK", "1")
    call, (change, message) = small_call(sampler), BAD_VALUES[kind]
    before = call.pages()
    with pytest.raises(ValueError, match=f"^{message}"):
        call.run(**change(call.arguments))
    assert_same_bits(call.pages(), before)


@pytest.mark.parametrize("kind", BAD_VALUES)
@pytest.mark.parametrize("dtype", [BF16, FP32], ids=str)
@pytest.mark.usefixtures("reports")
def test_unchecked_it_spoils_only_its_own_sequence(gpu, kind, dtype):
    call, good = (small_call(Sampler(gpu), dtype) for _ in range(2))
    expected, wanted = good.run(), call.pages()
    others = call.arguments["page_table"][1:].flatten()
    for pages, appended in zip(wanted, good.pages(), strict=True):
        pages[others[others >= 0]] = appended[others[others >= 0]]
    out = call.run(**BAD_VALUES[kind][0](call.arguments))
    assert out[:20].isnan().all()
    assert_same_bits((out[20:], *call.pages()), (expected[20:], *wanted))


@pytest.mark.usefixtures("reports")
def test_unchecked_bad_offsets_store_nothing(gpu):
    call = small_call(Sampler(gpu))
    before = call.pages()
    assert call.run(**with_entry("q_offsets", 2, 10)(call.arguments)).isnan().all()
    assert_same_bits(call.pages(), before)


@pytest.mark.parametrize(
    ("name", "change"),
    [
        ("k_pages", lambda pages: pages.half()),
        ("k_pages", lambda pages: pages[:, :12]),
        ("k_pages", lambda pages: pages[..., :8]),
        ("k_pages", lambda pages: pages[:1].expand_as(pages)),
        ("v_pages", lambda pages: pages.to(FP8)),
        ("v_pages", lambda pages: pages[1:]),
        ("timestamp_pages", lambda _: None),
        ("timestamp_pages", lambda pages: pages.int()),
        ("page_table", lambda table: table[1:]),
        ("page_table", lambda table: table.float()),
        ("cached_lengths", lambda lengths: lengths[1:]),
        ("q_offsets", lambda offsets: offsets[None]),
        ("k", lambda rows: rows[1:]),
    ],
)
def test_a_wrong_argument_is_named(sampler, name, change):
    call = small_call(sampler)
    with pytest.raises(ValueError, match=f"^{name}: expected .*, got "):
        call.run(**{name: change(call.arguments[name])})


def test_scales_belong_to_fp8(sampler):
    scale = torch.ones(2, device=sampler.device)
    with pytest.raises(ValueError, match=r"^k_scale: expected none, since the pages are not"):
        small_call(sampler).run(k_scale=scale)
    with pytest.raises(ValueError, match=r"^v_scale: expected shape \[Hk\]"):
        small_call(sampler, fp8=True).run(v_scale=scale[:1])


@pytest.mark.large
def test_a_pool_past_2_to_the_31_elements(sampler):
    call = PagedCall(sample_call(sampler, [300, 70], 2, (128, 128), BF16, queries=[40, 9]))
    expected, table = call.run(append=False), call.arguments["page_table"]
    # Only the pages in use are touched.
    pool = torch.empty(2**18 + 40, 32, 2, 128, dtype=BF16, device=sampler.device)
    first, count = 2**18, len(call.arguments["k_pages"])
    k_pages, v_pages = pool[: first + count], pool[count : first + 2 * count]
    k_pages[first:], v_pages[first:] = call.arguments["k_pages"], call.arguments["v_pages"]
    assert_same_bits(call.run(k_pages=k_pages, v_pages=v_pages, page_table=table + first), expected)
    assert torch.equal(as_bytes(v_pages[first:]), as_bytes(call.appended["v_pages"]))


def test_it_has_no_gradient_and_follows_autocast(sampler):
    call = small_call(sampler)
    expected = call.run()
    rows = {name: call.arguments[name].float().requires_grad_() for name in "qkv"}
    with torch.autocast(sampler.device.type, BF16):
        out = call.run(**rows, time_weights=call.arguments["time_weights"].requires_grad_())
    assert not out.requires_grad
    assert_same_bits(out, expected)


def test_flops_are_attention_s():
    call = small_call(Sampler("cpu"))
    with FlopCounterMode(display=False) as paged:
        call.run()
    with FlopCounterMode(display=False) as whole:
        hstu.attention(**with_relative_bias(call.whole))
    assert paged.get_total_flops() == whole.get_total_flops() > 0


@pytest.mark.parametrize("operator", [paged_op, paged_append_op], ids=["read", "append"])
def test_opcheck(best_sampler, operator):
    given = small_call(best_sampler).arguments | {"append": operator is paged_append_op}
    given |= {name: given[name].nan_to_num() for name in ("k_pages", "v_pages")}
    results = torch.library.opcheck(operator.overload, tuple((operator.defaults | given).values()))
    assert set(results.values()) == {"SUCCESS"}


@pytest.mark.large
def test_it_compiles_once_for_all_sizes(best_device):
    torch.compiler.reset()
    compiled = torch.compile(hstu.paged_attention, fullgraph=True, dynamic=True)
    batches = ([50, 335, 9, 70, 21], [20, 3, 9, 5, 4]), ([190, 77, 48], [50, 11, 6])
    for (lengths, queries), stance in zip(batches, ("default", "fail_on_recompile"), strict=True):
        call, eager = (
            PagedCall(
                sample_call(Sampler(best_device), lengths, 2, (24, 40), BF16, queries=queries)
            )
            for _ in range(2)
        )
        with torch.compiler.set_stance(stance):
            out = compiled(**call.arguments)
        assert_same_bits((out, *call.pages()), (eager.run(), *eager.pages()))
