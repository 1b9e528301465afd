"""`hstu_attn_varlen_func` against the rules of NVIDIA's kernels, written out in float64."""

from itertools import accumulate, pairwise

import pytest
import torch
from torch.nn.functional import silu
from torch.testing import assert_close

import hyperfuse
from helpers import BF16, FP32, assert_within, widened
from hyperfuse import hstu
from hyperfuse._cli.samples import Sampler
from hyperfuse.integrations import nvidia
from hyperfuse.integrations.generative_recommenders import delta_hstu_mha, hstu_mha
from hyperfuse.integrations.nvidia import hstu_attn_varlen_func

CAUSAL = (-1, 0)
LENGTHS, QUERIES = [150, 0, 37, 64], [40, 0, 37, 9]


def visible(given, b, first_row, queries, keys):
    device = given["q"].device
    i = torch.arange(keys - queries, keys, device=device)[:, None]
    j = torch.arange(keys, device=device)
    left, right = given.get("window_size", (-1, -1))
    near = (j <= i + right) | (right < 0)
    if "func" in given:
        bounds = given["func"][0, :, first_row : first_row + queries, None]
        pairs = zip(bounds[1::2], bounds[2::2], strict=True)
        return near & (
            sum(((low <= j) & (j < high) for low, high in pairs), (j < bounds[0]).int()) > 0
        )
    c, t = (int(given[name][b]) if name in given else 0 for name in ("num_contexts", "num_targets"))
    g, h = given.get("target_group_size", 1), keys - t
    earlier_group = (i >= h) & (h <= j) & (j < h + g * ((i - h) // g))
    return ((i < c) & (j < h)) | (((j >= i - left) | (left < 0)) & near & ~earlier_group)


def their_rules(**given):
    q, k, v = given["q"], given["k"], given["v"]
    out, sharers = torch.zeros_like(q), q.shape[1] // k.shape[1]
    scaling = given["max_seqlen_q"] if given["scaling_seqlen"] == -1 else given["scaling_seqlen"]
    slots = zip(*(pairwise(given[f"cu_seqlens_{name}"].tolist()) for name in "qk"), strict=True)
    for b, ((q_begin, q_end), (k_begin, k_end)) in enumerate(slots):
        queries = q_end - q_begin if given["seqused_q"] is None else int(given["seqused_q"][b])
        keys = k_end - k_begin if given["seqused_k"] is None else int(given["seqused_k"][b])
        own_k, own_v = (x[k_begin : k_begin + keys].repeat_interleave(sharers, 1) for x in (k, v))
        scores = torch.einsum("ihd,jhd->hij", q[q_begin : q_begin + queries], own_k)
        if "rab" in given:
            scores = scores + given["rab"][b, :, keys - queries : keys, :keys]
        weights = silu(given["alpha"] * scores) * visible(given, b, q_begin, queries, keys)
        out[q_begin : q_begin + queries] = torch.einsum("hij,jhd->ihd", weights / scaling, own_v)
    return out


def sample(sampler, dtype=BF16, queries=None, spare=0, rab_heads=0, bounds=0, kv_heads=2, **more):
    def integers(values):
        return torch.tensor(values, dtype=torch.int32, device=sampler.device)

    given = {"max_seqlen_q": max(queries or LENGTHS), "max_seqlen_k": 152, "scaling_seqlen": -1}
    for name, counts in (("k", LENGTHS), ("q", queries or LENGTHS)):
        offsets = integers([0, *accumulate(count + spare for count in counts)])
        is_shared = name == "q" and queries is None
        given[f"cu_seqlens_{name}"] = given["cu_seqlens_k"] if is_shared else offsets
        given[f"seqused_{name}"] = integers(counts) if spare else None
    rows = {name: int(given[f"cu_seqlens_{name}"][-1]) for name in "qk"}
    given["q"] = sampler.normal(rows["q"], 2, 32, dtype=dtype)
    given["k"], given["v"] = sampler.normal(2, rows["k"], kv_heads, 32, dtype=dtype)
    if rab_heads:
        given |= {"rab": 3 * sampler.normal(4, rab_heads, 152, 152, dtype=dtype), "has_drab": True}
    if bounds:
        given["func"] = (sampler.uniform(2, bounds, rows["q"] + 256) * 160).int().sort(1).values
    more = {name: integers(each) if isinstance(each, list) else each for name, each in more.items()}
    return given | {"alpha": 0.2} | more


def in_float64(given):
    return dict(zip(given, widened(given.values()), strict=True))


def results(function, given):
    leaves = {n: given[n].detach().requires_grad_() for n in ("q", "k", "v", "rab") if n in given}
    out = function(**given | leaves)
    grad = Sampler(out.device, 1).normal(*out.shape).bfloat16().to(out.dtype)
    return out.detach(), *torch.autograd.grad(out, [*leaves.values()], grad)


TARGETS = {"window_size": CAUSAL, "num_targets": [30, 0, 5, 9]}
OPTIONS = [
    *({"window_size": (left, right)} for left in (-1, 0, 20) for right in (-1, 0, 20, 7)),
    {"scaling_seqlen": 1000, "kv_heads": 1},
    {"rab_heads": 2, "window_size": CAUSAL},
    {"rab_heads": 1, "window_size": (3, 70)},
    TARGETS,
    TARGETS | {"target_group_size": 4, "num_contexts": [6, 0, 35, 100]},
    TARGETS | {"bounds": 3, "num_contexts": [6, 0, 35, 100]},
    {"window_size": CAUSAL, "num_contexts": [1, 2, 0, 70]},
    {"bounds": 1},
    {"bounds": 15, "window_size": (2, 9)},
]


@pytest.mark.parametrize("options", OPTIONS, ids=str)
@pytest.mark.parametrize(
    "shape",
    [{}, {"queries": QUERIES}, {"queries": QUERIES, "spare": 3}],
    ids=["all", "last", "used"],
)
def test_results_and_gradients(sampler, options, shape):
    given = sample(sampler, **options, **shape)
    ways = results(hstu_attn_varlen_func, given), results(their_rules, given)
    for index, three in enumerate(zip(*ways, results(their_rules, in_float64(given)), strict=True)):
        assert_within(3 if index else 2, index, *three)


def test_by_position_as_their_layers_call_it(sampler):
    given = sample(sampler, FP32, spare=2, num_contexts=[3, 0, 1, 0], **TARGETS)
    names = "q k v cu_seqlens_q cu_seqlens_k seqused_q seqused_k max_seqlen_q max_seqlen_k"
    names += " scaling_seqlen num_contexts num_targets"
    out = hstu_attn_varlen_func(*map(given.get, names.split()), 1, CAUSAL, 0.2)
    assert_close(out, their_rules(**given))


def test_rab_has_a_gradient_only_with_has_drab(sampler):
    given = sample(sampler, rab_heads=1)
    expected = hstu_attn_varlen_func(**given)
    out = hstu_attn_varlen_func(
        **given | {"rab": given["rab"][:, 0].requires_grad_(), "has_drab": False}
    )
    assert torch.equal(out, expected)
    assert not out.requires_grad


def test_two_views_of_the_same_offsets_get_the_fastest_kernel(hopper):
    given = sample(Sampler(hopper), rab_heads=2)
    given["cu_seqlens_q"] = given["cu_seqlens_k"][:]
    assert hyperfuse.explain(hstu_attn_varlen_func, **given)[0].kernel == "attention_dense_tma"


def with_pages(given, page_size=32):
    """All but the targets go to pages. `k` and `v` keep only the targets, laid out as `q`."""
    q, k, v = given["q"], given["k"], given["v"]
    targets = given["num_targets"].tolist() if "num_targets" in given else [0] * 4
    counts = [-(-(length - t) // page_size) for length, t in zip(LENGTHS, targets, strict=True)]
    offsets = [0, *accumulate(counts)]
    ids = torch.randperm(offsets[-1] + 1, generator=torch.Generator().manual_seed(0))
    cache = k.new_full((len(ids), 2, page_size, *k.shape[1:]), torch.nan)
    new = k.new_full((2, len(q), *k.shape[1:]), torch.nan)
    for b, (length, t) in enumerate(zip(LENGTHS, targets, strict=True)):
        begin, end = int(given["cu_seqlens_k"][b]), int(given["cu_seqlens_q"][b]) + QUERIES[b]
        rows, at = torch.stack([k, v], 1)[begin : begin + length], torch.arange(length - t)
        cache[ids[offsets[b] + at // page_size], :, at % page_size] = rows[: length - t]
        new[:, end - t : end] = rows[length - t :].transpose(0, 1)
    last = [(length - t - 1) % page_size + 1 for length, t in zip(LENGTHS, targets, strict=True)]
    paging = {"page_offsets": offsets, "page_ids": ids[:-1].tolist(), "last_page_lens": last}
    paging = {name: given["cu_seqlens_k"].new_tensor(each) for name, each in paging.items()}
    return given | paging | {"k": new[0], "v": new[1], "kv_cache": cache}


@pytest.mark.parametrize("options", OPTIONS, ids=str)
@pytest.mark.parametrize(("page_size", "spare"), [(32, 0), (64, 3)])
def test_pages(sampler, options, page_size, spare):
    given = sample(sampler, queries=QUERIES, spare=spare, **options)
    given["q"].requires_grad_()
    out = hstu_attn_varlen_func(**with_pages(given, page_size))
    assert not out.requires_grad
    with torch.no_grad():
        assert_within(2, "out", out, their_rules(**given), their_rules(**in_float64(given)))


@pytest.mark.parametrize("rab_heads", [0, 1])
@pytest.mark.parametrize(
    ("name", "change"),
    [
        ("max_seqlen_q", lambda _: -1),
        ("scaling_seqlen", lambda _: 0),
        ("window_size", lambda _: (5, 0)),
        ("window_size", lambda _: (-1.0, 0, 1)),
        ("target_group_size", lambda _: 0),
        ("quant_mode", lambda _: 0),
        ("rab", lambda _: torch.zeros(4, 1, 9, 9)),
        ("func", lambda _: torch.zeros(1, 2, 400).int()),
        ("func", lambda _: torch.zeros(1, 3, 9).int()),
        ("func", lambda _: torch.zeros(1, 3, 400)),
        ("cu_seqlens_q", lambda offsets: offsets.flip(0)),
        ("cu_seqlens_k", lambda offsets: offsets * 2),
        ("num_targets", lambda counts: counts[1:]),
        ("kv_cache", lambda cache: cache[:, 0]),
        ("kv_cache", lambda cache: cache.half()),
        ("page_ids", lambda ids: ids + 5),
        ("page_ids", lambda _: None),
    ],
)
def test_a_wrong_argument_gets_its_own_name(name, change, rab_heads):
    given = with_pages(sample(Sampler("cpu"), queries=QUERIES, rab_heads=rab_heads, **TARGETS))
    with pytest.raises(ValueError, match=f"^{name}: expected .*, got "):
        hstu_attn_varlen_func(**given | {name: change(given.get(name))})


@pytest.mark.parametrize("rab_heads", [0, 1])
@pytest.mark.usefixtures("reports")
def test_unchecked_a_bad_page_spoils_only_its_own_sequence(gpu, rab_heads):
    given = with_pages(sample(Sampler(gpu), queries=QUERIES, rab_heads=rab_heads, **TARGETS))
    expected = hstu_attn_varlen_func(**given)
    given["page_ids"][1] = 2**30
    out = hstu_attn_varlen_func(**given)
    assert out[:40].isnan().all()
    assert torch.equal(out[40:], expected[40:])


@pytest.mark.large
@pytest.mark.parametrize("options", [TARGETS, {"rab_heads": 1, "window_size": (3, 70)}], ids=str)
def test_compiled(best_device, options):
    torch.compiler.reset()
    compiled = torch.compile(hstu_attn_varlen_func, fullgraph=True, backend="aot_eager")
    given = sample(Sampler(best_device), queries=QUERIES, **options)
    assert_close(results(compiled, given), results(hstu_attn_varlen_func, given))
    assert_close(compiled(**with_pages(given)), hstu_attn_varlen_func(**with_pages(given)))


def test_torcheasyrec_s_arguments(sampler):
    given = sample(sampler, FP32, bounds=3, scaling_seqlen=70, **TARGETS)
    rows = *map(given.get, "qkv"), given["cu_seqlens_k"]
    options = {"num_targets": given["num_targets"], "scaling_seqlen": 70}
    out = hstu_mha(152, 0.2, *rows, attn_func=given["func"], contextual_seq_len=4, **options)
    assert_close(out, their_rules(**given))
    with pytest.raises(ValueError, match=r"^max_attn_len: expected 0 with attn_func"):
        hstu_mha(152, 0.2, *rows, attn_func=given["func"], max_attn_len=3)
    with pytest.raises(ValueError, match=r"^scaling_seqlen: expected -1 with attn_scale"):
        hstu_mha(152, 0.2, *rows, attn_scale=out.new_ones(1), **options)
    q, k, v = (each[:150] for each in rows[:3])
    delta = delta_hstu_mha(152, 0.2, q[-5:], k, v, rows[3][:2], scaling_seqlen=70)
    assert_close(delta, hstu_mha(70, 0.2, q, k, v, rows[3][:2])[-5:])


@pytest.mark.parametrize("queries", [2, 9], ids=["usual", "more queries than keys"])
def test_page_arrays_may_be_sized_for_a_larger_batch(sampler, queries):
    def integers(*values):
        return torch.tensor(values, dtype=torch.int32, device=sampler.device)

    q, k, v = sampler.normal(3, queries, 2, 32)
    cache = sampler.normal(2, 2, 32, 2, 32)
    arguments = q, k, v, integers(0, queries), integers(0, 5), None, None, queries, 5
    options = {"num_targets": integers(1), "window_size": (-1, 0)}
    out = hstu_attn_varlen_func(
        *arguments, **options, kv_cache=cache, page_ids=integers(1, 0),
        page_offsets=integers(0, 1, 1), last_page_lens=integers(4, 0),
    )  # fmt: skip
    keys, values = (torch.cat([cache[1, i, :4], x[-1:]]) for i, x in enumerate((k, v)))
    weights = torch.nn.functional.silu(torch.einsum("ihd,jhd->hij", q, keys)).tril(5 - queries)
    assert_close(out, torch.einsum("hij,jhd->ihd", weights, values) / queries, rtol=1e-3, atol=1e-3)


def test_fbgemm_s_other_entry_points(sampler):
    qkv, offsets = (
        sampler.normal(12, 3, 2, 8).requires_grad_(),
        torch.tensor([0, 7, 12], device=sampler.device),
    )
    rows, targets = (offsets, offsets, None, None, 7, 7, 20), offsets.diff() // 2
    options = {"num_targets": targets, "window_size": (-1, 0), "alpha": 0.5}
    expected = hstu.attention(*qkv.unbind(1), offsets, 20, alpha=0.5, num_targets=targets)
    for out in (
        nvidia.hstu_attn_qkvpacked_func(qkv, *rows, **options),
        nvidia.cuda_hstu_attn_varlen(*qkv.unbind(1), *rows, **options),
    ):
        torch.testing.assert_close(out, expected)
        grads = (
            torch.autograd.grad(each.square().sum(), qkv, retain_graph=True)
            for each in (out, expected)
        )
        torch.testing.assert_close(*grads)
    assert not nvidia.cuda_hstu_attn_varlen(
        *qkv.unbind(1), *rows, **options, is_train=False
    ).requires_grad
    with pytest.raises(
        ValueError, match=r"qkv: expected shape \[total, 3, H, D\], got \[12, 2, 2, 8\]"
    ):
        nvidia.hstu_attn_qkvpacked_func(qkv[:, :2], *rows)
