import math

import pytest
import torch
from torch.nn.functional import cross_entropy
from torch.testing import assert_close

from helpers import BF16, FP32, assert_same_bits, by_speed, reported, tf32
from hyperfuse import _reference
from hyperfuse._cli.samples import Sampler
from hyperfuse.retrieval import sampled_softmax_loss
from retrieval_helpers import assert_loss_accurate, in_float64, integers, loss_both_ways, loss_call

ROWS = 40
each_kind = pytest.mark.parametrize(
    "negatives", [(ROWS, 37), (37,), None], ids=["own", "shared", "whole"]
)


def test_repeats_count_and_the_target_does_not(device):
    table = torch.tensor([[0.0], [1.0], [2.0]], device=device)
    query, target = table[1:2], torch.tensor([1], device=device)
    sampled = torch.tensor([2, 1, 2, 0], device=device)
    expected = math.log(math.e + 2 * math.e**2 + 1) - 1
    for each in (sampled, sampled[None]):
        assert float(sampled_softmax_loss(query, table, target, each)) == pytest.approx(
            expected, 1e-6
        )


def test_the_whole_table_gives_cross_entropy(sampler):
    call = loss_call(sampler, 70, 200, 24, None)
    expected = cross_entropy(call["query"] @ call["table"].T, call["targets"])
    assert_close(sampled_softmax_loss(**call), expected)


@each_kind
@pytest.mark.parametrize("extra", ["log_q", "positives"])
def test_gradcheck(negatives, extra):
    sampler = Sampler("cpu")
    call = in_float64(loss_call(sampler, ROWS, 6, 3, negatives))
    call["table"][0] *= 1e-2  # It is shorter than eps.
    call |= {
        "normalize": True,
        "eps": 0.1,
        "temperature": 0.5,
        "weights": sampler.uniform(ROWS).double(),
    }
    call[extra] = sampler.normal(*((6,) if extra == "log_q" else (ROWS, 3))).double()
    names = [name for name in ("query", "table", "positives") if name in call]
    assert torch.autograd.gradcheck(
        lambda *leaves: sampled_softmax_loss(**call | dict(zip(names, leaves, strict=True))),
        [call[name].requires_grad_() for name in names],
        fast_mode=True,
    )


@each_kind
def test_rows_shorter_than_eps_are_divided_by_it(sampler, negatives):
    call = loss_call(sampler, ROWS, 20, 16, negatives) | {"normalize": True, "eps": 2.0}
    call["table"][::2] *= 0.1
    call["table"][3] = 0
    assert_loss_accurate(call)


@each_kind
def test_a_row_of_weight_zero_may_hold_anything(sampler, negatives):
    call = loss_call(sampler, ROWS, 50, 20, negatives) | {"normalize": True}
    call |= {"weights": torch.arange(ROWS, device=sampler.device) % 3 > 0}
    call |= {"positives": sampler.normal(ROWS, 20)}
    expected = loss_both_ways(call)
    call["query"][::3] = call["positives"][::3] = torch.nan
    call["targets"][::3] = -100
    if negatives == (ROWS, 37):
        call["sampled"][::3] = 2**40
    assert_close(loss_both_ways(call), expected, rtol=0, atol=0)
    assert not expected["query"][::3].any()


@each_kind
def test_weights_that_sum_to_zero_give_zero(sampler, negatives):
    call = loss_call(sampler, ROWS, 50, 8, negatives)
    for sign in (0, 1):
        weights = sign * (-1.0) ** torch.arange(ROWS, device=sampler.device)
        assert not any(each.any() for each in loss_both_ways(call | {"weights": weights}).values())


@pytest.mark.parametrize(
    ("rows", "items", "negatives"),
    [(0, 5, (0, 3)), (0, 5, (3,)), (0, 0, None), (4, 5, (4, 0)), (4, 5, (0,)), (4, 1, None)],
)
def test_nothing_to_compare_with(sampler, rows, items, negatives):
    found = loss_both_ways(loss_call(sampler, rows, items, 8, negatives))
    assert (found["query"].shape, found["table"].shape) == ((rows, 8), (items, 8))
    assert not any(each.any() for each in found.values())


@each_kind
def test_a_row_depends_on_no_other(sampler, negatives):
    call = loss_call(sampler, ROWS, 150, 50, negatives) | {"reduction": "none", "normalize": True}
    expected = loss_both_ways(call)
    call["query"][7:] = torch.nan
    first = {
        name: each[:7] for name, each in call.items() if getattr(each, "shape", [0])[0] == ROWS
    }
    for found in (loss_both_ways(call), loss_both_ways(call | first)):
        for name in ("loss", "query"):
            assert_same_bits(found[name][:7], expected[name][:7])


@pytest.mark.parametrize("negatives", [(ROWS, 37), (37,)])
def test_an_unused_row_of_the_table_is_not_read(sampler, negatives):
    call = loss_call(sampler, ROWS, 50, 12, negatives) | {"normalize": True, "eps": 0.0}
    expected = loss_both_ways(call)
    for name in ("targets", "sampled"):
        call[name] += 1
    call["table"] = torch.cat([torch.full_like(call["table"][:1], torch.nan), call["table"]])
    found = loss_both_ways(call)
    assert_close(found["loss"], expected["loss"])
    assert_close(found["table"], torch.nn.functional.pad(expected["table"], (0, 0, 1, 0)))


@each_kind
def test_huge_scores_and_tiny_losses(sampler, negatives):
    call = loss_call(sampler, ROWS, 50, 64, negatives) | {"reduction": "none", "normalize": True}
    assert_loss_accurate(call | {"temperature": 1e-3})
    call["query"] = call["table"][call["targets"]] * 4
    truth = _reference.sampled_softmax_loss(**in_float64(call))
    assert float(truth.max()) < 1e-6
    assert_close(sampled_softmax_loss(**call).double(), truth, rtol=1e-4, atol=1e-15)


@pytest.mark.parametrize("dtype", [BF16, FP32])
def test_a_popular_row_has_a_long_sum(sampler, dtype):
    rows = by_speed(sampler.device, 3000, 700, 100)
    call = loss_call(sampler, rows, 40, 24, (rows, 100), dtype) | {"normalize": True}
    call["sampled"] = call["sampled"] ** 6 // 40**5
    assert_loss_accurate(call)


@each_kind
def test_the_bits_do_not_depend_on_the_threads(simd, negatives):
    rows = 700 if negatives == (37,) else ROWS
    call = loss_call(Sampler(simd), rows, 300, 50, negatives) | {"normalize": True}
    threads, found = torch.get_num_threads(), []
    try:
        for count in (1, 5):
            torch.set_num_threads(count)
            found.append(loss_both_ways(call))
    finally:
        torch.set_num_threads(threads)
    assert_close(*found, rtol=0, atol=0)


@pytest.mark.parametrize("value", [-1, 50, 2**32 + 3])
@pytest.mark.parametrize(
    ("name", "negatives"),
    [("targets", (ROWS, 37)), ("targets", None), ("sampled", (ROWS, 37)), ("sampled", (37,))],
)
def test_a_row_out_of_range_is_a_bad_value(sampler, name, negatives, value):
    call = loss_call(sampler, ROWS, 50, 8, negatives)
    call[name].view(-1)[5] = value
    with reported(f"{name}: expected rows of the table, which has 50, got {value} at element 5"):
        loss_both_ways(call)


def test_a_bad_value_spoils_only_its_row(gpu, reports):
    call = loss_call(Sampler(gpu), ROWS, 50, 8, (ROWS, 37)) | {"reduction": "none"}
    expected = loss_both_ways(call)
    call["targets"][0], call["sampled"][1, 36] = 10**9, -(10**9)
    found = loss_both_ways(call)
    for name in ("loss", "query"):
        assert found[name][:2].isnan().all()
        assert_same_bits(found[name][2:], expected[name][2:])


def test_what_does_not_go_together():
    call = loss_call(Sampler("cpu"), 3, 5, 8, (2,))
    ids, log_q = torch.arange(5), torch.zeros(5)
    with pytest.raises(ValueError, match="positives: expected a tensor, since there are table_ids"):
        sampled_softmax_loss(**call, table_ids=ids)
    with pytest.raises(ValueError, match="log_q: expected none, since there are table_ids"):
        sampled_softmax_loss(**call, table_ids=ids, positives=call["query"], log_q=log_q)
    with pytest.raises(ValueError, match="log_q: expected a constant"):
        sampled_softmax_loss(**call, log_q=log_q.requires_grad_())


def test_autocast_converts_no_table(best_sampler):
    call = loss_call(best_sampler, ROWS, 50, 16, (ROWS, 9))
    narrow = call | {"query": call["query"].to(BF16), "table": call["table"].to(BF16)}
    expected = sampled_softmax_loss(**call), sampled_softmax_loss(**narrow)
    with torch.autocast(best_sampler.device.type, BF16):
        found = (
            sampled_softmax_loss(**call),
            sampled_softmax_loss(**narrow | {"query": call["query"]}),
        )
    assert_same_bits(found, expected)


def test_tf32_is_used_only_if_it_is_allowed(gpu):
    call = loss_call(Sampler(gpu), 300, 500, 64, None) | {"reduction": "none"}
    truth = _reference.sampled_softmax_loss(**in_float64(call))
    with tf32():
        rounded = sampled_softmax_loss(**call)
    assert (sampled_softmax_loss(**call) - truth).abs().max() < 1e-5 < (rounded - truth).abs().max()


@pytest.mark.parametrize("negatives", [(4096, 256), (8192,), None])
def test_memory_is_a_few_words_for_each_sample(gpu, negatives):
    call = loss_call(Sampler(gpu), 4096, 100_000, 128, negatives, BF16, FP32)
    torch.cuda.reset_peak_memory_stats()
    before = torch.cuda.memory_allocated()
    loss_both_ways(call)
    samples = 100_000 if negatives is None else math.prod(negatives)
    beyond = torch.cuda.max_memory_allocated() - before - call["table"].nbytes
    assert beyond < 40 * samples + 20 * 2**20


@pytest.mark.large
def test_training_compiles_once_for_all_sizes(best_sampler):
    torch.compiler.reset()
    compiled = torch.compile(sampled_softmax_loss, fullgraph=True, dynamic=True)
    for number, rows in enumerate((20, 31)):
        call = loss_call(best_sampler, rows, rows + 9, 16, (rows, rows - 7)) | {"normalize": True}
        with torch.compiler.set_stance("fail_on_recompile" if number else "default"):
            assert_close(loss_both_ways(call, compiled), loss_both_ways(call), rtol=0, atol=0)


def test_an_exported_loss_trains(best_sampler):
    class Loss(torch.nn.Module):
        def forward(self, query, table, targets, sampled):
            return sampled_softmax_loss(query, table, targets, sampled, temperature=0.5)

    call = loss_call(best_sampler, 9, 20, 8, (9, 4))
    exported = torch.export.export(Loss(), (), call).module()
    assert_close(loss_both_ways(call, exported), loss_both_ways(call, Loss()), rtol=0, atol=0)


def test_a_cuda_graph_replays_with_other_negatives(gpu):
    sampler = Sampler(gpu)
    call = loss_call(sampler, 500, 900, 32, (500, 64))
    graph = torch.cuda.CUDAGraph()
    loss_both_ways(call)
    with torch.cuda.graph(graph):
        found = loss_both_ways(call)
    call["sampled"].copy_(integers(sampler, 30, 500, 64))
    graph.replay()
    assert_close(found, loss_both_ways(call), rtol=0, atol=0)


@pytest.mark.large
def test_past_32_bit_offsets(gpu):
    sampler, items = Sampler(gpu), 2**23 + 50
    call = loss_call(sampler, ROWS, 50, 256, (ROWS, 37), BF16)
    expected = loss_both_ways(call)
    table = call["table"].new_zeros(items, 256)
    table[-50:] = call["table"]
    found = loss_both_ways(
        call | {"table": table} | {name: call[name] + 2**23 for name in ("targets", "sampled")}
    )
    assert not found["table"][:-50].any()
    assert_close(found | {"table": found["table"][-50:]}, expected, rtol=0, atol=0)
