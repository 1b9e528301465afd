"""Each argument of everything public, as each wrong type: the right result, or a ValueError."""

import re

import numpy as np
import pytest
import torch
from torch import Tensor, nn
from torch.testing import assert_close

import hyperfuse
from attention_helpers import with_relative_bias
from helpers import FP32, assert_same_bits
from hyperfuse import hstu, mhc
from hyperfuse._cli.samples import Sampler, as_tuple
from hyperfuse.integrations.generative_recommenders import hstu_mha
from hyperfuse.integrations.transformers import patch, unpatch
from hyperfuse.nn import HSTULayer, HyperConnection, HyperHead, HyperStack
from public_calls import (
    FUNCTIONS,
    D,
    attention_arguments,
    function_arguments,
    layer_calls,
    new_layer,
    new_stack,
    other_calls,
    seeded,
)

NAMES = [*FUNCTIONS, "RelativeBias", *layer_calls(), *other_calls()]
SKIP = object()


def good_call(name):
    """New every time, since a call changes its cache."""
    if name in FUNCTIONS:
        return FUNCTIONS[name], function_arguments(name)
    if name == "RelativeBias":
        arguments = attention_arguments(Sampler("cpu"))
        members = {name: arguments[name] for name in hstu.RelativeBias._fields}
        others = {name: value for name, value in arguments.items() if name not in members}
        return lambda **given: hstu.attention(**with_relative_bias(others | given)), members
    return (layer_calls() if name in layer_calls() else other_calls())[name]


def as_list(value):
    if isinstance(value, list):
        return [value] * len(value)
    return value.tolist() if isinstance(value, Tensor) else [value]


def as_float(value):
    if isinstance(value, Tensor):
        return SKIP if value.is_floating_point() else value.double()
    return float(value) if type(value) is int else SKIP


def on_meta(value):
    if isinstance(value, Tensor | nn.Module):
        return value.to("meta")
    return torch.tensor(value if isinstance(value, int | float) else 1, device="meta")


def with_gradient(value):
    tensor = torch.as_tensor(value if isinstance(value, Tensor | int | float) else 1.0)
    return (tensor if tensor.is_floating_point() else tensor.double()).clone().requires_grad_()


def as_numpy_scalar(value):
    return np.asarray(value)[()] if isinstance(value, int | float) else SKIP


def as_one_value_tensor(value):
    return torch.from_numpy(np.asarray(value)) if isinstance(value, int | float) else SKIP


def outcome(result):
    """What can be compared: a module's tensors and settings, or the results."""
    if not isinstance(result, nn.Module):
        return [each.detach() for each in as_tuple(result) if each is not None], None
    settings = {key: value for key, value in vars(result).items() if not key.startswith("_")}
    plain = {key: repr(value) for key, value in settings.items() if isinstance(value, int | float)}
    return [*result.parameters(), *result.buffers()], (plain, getattr(result, "_settings", None))


def assert_same_outcome(result, expected, label):
    (tensors, settings), (expected_tensors, expected_settings) = outcome(result), outcome(expected)
    assert settings == expected_settings, label
    assert_close(tensors, expected_tensors, rtol=0, atol=0, msg=label)


def each_change(name, change):
    """Yields an argument's name, its new value, and the call's result or ValueError."""
    for argument in good_call(name)[1]:
        function, arguments = good_call(name)
        if (value := change(arguments[argument])) is SKIP:
            continue
        try:
            yield argument, value, seeded(function, **arguments | {argument: value})
        except ValueError as error:
            yield argument, value, error


def assert_names(error, argument):
    assert re.match(rf"{argument}(\[\d\])?: expected ", str(error)), f"{argument}: {error}"
    assert ", got " in str(error)
    assert "\n" not in str(error)


def expected_of(name, **changes):
    function, arguments = good_call(name)
    return seeded(
        function,
        **{key: value for key, value in (arguments | changes).items() if value is not SKIP},
    )


def test_everything_public_is_covered():
    layers = {*hyperfuse.nn.__all__} - {"parameter_groups"}
    assert {f"{name}()" for name in layers} <= {*NAMES}
    assert layers - {*NAMES} == {
        "HSTUCache",
        "PagedCache",
    }  # They have no `forward`.


@pytest.mark.parametrize("name", NAMES)
def test_none_is_the_default_or_refused(name):
    for argument, _, result in each_change(name, lambda _: None):
        if isinstance(result, ValueError):
            assert_names(result, argument)
        elif argument.startswith("seqused"):  # They have no default.
            assert_same_outcome(result, expected_of(name), argument)
        elif name == "swish_layer_norm" or (name, argument) == (
            "cuda_hstu_attn_varlen",
            "num_targets",
        ):
            neutral = good_call(name)[1][argument] * 0 + (argument == "weight")  # Nor have these.
            assert_same_outcome(result, expected_of(name, **{argument: neutral}), argument)
        elif (name, argument) == ("triton_hstu_attention_fwd", "mask"):  # It has no default.
            assert_same_outcome(result, expected_of(name, mask=torch.ones(1, 1, 4, 4)), argument)
        elif argument == "sampled":  # Nor has this.
            every_item = torch.arange(len(good_call(name)[1]["table"]))
            assert_same_outcome(result, expected_of(name, sampled=every_item), argument)
        elif argument in ("comb", "h_res"):  # Nor have these.
            comb = good_call(name)[1][argument]
            identity = torch.eye(comb.shape[-1]).expand_as(comb)
            assert_same_outcome(result, expected_of(name, **{argument: identity}), argument)
        else:
            assert_same_outcome(result, expected_of(name, **{argument: SKIP}), argument)


@pytest.mark.parametrize("change", [as_list, as_float, on_meta, with_gradient])
@pytest.mark.parametrize("name", NAMES)
def test_another_type_is_obeyed_or_refused(name, change):
    expected = expected_of(name)
    for argument, value, result in each_change(name, change):
        if isinstance(result, ValueError):
            assert_names(result, argument)
        elif change is on_meta and argument == "stack":
            assert all(buffer.is_meta for buffer in result.buffers())
        elif change is on_meta and len(as_tensors(good_call(name)[1])) == 1 and name in FUNCTIONS:
            first, wanted = as_tuple(result)[0], as_tuple(expected)[0]
            assert (first.is_meta, first.shape) == (True, wanted.shape) or argument == "kernel"
        else:
            assert_same_outcome(result, expected, argument)
            if change is with_gradient:
                assert_gets_gradient(name, argument, value, result)


def as_tensors(arguments):
    return [value for value in arguments.values() if isinstance(value, Tensor)]


def assert_gets_gradient(name, argument, value, result):
    """Buckets and ranks are steps, a cached call has no gradient, and `kernel` may be anything."""
    if "times" in argument or argument == "kernel" or name.startswith(("cached", "paged", "rank")):
        return
    total = sum(each.sum() for each in as_tuple(result) if each is not None)
    if any(word in name for word in ("backward", "bwd", "gradient", "top_k")):
        with pytest.raises(NotImplementedError, match="has no backward"):
            total.backward()
    else:
        total.backward()
        assert value.grad is not None, argument


@pytest.mark.parametrize("change", [as_numpy_scalar, as_one_value_tensor])
@pytest.mark.parametrize("name", NAMES)
def test_a_number_may_come_from_numpy_or_a_tensor(name, change):
    expected = expected_of(name)
    for argument, value, result in each_change(name, change):
        if argument == "scale" and isinstance(value, Tensor) and "()" not in name:
            assert_names(result, argument)  # As a tensor, it must be fp32.
        else:
            assert not isinstance(result, ValueError), result
            assert_same_outcome(result, expected, argument)


@pytest.mark.parametrize("name", ["pre", "sinkhorn", "attention", "time_bias", "time_buckets"])
def test_an_integer_past_64_bits(name):
    changes = [*each_change(name, lambda value: 2**70 if type(value) is int else SKIP)]
    assert changes
    for argument, _, result in changes:
        assert_names(result, argument)


@pytest.mark.parametrize(
    ("call", "argument"),
    [
        (hyperfuse.explain, "function"),
        (patch, "model"),
        (unpatch, "model"),
        (lambda value: HSTULayer.from_stu(value, 9), "layer"),
        (lambda value: new_layer().load_stu_state_dict(value), "state"),
        (lambda value: HyperStack([nn.Tanh()], D, eps=value), "eps"),
        (
            lambda value: new_stack(shifted=True, streams_in=True)(torch.zeros(1, 4, D), value),
            "gate",
        ),
    ],
)
@pytest.mark.parametrize("value", [None, [1], torch.ones(2, device="meta")], ids=repr)
def test_the_remaining_arguments(call, argument, value):
    if call is patch:
        pytest.importorskip("transformers")
    with pytest.raises(ValueError, match=f"^{argument}: expected "):
        call(value)


@pytest.mark.parametrize("name", layer_calls())
def test_a_layer_on_the_meta_device_refuses_real_inputs_and_takes_meta_ones(name):
    expected = as_tuple(expected_of(name))
    layer, arguments = good_call(name)
    with pytest.raises(ValueError, match=r"^(fn|x): expected a tensor on .*meta"):
        layer.to("meta")(**arguments)
    movable = {key: each for key, each in arguments.items() if isinstance(each, Tensor | nn.Module)}
    results = as_tuple(layer(**arguments | {key: on_meta(each) for key, each in movable.items()}))
    assert [(each.is_meta, each.shape) for each in results] == [(True, e.shape) for e in expected]


@pytest.mark.parametrize("kind", [HyperConnection, HyperHead])
def test_a_compiled_layer_on_the_meta_device_refuses_real_inputs(kind):
    torch.compiler.reset()
    with pytest.raises(ValueError, match="fn: expected a tensor on cpu, got one on meta"):
        torch.compile(kind(D, device="meta"), backend="aot_eager")(torch.zeros(2, 4, D))


def test_an_exported_program_refuses_a_meta_tensor():
    class Attend(nn.Module):
        def forward(self, q, offsets):
            return hstu.attention(q, q, q, offsets, 4)

    q, offsets = torch.ones(4, 1, D), torch.tensor([0, 4])
    graph = torch.export.export(Attend(), (q, offsets)).graph_module
    with pytest.raises(ValueError, match="seq_offsets: expected a tensor on cpu, got one on meta"):
        graph(q, offsets.to("meta"))


def test_an_integer_serves_as_a_float_or_a_flag():
    inputs = Sampler("cpu").mhc_inputs("pre", 3, 4, D, FP32)
    assert_same_bits(mhc.pre(*inputs, post_mult=3), mhc.pre(*inputs, post_mult=3.0))
    assert_same_bits(expected_of("attention", causal=0), expected_of("attention", causal=False))


@pytest.mark.large
@pytest.mark.parametrize(
    "number",
    [lambda _: 1, lambda _: 1 / np.sqrt(16), lambda _: np.float32(0.5), lambda x: x.new_ones(())],
    ids=["int", "computed by NumPy", "float32", "tensor"],
)
@pytest.mark.parametrize("is_input", [False, True])
def test_any_number_compiles_to_one_graph(best_device, number, is_input):
    torch.compiler.reset()
    sampler = Sampler(best_device)
    q, k, v, offsets = sampler.attention_inputs([5, 9], 2, 16, 16, torch.float32)
    x, *weights = sampler.mhc_inputs("pre", 3, 4, 16, torch.float32)

    def model(q, given):
        value = given if is_input else number(q)
        return (
            hstu.attention(q, k, v, offsets, offsets.diff().max(), alpha=value),
            hstu_mha(np.int64(9), value, q, k, v, offsets, causal=1, dropout_pr=0),
            mhc.pre(x, *weights, post_mult=value)[1],
        )

    results = []
    for each in (model, torch.compile(model, fullgraph=True, backend="aot_eager")):
        found = each(q.requires_grad_(), number(q))
        results.append((found, torch.autograd.grad(found[0].sum(), q)))
    torch.testing.assert_close(*results)
