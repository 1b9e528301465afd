"""The norms, SiLU, the gate with dropout, and a bias's gradient."""

import pytest
import torch
from torch.testing import assert_close

from helpers import (
    BF16,
    FP16,
    FP32,
    assert_same_bits,
    assert_within,
    by_speed,
    each_dtype,
    each_layout,
    gradients,
)
from hyperfuse import _reference, hstu
from hyperfuse._cli.samples import Sampler, as_tuple
from hyperfuse._reference.hstu_layer import philox
from layer_helpers import (
    NAMES,
    assert_layer_call_accurate,
    grads_for,
    run_both_ways,
    sample_layer_call,
)

each_operator = pytest.mark.parametrize("name", NAMES)
FULL_GATE = {"concat": True, "dropout": 0.3}


def full_call(sampler, name, rows, heads, size, dtype):
    settings = FULL_GATE if name == "gated_norm" else {}
    return sample_layer_call(sampler, name, rows, heads, size, dtype, weights=dtype, **settings)


@each_dtype
@each_operator
@pytest.mark.parametrize(("heads", "size"), [(1, 7), (3, 8), (1, 50), (8, 64), (5, 201), (16, 256)])
def test_accuracy(sampler, name, heads, size, dtype):
    assert_layer_call_accurate(name, *full_call(sampler, name, 37, heads, size, dtype))


@each_operator
def test_more_rows_than_threads(sampler, name):
    rows = by_speed(sampler.device, 70_001, 17_001, 300)
    assert_layer_call_accurate(name, *full_call(sampler, name, rows, 2, 32, BF16))


@each_dtype
@pytest.mark.parametrize("concat", [False, True])
@pytest.mark.parametrize(("heads", "size"), [(1, 256), (3, 50), (8, 32), (70, 64)])
def test_the_group_norm(sampler, heads, size, concat, dtype):
    settings = {"group_norm": True, "concat": concat, "dropout": 0.2, "eps": 0.1}
    call = sample_layer_call(
        sampler, "gated_norm", 29, heads, size, dtype, weights=dtype, **settings
    )
    assert_layer_call_accurate("gated_norm", *call)


def test_the_group_norm_is_pytorchs(sampler):
    x, u, weight, bias = (sampler.normal(*shape) for shape in ((9, 3, 8), (9, 24), (3,), (3,)))
    expected = torch.nn.functional.silu(u) * torch.group_norm(x, 3, weight, bias, 0.1).flatten(1)
    assert_close(hstu.gated_norm(x, u, weight, bias, eps=0.1, group_norm=True), expected)


@pytest.mark.parametrize("dtype", [BF16, FP16], ids=str)
@pytest.mark.parametrize("size", [50, 4096])
@pytest.mark.parametrize("name", ["layer_norm", "add_layer_norm"])
def test_a_float32_residual_and_weights(sampler, name, size, dtype):
    call = sample_layer_call(
        sampler, name, 33, 1, size, dtype, weights=FP32, residual=FP32, eps=0.5
    )
    assert_layer_call_accurate(name, *call)


@pytest.mark.parametrize("name", ["layer_norm", "add_layer_norm", "gated_norm"])
@pytest.mark.parametrize("given", [[], ["weight"], ["bias"]], ids=str)
def test_either_weight_may_be_absent(sampler, name, given):
    inputs, _ = sample_layer_call(sampler, name, 20, 2, 12, FP32)
    inputs += [sampler.normal(24) for _ in given]

    def through(module):
        def call(*tensors):
            count = len(tensors) - len(given)
            return getattr(module, name)(
                *tensors[:count], **dict(zip(given, tensors[count:], strict=True))
            )

        results = as_tuple(call(*inputs))
        return results + gradients(call, inputs, grads_for(results))

    assert_close(through(hstu), through(_reference), rtol=1e-4, atol=1e-5)


@pytest.mark.parametrize("used", [0, 1])
def test_either_result_of_add_layer_norm_may_be_unused(sampler, used):
    inputs, _ = sample_layer_call(sampler, "add_layer_norm", 9, 1, 24, FP32, weights=FP32)
    grads = [sampler.normal(9, 24) if index == used else None for index in range(2)]
    ways = (gradients(module.add_layer_norm, inputs, grads) for module in (hstu, _reference))
    assert_close(*ways, rtol=1e-4, atol=1e-5)


def test_a_large_mean_costs_no_accuracy(sampler):
    x = 1000 + sampler.normal(16, 512)
    assert_close(hstu.layer_norm(x).double(), _reference.layer_norm(x.double()), rtol=0, atol=1e-3)
    assert not hstu.layer_norm(torch.full((3, 200), 3.0, device=x.device)).any()


def test_an_eps_of_zero_leaves_the_weights_gradients_finite(sampler):
    call = sample_layer_call(sampler, "layer_norm", 13, 1, 24, FP32, weights=FP32, eps=0.0)
    assert_layer_call_accurate("layer_norm", *call)


@each_dtype
@pytest.mark.parametrize(
    "shape", [(1, 1), (0, 5), (3, 0), (700, 50), (20_001, 64), (9, 9000)], ids=str
)
def test_bias_gradient(sampler, shape, dtype):
    grad = sampler.normal(*shape, dtype=dtype)
    for wanted in (None, FP32):
        ways = (module.bias_gradient(grad, dtype=wanted) for module in (hstu, _reference))
        assert_within(2, "sums", *ways, grad.double().sum(0))


@each_operator
@each_layout
def test_any_layout(sampler, name, layout):
    inputs, settings = full_call(sampler, name, 21, 2, 16, BF16)
    expected = run_both_ways(name, inputs, settings)
    assert_same_bits(run_both_ways(name, [*map(layout, inputs)], settings), expected)
    function, results = getattr(hstu, name), expected[: -len(inputs)]
    grads = [*map(layout, grads_for(results))]
    assert_same_bits(gradients(function, inputs, grads, **settings), expected[len(results) :])


@each_operator
def test_no_rows(sampler, name):
    inputs, settings = full_call(sampler, name, 0, 2, 16, BF16)
    grads = run_both_ways(name, inputs, settings)[-len(inputs) :]
    assert_same_bits(grads, tuple(map(torch.zeros_like, inputs)))


@each_operator
@pytest.mark.parametrize("size", [5, 256])
def test_a_rows_bits_depend_on_no_other_row(sampler, name, size):
    inputs, settings = full_call(sampler, name, 300, 4, size, BF16)
    results = as_tuple(getattr(hstu, name)(*inputs, **settings))
    grads = grads_for(results)

    def first_rows(inputs, grads):
        function = getattr(hstu, name)
        ways = as_tuple(function(*inputs, **settings)) + gradients(
            function, inputs, grads, **settings
        )
        return tuple(each[:7] for each in ways if each.dim() > 1)

    alone = [
        [each[:7] if each.dim() > 1 else each for each in tensors] for tensors in (inputs, grads)
    ]
    for tensor in (*inputs, *grads):
        if tensor.dim() > 1:
            tensor[7:] = torch.nan
    assert_same_bits(first_rows(inputs, grads), first_rows(*alone))


def test_philox_gives_its_authors_answers():
    def answer(word, key):
        return [int(each) for each in philox([torch.tensor(word)] * 4, torch.tensor(key))]

    assert answer(0, 0) == [0x5F6FB709, 0x0D893F64, 0x4F121F81, 0x4F730A48]
    assert answer(2**32 - 1, -1) == [0x5207DDC2, 0x45165E59, 0x4D8EE751, 0x8C52F662]


@pytest.mark.parametrize("share", [0.1, 0.5, 1.0])
def test_dropout_keeps_the_mean_and_follows_the_seed(sampler, share):
    x, u = torch.ones(500, 4, 64, device=sampler.device), sampler.normal(500, 256)

    def dropped():
        return hstu.gated_norm(x, u, concat=True, dropout=share)[:, 256:512]

    torch.manual_seed(3)
    first, second = dropped(), dropped()
    torch.manual_seed(3)
    assert_same_bits(dropped(), first)
    assert float((first == 0).float().mean()) == pytest.approx(share, abs=0.005)
    assert float(first.mean()) == pytest.approx(float(share < 1), abs=0.01)
    both = (first == 0) & (second == 0)
    assert float(both.float().mean()) == pytest.approx(share**2, abs=0.005)


@each_operator
def test_gradcheck(name):
    inputs, settings = full_call(Sampler("cpu"), name, 3, 2, 3, torch.float64)
    leaves = [each.requires_grad_() for each in inputs]
    assert torch.autograd.gradcheck(
        lambda *tensors: getattr(hstu, name)(*tensors, **settings), leaves
    )


@pytest.mark.large
@each_operator
def test_past_32_bit_indices(hopper, name):
    inputs, settings = sample_layer_call(Sampler(hopper), name, 4, 16, 256, BF16)
    rows = 2**31 // 4096 + 4
    vast = [each.repeat(rows // 4, *[1] * (each.dim() - 1)) for each in inputs]
    function = getattr(hstu, name)
    results = as_tuple(function(*vast, **settings))
    assert_same_bits(tuple(each[-4:] for each in results), as_tuple(function(*inputs, **settings)))
    small_grads = [each[-4:].clone() for each in results]
    grads = gradients(function, vast, results, **settings)
    assert_same_bits(
        tuple(each[-4:] for each in grads), gradients(function, inputs, small_grads, **settings)
    )


X, HEADS = torch.zeros(3, 8), torch.zeros(3, 2, 4)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: hstu.layer_norm(HEADS), r"x: expected shape \[total, dim\], got \[3, 2, 4\]"),
        (
            lambda: hstu.layer_norm(torch.zeros(1, 4097)),
            r"x: .* dim from 1 to 4096, got \[1, 4097\]",
        ),
        (lambda: hstu.layer_norm(X.long()), "x: expected dtype .*, got int64"),
        (
            lambda: hstu.layer_norm(X, X[0, :7]),
            r"weight: expected shape \[dim\] = \[8\], got \[7\]",
        ),
        (
            lambda: hstu.layer_norm(X, X[0], X[0].half()),
            "bias: expected dtype float32, got float16",
        ),
        (lambda: hstu.layer_norm(X, eps=-1.0), "eps: expected at least 0, got -1"),
        (
            lambda: hstu.layer_norm(X.half(), dtype=FP32),
            "dtype: expected dtype float16, got float32",
        ),
        (lambda: hstu.layer_norm(X, dtype=torch.int32), "dtype: expected .*, got torch.int32"),
        (lambda: hstu.add_layer_norm(X.half(), X), "update: expected dtype float16, got float32"),
        (lambda: hstu.add_layer_norm(X, X[:2]), r"update: expected shape .*, got \[2, 8\]"),
        (lambda: hstu.silu(X[0]), r"x: expected shape \[total, dim\], got \[8\]"),
        (lambda: hstu.gated_norm(X, X), r"x: expected shape \[total, H, Dv\]"),
        (
            lambda: hstu.gated_norm(torch.zeros(3, 17, 256), X),
            "x: .* at most 4096, or else group_norm",
        ),
        (lambda: hstu.gated_norm(HEADS, X[:, :7]), r"u: expected shape \[total, H Dv\] = \[3, 8\]"),
        (lambda: hstu.gated_norm(HEADS, X.half()), "u: expected dtype float32, got float16"),
        (
            lambda: hstu.gated_norm(HEADS, X, X[0], group_norm=True),
            r"weight: expected shape \[H\] = \[2\]",
        ),
        (lambda: hstu.gated_norm(HEADS, X, dropout=1.5), "dropout: expected 0 to 1, got 1.5"),
        (
            lambda: hstu.gated_norm(HEADS, X, dropout=float("nan")),
            "dropout: expected 0 to 1, got nan",
        ),
        (
            lambda: hstu.gated_norm(HEADS, X, seed=X[0, :1]),
            "seed: expected dtype int64, got float32",
        ),
        (lambda: hstu.bias_gradient(HEADS), r"grad_y: expected shape \[total, dim\]"),
        (lambda: hstu.bias_gradient(X, dtype=torch.float64), "dtype: expected .*, got float64"),
    ],
)
def test_errors(call, message):
    with pytest.raises(ValueError, match=message):
        call()
