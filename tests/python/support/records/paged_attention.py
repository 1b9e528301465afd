from functools import partial

import torch

from attention_helpers import sample_call, with_relative_bias
from helpers import (
    BF16,
    FP16,
    FP32,
    by_speed,
)
from hyperfuse import _reference, hstu
from hyperfuse._cli.samples import Sampler
from paged_helpers import PagedCall
from records import DTYPES, D, Kernels, Record, in_turn, sized, with_defaults
from records.attention import draw_arguments


def whole_call(sampler):
    return sample_call(
        sampler, [20, 4], 2, (D, D), FP32, queries=[5, 4], targets=[2, 1], scale=0.25, positions=3,
        contexts=[1, 2], ranges=8,
    )  # fmt: skip


def good(sampler, fp8=False):
    arguments = with_relative_bias(PagedCall(whole_call(sampler), 16, fp8=fp8).arguments)
    return with_defaults(hstu.paged_attention, arguments)


def paged_attention(**arguments):
    """Reads first, and then appends. Both must give the same."""
    read = hstu.paged_attention(**arguments | {"append": False})
    return torch.stack([read, hstu.paged_attention(**arguments)])


def formula(q, **_):
    """It starts from the same seed, without pages."""
    whole = with_relative_bias(whole_call(Sampler(q.device)).arguments)
    return torch.stack([_reference.attention(**whole)] * 2)


def random_paged_attention(device, draw, bias_mode):
    for largest_size, dtype in in_turn([32, 64, 128, 256], DTYPES):
        longest = by_speed(device, 3200, 600, 150)
        lengths = [draw.randint(1, longest) for _ in range(draw.randint(1, 4))]
        most_queries = draw.either(4, 40, longest // 2)
        arguments = draw_arguments(draw, bias_mode, lengths, most_queries, largest_size)
        sampler = Sampler(device, draw.getrandbits(31))
        call = sample_call(sampler, dtype=dtype, **arguments | {"spare": None})
        paged = PagedCall(call, draw.either(16, 32, 64, 128, 256), fp8=draw.either(True, False))
        paged.assert_accurate(append=draw.either(True, False))
    return Kernels(*[["paged_attention"]] * 3)


def paged_job(size, dtype, sampler, queries=(9, 0, 77, 30), fp8=False, **options):
    call = sample_call(
        sampler, [2100, 0, 77, 1260], 4, (size, size), dtype, queries=queries, **options
    )
    paged = PagedCall(call, fp8=fp8)
    return lambda: (paged.run(), *paged.pages())


BAD = {
    lambda sampler: (hstu.paged_attention, good(sampler)): [
        ("k_pages", sized(3, 24, 2, D), "16, 32, 64, 128 or 256", "[3, 24, 2, 8]"),
        ("page_table", torch.Tensor.float, "int32 or int64", "float32"),
        ("cached_lengths", sized(3), "[B] = [2]", "[3]"),
    ]
}
RANDOM = {
    f"paged_attention-{mode}": partial(random_paged_attention, bias_mode=mode)
    for mode in ("none", "relative")
}
STRESS = {
    **{f"paged-{size}": partial(paged_job, size, BF16) for size in (32, 64, 128, 256)},
    "paged-fp8": partial(paged_job, 128, FP16, fp8=True, kv_heads=1, buckets=128, positions=99),
    "paged-many": partial(paged_job, 128, BF16, queries=[900, 0, 77, 100], ranges=2),
    "paged-odd": partial(paged_job, 25, FP32, buckets=9),
}
OPERATORS = ["hstu_paged_attention", "hstu_paged_attention_append"]
RECORDS = [Record(paged_attention, OPERATORS, good, formula, BAD, RANDOM, STRESS)]
