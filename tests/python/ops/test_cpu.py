"""What only the vectorised CPU back ends have to prove."""

import pytest
import torch

from attention_helpers import sample_call
from helpers import BF16, FP32, assert_same_bits, each_mhc_operator, gradients, sample_grads
from hyperfuse import hstu, mhc
from hyperfuse._cli.samples import Sampler, as_tuple
from hyperfuse._torch.library import active_backend, built_backends


def assert_same_on_any_threads(run):
    before = torch.get_num_threads()
    try:
        torch.set_num_threads(1)
        alone = run()
        for threads in (2, 7):
            torch.set_num_threads(threads)
            assert_same_bits(run(), alone)
    finally:
        torch.set_num_threads(before)


@each_mhc_operator
@pytest.mark.parametrize("tokens", [1, 30, 300])
def test_mhc_bits_do_not_depend_on_the_threads(simd, name, tokens):
    inputs = Sampler(simd).mhc_inputs(name, tokens, 4, 2100, BF16)
    grads = sample_grads(name, inputs)
    operator = getattr(mhc, name)
    assert_same_on_any_threads(
        lambda: as_tuple(operator(*inputs)) + gradients(operator, inputs, grads)
    )


@pytest.mark.parametrize("dtype", [BF16, FP32], ids=str)
@pytest.mark.parametrize("queries", [None, [3, 40, 0]], ids=["whole", "cached"])
def test_attention_bits_do_not_depend_on_the_threads(simd, queries, dtype):
    call = sample_call(Sampler(simd), [1500, 40, 333], 1, (64, 32), dtype, queries=queries)
    assert_same_on_any_threads(call.run)


def test_a_sequence_too_long_for_one_pass(simd):
    call = sample_call(Sampler(simd), [2100, 9], 2, (256, 8), FP32, max_attn_len=300)
    call.assert_accurate()


def test_time_bias_wider_than_a_chunk(simd, monkeypatch):
    sampler = Sampler(simd)
    weights, times = sampler.normal(129, 1).requires_grad_(), sampler.timestamps(1, 701)
    grad = sampler.normal(1, 1, 2103, 2103)

    def run():
        bias = hstu.time_bias(weights, times, repeat=3)
        return bias, *torch.autograd.grad(bias, weights, grad)

    assert_same_on_any_threads(run)
    bias, grad_weights = run()
    monkeypatch.setenv("HYPERFUSE_BACKEND", "reference")
    wanted_bias, wanted_grad = run()
    assert_same_bits(bias, wanted_bias)
    torch.testing.assert_close(grad_weights, wanted_grad, rtol=1e-4, atol=1e-4)


def test_the_choice_is_that_of_pytorch(monkeypatch):
    if "avx2" not in built_backends():
        pytest.skip("needs a build for x86-64")
    monkeypatch.delenv("HYPERFUSE_BACKEND", raising=False)
    theirs = torch.backends.cpu.get_cpu_capability().lower()
    assert active_backend(torch.device("cpu")) == theirs.replace("default", "reference")
