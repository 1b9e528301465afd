from functools import partial

import torch

from helpers import BF16, FP16, FP32, by_speed, tf32
from hyperfuse import _reference, retrieval
from hyperfuse._cli.samples import Sampler
from records import D, Kernels, Record, in_turn, sized, with_defaults
from retrieval_helpers import (
    assert_loss_accurate,
    assert_searches_exact,
    integers,
    loss_both_ways,
    loss_call,
    whole_numbers,
)

TYPES = [(BF16, BF16), (FP16, FP16), (FP32, FP32), (BF16, FP32), (FP16, FP32)]


def good(function, sampler):
    given = loss_call(sampler, 3, 9, D, (3, 5)) | {"k": 4, "temperature": 0.5, "normalize": True}
    given |= {"weights": sampler.uniform(3), "log_q": sampler.normal(9)}
    given |= {"positives": sampler.normal(3, D), "exclude": integers(sampler, 9, 3, 2)}
    return with_defaults(function, given)


def random_losses(device, draw):
    for types, kind in in_turn(TYPES, ["own", "own", "shared", "whole"]):
        sampler = Sampler(device, draw.getrandbits(31))
        rows = draw.randint(16, by_speed(device, 1200, 600, 40))
        items = draw.randint(8, by_speed(device, 3000, 500, 60))
        width = draw.either(draw.randrange(8, 257, 8), draw.randint(4, 70), draw.randint(257, 1024))
        count = draw.randint(1, 150)
        shape = {"own": (rows, count), "shared": (count,), "whole": None}[kind]
        call = loss_call(sampler, rows, items, width, shape, *types)
        call["reduction"] = draw.either("mean", "sum", "none")
        call |= draw.either({}, {"temperature": 0.3}, {"temperature": 0.05, "normalize": True})
        call |= draw.either({}, {"weights": sampler.normal(rows).relu()})
        positives = {"positives": sampler.normal(rows, width, dtype=types[1])}
        log_q, ids = {"log_q": sampler.normal(items)}, {"table_ids": integers(sampler, 9, items)}
        call |= draw.either({}, log_q, positives, positives | log_q, positives | ids)
        index_type = draw.either(torch.int32, torch.int64)
        for name, value in call.items():
            if torch.is_tensor(value):
                call[name] = draw.layout()(
                    value if value.is_floating_point() else value.to(index_type)
                )
        with tf32(draw.either(False, True)):
            assert_loss_accurate(call)
    kernels = [name + way for name in ("loss", "loss_shared") for way in ("", "_backward")]
    return Kernels(kernels, kernels)


def random_searches(device, draw):
    for types, is_aligned in in_turn(TYPES, [True, True, False]):
        sampler = Sampler(device, draw.getrandbits(31))
        rows = draw.either(draw.randint(1, 9), draw.randint(1, by_speed(device, 600, 300, 20)))
        items = draw.either(
            draw.randint(1, 300), draw.randint(1, by_speed(device, 90000, 12000, 900))
        )
        width = draw.randrange(8, 257, 8) if is_aligned else draw.randint(1, draw.either(70, 1024))
        query = draw.layout()(whole_numbers(sampler, rows, width, dtype=types[0]))
        table = whole_numbers(sampler, items, width, dtype=types[1], spread=draw.either(0.3, 3))
        table = table if is_aligned else draw.layout()(table)
        best = _reference.top_k(query.double(), table.double(), 9)[1]
        seen = torch.cat(
            [best[:, 1::2], best[:, 1:2], integers(sampler, items + 1, rows, 20) - 1], 1
        )
        offsets = integers(sampler, seen.numel() + 1, rows + 1).sort()[0]
        exclusions = draw.either(
            {},
            {"exclude": draw.layout()(seen.int())},
            {"exclude": seen.flatten(), "exclude_offsets": draw.layout()(offsets)},
        )
        targets = draw.either(best[:, 4], best[:, 3], integers(sampler, items, rows)).clamp(min=0)
        k = draw.either(1, draw.randint(1, 300), draw.randint(1, 4096))
        with tf32(draw.either(False, True)):
            assert_searches_exact(query, table, k, targets, **exclusions)
    return Kernels(*[["top_k", "rank"]] * 3)


def loss_job(negatives, width, dtype, sampler):
    call = loss_call(sampler, 600, 300, width, negatives, dtype) | {"normalize": True}
    if negatives is not None:
        call["sampled"] = call["sampled"] ** 4 // 300**3  # The first rows are popular.
    return lambda: tuple(loss_both_ways(call).values())


def search_job(dtype, sampler):
    query, table = sampler.normal(70, 64, dtype=dtype), sampler.normal(9000, 64, dtype=dtype)
    table[torch.arange(9000, device=table.device) // 128 % 8 > 0] += 3  # Some lists overflow.
    seen = integers(sampler, 9000, 70, 9)
    return lambda: (
        *retrieval.top_k(query, table, 20, exclude=seen),
        retrieval.rank(query, table, seen[:, 0] // 2, exclude=seen),
    )


OF_BOTH = [
    ("query", sized(3, 1025), "D from 1 to 1024", "[3, 1025]"),
    ("query", torch.Tensor.int, "float32", "int32"),
    ("table", sized(9, 7), "[V, D] = [9, 8]", "[9, 7]"),
    ("table", sized(2**31, D), "V below 2^31", "[2147483648, 8]"),
    ("table", torch.Tensor.half, "float32", "float16"),
]
TARGETS = [
    ("targets", sized(4), "[T] = [3]", "[4]"),
    ("targets", torch.Tensor.float, "int32 or int64", "float32"),
]
EXCLUDE = [
    ("exclude", sized(2, 2), "[T, S] = [3, 2]", "[2, 2]"),
    ("exclude", sized(6), "with exclude_offsets", "[6]"),
]
BAD = {
    "sampled_softmax_loss": [
        *TARGETS,
        ("sampled", sized(2, 5), "[T, R] = [3, 5]", "[2, 5]"),
        ("sampled", sized(), "[T, R] or [R]", "[]"),
        ("weights", sized(4), "[T] = [3]", "[4]"),
        ("positives", sized(3, 9), "[T, D] = [3, 8]", "[3, 9]"),
        ("log_q", sized(8), "[V] = [9]", "[8]"),
        ("temperature", 0.0, "positive", "0"),
        ("eps", -1.0, "at least 0", "-1"),
        ("reduction", "max", "'mean', 'sum' or 'none'", "'max'"),
    ],
    "top_k": [*EXCLUDE, ("k", 0, "1 to 4096", "0"), ("k", 4097, "1 to 4096", "4097")],
    "rank": [*EXCLUDE, *TARGETS],
}
STRESS = {
    "loss": partial(loss_job, (600, 70), 50, FP32),
    "loss-shared": partial(loss_job, (70,), 264, BF16),
    "loss-whole": partial(loss_job, None, 50, FP32),
    "search": partial(search_job, BF16),
    "search-fp32": partial(search_job, FP32),
}


def record(name):
    function, is_loss = getattr(retrieval, name), name.endswith("loss")
    operators = [f"retrieval_{name}", *[f"retrieval_{name}_backward"] * is_loss]
    bad = {lambda sampler: (function, good(function, sampler)): OF_BOTH + BAD[name]}
    random = {"losses": random_losses} if is_loss else {"searches": random_searches}
    formula = getattr(_reference, name)
    return Record(function, operators, partial(good, function), formula, bad, random, STRESS)


RECORDS = [*map(record, BAD)]
