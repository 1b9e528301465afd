"""The operators under `torch.func`, the FLOP counter, and settings that vary when compiled."""

import pytest
import torch
from torch import Tensor
from torch._dynamo.testing import CompileCounterWithBackend
from torch.autograd import forward_ad
from torch.func import grad, jacrev, jvp, vjp, vmap
from torch.testing import assert_close
from torch.utils.flop_counter import FlopCounterMode

from attention_helpers import sample_call
from helpers import FP32, assert_same_bits
from hyperfuse import hstu, mhc
from hyperfuse._cli.samples import Sampler, as_tuple
from public_calls import FUNCTIONS, function_arguments, layer_calls

DIFFERENTIABLE = [*mhc.__all__, "attention", "time_bias"]
each_operator = pytest.mark.parametrize("name", DIFFERENTIABLE)


def of_floats(name, device="cpu"):
    """The operator as a function of the tensors that have gradients, and those."""
    arguments = function_arguments(name, device)
    floats = {
        key: value
        for key, value in arguments.items()
        if isinstance(value, Tensor) and value.is_floating_point() and key != "mask"
    }

    def function(*tensors):
        return as_tuple(FUNCTIONS[name](**arguments | dict(zip(floats, tensors, strict=True))))

    return function, tuple(floats.values())


def loss_of(function):
    return lambda *tensors: sum(result.sin().sum() for result in function(*tensors))


def autograd_gradients(loss, inputs):
    leaves = [tensor.detach().requires_grad_() for tensor in inputs]
    return torch.autograd.grad(loss(*leaves), leaves)


@each_operator
def test_forward_mode_is_an_error(name):
    function, inputs = of_floats(name)
    with pytest.raises(NotImplementedError, match="has no forward-mode derivative"):
        jvp(function, inputs, inputs)
    with forward_ad.dual_level(), pytest.raises(NotImplementedError, match="no forward-mode"):
        function(forward_ad.make_dual(inputs[0], inputs[0]), *inputs[1:])


@pytest.mark.parametrize("argument", ["scale", "mask"])
def test_a_constant_that_requires_a_gradient_is_an_error(sampler, argument):
    call = sample_call(sampler, [5], 1, (8, 8), FP32, scale="one", mask=(1, 1, FP32))
    value = call.arguments[argument]

    def loss(constant):
        return hstu.attention(**call.arguments | {argument: constant}).sum()

    message = f"{argument}: expected a constant, got a tensor that requires a gradient"
    with pytest.raises(ValueError, match=message):
        grad(loss)(value)
    with pytest.raises(ValueError, match=message):
        loss(value.requires_grad_())
    with torch.no_grad():
        assert_same_bits(loss(value), loss(value.detach()))


@each_operator
def test_grad_and_vjp(device, name):
    function, inputs = of_floats(name, device)
    expected = autograd_gradients(loss_of(function), inputs)
    assert_close(grad(loss_of(function), tuple(range(len(inputs))))(*inputs), expected)
    results, pull_back = vjp(function, *inputs)
    assert_close(pull_back(tuple(result.cos() for result in results)), expected)


@each_operator
@pytest.mark.parametrize("count", [0, 3])
def test_vmap_over_each_tensor(name, count):
    function, inputs = of_floats(name)
    for index, tensor in enumerate(inputs):
        batch = tensor[..., None] * torch.arange(1.0, 4.0)

        def of_one(value, index=index):
            return function(*inputs[:index], value, *inputs[index + 1 :])

        expected = zip(*map(of_one, batch.unbind(-1)), strict=True)
        expected = tuple(torch.stack(results)[:count] for results in expected)
        assert_same_bits(vmap(of_one, -1)(batch[..., :count]), expected)


def test_per_token_gradients_sum_to_the_batch_gradient(sampler):
    x, fn, scale, base = sampler.mhc_inputs("pre", 5, 4, 16, FP32)
    loss = loss_of(lambda fn, x: mhc.pre(x, fn, scale, base))
    per_token = vmap(grad(loss), (None, 0))(fn, x)
    assert_close(per_token.sum(0), autograd_gradients(loss, (fn, x))[0], rtol=1e-4, atol=1e-4)


@each_operator
def test_vectorised_jacobians(device, name):
    function, inputs = of_floats(name, device)

    def few(*tensors):
        return sum(result.flatten()[-3:] for result in function(*tensors))

    expected = torch.autograd.functional.jacobian(few, inputs)
    assert_close(torch.autograd.functional.jacobian(few, inputs, vectorize=True), expected)
    assert_close(jacrev(few, tuple(range(len(inputs))))(*inputs), expected)


@pytest.mark.parametrize("name", [name for name in layer_calls() if "cached" not in name])
def test_per_sample_gradients_of_a_layer(name):
    layer, arguments = layer_calls()[name]
    batch = torch.stack([arguments["x"], arguments["x"].cos()])

    def loss(weights, x):
        results = torch.func.functional_call(layer, weights, (), arguments | {"x": x})
        return sum(result.sin().sum() for result in as_tuple(results))

    weights = dict(layer.named_parameters())
    per_sample = vmap(grad(loss), (None, 0))(weights, batch)
    for index, x in enumerate(batch):
        expected = torch.autograd.grad(loss(weights, x), [*weights.values()])
        assert_close([each[index] for each in per_sample.values()], [*expected])


def flops_of(function, *args):
    with FlopCounterMode(display=False) as counter:
        function(*args)
    return counter.get_total_flops()


@pytest.mark.parametrize(
    ("options", "twice_the_pairs"),
    [
        ({}, 30**2 + 7**2),
        ({"spare": 5}, 30**2 + 7**2),
        ({"causal": False}, 2 * (30**2 + 7**2)),
        ({"queries": [2, 7]}, 30**2 - 28**2 + 7**2),
    ],
    ids=str,
)
def test_the_flops_of_attention(sampler, options, twice_the_pairs):
    call = sample_call(sampler, [30, 7], 2, (16, 8), FP32, **options)
    forward = twice_the_pairs * 2 * (16 + 8)
    assert flops_of(lambda: hstu.attention(**call.arguments)) == forward
    assert flops_of(call.run) == 3.5 * forward


def test_sequences_without_values_count_as_equally_long():
    call = sample_call(Sampler("cpu"), [30, 10], 2, (16, 8), FP32).map(lambda t: t.to("meta"))
    assert flops_of(call.run) == 3.5 * 2 * 20**2 * 2 * (16 + 8)


@pytest.mark.parametrize(
    ("name", "per_value"),
    [("pre", 25), ("post", 5), ("post_pre", 30), ("post_pre_shifted", 30), ("head", 5)],
)
def test_the_flops_of_mhc(sampler, name, per_value):
    inputs, operator = sampler.mhc_inputs(name, 7, 4, 16, FP32), getattr(mhc, name)
    forward = 2 * 7 * 4 * 16 * per_value
    assert flops_of(operator, *inputs) == forward
    loss = loss_of(lambda *tensors: as_tuple(operator(*tensors)))
    assert flops_of(autograd_gradients, loss, inputs) == 3 * forward


@pytest.mark.large
@pytest.mark.parametrize(
    ("name", "setting", "backend"),
    [
        ("attention", "scale", "inductor"),
        ("attention", "alpha", "inductor"),
        ("post_pre", "post_mult", "aot_eager"),
        ("head", "norm_eps", "aot_eager"),
        ("sinkhorn", "eps", "aot_eager"),
        ("time_bias", "bucket_divisor", "aot_eager"),
    ],
)
@pytest.mark.parametrize("computed", [False, True], ids=["float", "from an integer"])
def test_a_float_that_varies_does_not_recompile(best_device, name, setting, backend, computed):
    arguments = function_arguments(name, best_device)
    trained = next(iter(arguments))

    def run(tensor, number):
        changes = {trained: tensor, setting: 1 / number if computed else number}
        return as_tuple(FUNCTIONS[name](**arguments | changes))

    torch.compiler.reset()
    counter = CompileCounterWithBackend(backend)
    compiled = torch.compile(run, fullgraph=True, dynamic=True, backend=counter)
    for count in range(2, 14):
        results = []
        for function in (compiled, run):
            leaf = arguments[trained].detach().requires_grad_()
            outputs = function(leaf, count if computed else 1 / count)
            results.append((*outputs, *torch.autograd.grad(outputs, leaf, outputs)))
        assert_same_bits(*results)
    assert counter.frame_count <= 3


@pytest.mark.large
def test_a_replayed_graph_never_keeps_an_old_float(gpu):
    q, k, v, offsets = Sampler(gpu).attention_inputs([50], 2, 32, 32, FP32)

    def run(q, alpha):
        return hstu.attention(q.sin(), k, v, offsets, 50, alpha=alpha).cos()

    torch.compiler.reset()
    compiled = torch.compile(run, fullgraph=True, dynamic=True, mode="reduce-overhead")
    for count in range(2, 8):
        torch.compiler.cudagraph_mark_step_begin()
        assert_close(compiled(q, 1 / count), run(q, 1 / count))


@pytest.mark.parametrize("name", layer_calls())
def test_defaults_and_the_settings_of_a_layer_stay_constants(name):
    layer, arguments = layer_calls()[name]
    tensors = {key: each for key, each in arguments.items() if not isinstance(each, int | float)}
    if "Hyper" in name:
        for module in layer.modules():
            module.eps = 1e-3
    torch.compiler.reset()
    counter = CompileCounterWithBackend("aot_eager")
    torch.compile(layer, fullgraph=True, dynamic=True, backend=counter)(**tensors)
    targets = [str(node.target) for node in counter.graphs[-1].graph.nodes]
    assert any("hyperfuse" in target for target in targets)
    assert not any("_dynamic" in target for target in targets)
