"""What the general tests of the records do not cover."""

import weakref
from functools import partial

import pytest
import torch

from helpers import BF16, assert_same_bits, reported
from hyperfuse import _reference, jagged
from hyperfuse._cli.samples import Sampler


def test_the_manual_s_values(device):
    offsets = jagged.lengths_to_offsets(torch.tensor([2, 0, 3], device=device))
    assert offsets.tolist() == [0, 2, 2, 5]
    padded = jagged.to_padded(torch.arange(1, 6, device=device), offsets, 2, fill=-1)
    assert padded.tolist() == [[1, 2], [-1, -1], [3, 4]]
    assert jagged.from_padded(padded, offsets, 6).tolist() == [1, 2, 3, 4, 0, 0]


@pytest.mark.parametrize("count", [0, 1, 127, 128, 1023, 1024, 2047, 2048, 100_001, 600_000])
def test_any_number_of_lengths(device, count):
    lengths = (Sampler(device).uniform(count) * 2**30).long()
    assert_same_bits(jagged.lengths_to_offsets(lengths), _reference.lengths_to_offsets(lengths))


@pytest.mark.parametrize(
    ("dtype", "fill"),
    [
        (torch.int64, 2**62 + 1),
        (torch.int16, -300),
        (torch.uint8, 255),
        (torch.bool, True),
        (BF16, float("-inf")),
        (torch.float64, 0.1),
        (torch.complex128, 0.1),
        (torch.float8_e5m2, 3),
    ],
    ids=str,
)
@pytest.mark.parametrize("width", [1, 3, 16, 5000])
def test_the_fill_is_exact(device, dtype, fill, width):
    values = torch.ones(3, width, device=device).to(dtype)
    padded = jagged.to_padded(values, torch.tensor([0, 1, 3], device=device), 2, fill=fill)
    assert padded.dtype == dtype
    assert padded.tolist() == [[[1] * width, [fill] * width], [[1] * width] * 2]


@pytest.mark.parametrize(
    ("dtype", "fill"),
    [(torch.int32, 0.5), (torch.uint8, -1), (torch.bool, 2), (torch.int64, float("nan"))],
    ids=str,
)
def test_a_fill_that_would_change_is_refused(dtype, fill):
    with pytest.raises(ValueError, match=f"^fill: expected a value that {dtype} holds, got {fill}"):
        jagged.to_padded(torch.ones(1, dtype=dtype), torch.tensor([0, 1]), 2, fill=fill)


@pytest.mark.parametrize("dtype", [torch.float64, torch.complex128], ids=str)
def test_first_and_second_derivatives(device, dtype):
    offsets = torch.tensor([1, 2, 2, 6], device=device)
    values = Sampler(device).normal(7, 2, dtype=dtype).requires_grad_()
    pad = partial(jagged.to_padded, offsets=offsets, max_len=3, fill=5)
    for function, rows in (
        (pad, values),
        (partial(jagged.from_padded, offsets=offsets, total=7), pad(values)),
    ):
        assert torch.autograd.gradcheck(function, rows)
        assert torch.autograd.gradgradcheck(function, rows)


def test_the_backward_keeps_no_rows():
    padded = torch.ones(2, 3, requires_grad=True) * 2
    alive, values = weakref.ref(padded), jagged.from_padded(padded, torch.tensor([0, 1, 3]), 3)
    del padded
    assert values.requires_grad
    assert alive() is None


@pytest.mark.parametrize("offsets", [[0, 9, 4], [-1, 2, 4], [0, 3, 2], [0, 2, 2**40]], ids=str)
@pytest.mark.parametrize("max_len", [0, 3])
def test_bad_offsets_are_reported(device, offsets, max_len):
    offsets = torch.tensor(offsets, device=device)
    message = "^offsets: expected values that never fall, from 0 to the 4 rows of values"
    with reported(message):
        jagged.to_padded(torch.ones(4, 2, device=device), offsets, max_len)
    with reported(message):
        jagged.from_padded(torch.ones(2, max_len, 2, device=device), offsets, 4)


def test_bad_lengths_are_reported(device):
    with reported("^lengths: expected 0 to 2.30, got -1 at index 1"):
        jagged.lengths_to_offsets(torch.tensor([2, -1, 3], device=device))
    with reported("^lengths: expected a sum that int32 holds, .* 2147483648 at index 1"):
        jagged.lengths_to_offsets(torch.full((2,), 2**30, dtype=torch.int32, device=device))


def test_on_a_gpu_a_bad_length_harms_no_other(gpu, reports):
    offsets = jagged.lengths_to_offsets(torch.tensor([2, -1, 3], device=gpu))
    assert offsets.tolist() == [0, 2, 2, 5]


@pytest.mark.large
def test_past_2_to_the_31_bytes(gpu):
    values = torch.arange(2**28 + 6, device=gpu).view(-1, 2)
    offsets = torch.tensor([0, 2**27, len(values)], device=gpu)
    padded = jagged.to_padded(values, offsets, 2**27 + 1)
    assert padded[1, :4, 0].tolist() == [2**28, 2**28 + 2, 2**28 + 4, 0]
    assert torch.equal(jagged.from_padded(padded, offsets, len(values)), values)


def round_trip(values, lengths, max_len):
    offsets = jagged.lengths_to_offsets(lengths)
    padded = jagged.to_padded(values, offsets, max_len, fill=1)
    return jagged.from_padded(padded.cumsum(1), offsets, len(values))


@pytest.mark.large
def test_training_compiles_once_for_all_sizes(best_device):
    torch.compiler.reset()
    compiled = torch.compile(round_trip, fullgraph=True, dynamic=True, backend="aot_eager")
    for counts, stance in (([4, 0, 7], "default"), ([9, 2, 2, 5, 3], "fail_on_recompile")):
        values = Sampler(best_device).normal(sum(counts), 6).requires_grad_()
        inputs = values, torch.tensor(counts, device=best_device), max(counts) - 2
        with torch.compiler.set_stance(stance):
            results = compiled(*inputs), round_trip(*inputs)
        assert_same_bits(*((x, *torch.autograd.grad(x.sin().sum(), values)) for x in results))


def test_a_cuda_graph_replays_with_other_lengths(gpu):
    values, lengths = Sampler(gpu).normal(9, 4), torch.tensor([4, 5], device=gpu)
    round_trip(values, lengths, 6)
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        result = round_trip(values, lengths, 6)
    lengths.copy_(torch.tensor([7, 1]))
    graph.replay()
    assert_same_bits(result, round_trip(values, lengths, 6))
