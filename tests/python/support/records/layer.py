"""The whole layer and the caches' operators, which only `nn` calls."""

import copy
from functools import partial
from unittest import mock

import torch
from torch.testing import assert_close

from helpers import tf32
from hyperfuse import _reference
from hyperfuse._cli.bench.layer_cases import unfused
from hyperfuse._cli.samples import Sampler
from hyperfuse._torch.library import ops
from hyperfuse.nn import HSTULayer, HSTUStack
from records import CASES, D, Kernels, Record, sized


def good(sampler, lengths=(5, 3), heads=2, size=4):
    torch.manual_seed(0)
    stack = HSTUStack(HSTULayer(D, heads, size, size, max_seq_len=6) for _ in range(2))
    offsets = torch.tensor([0, *lengths], device=sampler.device).cumsum(0)
    rows = {"x": sampler.normal(sum(lengths), D), "timestamps": sampler.timestamps(sum(lengths))}
    return {"stack": stack.to(sampler.device).eval(), "seq_offsets": offsets} | rows


def formula(stack, x, seq_offsets, timestamps):
    stack = copy.deepcopy(stack).to(x.dtype)
    return unfused(_reference, stack, x, seq_offsets, timestamps, seq_offsets[1:] * 0)


def whole_layer(stack, x, **batch):
    for layer in stack.layers:
        x = layer(x, **batch)
    return x


def layer_with_residual(stack, **batch):
    """Only large calls on Hopper would choose this operator."""
    with mock.patch("hyperfuse.hstu._layer.product_adds_residual", return_value=True):
        return whole_layer(stack, **batch)


def whole_stack(stack, **batch):
    return stack(**batch)


def stack_on_targets(stack, **batch):
    """The last row of each sequence is its target."""
    counts = torch.ones_like(batch["seq_offsets"][1:])
    return stack(**batch, num_targets=counts, targets_only=len(counts))


def formula_on_targets(**call):
    return formula(**call)[call["seq_offsets"][1:] - 1]


@torch.no_grad()
def layer_with_slots(stack, x, **batch):
    for layer in stack.layers:
        x = layer(x, **batch, cache=layer.new_cache(len(batch["seq_offsets"]) - 1, 99))
    return x


@torch.no_grad()
def layer_with_pages(stack, **batch):
    counts = batch["seq_offsets"].diff().long().tolist()
    cache = stack.new_cache(20, 16, host_pages=20)
    with cache.extend(range(len(counts)), counts) as (table, lengths):
        result = stack(**batch, cache=cache, page_table=table, cached_lengths=lengths)
    # A graph holds this operator in place of `hstu_admit`.
    of_call = table, lengths, batch["seq_offsets"], *[None] * 4, [], len(result), 16, 0, 0, 0
    assert not ops.hstu_begin_call(*of_call, [result]).any()
    with cache.extend(["evicts all"], [20 * 16]):
        pass
    assert cache.lengths(range(len(counts))) == counts
    cache.drop(counts.index(max(counts)))
    return result


def random_calls(function, formula, kernel, device, draw):
    for _ in range(CASES):
        lengths = [draw.randint(1, 70) for _ in range(draw.randint(2, 3))]
        call = good(
            Sampler(device, draw.getrandbits(31)), lengths, draw.randint(1, 3), draw.randint(4, 40)
        )
        expected = formula(**call | {"x": call["x"].double()})
        assert_close(function(**call).double(), expected, rtol=1e-3, atol=1e-3)
    return Kernels(*[[kernel, "layer_norm", "gated_norm"]] * 2)


def stack_job(sampler, function=whole_stack):
    call = good(sampler, (300, 41), 2, 25)
    stack = call.pop("stack")
    return tf32()(
        lambda: torch.autograd.grad(function(stack, **call).square().sum(), [*stack.parameters()])
    )


def record(function, kernel, *operators, formula=formula):
    bad = [("x", sized(8, 9), "[total, 8]", "[8, 9]"), ("timestamps", sized(7), "[8]", "[7]")]
    random = {function.__name__: partial(random_calls, function, formula, kernel)}
    return Record(
        function,
        operators,
        good,
        formula,
        {lambda sampler: (function, good(sampler)): bad},
        random,
        {"stack-tf32": stack_job, "targets-tf32": partial(stack_job, function=stack_on_targets)},
    )


RECORDS = [
    record(whole_layer, "attention_relative", "hstu_layer", "hstu_layer_backward"),
    record(layer_with_residual, "attention_relative", "hstu_residual_layer"),
    record(whole_stack, "attention_relative", "hstu_stack", "hstu_stack_backward"),
    record(
        stack_on_targets,
        "attention_relative",
        "hstu_target_rows",
        "hstu_target_layer",
        "hstu_target_layer_backward",
        formula=formula_on_targets,
    ),
    record(layer_with_slots, "attention_relative", "hstu_cache_rows", "hstu_checksum"),
    record(
        layer_with_pages,
        "paged_attention",
        "hstu_paged_layer",
        "hstu_admit",
        "hstu_begin_call",
        "hstu_clear_pages",
        "hstu_copy_pages",
    ),
]
