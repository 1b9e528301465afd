from functools import partial

import torch

from helpers import assert_same_bits, by_speed
from hyperfuse import _reference, jagged
from hyperfuse._cli.samples import Sampler
from records import DTYPES, D, Kernels, Record, in_turn, sized, with_defaults

TYPES = [
    *DTYPES,
    torch.float64,
    torch.int64,
    torch.int32,
    torch.int16,
    torch.uint8,
    torch.bool,
    torch.complex64,
]


def good(function, sampler):
    offsets = torch.tensor([1, 3, 3, 8], device=sampler.device)
    given = {"lengths": offsets.diff(), "offsets": offsets, "max_len": 4, "total": 9, "fill": 2}
    given |= {"values": sampler.normal(9, D), "padded": sampler.normal(3, 4, D)}
    given |= {"part_offsets": [offsets - 1, 1], "totals": [7, 3]}
    given |= {"parts": [sampler.normal(7, D), sampler.normal(3, D)]}
    given |= {"values": sampler.normal(10, D)} if function is jagged.split else {}
    return with_defaults(function, given)


def random_calls(device, draw):
    for dtype, index_type in in_turn(TYPES, [torch.int32, torch.int64]):
        sampler, longest = Sampler(device, draw.getrandbits(31)), draw.either(3, 40)
        count = draw.randint(0, by_speed(device, 300, 100, 30))
        lengths = draw.layout()((sampler.uniform(count) * longest).to(index_type))
        offsets = jagged.lengths_to_offsets(lengths)
        assert_same_bits(offsets, _reference.lengths_to_offsets(lengths))
        offsets = draw.layout()(offsets + draw.randint(0, 2))
        total, max_len = int(offsets[-1]) + draw.randint(0, 2), draw.randint(0, longest + 2)
        tail = draw.either((), (1,), (draw.randint(1, 70),), (3, 8), (128,))
        values = draw.layout()((sampler.uniform(total, *tail) * 100).to(dtype))
        fill = draw.either(0, 1)
        padded = jagged.to_padded(values, offsets, max_len, fill=fill)
        assert_same_bits(padded, _reference.to_padded(values, offsets, max_len, fill=fill))
        packed = jagged.from_padded(draw.layout()(padded), offsets, total)
        assert_same_bits(packed, _reference.from_padded(padded, offsets, total))
    return Kernels(*[["prefix_sum", "copy_rows"]] * 2)


def random_parts(device, draw):
    for dtype, index_type in in_turn(TYPES, [torch.int32, torch.int64]):
        sampler = Sampler(device, draw.getrandbits(31))
        count = draw.randint(0, by_speed(device, 300, 100, 30))
        tail = draw.either((), (1,), (draw.randint(1, 70),), (3, 8), (128,))
        part_offsets, totals = [], []
        for number in range(draw.randint(1, 8)):
            if number and draw.either(False, False, True):
                part_offsets.append(draw.randint(0, 3))
                totals.append(count * part_offsets[-1])
                continue
            lengths = (sampler.uniform(count) * draw.either(1, 3, 20)).to(index_type)
            part_offsets.append(
                draw.layout()(jagged.lengths_to_offsets(lengths) + draw.either(0, 2))
            )
            totals.append(int(part_offsets[-1][-1]) + draw.either(0, 2))
        parts = [draw.layout()((sampler.uniform(each, *tail) * 100).to(dtype)) for each in totals]
        values, offsets = jagged.concat(parts, part_offsets)
        assert_same_bits((values, offsets), _reference.concat(parts, part_offsets))
        assert_same_bits(jagged.split(draw.layout()(values), part_offsets, totals), tuple(parts))
    return Kernels(*[["copy_rows"]] * 2)


def job(sampler):
    lengths, values = (sampler.uniform(5000) * 9).int(), sampler.normal(45000, 24)

    def run():
        offsets = jagged.lengths_to_offsets(lengths)
        padded = jagged.to_padded(values, offsets, 7, fill=-1)
        joined = jagged.concat([padded[:, 0], values], [1, offsets])[0]
        parts = jagged.split(joined, [offsets, 1], [len(values), len(lengths)])
        return offsets, padded, *parts, jagged.from_padded(padded, offsets, len(values))

    return run


BAD = {
    "concat": [
        ("parts", [], "1 to 8 entries", "0"),
        ("part_offsets", [1], "as many entries as the 2 of parts", "1"),
    ],
    "split": [
        ("values", sized(), "[total, ...]", "[]"),
        ("totals", [8, 3], "a sum of 10", "11"),
        ("totals", [1] * 9, "1 to 8 entries", "9"),
    ],
    "lengths_to_offsets": [
        ("lengths", sized(2, 2), "[B]", "[2, 2]"),
        ("lengths", torch.Tensor.float, "int32 or int64", "float32"),
    ],
    "to_padded": [
        ("values", sized(), "[total, ...]", "[]"),
        ("offsets", sized(0), "[B + 1]", "[0]"),
        ("offsets", torch.Tensor.float, "int32 or int64", "float32"),
        ("max_len", -1, "0 to", "-1"),
        ("fill", 1e39, "float32", "1e+39"),
    ],
    "from_padded": [
        ("padded", sized(4), "[B, max_len, ...]", "[4]"),
        ("offsets", sized(3), "[B + 1] = [4]", "[3]"),
        ("total", -1, "0 to", "-1"),
    ],
}


def record(name):
    function, formula = getattr(jagged, name), getattr(_reference, name)
    bad = {lambda sampler: (function, good(function, sampler)): BAD[name]}
    random, stress = {"jagged": random_calls, "parts": random_parts}, {"jagged": job}
    return Record(
        function, [f"jagged_{name}"], partial(good, function), formula, bad, random, stress
    )


RECORDS = [*map(record, BAD)]
