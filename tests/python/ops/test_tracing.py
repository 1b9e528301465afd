"""Functions and layers under `torch.fx` and `torch.export`."""

import copy
import io
import pickle

import pytest
import torch
from torch import Tensor, nn
from torch.fx import symbolic_trace
from torch.testing import assert_close

from helpers import assert_same_bits
from hyperfuse import hstu
from hyperfuse._cli.samples import as_tuple
from hyperfuse.nn import HyperStack
from programs import run_program
from public_calls import FUNCTIONS, D, function_arguments, layer_calls, new_layer, new_stack


class Caller(nn.Module):
    """A model that gives a layer or function its tensors, and holds its other arguments."""

    def __init__(self, callee, arguments):
        super().__init__()
        self.callee, self.cache = callee, arguments.get("cache")
        self.inputs = {
            key: each
            for key, each in arguments.items()
            if isinstance(each, Tensor) or key == "parts"
        }
        self.names = [*self.inputs]
        self.settings = {key: each for key, each in arguments.items() if key not in self.inputs}

    def forward(self, inputs):
        arguments = self.settings | {name: inputs[name] for name in self.names}
        if self.cache is not None:
            arguments["cache"] = self.cache
        return self.callee(**arguments)


def caller_of(name):
    if name in FUNCTIONS:
        arguments = function_arguments(name)
        return Caller(
            FUNCTIONS[name],
            {key: each for key, each in arguments.items() if key != "relative_bias"},
        )
    layer, arguments = layer_calls()[name]
    return Caller(
        layer, {key: each for key, each in arguments.items() if key not in ("bias", "mask")}
    )


@pytest.mark.parametrize("name", FUNCTIONS)
def test_fx_traces_a_function_itself(name):
    arguments = function_arguments(name)
    traced = pickle.loads(pickle.dumps(symbolic_trace(FUNCTIONS[name])))
    assert_same_bits(traced(**arguments), FUNCTIONS[name](**arguments))


@pytest.mark.parametrize("name", [*FUNCTIONS, *layer_calls()])
def test_fx_traces_a_model(name):
    model, traced = caller_of(name), symbolic_trace(caller_of(name))
    for _ in range(2):
        assert_same_bits(traced(model.inputs), model(model.inputs))


@pytest.mark.parametrize("name", layer_calls())
def test_fx_traces_a_layer_itself(name):
    def call(change):
        layer, arguments = layer_calls()[name]
        named = ("x", "h", "post", "comb", "gate", "seq_offsets", "timestamps", "cache")
        module = change(layer)
        return [module(**{key: arguments[key] for key in named if key in arguments}) for _ in "ab"]

    assert_close(call(symbolic_trace), call(lambda layer: layer), rtol=0, atol=0)


def test_a_layer_traced_itself_refuses_further_arguments():
    x, offsets = torch.zeros(2, D), torch.tensor([0, 2])
    with pytest.raises(ValueError, match=r"options: expected none, .*trace a module that calls it"):
        symbolic_trace(new_layer(time_bias=False))(x, offsets, causal=False)
    with pytest.raises(ValueError, match="args: expected none"):
        symbolic_trace(new_stack())(x, 1)


def test_fx_traces_a_relative_bias_made_of_proxies():
    def attend(q, offsets, weights):
        return hstu.attention(
            q, q, q, offsets, 4, relative_bias=hstu.RelativeBias(position_weights=weights)
        )

    inputs = torch.randn(4, 1, D), torch.tensor([0, 4]), torch.randn(5)
    assert_same_bits(symbolic_trace(attend)(*inputs), attend(*inputs))


@pytest.mark.parametrize("options", [{"shifted": True}, {"checkpoint_every": 1}], ids=str)
def test_fx_traces_stages_whose_sublayers_return_tuples(options):
    class Stages(nn.Module):
        def __init__(self):
            super().__init__()
            self.first = HyperStack([nn.GRU(D, D), nn.Tanh()], D, streams_out=True, **options)
            self.second = new_stack(streams_in=True, **options)

        def forward(self, x):
            return self.second(*as_tuple(self.first(x)))

    model, x = Stages().eval(), torch.randn(3, D)
    assert_same_bits(symbolic_trace(model)(x), model(x))


def test_a_traced_model_still_checks_and_can_be_compiled():
    model = caller_of("cached HSTULayer")
    traced = symbolic_trace(copy.deepcopy(model))
    with pytest.raises(ValueError, match=r"x: expected shape \[total, 8\], got \[8, 7\]"):
        traced(model.inputs | {"x": torch.zeros(8, 7)})
    torch.compiler.reset()
    compiled = torch.compile(traced, fullgraph=True, backend="aot_eager")
    for _ in range(2):
        assert_close(compiled(model.inputs), model(model.inputs))


@pytest.mark.parametrize("name", FUNCTIONS)
def test_export_of_a_function(name):
    model = caller_of(name)
    program = torch.export.export(model, (model.inputs,))
    assert_same_bits(program.module()(model.inputs), model(model.inputs))


@pytest.mark.parametrize("strict", [False, True], ids=["default", "strict"])
@pytest.mark.parametrize("name", [name for name in layer_calls() if "cached" not in name])
def test_a_layer_exported_without_gradients_still_trains(name, strict):
    def gradients(module):
        loss = sum(result.sin().sum() for result in as_tuple(module(model.inputs)))
        weights = dict(module.named_parameters())
        return dict(zip(weights, torch.autograd.grad(loss, [*weights.values()]), strict=True))

    model, file = caller_of(name), io.BytesIO()
    with torch.no_grad():
        torch.export.save(torch.export.export(model, (model.inputs,), strict=strict), file)
    assert_close(gradients(torch.export.load(file).module()), gradients(model))


@pytest.mark.large
def test_loading_a_program_needs_the_import(tmp_path):
    """docs/deployment.md quotes the message."""
    model, path = caller_of("HyperHead"), tmp_path / "head.pt2"
    torch.export.save(torch.export.export(model, (model.inputs,)), path)
    done = run_program("-c", "import sys, torch; torch.export.load(sys.argv[1])", path)
    assert done.returncode != 0
    assert "torch.ops.hyperfuse.mhc_head" in done.stderr


@pytest.mark.skipif(not hasattr(torch.jit, "trace"), reason="this torch has no torch.jit.trace")
@pytest.mark.parametrize("name", ["HSTULayer", "HSTUStack", "HyperStack", "HyperHead"])
def test_jit_trace_saves_and_loads_a_layer(name, tmp_path):
    layer, arguments = layer_calls()[name]
    inputs = [arguments[key] for key in ("x", "seq_offsets", "timestamps") if key in arguments]
    torch.jit.trace(layer, tuple(inputs)).save(tmp_path / "layer.pt")
    loaded = torch.jit.load(tmp_path / "layer.pt")
    # It serves other sizes, and has gradients.
    inputs = [
        each if each.dim() == 1 and len(each) < 5 else torch.cat([each] * 2) for each in inputs
    ]
    x = inputs[0].requires_grad_()
    results = [each(*inputs) for each in (loaded, layer)]
    torch.testing.assert_close(*results)
    torch.testing.assert_close(*(torch.autograd.grad(each.square().sum(), x) for each in results))
