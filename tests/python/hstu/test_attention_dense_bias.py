"""A dense bias that Hopper loads with TMA: of q's type, with rows of whole 16 bytes."""

import pytest
import torch

from attention_helpers import sample_call
from helpers import BF16, FP16, assert_same_bits, misaligned, padded
from hyperfuse import _reference
from hyperfuse._cli.samples import Sampler

LENGTHS = [1, 65, 0, 328, 128, 200]
OPTIONS = {
    "causal": {},
    "full": {"causal": False, "scale": "one"},
    "window": {"max_attn_len": 70, "contextual_seq_len": 3, "spare": 5},
    "targets": {
        "targets": [length // 2 for length in LENGTHS],
        "min_full_attn_seq_len": 9,
        "max_attn_len": 20,
    },
}
KERNELS = {"attention_dense_tma", "attention_dense_tma_backward"}


def new_call(device, sizes=(64, 64), dtype=BF16, shared=(6, 3), **options):
    return sample_call(Sampler(device), LENGTHS, 3, sizes, dtype, bias=(*shared, dtype), **options)


@pytest.mark.parametrize("dtype", [BF16, FP16], ids=str)
@pytest.mark.parametrize("options", OPTIONS)
@pytest.mark.parametrize("sizes", [(32, 9), (64, 64), (72, 128)], ids=str)
def test_accuracy(hopper, kernels, sizes, options, dtype):
    new_call(hopper, sizes, dtype, **OPTIONS[options]).assert_accurate()
    assert kernels.names("sm90") == KERNELS


@pytest.mark.parametrize("shared", [(1, 1), (1, 3), (6, 1)], ids=str)
def test_a_shared_bias(hopper, kernels, shared):
    call = new_call(hopper, shared=shared)
    call.assert_accurate()
    call.replaced(bias=call.arguments["bias"].expand(6, 3, -1, -1)).assert_accurate()
    assert kernels.names("sm90") == KERNELS


def test_other_layouts(hopper):
    call = new_call(hopper)
    assert_same_bits(call.replaced(bias=padded(call.arguments["bias"])).run(), call.run())
    call.replaced(bias=misaligned(call.arguments["bias"])).assert_accurate()


@pytest.mark.parametrize("options", OPTIONS)
def test_unseen_entries_are_ignored_and_get_a_gradient_of_zero(hopper, options):
    call = new_call(hopper, **OPTIONS[options])
    expected = call.run()
    unseen = (
        call.map(lambda each: each.double() if each.is_floating_point() else each).run(
            _reference.attention
        )[-1]
        == 0
    )
    bias = call.arguments["bias"].masked_fill(unseen, torch.nan)
    torch.full_like(bias, torch.nan)  # The gradient gets this memory.
    results = call.replaced(bias=bias).run()
    assert_same_bits(results, expected)
    assert unseen.any()
    assert not results[-1][unseen].any()


@pytest.mark.parametrize("fault", ["targets", "offsets"])
@pytest.mark.usefixtures("reports")
def test_a_bad_sequence_gets_a_gradient_of_zero(hopper, fault):
    call = new_call(hopper, targets=[0] * 6)
    expected = call.run()[-1]
    name, value = ("num_targets", 999) if fault == "targets" else ("seq_offsets", -1)
    call.arguments[name][3] = value
    expected[3 if fault == "targets" else ...] = 0
    torch.full_like(expected, torch.nan)
    assert_same_bits(call.run()[-1], expected)
