"""The drop-in functions and the converted layer, beside Meta's project where it is installed."""

import inspect
from importlib import import_module
from importlib.util import find_spec

import pytest
import torch
from torch.testing import assert_close

from helpers import FP32, assert_same_bits
from hyperfuse import _reference
from hyperfuse.integrations import generative_recommenders as ours
from hyperfuse.nn import HSTULayer
from hyperfuse.nn._hstu.stu import STU_NAMES, STU_OPTIONS

LENGTHS = [70, 9, 33]
OPTIONS = [
    {},
    {"num_targets": [3, 0, 4]},
    {"max_attn_len": 11, "num_targets": [3, 0, 4]},
    {"contextual_seq_len": 4, "max_attn_len": 20, "num_targets": [1, 2, 3]},
]
MORE_OPTIONS = [
    {"max_attn_len": 5, "min_full_attn_seq_len": 6},
    {"attn_scale": 0.25},
    {"attn_scale": [row / 100 for row in range(sum(LENGTHS))]},
    {"dropout_pr": 0.5, "training": False, "sort_by_length": True, "enable_tma": True},
]


def theirs(module):
    """Its PyTorch functions pad with fbgemm's operators."""
    needs = {
        "generative_recommenders": "meta-recsys/generative-recommenders on PYTHONPATH",
        "fbgemm_gpu": "`pip install fbgemm-gpu-cpu`",
        "torchrec": "`pip install torchrec`",
    }
    if missing := [how for package, how in needs.items() if find_spec(package) is None]:
        pytest.skip(f"needs {' and '.join(missing)}")
    import_module("fbgemm_gpu")
    return import_module(f"generative_recommenders.{module}")


def inputs_for(sampler, options):
    rows = sampler.attention_inputs(LENGTHS, 2, 16, 24, FP32)
    is_tensor = ("num_targets", "attn_scale")
    return rows, {
        name: torch.tensor(value, device=sampler.device) if name in is_tensor else value
        for name, value in options.items()
    }


def last_rows(tensor, offsets, count):
    return tensor[(offsets[1:, None] + torch.arange(-count, 0, device=offsets.device)).flatten()]


def on_cpu(function, *args, **kwargs):
    def moved(value):
        return value.cpu() if torch.is_tensor(value) else value

    return function(*map(moved, args), **{name: moved(value) for name, value in kwargs.items()})


@pytest.mark.parametrize("options", OPTIONS, ids=str)
def test_both_functions_are_the_formula(sampler, options):
    (q, k, v, offsets), options = inputs_for(sampler, options)
    expected = _reference.attention(q, k, v, offsets, 80, alpha=0.3, **options)
    assert_close(ours.hstu_mha(80, 0.3, q, k, v, offsets, **options), expected)
    delta = ours.delta_hstu_mha(80, 0.3, last_rows(q, offsets, 5), k, v, offsets, **options)
    assert_close(delta, last_rows(expected, offsets, 5))


def test_what_is_not_honoured_is_refused(sampler):
    (q, k, v, offsets), _ = inputs_for(sampler, {})
    with pytest.raises(ValueError, match=r"dropout_pr: expected 0, .*got 0\.1"):
        ours.hstu_mha(80, 0.3, q, k, v, offsets, dropout_pr=0.1)
    with pytest.raises(ValueError, match="attn_scale: expected a constant"):
        ours.hstu_mha(80, 0.3, q, k, v, offsets, attn_scale=torch.ones((), requires_grad=True))
    with pytest.raises(ValueError, match=r"delta_q: expected .* 3 sequences, got 4 in all"):
        ours.delta_hstu_mha(80, 0.3, q[:4], k, v, offsets)


@pytest.mark.parametrize("name", ours.__all__)
def test_the_arguments_are_theirs(name):
    def arguments(module):
        parameters = inspect.signature(getattr(module, name)).parameters
        return [
            (key, None if key == "kernel" else each.default) for key, each in parameters.items()
        ]

    assert arguments(ours) == arguments(theirs("ops.hstu_attention"))


@pytest.mark.parametrize("options", OPTIONS + MORE_OPTIONS, ids=lambda options: "+".join(options))
def test_hstu_mha_and_its_gradients_are_theirs(sampler, options):
    (*rows, offsets), options = inputs_for(sampler, options)
    rows = [tensor.requires_grad_() for tensor in rows]
    expected = on_cpu(theirs("ops.hstu_attention").hstu_mha, 80, 0.3, *rows, offsets, **options)
    results = [
        (out.cpu(), *torch.autograd.grad(out.sin().sum(), rows))
        for out in (ours.hstu_mha(80, 0.3, *rows, offsets, **options), expected)
    ]
    assert_close(*results, rtol=1e-4, atol=1e-4)


@pytest.mark.parametrize("options", OPTIONS, ids=str)
def test_delta_hstu_mha_is_theirs(sampler, options):
    (q, k, v, offsets), options = inputs_for(sampler, options)
    arguments = (80, 0.3, last_rows(q, offsets, 5), k, v, offsets)
    expected = on_cpu(theirs("ops.hstu_attention").delta_hstu_mha, *arguments, **options)
    assert_close(ours.delta_hstu_mha(*arguments, **options).cpu(), expected)


@pytest.mark.parametrize(
    "options", [{}, {"use_group_norm": True}, {"target_aware": False}], ids=str
)
def test_their_layer_converts_and_takes_our_functions(options, monkeypatch):
    stu = theirs("modules.stu")
    config = stu.STULayerConfig(20, 2, 12, 8, max_attn_len=30, contextual_seq_len=2, **options)
    layer = stu.STULayer(config).eval()
    layer.set_hammer_kernel(theirs("common").HammerKernel.PYTORCH)
    torch.manual_seed(0)
    for weight in layer.parameters():
        torch.nn.init.normal_(weight, std=0.3)
    x, lengths, targets = (
        torch.randn(sum(LENGTHS), 20),
        torch.tensor(LENGTHS),
        torch.tensor([3, 0, 4]),
    )
    offsets = torch.nn.functional.pad(lengths.cumsum(0), (1, 0))
    expected = layer(x, lengths, offsets, 80, targets)

    converted = HSTULayer.from_stu(layer, 80)
    assert_close(converted(x, offsets, num_targets=targets), expected, rtol=1e-4, atol=1e-4)
    monkeypatch.setattr(theirs("ops.hstu_compute"), "hstu_mha", ours.hstu_mha)
    assert_close(layer(x, lengths, offsets, 80, targets), expected, rtol=1e-4, atol=1e-4)


def test_their_weights_load_without_their_code():
    options = {"uvqk_bias": True, "output_bias": False, "affine_norms": True, "concat_output": True}
    layer = HSTULayer(5, 2, 3, 4, time_bias=False, position_bias=False, **options)
    shapes = {
        "_input_norm_weight": [5],
        "_input_norm_bias": [5],
        "_uvqk_weight": [5, 28],
        "_uvqk_beta": [28],
        "_output_norm_weight": [8],
        "_output_norm_bias": [8],
        "_output_weight": [24, 5],
    }
    state = {name: torch.randn(shape) for name, shape in shapes.items()}
    layer.load_stu_state_dict(state)
    with pytest.raises(
        ValueError, match=r"state: expected this layer's weights .*\[5, 24\].*got .*\[5, 8\]"
    ):
        layer.load_stu_state_dict(
            state | {"_output_weight": torch.zeros(8, 5), "_uvqk_beta": torch.zeros(28)}
        )
    assert_same_bits(
        (layer.output.weight.T, layer.uvqk.bias), (state["_output_weight"], state["_uvqk_beta"])
    )


def stand_in_for_stu(**settings):
    layer = torch.nn.Module()
    source = HSTULayer(20, 2, 8, 12, **STU_OPTIONS)
    for theirs_name, name in STU_NAMES.items():
        weight = torch.randn_like(source.get_parameter(name)).t() * 0.3
        layer.register_parameter(theirs_name, torch.nn.Parameter(weight))
    own = {
        "embedding_dim": 20, "num_heads": 2, "attention_dim": 8, "hidden_dim": 12, "causal": True,
        "attn_alpha": 0.3, "output_dropout_ratio": 0.0, "max_attn_len": 0, "target_aware": True,
        "contextual_seq_len": 0, "use_group_norm": False,
    }  # fmt: skip
    vars(layer).update({f"_{name}": value for name, value in (own | settings).items()})
    return layer


def test_torcheasyrec_s_settings_are_obeyed_or_refused():
    layer, x, offsets = (
        stand_in_for_stu(scaling_seqlen=2048),
        torch.randn(9, 20),
        torch.tensor([0, 9]),
    )
    scaled = HSTULayer.from_stu(layer, 20)(x, offsets)
    layer._scaling_seqlen = -1
    assert torch.equal(scaled, HSTULayer.from_stu(layer, 20)(x, offsets, scale=1 / 2048))
    with pytest.raises(ValueError, match=r"^layer: expected one without semi-local attention"):
        HSTULayer.from_stu(stand_in_for_stu(sla_k1=4, sla_k2=2), 20)


@pytest.mark.parametrize("is_hooked", [False, True], ids=["whole", "by parts"])
def test_a_converted_layer_casts_its_weights_to_the_rows_type(sampler, is_hooked):
    layer = HSTULayer.from_stu(stand_in_for_stu(), 20).to(sampler.device)
    if is_hooked:
        layer.dropout.register_forward_hook(lambda *_: None)
    x, offsets = sampler.normal(9, 20), torch.tensor([0, 9], device=sampler.device)
    out = layer(x.bfloat16(), offsets)
    assert_close(out, layer(x, offsets).bfloat16(), rtol=0.05, atol=0.1)
    out.sum().backward()
    assert {weight.grad.dtype for weight in layer.parameters()} == {torch.float32}
