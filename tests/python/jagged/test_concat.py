"""`concat` and `split`. The records have their random calls."""

import pytest
import torch
from torch.autograd import gradcheck, gradgradcheck

from helpers import assert_same_bits, reported
from hyperfuse import jagged


def test_sequences_take_their_parts_in_turn(device):
    contexts, items, targets = (
        torch.tensor(each, device=device) for each in ([10, 11, 12], [0, 1, 2, 3], [20, 21])
    )
    part_offsets = [1, items.new_tensor([0, 3, 3, 4]), items.new_tensor([0, 0, 2, 2]).int()]
    values, offsets = jagged.concat([contexts, items, targets], part_offsets)
    assert values.tolist() == [10, 0, 1, 2, 11, 20, 21, 12, 3]
    assert_same_bits(offsets, items.new_tensor([0, 4, 7, 9]))
    assert_same_bits(jagged.split(values, part_offsets, [3, 4, 2]), (contexts, items, targets))


def test_parts_without_offsets_are_interleaved(device):
    rows = torch.arange(6, device=device)
    values, offsets = jagged.concat([rows[:0], rows[:2], rows[2:]], [0, 1, 2])
    assert (values.tolist(), offsets.tolist()) == ([0, 2, 3, 1, 4, 5], [0, 3, 6])


def test_padding_stays_outside_the_sequences(device):
    rows = torch.arange(7, device=device)
    values, offsets = jagged.concat([rows[:4], rows[4:]], [rows[1:4:2], rows[0:3:2]])
    assert (values.tolist(), offsets.tolist()) == ([0, 1, 2, 4, 5, 3, 6], [1, 5])


@pytest.mark.parametrize("width", [1, 3, 5, 9, 36, 512])
def test_copies_so_large_that_a_block_takes_several_steps(best_sampler, width):
    """Two parts with equal lengths have a formula without a loop."""
    sequences = (2**26 if best_sampler.device.type == "cuda" else 2**18) // (width * 14)
    parts = [best_sampler.normal(sequences, length, width) for length in (11, 3)]
    offsets = torch.arange(sequences + 1, device=best_sampler.device) * 11
    flat = [each.flatten(0, 1) for each in parts]
    values, _ = jagged.concat(flat, [offsets, 3])
    assert torch.equal(values, torch.cat(parts, 1).flatten(0, 1))
    assert all(map(torch.equal, jagged.split(values, [offsets, 3], [*map(len, flat)]), flat))


def test_gradients_of_every_order():
    offsets = [torch.tensor([0, 2, 3]), 2, torch.tensor([0, 0, 1])]
    parts = [torch.randn(rows, 2, dtype=torch.float64, requires_grad=True) for rows in (3, 4, 1)]

    def shuffled(*parts):
        return jagged.split(jagged.concat(parts, offsets)[0].square(), offsets[::-1], [1, 4, 3])[1:]

    assert gradcheck(shuffled, parts)
    assert gradgradcheck(shuffled, parts)


@pytest.mark.parametrize("bad", [[0, 3, 2], [0, 1, 2**40], [-1, 1, 3]])
def test_bad_offsets_are_reported(device, bad):
    rows, offsets = torch.ones(5, 4, device=device), [1, torch.tensor(bad, device=device)]
    with reported(r"part_offsets\[1\]: expected values that never fall, from 0 to the 3 rows"):
        jagged.concat([rows[:2], rows[2:]], offsets)
    with reported(r"part_offsets\[1\]: expected values that never fall"):
        jagged.split(rows, offsets, [2, 3])


ROWS, OFFSETS = torch.ones(4, 2), torch.tensor([0, 1, 4])


@pytest.mark.parametrize(
    ("second", "entry", "message"),
    [
        (ROWS.half(), 2, r"parts\[1\]: expected torch.float32, got torch.float16"),
        (ROWS[:, :1], 2, r"parts\[1\]: expected shape .*\[4, 2\], got \[4, 1\]"),
        (ROWS, 3, r"parts\[1\]: expected 3 rows for each of 2 sequences, got 4 in all"),
        (ROWS, -2, r"part_offsets\[1\]: expected 0 to .*got -2"),
        (ROWS, 2.0, r"part_offsets\[1\]: expected a tensor or an integer, got 2.0"),
        (ROWS, OFFSETS[1:], r"part_offsets\[1\]: expected shape \[B \+ 1\] = \[3\], got \[2\]"),
        (None, 2, r"parts\[1\]: expected a tensor, got None"),
    ],
)
def test_a_wrong_entry_is_named(second, entry, message):
    with pytest.raises(ValueError, match=message):
        jagged.concat([ROWS, second], [OFFSETS, entry])


def test_one_graph_serves_every_size(best_device):
    def shuffled(rows, offsets, others):
        values = jagged.concat([rows, others], [offsets, 1])[0]
        return jagged.split(values * 2, [1, offsets], [others.shape[0], rows.shape[0]])[1]

    compiled = torch.compile(shuffled, fullgraph=True, dynamic=True, backend="aot_eager")
    for lengths in ([2, 5, 0], [3, 1, 4, 3]):
        offsets = torch.tensor([0, *lengths], device=best_device).cumsum(0)
        rows, others = (
            torch.randn(each, 6, device=best_device, requires_grad=True)
            for each in (sum(lengths), len(lengths))
        )
        with torch.compiler.set_stance("default" if len(lengths) == 3 else "fail_on_recompile"):
            results = [each(rows, offsets, others) for each in (compiled, shuffled)]
        assert_same_bits(*results)
        assert_same_bits(
            *(torch.autograd.grad(each.square().sum(), [rows, others]) for each in results)
        )
