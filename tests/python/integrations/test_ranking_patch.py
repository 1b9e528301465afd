"""`generative_recommenders.patch` against Meta's ranking modules, where those are on the path."""

import copy
import subprocess
import sys

import pytest
import torch

from helpers import BF16
from hyperfuse._cli.bench.peers import meta_module
from hyperfuse._cli.bench.ranking_cases import build_transducer
from hyperfuse._cli.samples import Sampler
from hyperfuse.integrations.generative_recommenders import _patch, patch, unpatch
from ranking_helpers import assert_near, operators_of, step, with_lively_weights

pytest.importorskip("generative_recommenders.modules", reason="needs Meta's code on the path")

stu, dynamic = meta_module("modules.stu"), meta_module("modules.dynamic_stu")
Kernel = meta_module("common").HammerKernel
DIM, HISTORIES, TARGETS = 32, [40, 3, 17], [4, 1, 2]


@pytest.fixture(autouse=True)
def _unpatched():
    _patch.provide_fbgemm()
    yield
    unpatch()


def as_reference(model):
    """A copy on Meta's PyTorch kernels. The model itself keeps the default, which is Triton."""
    reference = copy.deepcopy(model)
    reference.set_hammer_kernel(Kernel.PYTORCH)
    return reference


def new_layer(**options):
    return stu.STULayer(stu.STULayerConfig(DIM, 2, 24, 8, output_dropout_ratio=0.0, **options))


def stack_inputs(device):
    targets = torch.tensor(TARGETS, device=device)
    lengths = torch.tensor(HISTORIES, device=device) + targets
    offsets = torch.cat([lengths[:1] * 0, lengths.cumsum(0)])
    return Sampler(device).normal(int(offsets[-1]), DIM), lengths, offsets, 44, targets


def transducer_inputs(device):
    """The gaps are short, since Meta's PyTorch encoder clamps their buckets at the width."""
    x, lengths, _, _, targets = stack_inputs(device)
    sampler, times = Sampler(device, 2), torch.arange(len(x), device=device) * 700
    payloads = {
        "actions": (sampler.uniform(sum(HISTORIES)) * 16).long(),
        "user": sampler.normal(3, DIM),
        "user_offsets": torch.arange(4, device=device),
    }
    return 40, 4, sum(HISTORIES), sum(TARGETS), lengths, x, times, targets, payloads


def assert_same_when_patched(model, inputs, share=3e-4):
    model = with_lively_weights(model).to(
        inputs[-2].device if len(inputs) > 5 else inputs[0].device
    )
    reference = as_reference(model)
    expected = step(reference, reference, *inputs)
    patch()
    assert_near(step(model, model, *inputs), expected, share)
    return operators_of(model, *inputs)


OPTIONS = [
    {},
    {"use_group_norm": True, "contextual_seq_len": 2},
    {"target_aware": False, "max_attn_len": 5},
]


@pytest.mark.parametrize("options", OPTIONS, ids=str)
def test_a_layer(best_device, options):
    assert assert_same_when_patched(new_layer(**options), stack_inputs(best_device)) == {
        "hstu_layer"
    }


def test_a_stack_of_different_layers(best_device):
    stack = stu.STUStack([new_layer(**each) for each in ({}, *OPTIONS)])
    assert assert_same_when_patched(stack, stack_inputs(best_device)) == {
        "hstu_layer",
        "hstu_stack",
    }


@pytest.mark.parametrize("contexts", [0, 2])
def test_wrapped_layers(best_device, contexts):
    kept, skipped = (dynamic.SDSTU(new_layer(), False, ratio) for ratio in (0.0, 1.0))
    cut = dynamic.L2STU(new_layer(contextual_seq_len=contexts), 9, False, contexts)
    ran = assert_same_when_patched(stu.STUStack([kept, skipped, cut]), stack_inputs(best_device))
    assert ran >= {"hstu_layer", "jagged_split", "jagged_concat"}


def test_cached_calls(best_device):
    stack = with_lively_weights(stu.STUStack([new_layer(), new_layer()])).to(best_device).eval()
    inputs, new = stack_inputs(best_device), Sampler(best_device, 3).normal(6, DIM)

    def serve(model):
        first = model(*inputs, kv_caching_lengths=inputs[1] - inputs[4])
        return first, model.cached_forward(new, torch.full_like(inputs[4], 2))

    expected = serve(as_reference(stack))
    patch()
    assert_near(serve(stack), expected)
    assert operators_of(serve, stack) >= {"hstu_attention", "hstu_gated_norm", "jagged_concat"}


@pytest.mark.parametrize("is_inference", [False, True])
def test_the_transducer_computes_only_candidates_last(best_device, is_inference):
    model = build_transducer(DIM, 2, 3, is_inference).eval()
    ran = assert_same_when_patched(model, transducer_inputs(best_device))
    assert ran >= {"hstu_target_layer", "hstu_encode_positions", "hstu_swish_layer_norm"}


@pytest.mark.parametrize(
    "changes",
    [{"return_full_embeddings": True}, {"positional_encoder": None}],
    ids=str,
)
def test_the_transducer_s_other_forms(best_device, changes):
    model = build_transducer(DIM, 2, 2, False, **changes).eval()
    assert "hstu_swish_layer_norm" in assert_same_when_patched(
        model, transducer_inputs(best_device)
    )


def test_training_under_autocast(best_device):
    model, inputs = (
        build_transducer(DIM, 2, 2, False).to(best_device),
        transducer_inputs(best_device),
    )
    reference = as_reference(model).eval()
    expected = step(reference, reference, *inputs)
    patch()
    forward = torch.autocast(best_device.type, BF16)(model.eval())
    assert_near(step(forward, model, *inputs)[:1], expected[:1], 0.05)
    model.train()
    first, second = (step(forward, model, *inputs) for _ in range(2))
    assert all(each.isfinite().all() for each in first)
    assert not torch.equal(first[0], second[0])


def test_a_hooked_layer_is_called():
    model, calls = build_transducer(DIM, 2, 2, False).eval(), []
    model._stu_module._stu_layers[1].register_forward_hook(lambda *each: calls.append(len(each[2])))
    patch()
    model(*transducer_inputs("cpu"))
    assert calls == [sum(HISTORIES) + sum(TARGETS) + 3]


def test_compiled(best_device):
    stack, inputs = (
        stu.STUStack([new_layer(), new_layer()]).to(best_device),
        stack_inputs(best_device),
    )
    patch()
    compiled = torch.compile(stack, fullgraph=True, backend="aot_eager")
    assert_near(step(compiled, stack, *inputs), step(stack, stack, *inputs))


@pytest.mark.skipif(not hasattr(torch.jit, "script"), reason="this torch has no TorchScript")
def test_torchscript_still_gets_the_host_s_code_and_a_trace_ours():
    patch()
    norm, x = meta_module("ops.layer_norm").SwishLayerNorm(DIM), torch.randn(5, DIM)
    assert_near(
        [
            torch.jit.script(meta_module("ops.layer_norm").swish_layer_norm)(
                x, norm.weight, norm.bias
            )
        ],
        [norm(x)],
    )
    stack, (x, lengths, offsets, longest, targets) = (
        stu.STUStack([new_layer()] * 2),
        stack_inputs("cpu"),
    )
    stack.requires_grad_(False)
    traced = torch.jit.trace(lambda x: stack(x, lengths, offsets, longest, targets), x)
    assert "hyperfuse::" in str(traced.inlined_graph)
    assert_near([traced(x.cos())], [stack(x.cos(), lengths, offsets, longest, targets)])


def test_unpatch_restores_names_that_other_modules_imported():
    before = stu.concat_2D_jagged, stu.STULayer.forward
    patch()
    assert stu.concat_2D_jagged is not before[0]
    unpatch()
    assert (stu.concat_2D_jagged, stu.STULayer.forward) == before


def test_it_needs_no_triton():
    program = """
import sys, torch
sys.modules["triton"] = None
import hyperfuse.integrations.generative_recommenders.patched
from generative_recommenders.modules.stu import STULayer, STULayerConfig
counts = torch.tensor([0, 3])
layer = STULayer(STULayerConfig(8, 1, 8, 8))
layer(torch.ones(3, 8), counts[1:], counts, 3, counts[:1]).sum().backward()
assert sys.modules.get("triton") is None
"""
    subprocess.run([sys.executable, "-c", program], check=True)
