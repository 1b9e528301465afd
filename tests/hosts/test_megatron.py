"""Our module in Megatron-Core's layers, against its own."""

import copy
import runpy
import subprocess
import sys
import warnings

import megatron_blocks
import pytest
import torch
from megatron.core.models.gpt.gpt_layer_specs import get_gpt_layer_local_spec
from megatron.core.models.hybrid.layers.hybrid_hyper_connection import HyperConnectionHybridLayer
from megatron.core.tensor_parallel.random import CheckpointWithoutOutputManager
from megatron.core.transformer.spec_utils import build_module
from megatron.core.transformer.torch_norm import WrappedTorchNorm
from megatron_blocks import (
    DEVICE,
    OURS,
    THEIRS,
    WIDTH,
    assert_same_step,
    block,
    configuration,
    perturbed,
    training_step,
)
from torch.multiprocessing.reductions import StorageWeakRef

import hyperfuse
from helpers import BF16, assert_within
from hyperfuse.integrations._hosts import _warned
from hyperfuse.integrations.megatron import patch
from manual import ROOT, fragment, run_example

FP32_OPTION = {"mhc_norm_eps_inside_sqrt": True, "mhc_keep_mappings_in_fp32": True}
each_formula = pytest.mark.parametrize("formula", [{}, FP32_OPTION], ids=["default", "fp32"])


@pytest.fixture(scope="module", autouse=True)
def _one_process():
    megatron_blocks.start(store=torch.distributed.HashStore(), rank=0, world_size=1)
    yield
    torch.distributed.destroy_process_group()


def operators_in(work):
    return [choice.operator for choice in hyperfuse.explain(work)]


@each_formula
@pytest.mark.parametrize("add_bias_linear", [False, True])
@pytest.mark.parametrize("size", [1.0, 1e-3], ids=["usual", "near eps"])
def test_a_block_agrees(formula, add_bias_linear, size):
    ours, theirs = (
        block(kind, add_bias_linear=add_bias_linear, **formula) for kind in (OURS, THEIRS)
    )
    assert_same_step(training_step(ours, size=size), training_step(theirs, size=size))
    assert operators_in(lambda: training_step(ours)).count("mhc_post") == 4


def test_the_manual_s_example():
    submodules, model = get_gpt_layer_local_spec().submodules, block(THEIRS)
    run_example(fragment("integrations.md", "megatron"), submodules=submodules, model=model)
    assert submodules.mlp_hyper_connection is OURS
    assert operators_in(lambda: training_step(model)).count("mhc_post") == 4


def test_the_tutorial(monkeypatch, capsys):
    """It runs in this process, where the CPU can stand in for a GPU."""
    monkeypatch.syspath_prepend(ROOT / "examples/tutorials")
    runpy.run_module("in_megatron")
    assert "mhc_post" in capsys.readouterr().out


def norms_that_run(model):
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU]) as profiler:
        training_step(model)
    return sum(each.name in ("aten::rms_norm", "aten::layer_norm") for each in profiler.events())


@pytest.mark.parametrize(
    ("settings", "is_fused"),
    [
        ({}, True),
        (
            {
                "recompute_granularity": "full",
                "recompute_method": "uniform",
                "recompute_num_layers": 1,
            },
            True,
        ),
        ({"recompute_granularity": "selective", "recompute_modules": ["mhc"]}, False),
        ({"recompute_granularity": "selective", "recompute_modules": ["layernorm"]}, False),
        ({"normalization": "LayerNorm"}, False),
        ({"mhc_num_residual_streams": 9}, False),
    ],
    ids=str,
)
def test_patch_fuses_the_norms(settings, is_fused):
    ours, theirs = (
        block(THEIRS, WrappedTorchNorm, **{"normalization": "RMSNorm"} | settings) for _ in range(2)
    )
    assert_same_step(training_step(patch(patch(ours))), training_step(theirs))
    assert (norms_that_run(ours) == 0) == is_fused
    assert [*ours.state_dict()] == [*theirs.state_dict()]


def test_a_norm_that_is_wrapped_later_runs_itself():
    ours, theirs = (block(THEIRS, WrappedTorchNorm, normalization="RMSNorm") for _ in range(2))
    for model in (patch(ours), theirs):
        model.layers[0].input_layernorm = torch.nn.Sequential(model.layers[0].input_layernorm)
    assert_same_step(training_step(ours), training_step(theirs))
    assert norms_that_run(ours) == 1


def test_a_post_and_the_next_pre_share_one_backward():
    operators = operators_in(lambda: training_step(block(OURS)))
    assert (operators.count("mhc_pre_backward"), operators.count("mhc_post_backward")) == (4, 1)


@each_formula
def test_in_bf16_it_is_as_exact_as_the_host(formula):
    def narrowed(kind):
        module = block(kind, **formula)
        for name, weight in module.named_parameters():
            weight.data = weight.data if "hyper_connection" in name else weight.data.to(BF16)
        return module

    truth = training_step(narrowed(THEIRS).float())
    ours, theirs = (training_step(narrowed(kind), dtype=BF16) for kind in (OURS, THEIRS))
    for name in ("result", "x", *(name for name in truth if "mapping_proj" in name)):
        assert_within(2 if name == "result" else 3, name, ours[name], theirs[name], truth[name])


@pytest.mark.parametrize(
    "recompute",
    [
        {"recompute_granularity": "selective", "recompute_modules": ["mhc"]},
        {
            "recompute_granularity": "selective",
            "recompute_modules": ["mhc"],
            "mhc_recompute_layer_num": 1,
        },
        {"recompute_granularity": "full", "recompute_method": "uniform", "recompute_num_layers": 1},
        {"recompute_granularity": "full", "recompute_method": "uniform", "recompute_num_layers": 2},
        {"recompute_granularity": "full", "recompute_method": "block", "recompute_num_layers": 1},
        {"recompute_granularity": "selective", "recompute_modules": ["core_attn"]},
    ],
    ids=["mhc", "mhc by layer", "full", "full in twos", "block", "attention"],
)
@pytest.mark.parametrize("add_bias_linear", [False, True])
def test_recomputation(recompute, add_bias_linear):
    ours = block(OURS, add_bias_linear=add_bias_linear, **recompute)
    theirs = block(THEIRS, add_bias_linear=add_bias_linear)
    assert_same_step(training_step(ours), training_step(theirs))
    operators = operators_in(lambda: training_step(ours))
    repeated = {"block": 2}.get(
        recompute.get("recompute_method"), 4 * ("core_attn" not in str(recompute))
    )
    assert sum(name in ("mhc_pre", "mhc_pre_inference") for name in operators) == 4 + repeated


@torch.no_grad()
def test_inference_frees_each_sublayer_s_streams():
    def most_alive(kind):
        model, seen, counts = block(kind, add_bias_linear=True), [], []

        def note(_module, inputs):
            seen.append(StorageWeakRef(inputs[0].untyped_storage()))
            counts.append(sum(not each.expired() for each in seen))

        for module in model.modules():
            if isinstance(module, THEIRS):
                module.register_forward_pre_hook(note)
        mask = torch.ones(1, 1, 5, 5, device=DEVICE).triu(1).bool()
        model(torch.randn(5, 2, WIDTH, device=DEVICE), attention_mask=mask)
        return max(counts)

    assert most_alive(OURS) <= most_alive(THEIRS)


def test_a_manager_may_discard_the_results():
    module, manager = block(OURS).layers[0].mlp_hyper_connection, CheckpointWithoutOutputManager()
    x = torch.randn(5, 2, 4 * WIDTH, device=DEVICE, requires_grad=True)

    def run(manager):
        y, comb, post = module(x, manager)
        return y, module.fused_h_res_h_post_bda(comb, x, post, (y.sin(), None), 0.0, True, False)

    (expected,) = torch.autograd.grad(run(None)[1].square().sum(), x)
    y, x_new = run(manager)
    manager.discard_all_outputs_and_register_unified_recompute(x_new)
    assert y.untyped_storage().size() == 0
    x_new.square().sum().backward()
    torch.testing.assert_close(x.grad, expected)


def test_sequence_parallelism():
    launcher = [sys.executable, "-m", "torch.distributed.run", "--standalone", "--nproc-per-node=2"]
    subprocess.run([*launcher, megatron_blocks.__file__], check=True, timeout=600)


def test_dropout_falls_back_with_one_warning():
    ours, theirs = (block(kind, hidden_dropout=0.1) for kind in (OURS, THEIRS))
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        found = training_step(ours)
    assert sum("hidden_dropout" in str(each.message) for each in caught) == 1
    assert_same_step(found, training_step(theirs))
    assert "mhc_post" in operators_in(lambda: training_step(ours.eval()))


def test_too_many_streams_fall_back():
    _warned.clear()
    ours, theirs = (block(kind, mhc_num_residual_streams=9) for kind in (OURS, THEIRS))
    with pytest.warns(UserWarning, match="over 8 streams"):
        assert_same_step(training_step(ours), training_step(theirs))


def test_checkpoints_load_both_ways():
    ours, theirs = block(OURS), perturbed(block(THEIRS))
    ours.load_state_dict(theirs.state_dict())
    assert_same_step(training_step(ours), training_step(theirs))
    theirs.load_state_dict(perturbed(ours).state_dict())
    assert_same_step(training_step(ours), training_step(theirs))


def test_patch_swaps_a_hybrid_layer_s_module():
    config = configuration(enable_mhc_connections=False)
    inner = build_module(get_gpt_layer_local_spec(), config=config, layer_number=1)
    layer = perturbed(HyperConnectionHybridLayer(configuration(), inner))
    expected, weights = copy.deepcopy(training_step(layer, width=4 * WIDTH)), [*layer.parameters()]
    assert_same_step(training_step(patch(layer), width=4 * WIDTH), expected)
    assert all(a is b for a, b in zip(weights, layer.parameters(), strict=True))
    assert "mhc_pre_backward" in operators_in(lambda: training_step(layer, width=4 * WIDTH))


def test_patch_refuses_another_structure_and_changes_nothing():
    with pytest.raises(ValueError, match="holds a HyperConnectionModule, got Linear"):
        patch(torch.nn.Linear(1, 1))
    model = block(THEIRS)
    model.layers[1].mlp_hyper_connection.__class__ = type("Other", (THEIRS,), {})
    with pytest.raises(ValueError, match=r"'layers\.1\.mlp_hyper_connection', got Other"):
        patch(model)
    assert not any(isinstance(each, OURS) for each in model.modules())
