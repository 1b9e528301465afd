"""Agreement with the mHC modules of DeepSeek-V4 in Hugging Face's transformers."""

import pytest
import torch
from torch.testing import assert_close

from helpers import FP32, gradients, sample_grads
from hyperfuse import mhc

D = 64
pytestmark = pytest.mark.large


@pytest.fixture
def deepseek():
    return pytest.importorskip("transformers.models.deepseek_v4.modeling_deepseek_v4")


@pytest.fixture
def config(deepseek):
    return deepseek.DeepseekV4Config(
        hidden_size=D, hc_sinkhorn_iters=7, hc_eps=1e-3, rms_norm_eps=0.1
    )


def as_function(module, names):
    """Of [tokens, n, d] streams and the module's weights."""

    def run(x, *weights):
        return torch.func.functional_call(module, dict(zip(names, weights, strict=True)), x[None])

    return run


def assert_agree(name, theirs, inputs, **settings):
    ours = getattr(mhc, name)
    grads = sample_grads(name, inputs)
    assert_close(ours(*inputs, **settings), theirs(*inputs), rtol=1e-4, atol=1e-5)
    expected = gradients(theirs, inputs, grads)
    assert_close(gradients(ours, inputs, grads, **settings), expected, rtol=1e-4, atol=1e-4)


def test_two_sublayers_meet_as_in_the_decoder_layer(sampler, deepseek, config):
    connection = as_function(deepseek.DeepseekV4HyperConnection(config), ["fn", "scale", "base"])

    def theirs(h, x, post, comb, *weights):
        x_new = post.unsqueeze(-1) * h.unsqueeze(-2) + comb.mT @ x
        post, comb, y = connection(x_new, *weights)
        return x_new, y[0], post[0], comb[0]

    inputs = sampler.mhc_inputs("post_pre", 12, 4, D, FP32)
    assert_agree("post_pre", theirs, inputs, sinkhorn_iters=7, eps=1e-3, norm_eps=0.1)


def test_the_head(sampler, deepseek, config):
    head = as_function(deepseek.DeepseekV4HyperHead(config), ["hc_fn", "hc_scale", "hc_base"])
    inputs = sampler.mhc_inputs("head", 12, 4, D, FP32)
    assert_agree("head", lambda *inputs: head(*inputs)[0], inputs, eps=1e-3, norm_eps=0.1)
