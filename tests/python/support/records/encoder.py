from functools import partial

import torch

from helpers import BF16, FP32, assert_within, by_speed, each_token, gradients, widened
from hyperfuse import _reference, hstu, jagged
from hyperfuse._cli.samples import Sampler
from records import DTYPES, D, Kernels, Record, in_turn, sized, with_defaults


def good(sampler, has_times=True):
    offsets = torch.tensor([0, 5, 5, 9], device=sampler.device)
    given = {"x": sampler.normal(9, D), "seq_offsets": offsets, "num_targets": offsets.diff() // 2}
    given |= {"position_weights": sampler.normal(4, D), "alpha": 3.0}
    if not has_times:
        return with_defaults(hstu.encode_positions, given | {"start": offsets[:3] // 5})
    given |= {
        "time_weights": sampler.normal(6, D),
        "timestamps": offsets.new_ones(9).cumsum(0) * 200,
    }
    given |= {"query_times": offsets[1:] * 200, "contextual_seq_len": 1}
    given |= {"dropout": 0.25, "seed": torch.tensor([7], device=sampler.device)}
    return with_defaults(hstu.encode_positions, given)


def both_ways(function, tensors, grad, **settings):
    """`tensors` are x and one or both tables."""

    def encode(x, positions, times=None):
        return function(x, position_weights=positions, time_weights=times, **settings)

    return encode(*tensors), *gradients(encode, tensors, [grad])


def random_calls(device, draw):
    for dtype, has_times, is_wide in in_turn(DTYPES, [False, True], [False, True]):
        sampler = Sampler(device, draw.getrandbits(31))
        count = draw.randint(1, by_speed(device, 100, 30, 8))
        lengths = (sampler.uniform(count) * draw.either(4, 200)).to(
            draw.either(torch.int32, torch.int64)
        )
        offsets = jagged.lengths_to_offsets(lengths) + draw.either(0, 2)
        rows, width = int(offsets[-1]) + draw.either(1, 3), draw.either(draw.randint(4, 70), 8, 520)
        interleaves = draw.either(False, True)
        settings = {
            "seq_offsets": draw.layout()(offsets),
            "alpha": draw.either(1.0, 7.5),
            "num_targets": draw.either(None, (lengths * sampler.uniform(count) / 2).long()),
            "interleave_targets": interleaves,
            "dropout": draw.either(0.0, 0.3),
            "seed": torch.tensor([draw.getrandbits(62)], device=device),
        }
        tables = [draw.either(1, 17, 300) for _ in range(1 + has_times)]
        if has_times:
            times = (sampler.uniform(rows) * 1e6).to(draw.either(torch.int64, torch.int32, FP32))
            settings |= {
                "timestamps": draw.layout()(times),
                "query_times": draw.either(None, (sampler.uniform(count) * 2e6).long()),
                "contextual_seq_len": draw.either(0, 3),
                "time_unit": draw.either(60.0, 0.7),
                "time_bucket": draw.either("sqrt", "log"),
            }
        else:
            settings["start"] = draw.either(None, lengths.flip(0))
        x, grad = (draw.layout()(sampler.normal(rows, width, dtype=dtype)) for _ in range(2))
        tensors = [
            x,
            *(
                draw.layout()(sampler.normal(each, width, dtype=FP32 if is_wide else dtype))
                for each in tables
            ),
        ]
        ways = zip(
            both_ways(hstu.encode_positions, tensors, grad, **settings),
            both_ways(_reference.encode_positions, tensors, grad, **settings),
            both_ways(_reference.encode_positions, widened(tensors), grad.double(), **settings),
            strict=True,
        )
        for index, each in enumerate(ways):
            assert_within(3 if index else 2, f"result {index}", *each, each_token("", each[0]))
    return Kernels(*[["encode_positions", "encode_positions_backward"]] * 2)


def job(width, sampler):
    offsets = jagged.lengths_to_offsets((sampler.uniform(40) * 100).long())
    x, grad = sampler.normal(2, 4000, width, dtype=BF16)
    tensors = x, sampler.normal(50, width), sampler.normal(3, width)
    seed = torch.tensor([7], device=sampler.device)
    settings = {"seq_offsets": offsets, "timestamps": sampler.timestamps(4000), "seed": seed}
    return partial(both_ways, hstu.encode_positions, tensors, grad, dropout=0.2, **settings)


WITH_TIMES = [
    ("x", sized(9, 4097), "dim from 1 to 4096", "[9, 4097]"),
    ("position_weights", sized(0, D), "rows from 1", "[0, 8]"),
    ("time_weights", sized(6, 9), "[6, 8]", "[6, 9]"),
    ("time_weights", torch.Tensor.half, "float32", "float16"),
    ("timestamps", sized(8), "[total] = [9]", "[8]"),
    ("timestamps", None, "a tensor, since there are time_weights", "none"),
    ("num_targets", sized(4), "[B] = [3]", "[4]"),
    ("contextual_seq_len", -1, "at least 0", "-1"),
    ("time_unit", 0.0, "positive", "0"),
    ("time_bucket", "ln", "'sqrt' or 'log'", "'ln'"),
    ("dropout", 2.0, "0 to 1", "2"),
]
WITHOUT_TIMES = [
    ("contextual_seq_len", 1, "0, since there are no time_weights", "1"),
    ("start", sized(2), "[B] = [3]", "[2]"),
]
RECORDS = [
    Record(
        hstu.encode_positions,
        ["hstu_encode_positions", "hstu_encode_positions_backward"],
        good,
        _reference.encode_positions,
        {
            lambda sampler: (hstu.encode_positions, good(sampler)): WITH_TIMES,
            lambda sampler: (hstu.encode_positions, good(sampler, False)): WITHOUT_TIMES,
        },
        {"the_encoder": random_calls},
        {"encoder": partial(job, 64), "encoder-odd": partial(job, 50)},
    )
]
