"""A stack's `targets_only` gives the full call's rows and gradients, by every route."""

import copy

import pytest
import torch
from torch import nn
from torch.testing import assert_close
from torch.utils.flop_counter import FlopCounterMode

import hyperfuse
from helpers import BF16, assert_within, reported
from hyperfuse._cli.samples import Sampler
from hyperfuse.nn import HSTULayer, HSTUStack
from hyperfuse.nn._hstu.stu import STU_OPTIONS

DIM, LENGTHS, TARGETS = 24, [70, 0, 9, 5, 30], [3, 0, 0, 5, 17]
ROWS = [67, 68, 69, *range(79, 84), *range(97, 114)]
KINDS = {
    "paper": {},
    "stu": STU_OPTIONS | {"dropout": 0.3},
    "recompute": STU_OPTIONS | {"dropout": 0.3, "recompute": True, "group_norm": True},
    "rms": {"norm": "rms", "gate": "sigmoid", "concat_output": "ua", "affine_norms": True},
    "few keys": {"kv_heads": 1, "uvqk_bias": True, "concat_output": "u", "recompute": True},
    "masks": {"contextual_seq_len": 2, "max_attn_len": 9, "target_aware": False, "causal": False},
}


def new_stack(device, kind="stu", layers=3, sizes=(8, 5)):
    torch.manual_seed(0)
    stack = HSTUStack(
        HSTULayer(DIM, 3, *sizes, max_seq_len=70, **KINDS[kind]) for _ in range(layers)
    )
    for weight in stack.parameters():
        nn.init.normal_(weight, std=0.3)
    return stack.to(device)


def new_call(device, lengths=LENGTHS, targets=TARGETS):
    sampler, total = Sampler(device), sum(lengths)
    return {
        "x": sampler.normal(total, DIM),
        "seq_offsets": torch.tensor([0, *lengths], device=device).cumsum(0),
        "timestamps": sampler.timestamps(total),
        "num_targets": torch.tensor(targets, device=device),
    }


def step(stack, call, rows=None, forward=None, **options):
    """With `rows` it runs the full call, and takes those."""
    x = call["x"].detach().requires_grad_()
    torch.manual_seed(1)
    total = None if rows else int(call["num_targets"].sum())
    out = (stack if forward is None else forward)(**call | {"x": x}, targets_only=total, **options)
    out = out[rows] if rows else out
    grad = Sampler(x.device, 2).normal(*out.shape, dtype=BF16).to(out.dtype)
    return out, *torch.autograd.grad(out, [x, *stack.parameters()], grad)


def assert_near(results, expected):
    for result, wanted in zip(results, expected, strict=True):
        assert_close(result, wanted, rtol=0, atol=2e-4 * float(wanted.detach().abs().max()))


def hook(module):
    module.register_forward_hook(lambda *_: None)


@pytest.mark.parametrize("layers", [1, 3])
@pytest.mark.parametrize("kind", KINDS)
def test_the_full_call_s_results_and_gradients(device, kind, layers):
    stack, call = new_stack(device, kind, layers), new_call(device)
    assert_near(step(stack, call), step(stack, call, ROWS))
    ran = [each.operator for each in hyperfuse.explain(step, stack, call)]
    assert {"hstu_target_layer", "hstu_target_layer_backward"} <= {*ran}


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("hooked", ["", "uvqk", "output", "input_norm"])
def test_by_parts(best_device, kind, hooked):
    stack, call = new_stack(best_device, kind, 2), new_call(best_device)
    expected = step(stack, call, ROWS)
    hook(stack.layers[-1].get_submodule(hooked))
    assert_near(step(stack, call), expected)


@pytest.mark.parametrize("kind", ["paper", "recompute"])
@pytest.mark.parametrize("is_autocast", [False, True])
def test_16_bits_are_as_exact_as_the_full_call(device, kind, is_autocast):
    stack, call = new_stack(device, kind, sizes=(32, 32)).to(BF16).eval(), new_call(device)
    call["x"] = call["x"].to(BF16)
    truth = step(copy.deepcopy(stack).float(), call | {"x": call["x"].float()}, ROWS)
    if is_autocast:
        stack, call["x"] = stack.float(), call["x"].float()
    with torch.autocast(device.type, BF16, is_autocast):
        ways = zip(step(stack, call), step(stack, call, ROWS), truth, strict=True)
    for index, each in enumerate(ways):
        assert_within(3, f"result {index}", *each)


@pytest.mark.parametrize(
    "name", ["query_timestamps", "key_ranges", "scale", "bias", "target_group_size"]
)
def test_attention_s_options(sampler, name):
    stack, call = new_stack(sampler.device, "paper", 2), new_call(sampler.device)
    total = sum(LENGTHS)
    call[name] = {
        "query_timestamps": sampler.timestamps(total),
        "key_ranges": (sampler.uniform(total, 2, 2) * 70).long().sort().values,
        "scale": sampler.uniform(total) / 70,
        "bias": sampler.normal(5, 1, 70, 70),
        "target_group_size": 4,
    }[name]
    assert_near(step(stack, call), step(stack, call, ROWS))


def test_slots_with_padding_and_nested_rows(device):
    stack, call = new_stack(device).eval(), new_call(device, [9, 6], [2, 1])
    call["seq_lengths"] = call["num_targets"] + 3
    assert_near(step(stack, call), step(stack, call, [3, 4, 12]))
    x = torch.nested.nested_tensor_from_jagged(call["x"], call["seq_offsets"], call["seq_lengths"])
    assert_close(
        stack(x, num_targets=call["num_targets"], targets_only=3),
        stack(**call)[[3, 4, 12]],
        rtol=1e-4,
        atol=1e-4,
    )


def test_no_targets(device):
    out, *grads = step(new_stack(device), new_call(device, targets=[0] * 5))
    assert out.shape == (0, DIM)
    assert not any(each.any() for each in grads)


def test_with_a_cache(best_device):
    stack, call = new_stack(best_device).eval(), new_call(best_device)
    cache, counts = stack.new_cache(20, 16), [a - b for a, b in zip(LENGTHS, TARGETS, strict=True)]
    with torch.no_grad(), cache.extend(range(5), counts) as (table, lengths):
        out = stack(
            **call, targets_only=len(ROWS), cache=cache, page_table=table, cached_lengths=lengths
        )
    assert_near([out], [stack(**call)[ROWS]])
    assert cache.lengths(range(5)) == counts


def test_a_target_that_is_nan_reaches_no_other(device):
    stack, call = new_stack(device).eval(), new_call(device)
    expected = stack(**call, targets_only=len(ROWS))
    call["x"][ROWS[1]] = torch.nan
    out = stack(**call, targets_only=len(ROWS))
    assert out[1].isnan().all()
    assert_close(out[[0, *range(2, len(ROWS))]], expected[[0, *range(2, len(ROWS))]])


@pytest.mark.parametrize(
    ("targets", "total", "message"),
    [
        (TARGETS, 24, "targets_only: expected the sum of num_targets, 25, got 24"),
        (TARGETS, 26, "targets_only: expected the sum of num_targets, 25, got 26"),
        (TARGETS, 115, "targets_only: expected 0 to 114, got 115"),
        (
            [3, 0, 10, 5, 7],
            25,
            "num_targets: expected 0 to the 9 rows of the sequence, got 10 at index 2",
        ),
    ],
)
def test_wrong_counts(device, targets, total, message):
    with reported(message):
        new_stack(device)(**new_call(device, targets=targets), targets_only=total)


def test_it_needs_num_targets():
    stack, call = new_stack("cpu"), new_call("cpu")
    with pytest.raises(ValueError, match="num_targets: expected a tensor, got None"):
        stack(**call | {"num_targets": None}, targets_only=3)


def test_the_last_layer_computes_little_else():
    stack, call = new_stack("cpu", layers=1), new_call("cpu", [60] * 4, [1] * 4)
    of_keys = 2 * 240 * DIM * 3 * (8 + 5)
    with FlopCounterMode(display=False) as counter:
        stack(**call, targets_only=4)
    # The counter's own hooks make the layer call `uvqk`, which gives u and q too.
    assert 2 * of_keys < counter.get_total_flops() < 2.1 * of_keys
    with FlopCounterMode(display=False) as counter:
        counter.mod_tracker.__exit__()
        stack(**call, targets_only=4)
    assert of_keys < counter.get_total_flops() < 1.15 * of_keys


def test_a_layer_of_another_class_is_called_on_every_row(best_device):
    class Doubled(HSTULayer):
        def forward(self, x, seq_offsets, timestamps, query_timestamps, num_targets):
            return 2 * super().forward(x, seq_offsets, timestamps, num_targets=num_targets)

    stack, call = new_stack(best_device), new_call(best_device)
    stack.layers[-1].__class__ = Doubled
    assert_near(step(stack, call), step(stack, call, ROWS))


class Ranker(nn.Module):
    def __init__(self, stack):
        super().__init__()
        self.stack = stack

    def forward(self, x, seq_offsets, timestamps, num_targets, targets_only):
        return self.stack(
            x, seq_offsets, timestamps, num_targets=num_targets, targets_only=targets_only
        )


@pytest.mark.parametrize("way", ["compile", "fx", "export", "jit.trace"])
def test_when_traced(best_device, way):
    stack, call = new_stack(best_device, "rms", 2).eval(), new_call(best_device)
    other, model = new_call(best_device, [8, 40, 20], [2, 1, 3]), Ranker(stack)
    if way == "compile":
        traced = torch.compile(model, fullgraph=True, dynamic=True)
    elif way == "fx":
        traced = torch.fx.symbolic_trace(model)
    elif way == "export":
        any_size = torch.export.Dim.DYNAMIC
        shapes = {name: {0: any_size} for name in call} | {"targets_only": any_size}
        traced = torch.export.export(
            model, (), call | {"targets_only": 25}, dynamic_shapes=shapes
        ).module()
    elif hasattr(torch.jit, "trace"):
        model.forward = lambda *inputs: Ranker.forward(model, *inputs[:-1], inputs[-1].shape[0])
        script = torch.jit.trace(model, (*call.values(), torch.empty(25)))

        def traced(targets_only, **inputs):
            return script(*inputs.values(), torch.empty(targets_only))
    else:
        pytest.skip("this torch has no torch.jit.trace")
    for each in (call, other):
        assert_near(step(stack, each, forward=traced), step(stack, each))
