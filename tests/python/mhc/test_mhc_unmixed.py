"""`mix_streams=False`, `comb=None` and `post_eps`, against the mixing form and float64."""

import pytest
import torch
from torch.testing import assert_close

from helpers import (
    BF16,
    FP32,
    STEPS,
    assert_accurate,
    assert_gradients_accurate,
    assert_same_bits,
    assert_within,
    by_speed,
    each_dtype,
    each_token,
    gradients,
    norm_settings,
    sample_grads,
    widened,
)
from hyperfuse import _reference, mhc
from hyperfuse._cli.samples import Sampler, as_tuple, in_float64, tensor_names, without_comb

FORMS = [*STEPS, "post"]
SHAPES = [(70, 1, 40), (70, 2, 264), (70, 3, 37), (19, 4, 1000), (70, 8, 64), (2700, 4, 1024)]


def random_like(results):
    sampler = Sampler(results[0].device, seed=1)
    return [sampler.normal(*each.shape, dtype=each.dtype) for each in results]


@each_dtype
@pytest.mark.parametrize(("tokens", "n", "d"), SHAPES)
@pytest.mark.parametrize("name", FORMS)
def test_it_is_the_mixing_form_with_the_identity(sampler, name, tokens, n, d, dtype):
    """That form gets zeros for the rows of `comb`, and its own `comb` is left unused."""
    tokens = by_speed(sampler.device, tokens, min(tokens, 70), min(tokens, 20))
    names, all_names = tensor_names(name, mix_streams=False), tensor_names(name)
    inputs = sampler.mhc_inputs(name, tokens, n, d, dtype, mix_streams=False)
    settings = norm_settings(sampler, d, dtype) if "shifted" in name else {}
    identity = torch.eye(n, device=sampler.device).expand(tokens, n, n)
    extra_rows = {"fn": n * n, "base": n * n, "scale": 1}

    def mixing(*tensors, **settings):
        given = dict(zip(names, tensors, strict=True)) | {"comb": identity}
        for label in extra_rows.keys() & given.keys():
            zeros = given[label].new_zeros(extra_rows[label], *given[label].shape[1:])
            given[label] = torch.cat([given[label], zeros])
        results = as_tuple(getattr(mhc, name)(*map(given.get, all_names), **settings))
        position = None if name == "post" else 2 + name.startswith("post")
        return tuple(result for i, result in enumerate(results) if i != position)

    unmixed = without_comb(getattr(mhc, name))
    results = as_tuple(unmixed(*inputs, **settings))
    assert_same_bits(results, mixing(*inputs, **settings))
    grads = random_like(results)
    assert_same_bits(*(gradients(form, inputs, grads, **settings) for form in (unmixed, mixing)))


@pytest.mark.parametrize("name", ["pre", "post"])
def test_against_float64(sampler, name):
    inputs = sampler.mhc_inputs(name, 40, 4, 512, BF16, mix_streams=False)
    ours, formula = (without_comb(getattr(module, name)) for module in (mhc, _reference))
    results = (
        as_tuple(each) for each in (ours(*inputs), formula(*inputs), formula(*widened(inputs)))
    )
    for ways in zip(*results, strict=True):
        assert_within(2, name, *ways, each_token(name, ways[0]))


@pytest.mark.parametrize("name", FORMS)
def test_gradcheck(name):
    inputs = in_float64(Sampler("cpu").mhc_inputs(name, 2, 3, 5, FP32, mix_streams=False))
    assert torch.autograd.gradcheck(
        without_comb(getattr(mhc, name)), [t.requires_grad_() for t in inputs]
    )


def test_the_two_halves_of_post_pre_choose_apart(sampler):
    h, x, post, comb, *weights = sampler.mhc_inputs("post_pre", 9, 4, 64, BF16)
    fewer = sampler.mhc_inputs("pre", 9, 4, 64, BF16, mix_streams=False)[1:]
    x_new, *rest = mhc.post_pre(h, x, post, None, *weights)
    assert_same_bits((x_new, *rest), (mhc.post(h, x, post, None), *mhc.pre(x_new, *weights)))
    x_new, *rest, none = mhc.post_pre(h, x, post, comb, *fewer, mix_streams=False)
    assert none is None
    assert_same_bits(
        (x_new, *rest), (mhc.post(h, x, post, comb), *mhc.pre(x_new, *fewer, mix_streams=False)[:2])
    )


@pytest.mark.parametrize("tokens", [3, 2600])
def test_a_shut_post_is_post_eps(sampler, tokens):
    x, fn, scale, base = sampler.mhc_inputs("pre", tokens, 4, 1024, BF16)
    _, post, _ = mhc.pre(x, 0 * fn, scale, 0 * base - 50, post_eps=2**-6)
    assert (post == 2**-6).all()


def test_post_eps_changes_no_gradient(sampler):
    inputs = sampler.mhc_inputs("post_pre", 40, 4, 64, FP32)
    assert_accurate(mhc.post_pre, *inputs, post_eps=0.25)
    assert_gradients_accurate("post_pre", inputs, post_eps=0.25)
    grads = sample_grads("post_pre", inputs)
    assert_same_bits(*(gradients(mhc.post_pre, inputs, grads, post_eps=eps) for eps in (0.0, 0.25)))


@pytest.mark.parametrize(
    ("mix_streams", "settings", "message"),
    [
        (
            True,
            {"mix_streams": False},
            r"fn: expected shape \[2 n, n d\] = \[8, 32\], got \[24, 32\]",
        ),
        (False, {}, r"fn: expected shape .* = \[24, 32\], got \[8, 32\]"),
        (True, {"post_eps": -1.0}, "post_eps: expected"),
    ],
)
def test_errors(sampler, mix_streams, settings, message):
    with pytest.raises(ValueError, match=message):
        mhc.pre(*sampler.mhc_inputs("pre", 2, 4, 8, BF16, mix_streams), **settings)


def test_zero_tokens(sampler):
    inputs = sampler.mhc_inputs("post_pre", 0, 4, 64, BF16, mix_streams=False)
    step = without_comb(mhc.post_pre)
    assert not any(each.any() for each in gradients(step, inputs, step(*inputs)))


class Step(torch.nn.Module):
    def forward(self, h, x, post, fn, scale, base):
        x, y, post, comb = mhc.post_pre(h, x, post, None, fn, scale, base, mix_streams=False)
        return mhc.post(y, x, post, comb)


@pytest.mark.large
@pytest.mark.parametrize("tool", ["compile", "export", "fx", "vmap"])
def test_pytorch_s_tools(best_device, tool):
    inputs = Sampler(best_device).mhc_inputs("post_pre", 6, 4, 16, FP32, mix_streams=False)
    step = {
        "compile": lambda: torch.compile(Step(), fullgraph=True, dynamic=True, backend="aot_eager"),
        "export": lambda: torch.export.export(Step(), inputs).module(),
        "fx": lambda: torch.fx.symbolic_trace(Step()),
        "vmap": lambda: torch.vmap(Step(), (0, 0, 0, None, None, None)),
    }[tool]()
    expected = Step()(*inputs)
    assert_same_bits(step(*inputs), expected)
    assert_close(
        *(gradients(each, inputs, [expected]) for each in (step, Step())), rtol=1e-4, atol=1e-4
    )
