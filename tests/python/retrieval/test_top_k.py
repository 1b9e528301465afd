import pytest
import torch
from torch.testing import assert_close

from helpers import BF16, FP32, assert_same_bits, by_speed, each_dtype, reported, tf32
from hyperfuse._cli.samples import Sampler
from hyperfuse.retrieval import rank, top_k
from retrieval_helpers import assert_searches_exact, integers, whole_numbers


def with_scores(scores, dtype):
    """Returns a query, and a table whose rows have these scores for it. They are below 2^18."""
    digits = torch.stack([scores // 64**place % 64 for place in range(3)], 1)
    query = 64.0 ** torch.arange(3, device=scores.device)[None]
    return (torch.nn.functional.pad(each, (0, 5)).to(dtype) for each in (query, digits))


ORDERS = {
    "rising": lambda rows: rows,
    "falling": lambda rows: rows.flip(0),
    "equal": lambda rows: rows * 0,
    "steps": lambda rows: rows // 1000,
    # The first rounds see only low scores, so the lists overflow.
    "hidden": lambda rows: rows * (rows // 128 % 8 > 0),
    "hidden and equal": lambda rows: (rows // 128 % 8 > 0).long(),
}


@pytest.mark.parametrize("dtype", [BF16, FP32])
@pytest.mark.parametrize("order", ORDERS)
@pytest.mark.parametrize("queries", [2, 70])
def test_any_order_of_the_table(device, order, dtype, queries):
    rows = torch.arange(by_speed(device, 200_000, 20_000, 700), device=device)
    query, table = with_scores(ORDERS[order](rows), dtype)
    query = torch.cat([query, -query]).repeat(queries // 2, 1)
    seen = torch.cat([rows[-9:], rows[:9], rows[128:131]]).expand(queries, -1)
    targets = integers(Sampler(device), len(rows), queries)
    for k in (1, 300):
        assert_searches_exact(query, table, k, targets, exclude=seen)


@each_dtype
@pytest.mark.parametrize("width", [50, 256])
def test_real_scores_and_their_ranks_agree(sampler, dtype, width):
    items = by_speed(sampler.device, 30_000, 5000, 300)
    query, table = sampler.normal(40, width, dtype=dtype), sampler.normal(items, width, dtype=dtype)
    table[1::2] = table[::2]  # Each score has to tie with its twin's, bit for bit.
    seen = top_k(query, table, 30)[1][:, ::3]
    scores, rows = top_k(query, table, 60, exclude=seen)
    truth = (query.double() @ table.double().T).scatter(1, seen, -torch.inf)
    for expected in (truth.topk(60)[0], truth.gather(1, rows)):
        assert_close(scores.double(), expected, rtol=2e-6, atol=0)
    for place in (0, 1, 2, 33, 59):
        assert rank(query, table, rows[:, place], exclude=seen).tolist() == [place + 1] * 40
    alone = top_k(query[7:8], table, 60, exclude=seen[7:8])
    assert_same_bits(alone, (scores[7:8], rows[7:8]))


@each_dtype
def test_nan_never_wins_and_infinities_have_their_place(device, dtype):
    values = [torch.nan, -torch.inf, 0.0, torch.inf, -0.0, torch.nan, -1]
    table = torch.zeros(7, 8, dtype=dtype, device=device)
    table[:, 0] = torch.tensor(values)
    query = torch.ones_like(table)
    query[1] = torch.nan
    scores, rows = top_k(query, table, 6)
    assert scores[0].tolist() == [torch.inf, 0, 0, -1, -torch.inf, -torch.inf]
    assert rows[:2].tolist() == [[3, 2, 4, 6, 1, -1], [-1] * 6]
    assert rank(query, table, torch.arange(7, device=device)).tolist() == [8, 8, 2, 1, 3, 8, 4]


def test_nearly_everything_is_excluded(sampler):
    items = by_speed(sampler.device, 50_000, 9000, 300)
    query, table = whole_numbers(sampler, 90, 8), whole_numbers(sampler, items, 8)
    seen = torch.arange(items - 1, 2, -1, device=sampler.device)
    offsets = torch.tensor([0] + [len(seen)] * 90, device=sampler.device)
    assert_searches_exact(query, table, 5, offsets[1:] % 3, exclude=seen, exclude_offsets=offsets)


def test_more_queries_than_one_batch(gpu):
    sampler = Sampler(gpu)
    query, table = (
        whole_numbers(sampler, 3000, 8, dtype=BF16),
        whole_numbers(sampler, 20_000, 8, dtype=BF16),
    )
    seen = top_k(query, table, 3)[1]
    assert_searches_exact(query, table, 500, seen[:, 0] // 2, exclude=seen)


def test_empty_tensors(sampler):
    query, table = sampler.normal(3, 8, dtype=BF16), sampler.normal(5, 8, dtype=BF16)
    none = integers(sampler, 1, 3, 0)
    assert_searches_exact(query[:0], table, 2, none[:0].sum(1), exclude=none[:0])
    assert_searches_exact(query, table[:0], 2, exclude=none)


@pytest.mark.parametrize(
    ("wrong", "message"),
    [
        (
            {"exclude": [[0], [5]]},
            "exclude: expected -1 or rows of the table, which has 5, got 5 at element 1",
        ),
        ({"exclude": [[-2], [1]]}, "exclude: .* got -2 at element 0"),
        ({"exclude": [0, 1], "exclude_offsets": [0, 1, 3]}, "exclude_offsets: .* got 3 at index 2"),
        (
            {"targets": [0, 5]},
            "targets: expected rows of the table, which has 5, got 5 at element 1",
        ),
    ],
)
def test_bad_values(sampler, wrong, message):
    given = {name: torch.tensor(each, device=sampler.device) for name, each in wrong.items()}
    query, table = sampler.normal(2, 8), sampler.normal(5, 8)
    with reported(message):
        rank(query, table, **{"targets": integers(sampler, 5, 2)} | given)
    if "targets" not in given:
        with reported(message):
            top_k(query, table, 2, **given)


def test_a_bad_value_spoils_only_its_query(gpu, reports):
    sampler = Sampler(gpu)
    query, table, seen = sampler.normal(3, 8), sampler.normal(9, 8), integers(sampler, 9, 3, 2)
    expected = top_k(query[1:], table, 2, exclude=seen[1:])
    seen[0, 1] = 2**40
    scores, rows = top_k(query, table, 2, exclude=seen)
    assert scores[0].isnan().all()
    assert rows[0].tolist() == [-1, -1]
    assert_same_bits((scores[1:], rows[1:]), expected)


def test_a_trained_table_is_searched_but_the_scores_have_no_gradient(best_sampler):
    query, table = best_sampler.normal(3, 8), best_sampler.normal(9, 8).requires_grad_()
    scores, rows = top_k(query, table, 2)
    assert rank(query, table, rows[:, 1]).tolist() == [2, 2, 2]
    with pytest.raises(NotImplementedError, match=r"retrieval\.top_k has no backward"):
        scores.sum().backward()


def test_tf32_is_used_only_if_it_is_allowed(gpu):
    query, table = Sampler(gpu).normal(2, 500, 64)
    truth = (query.double() @ table.double().T).topk(9)[0]
    with tf32():
        rounded, rows = top_k(query, table, 9)
        assert rank(query, table, rows[:, 8]).eq(9).all()
    assert (
        (top_k(query, table, 9)[0] - truth).abs().max()
        < 3e-5
        < (rounded - truth).abs().max()
        < 0.02
    )


def test_no_matrix_of_scores_and_no_copy_of_the_table(gpu):
    sampler = Sampler(gpu)
    query, table = sampler.normal(512, 64, dtype=BF16), sampler.normal(2_000_000, 64)
    torch.cuda.reset_peak_memory_stats()
    before = torch.cuda.memory_allocated()
    rank(query, table, top_k(query, table, 100)[1][:, 0])
    assert torch.cuda.max_memory_allocated() - before < 32 * 2**20


def test_a_cuda_graph_replays_with_other_queries(gpu):
    sampler = Sampler(gpu)
    query, table = sampler.normal(9, 64, dtype=BF16), sampler.normal(90_000, 64, dtype=BF16)
    seen, graph = integers(sampler, 90_000, 9, 5), torch.cuda.CUDAGraph()
    top_k(query, table, 9)
    with torch.cuda.graph(graph):
        found = top_k(query, table, 9, exclude=seen)
    graph.replay()
    query.neg_()
    graph.replay()
    assert_same_bits(found, top_k(query, table, 9, exclude=seen))


@pytest.mark.large
def test_it_compiles_once_for_all_sizes(best_sampler):
    def search(query, table, seen):
        scores, rows = top_k(query, table, 4, exclude=seen)
        return scores, rank(query, table, rows[:, 2])

    torch.compiler.reset()
    compiled = torch.compile(search, fullgraph=True, dynamic=True)
    for number, rows in enumerate((5, 11)):
        inputs = (
            best_sampler.normal(rows, 8),
            best_sampler.normal(9 * rows, 8),
            integers(best_sampler, 9, rows, 3),
        )
        with torch.compiler.set_stance("fail_on_recompile" if number else "default"):
            assert_same_bits(compiled(*inputs), search(*inputs))


@pytest.mark.large
def test_past_32_bit_offsets(gpu):
    table = torch.zeros(2**23 + 300, 256, dtype=BF16, device=gpu)
    table[-3:, 255] = torch.tensor([1, 3, 2])
    query = torch.ones_like(table[:2])
    assert top_k(query, table, 4)[1][0].tolist() == [
        len(table) - 2,
        len(table) - 1,
        len(table) - 3,
        0,
    ]
    assert rank(query, table, torch.tensor([len(table) - 1, 7], device=gpu)).tolist() == [2, 11]
