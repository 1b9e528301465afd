"""The plug-in, as vLLM loads it, against vLLM's own plain-PyTorch operators."""

import os
import subprocess
import sys
import warnings
from importlib import import_module

import pytest
import torch
from vllm import ir, plugins
from vllm.config import DeviceConfig, VllmConfig, set_current_vllm_config
from vllm.model_executor.kernels import mhc as imported_before
from vllm.model_executor.kernels.mhc import tilelang, triton
from vllm.model_executor.kernels.mhc import torch as plain
from vllm.model_executor.layers import mhc as layers

import hyperfuse
from helpers import BF16, assert_same_bits, assert_within, widened
from hyperfuse import _reference
from hyperfuse._cli.samples import Sampler
from hyperfuse.integrations import _hosts
from hyperfuse.integrations import vllm as plugin
from manual import run_tutorial

DEVICE = torch.device("cuda" if torch.cuda.is_available() else "cpu")
TOKENS, N, D = 19, 4, 256
SETTINGS = (1e-2, 1e-3, 1e-3, 1.5, 7)
FORMULA = {"norm_eps": 1e-2, "eps": 1e-3, "post_mult": 1.5, "sinkhorn_iters": 7}
ORIGINAL = tilelang.mhc_pre_tilelang


@pytest.fixture(scope="module", autouse=True)
def _loaded(installed):
    with pytest.MonkeyPatch.context() as patcher:
        patcher.syspath_prepend(installed)
        patcher.setenv("HYPERFUSE_VLLM", "1")
        patcher.setattr(plugins, "plugins_loaded", False)
        plugins.load_general_plugins()
    with set_current_vllm_config(VllmConfig(device_config=DeviceConfig(DEVICE.type))):
        yield


@pytest.fixture
def inputs():
    """`h, x, post, comb, gate, fn, scale, base`, with vLLM's shape of `post`."""
    h, x, post, *others = Sampler(DEVICE).mhc_inputs("post_pre_shifted", TOKENS, N, D, BF16)
    return h, x, post.unsqueeze(-1), *others


@pytest.fixture(params=[False, True], ids=["plain", "norm"])
def norm(request):
    weight = Sampler(DEVICE, 1).normal(D, dtype=BF16) if request.param else None
    return {"norm_weight": weight, "norm_eps": 0.05}


def assert_as_exact(results, theirs, x, gate, weights, norm):
    """Both are `post, comb, y`, and in the shifted forms the next gate. Theirs lacks the norm."""
    theirs, weight = list(theirs), norm["norm_weight"]
    if weight is not None:
        theirs[2] = ir.ops.rms_norm(theirs[2], weight, norm["norm_eps"])
    x, gate, weight, *weights = widened([x, gate, weight, *weights])
    y, post, comb, next_gate = _reference.pre_shifted(
        x, gate, *weights, **FORMULA, out_norm_weight=weight, out_norm_eps=norm["norm_eps"]
    )
    truths = (post.unsqueeze(-1), comb, y, next_gate)[: len(theirs)]
    for index, ways in enumerate(zip(results, theirs, truths, strict=True)):
        assert_within(2, f"result {index}", *ways)


def assert_post(x_new, h, x, post, comb):
    truth = _reference.post(*widened([h, x, post.squeeze(-1), comb]))
    assert_within(2, "x_new", x_new, plain.mhc_post_torch(h, x, post, comb), truth)


def stream_zero(gate):
    return torch.eye(N, device=DEVICE)[0].expand_as(gate)


def test_pre(inputs, norm):
    x, weights = inputs[1], inputs[5:]
    for function in (tilelang.mhc_pre_tilelang, layers.MHCPreOp()):
        results = function(x, *weights, *SETTINGS, 1, **norm)
        assert_as_exact(
            results, plain.mhc_pre_torch(x, *weights, *SETTINGS), x, None, weights, norm
        )


def test_pre_of_an_embedding(inputs, norm):
    h, weights = inputs[0], inputs[5:]
    summed = weights[0].view(-1, N, D).sum(1)
    x, *results = tilelang.mhc_pre_broadcast_tilelang(
        h, *weights, *SETTINGS, **norm, fn_broadcast=summed
    )
    assert_same_bits(x, h.unsqueeze(1).expand(-1, N, -1))
    assert_as_exact(results, plain.mhc_pre_torch(x, *weights, *SETTINGS), x, None, weights, norm)


def test_post(inputs):
    for function in (tilelang.mhc_post_tilelang, layers.MHCPostOp()):
        assert_post(function(*inputs[:4]), *inputs[:4])


def test_post_then_pre(inputs, norm):
    weights, before = inputs[5:], inputs[1].clone()
    for function in (
        tilelang.mhc_fused_post_pre_tilelang,
        tilelang.mhc_fused_post_pre_tilelang_reuse_residual,
        layers.MHCFusedPostPreOp(),
    ):
        x, *results = function(*inputs[:4], *weights, *SETTINGS, 1, 1, *norm.values())
        assert_post(x, *inputs[:4])
        assert_as_exact(
            results, plain.mhc_pre_torch(x, *weights, *SETTINGS), x, None, weights, norm
        )
    assert_same_bits(inputs[1], before)


@pytest.mark.parametrize("has_gate", [False, True])
def test_the_shifted_forms(inputs, norm, has_gate):
    h, x, post, comb, gate, *weights = inputs
    given, gate = (gate, gate) if has_gate else (None, stream_zero(gate))
    operator, arguments = layers.MHCPreDelayedOp(), (*weights, *SETTINGS, given)
    *fused, mean = tilelang.mhc_fused_post_pre_delayed_tilelang(*inputs[:4], *arguments, **norm)
    assert mean.shape == (0, D)
    assert_post(fused[0], h, x, post, comb)
    for streams, *results in (
        (x, *tilelang.mhc_pre_delayed_tilelang(x, *arguments, **norm)),
        operator(x, *arguments, **norm),
        operator(x, *arguments, **norm, sublayer_out=h, post_layer_mix=post, comb_res_mix=comb),
        fused,
    ):
        assert streams is x or torch.equal(streams, fused[0])
        theirs = plain.mhc_pre_delayed_torch(streams, *arguments)
        assert_as_exact(results, theirs, streams, gate, weights, norm)


def test_the_mean_for_a_draft_model(inputs):
    function = tilelang.mhc_fused_post_pre_delayed_tilelang
    x_new, *_, mean = function(*inputs[:4], *inputs[5:], *SETTINGS, capture_aux=True)
    torch.testing.assert_close(mean, x_new.float().mean(1).to(BF16))


def test_the_head_is_the_y_of_pre(inputs):
    x, (fn, scale, base) = inputs[1], inputs[5:]
    theirs = plain.mhc_pre_torch(x, fn, scale, base, *SETTINGS)[2]
    truth = _reference.pre(*widened([x, fn, scale, base]), **FORMULA)[0]
    for function in (tilelang.hc_head_fused_kernel_tilelang, layers.HCHeadOp()):
        assert_within(2, "y", function(x, fn[:N], scale[:1], base[:N], 1e-2, 1e-3), theirs, truth)


def test_collapse(inputs):
    _, x, _, _, gate, *weights = inputs
    theirs = plain.mhc_pre_delayed_torch(x, *weights, *SETTINGS, gate)[2]
    truth = _reference.collapse(*widened([x, gate]))
    assert_within(2, "y", triton.hc_collapse_triton(x, gate), theirs, truth)


def test_an_operator_keeps_its_own_default_epsilon(inputs):
    x, weight = 1e-4 * inputs[1], torch.ones(D, dtype=BF16, device=DEVICE)
    arguments = (x, *inputs[5:], *SETTINGS, 1, weight)
    assert_same_bits(layers.MHCPreOp()(*arguments), tilelang.mhc_pre_tilelang(*arguments, 0.0))
    assert_same_bits(tilelang.mhc_pre_tilelang(*arguments), layers.MHCPreOp()(*arguments, 1e-6))


def test_models_get_our_functions_whenever_they_were_imported(inputs):
    models = [import_module(f"vllm.models.deepseek_{name}.nvidia.model") for name in ("v4", "v41")]
    for module in (imported_before, *models):
        (choice,) = hyperfuse.explain(module.mhc_post_tilelang, *inputs[:4])
        assert choice.operator == "mhc_post"
    assert imported_before.mhc_pre_tilelang.__wrapped__ is ORIGINAL


def test_the_operators_compile_whole(inputs):
    operator, arguments = layers.MHCFusedPostPreOp(), (*inputs[:4], *inputs[5:], *SETTINGS)
    compiled = torch.compile(lambda: operator(*arguments), backend="aot_eager", fullgraph=True)
    assert_same_bits(compiled(), operator(*arguments))


@pytest.mark.skipif(DEVICE.type != "cuda", reason="needs a GPU")
@pytest.mark.parametrize("tokens", [1, 48, 3000])
def test_a_cuda_graph_replays_every_form_on_new_inputs(tokens, norm):
    inputs, others = (
        Sampler(DEVICE, seed).mhc_inputs("post_pre", tokens, N, 1024, BF16) for seed in (1, 2)
    )
    h, x, post, comb, *weights = inputs
    norm["norm_weight"] = (
        norm["norm_weight"] if norm["norm_weight"] is None else norm["norm_weight"].repeat(4)
    )
    previous, arguments = (h, x, post.unsqueeze(-1), comb), (*weights, *SETTINGS)
    operator, head = layers.MHCFusedPostPreOp(), (weights[0][:N], weights[1][:1], weights[2][:N])

    def run():
        shifted = tilelang.mhc_fused_post_pre_delayed_tilelang(
            *previous, *arguments, **norm, capture_aux=True
        )
        return (
            *operator(*previous, *arguments, **norm),
            *shifted,
            *tilelang.mhc_pre_delayed_tilelang(x, *arguments, shifted[4], **norm),
            *tilelang.mhc_pre_broadcast_tilelang(h, *arguments, **norm),
            tilelang.mhc_post_tilelang(*previous),
            tilelang.hc_head_fused_kernel_tilelang(x, *head, 1e-2, 1e-3),
            triton.hc_collapse_triton(x, shifted[4]),
        )

    run()
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        results = run()
    torch._foreach_copy_(list(inputs), list(others))
    graph.replay()
    assert_same_bits(results, run())
    assert_post(results[0], *previous)
    assert_as_exact(
        results[1:4], plain.mhc_pre_torch(results[0], *arguments), results[0], None, weights, norm
    )


def test_two_epsilons_fall_back_with_one_warning(inputs, monkeypatch):
    monkeypatch.setattr(_hosts, "_warned", set())
    operator, arguments = layers.MHCPreOp(), (inputs[1], *inputs[5:], 1e-2, 0.1, 1e-3, 2.0, 7)
    operator._forward_method = operator.forward_native
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        for _ in range(2):
            assert_same_bits(operator(*arguments), plain.mhc_pre_torch(*arguments))
    assert sum("different epsilons" in str(each.message) for each in caught) == 1


def test_wrong_arguments_are_refused(inputs):
    for arguments, keywords in (
        (inputs[:3], {}),
        (inputs[:3], {"other": 1}),
        (inputs[:4], {"x": 1}),
    ):
        with pytest.raises(TypeError, match="mhc_post_tilelang: expected"):
            tilelang.mhc_post_tilelang(*arguments, **keywords)


def test_an_unknown_structure_is_refused_before_anything_changes(monkeypatch):
    def changed(x, pre_mix, stride):
        raise AssertionError

    registry = {}
    monkeypatch.setattr("vllm.model_executor.custom_op.op_registry_oot", registry)
    monkeypatch.setattr(tilelang, "mhc_pre_tilelang", ORIGINAL)
    monkeypatch.setattr(triton, "hc_collapse_triton", changed)
    with pytest.raises(ImportError, match=r"known arguments in .*changed, got \['stride'\]"):
        plugin.enable.__wrapped__()
    assert (registry, tilelang.mhc_pre_tilelang) == ({}, ORIGINAL)


def test_it_is_off_until_asked_for(installed):
    program = (
        "import sys; from vllm.plugins import load_general_plugins; load_general_plugins()\n"
        "from vllm.model_executor.custom_op import op_registry_oot\n"
        "assert 'hyperfuse.integrations.vllm' in sys.modules and not op_registry_oot"
    )
    path = os.pathsep.join([str(installed), os.environ["PYTHONPATH"]])
    settings = os.environ | {"PYTHONPATH": path, "HYPERFUSE_VLLM": ""}
    subprocess.run([sys.executable, "-c", program], env=settings, check=True, timeout=600)


def test_the_tutorial():
    assert "mhc_post" in run_tutorial("in_vllm.py")
