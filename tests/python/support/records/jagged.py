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


def job(sampler):
    lengths, values = (sampler.uniform(5000) * 9).int(), sampler.normal(45000, 24)

    def run():
        offsets = jagged.lengths_to_offsets(lengths)
        padded = jagged.to_padded(values, offsets, 7, fill=-1)
        return offsets, padded, jagged.from_padded(padded, offsets, len(values))

    return run


BAD = {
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
    random, stress = {"jagged": random_calls}, {"jagged": job}
    return Record(
        function, [f"jagged_{name}"], partial(good, function), formula, bad, random, stress
    )


RECORDS = [*map(record, BAD)]
