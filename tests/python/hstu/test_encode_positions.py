"""The encoder's exact places, and its bad values. The records have its random calls."""

import math

import pytest
import torch

from helpers import assert_same_bits, reported
from hyperfuse import hstu


def places(device, lengths, buckets=None, positions=9, **options):
    """Returns each row's position and bucket, from tables that hold their own rows' numbers."""

    def numbered(count, column):
        return torch.arange(count, device=device)[:, None] * torch.eye(2, device=device)[column]

    options = {
        name: torch.tensor(each, device=device) if isinstance(each, list) else each
        for name, each in options.items()
    }
    offsets = torch.tensor([0, *lengths], device=device).cumsum(0)
    x, times = torch.zeros(sum(lengths), 2, device=device), buckets and numbered(buckets, 1)
    out = hstu.encode_positions(x, offsets, numbered(positions, 0), time_weights=times, **options)
    return out.long().T.tolist()


def test_positions_without_times(device):
    assert places(device, [4, 0, 2])[0] == [0, 1, 2, 3, 0, 1]
    assert places(device, [5, 2], num_targets=[3, 2], start=[7, 1])[0] == [7, 8, 8, 8, 8, 1, 1]
    assert places(device, [6], num_targets=[2], interleave_targets=True)[0] == [0, 1, 2, 2, 2, 2]
    assert places(device, [2], start=[2**63 - 1])[0] == [8, 8]


def test_positions_with_times_count_back(device):
    options = {"timestamps": [0] * 7, "num_targets": [2], "contextual_seq_len": 2}
    assert places(device, [7], 1, **options)[0] == [0, 1, 5, 4, 3, 2, 2]
    assert places(device, [7], 1, positions=4, **options)[0] == [0, 1, 3, 3, 3, 2, 2]
    assert places(device, [3], 1, timestamps=[0] * 3)[0] == [3, 2, 1]


def test_a_bucket_starts_exactly_at_its_square(device):
    now = 1_700_000_001  # float32 does not hold it.
    gaps = [60 * bucket**2 - before for bucket in range(1, 300) for before in (1, 0)]
    options = {"timestamps": [now - gap for gap in gaps], "query_times": [now]}
    assert places(device, [len(gaps)], 257, **options)[1] == [
        min(math.isqrt(gap // 60), 256) for gap in gaps
    ]


def test_times_of_any_size_and_order(device):
    times = [-(2**63), 2**63 - 1, 2**62 - 60 * 9, 2**62]
    assert places(device, [4], 9, timestamps=times)[1] == [8, 0, 3, 0]
    options = {"timestamps": [0.0, 7.25, 7.5, 10.0], "time_unit": 1.0, "time_bucket": "log"}
    assert places(device, [4], 9, **options)[1] == [2, 1, 0, 0]


BAD_VALUES = [
    ("seq_offsets", [0, 2, 7], "seq_offsets: expected values that never fall.*got 7 at index 2"),
    ("num_targets", [0, 4], "num_targets: expected 0 to the 3 .*got 4 at index 1"),
    ("num_targets", [0, -1], "num_targets: expected 0 to the 3 .*got -1 at index 1"),
    ("start", [0, -2], "start: expected at least 0, got -2 at index 1"),
    ("query_times", [0, math.inf], "query_times: expected finite values, got inf at index 1"),
    (
        "timestamps",
        [0, 0, 0, 0, math.nan],
        "timestamps: expected finite values, got nan at index 4",
    ),
]


def with_bad_value(device, name, value):
    ones = torch.ones(5, 8, device=device)
    call = {"seq_offsets": torch.tensor([0, 2, 5], device=device), "position_weights": ones}
    call |= {"time_weights": ones, "timestamps": ones[:, 0]} if "time" in name else {}
    return hstu.encode_positions(ones, **call | {name: torch.tensor(value, device=device)})


@pytest.mark.parametrize(("name", "value", "message"), BAD_VALUES)
def test_a_bad_value_is_reported(device, name, value, message):
    with reported(message):
        with_bad_value(device, name, value)


@pytest.mark.parametrize(("name", "value", "message"), BAD_VALUES)
def test_a_bad_value_spoils_only_its_sequence(gpu, reports, name, value, message):
    out = with_bad_value(gpu, name, value)
    assert out[:2].isfinite().all()
    assert out[2:].isnan().all()


def test_padding_is_zero_and_reaches_no_table(sampler):
    x, table = sampler.normal(6, 8).requires_grad_(), sampler.normal(3, 8).requires_grad_()
    is_used = torch.tensor([0, 1, 1, 1, 0, 0], device=x.device).bool()[:, None]
    out = hstu.encode_positions(
        x.where(is_used, math.nan), torch.tensor([1, 4], device=x.device), table
    )
    out.backward(torch.ones_like(out).where(is_used, math.nan))
    assert_same_bits(out[[0, 4, 5]].detach(), torch.zeros(3, 8, device=x.device))
    assert_same_bits(table.grad, torch.ones_like(table))


@pytest.mark.parametrize("trained", ["position_weights", "time_weights"])
def test_one_table_s_gradient_over_a_long_run(device, trained):
    rows = 5000
    tables = {
        name: torch.zeros(2, 12, device=device) for name in ("position_weights", "time_weights")
    }
    tables[trained].requires_grad_()
    offsets = torch.tensor([0, rows], device=device)
    x, times = torch.zeros(rows, 12, device=device), torch.arange(rows, device=device) * 60
    hstu.encode_positions(x, offsets, timestamps=times, **tables).sum().backward()
    expected = [0, rows] if trained == "position_weights" else [1, rows - 1]
    assert tables[trained].grad.T.tolist() == [expected] * 12


def test_no_rows(device):
    x, table = (torch.ones(rows, 8, device=device, requires_grad=True) for rows in (0, 3))
    hstu.encode_positions(
        x, torch.zeros(3, dtype=torch.int64, device=device), table
    ).sum().backward()
    assert_same_bits(table.grad, torch.zeros_like(table))
