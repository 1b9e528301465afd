"""mHC against float64, and against values worked out by hand."""

import pytest
import torch
from torch.testing import assert_close

from helpers import (
    BF16,
    FP16,
    FP32,
    STEPS,
    assert_accurate,
    assert_gradients_accurate,
    each_dtype,
    each_mhc_operator,
    norm_settings,
)
from hyperfuse import _reference, mhc
from hyperfuse._cli.samples import Sampler, in_float64


def pre_of_logits(device, base, **settings):
    """With `fn` = 0 the logits are `base`. Enough tokens for every back end's own kernel."""
    x = torch.ones(513, 4, 4096, dtype=BF16, device=device)
    fn = torch.zeros(24, 16384, device=device)
    return mhc.pre(x, fn, torch.ones(3, device=device), base.to(device), **settings)


@pytest.mark.parametrize("tokens", [16, 512])
def test_pre_meets_the_stated_tolerances(sampler, tokens):
    x = sampler.uniform(tokens, 4, 4096, low=-1).to(BF16)
    inputs = [x, *(sampler.uniform(*shape, low=-1) for shape in [(24, 16384), (3,), (24,)])]
    y, post, comb = mhc.pre(*inputs)
    true_y, true_post, true_comb = _reference.pre(*in_float64(inputs))
    assert_close(y.double(), true_y, atol=1e-4, rtol=2**-7)
    assert_close(post.double(), true_post, atol=2.5e-5, rtol=5e-3)
    assert_close(comb.double(), true_comb, atol=2.5e-5, rtol=5e-3)


@pytest.mark.parametrize("tokens", [1, 17, 513])
@pytest.mark.parametrize("d", [*range(2048, 8193, 1024), 1, 7, 100, 4100])
def test_no_width_or_batch_size_is_special(sampler, d, tokens):
    for name in ("pre", "post_pre"):
        inputs = sampler.mhc_inputs(name, tokens, 4, d, BF16)
        assert_accurate(getattr(mhc, name), *inputs)
        assert_accurate(getattr(mhc, name), *inputs, **norm_settings(sampler, d, BF16))


@each_dtype
@pytest.mark.parametrize("d", [8, 72, 200, 768, 1544, 2560, 4096, 4104, 7168, 8200])
def test_many_tiles_of_tokens(gpu, d, dtype):
    sampler = Sampler(gpu)
    for name in [*STEPS, "head"]:
        inputs = sampler.mhc_inputs(name, 2**22 // d + 3, 4, d, dtype)
        assert_accurate(getattr(mhc, name), *inputs)
        if name != "head":
            weight_dtype = FP32 if "shifted" in name else dtype
            assert_accurate(getattr(mhc, name), *inputs, **norm_settings(sampler, d, weight_dtype))


@each_dtype
@pytest.mark.parametrize("n", range(1, 9))
@pytest.mark.parametrize("d", [37, 1000])
def test_every_operator_and_stream_count(sampler, n, d, dtype):
    for name in mhc.__all__:
        assert_accurate(getattr(mhc, name), *sampler.mhc_inputs(name, 19, n, d, dtype))


@each_dtype
@pytest.mark.parametrize("d", [8, 776, 4096, 8200])
def test_many_tiles_of_two_streams(gpu, d, dtype):
    sampler = Sampler(gpu)
    inputs = sampler.mhc_inputs("post_pre", 2**22 // d + 3, 2, d, dtype)
    assert_accurate(mhc.post_pre, *inputs, **norm_settings(sampler, d, dtype))
    assert_gradients_accurate("post_pre", inputs)


@pytest.mark.parametrize(("name", "n"), [("distribute", 4), ("broadcast", 4), ("broadcast", 21)])
def test_scaling_meets_the_stated_tolerance(sampler, name, n):
    inputs = sampler.mhc_inputs(name, 50, n, 2056, FP32)
    truth = getattr(_reference, name)(*in_float64(inputs))
    assert_close(getattr(mhc, name)(*inputs).double(), truth, rtol=1e-5, atol=1e-5)


@pytest.mark.parametrize("factor", [1e-25, 1e-6, 1e6, 1e25])
@pytest.mark.parametrize("tokens", [9, 650])
def test_weights_outside_fp16_s_range_beside_fp16(sampler, tokens, factor):
    x, fn, scale, base = sampler.mhc_inputs("pre", tokens, 4, 4096, FP16)
    fn[4:8] *= factor  # The other rows of their tile stay as they are.
    scale[1] /= factor
    assert_accurate(mhc.pre, x, fn, scale, base)


@each_mhc_operator
def test_float64_on_the_cpu(name):
    inputs = in_float64(Sampler("cpu").mhc_inputs(name, 5, 3, 40, FP32))
    results, truths = getattr(mhc, name)(*inputs), getattr(_reference, name)(*inputs)
    assert_close(results, truths, rtol=1e-12, atol=1e-12)


def test_comb_is_applied_transposed(sampler):
    h, x, post, _, *weights = sampler.mhc_inputs("post_pre", 650, 4, 4096, BF16)
    x[:] = x.new_tensor([1, 2, 3, 4]).reshape(4, 1)
    comb = torch.eye(4, device=x.device).roll(1, dims=1).expand(650, 4, 4)  # comb[i, i + 1] = 1
    inputs = (h.zero_(), x, post, comb)
    for x_new in (mhc.post(*inputs), mhc.post_pre(*inputs, *weights)[0]):
        assert (x_new.mT == x.new_tensor([4, 1, 2, 3])).all()


def test_coefficients_never_pass_through_bf16(device):
    base = torch.zeros(24)
    base[4:8] = 2**-8
    _, post, _ = pre_of_logits(device, base)
    assert_close(post, torch.full_like(post, 1.001953), rtol=0, atol=1e-6)


@pytest.mark.parametrize(
    ("dtype", "tokens", "atol"), [(FP32, 3, 1e-4), (BF16, 513, 2**-9)], ids=str
)
def test_each_epsilon_has_its_own_purpose(device, dtype, tokens, atol):
    x = torch.full((tokens, 4, 4096), 2**-10, dtype=dtype, device=device)
    fn = torch.full((24, 16384), 1 / 16384, device=device)
    y, post, _ = mhc.pre(x, fn, fn.new_ones(3), fn.new_zeros(24), norm_eps=1e-5)
    assert_close(256 * y.float(), fn.new_full(y.shape, 0.5732), rtol=0, atol=atol)
    assert_close(post / 2, torch.full_like(post, 0.5732), rtol=0, atol=1e-4)


def test_a_shut_gate_is_eps(device):
    y, _, _ = pre_of_logits(device, torch.full((24,), -50.0), eps=2**-6)
    assert (y == 4 * 2**-6).all()


@pytest.mark.parametrize("tokens", [3, 2600])
def test_a_shut_gate_is_handed_on_as_eps(sampler, tokens):
    *others, fn, scale, base = sampler.mhc_inputs("post_pre_shifted", tokens, 4, 1024, BF16)
    *_, next_gate = mhc.post_pre_shifted(*others, 0 * fn, scale, 0 * base - 50, eps=2**-6)
    assert (next_gate == 2**-6).all()


def test_sinkhorn_survives_empty_columns(device):
    logits = torch.full((4, 4), -100.0)
    logits[:, 0] = 100
    _, _, comb = pre_of_logits(device, torch.cat([torch.zeros(8), logits.flatten()]))
    assert_close(comb, torch.full_like(comb, 0.25), rtol=0, atol=5e-5)


def test_sinkhorn_stops_before_it_converges(device):
    logits = torch.full((4, 4), 30.0).triu()
    _, _, comb = pre_of_logits(device, torch.cat([torch.zeros(8), logits.flatten()]))
    sums = comb.new_tensor([1.0627, 1.0193, 0.9782, 0.9398]).expand(len(comb), 4)
    assert_close(comb.sum(-1), sums, rtol=0, atol=1e-4)
