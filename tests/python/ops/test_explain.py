"""`hyperfuse.explain` says which kernel a call gets, and why."""

import pytest
import torch

import hyperfuse
from helpers import BF16, FP32
from hyperfuse import hstu, mhc
from hyperfuse._cli.samples import Sampler, in_float64
from hyperfuse._torch.library import active_backend
from hyperfuse.nn import HSTULayer


def test_a_training_step_lists_its_operators_in_order(sampler):
    x, *weights = sampler.mhc_inputs("pre", 3, 4, 64, BF16)

    def step(x):
        y, post, comb = mhc.pre(x, *weights)
        mhc.post(y, x, post, comb).sum().backward()

    choices = hyperfuse.explain(step, x=x.requires_grad_())
    operators = ["mhc_pre", "mhc_post", "mhc_post_backward", "mhc_pre_backward"]
    assert [choice.operator for choice in choices] == operators
    backend = "cuda" if x.is_cuda else active_backend(x.device)
    assert [choice.backend for choice in choices] == [*[backend] * 3, active_backend(x.device)]


def test_the_reason_names_the_type():
    inputs = in_float64(Sampler("cpu").attention_inputs([5], 1, 8, 8, FP32))
    reason = "only the reference takes float64"
    assert hyperfuse.explain(hstu.attention, *inputs, 5) == [
        ("hstu_attention", "reference", "attention", reason)
    ]


def test_the_reason_names_the_cap(simd, monkeypatch):
    monkeypatch.setenv("HYPERFUSE_BACKEND", "reference")
    (choice,) = hyperfuse.explain(mhc.sinkhorn, torch.zeros(4, 4))
    assert "HYPERFUSE_BACKEND" in choice.reason


def test_the_reason_names_the_shape(hopper):
    def choice(n):
        inputs = Sampler(hopper).mhc_inputs("pre", 650, n, 4096, BF16)
        return hyperfuse.explain(mhc.pre, *inputs)[0][1:]

    assert choice(4) == ("sm90", "pre_one_pass", "")
    assert choice(3) == ("cuda", "pre_two_pass", "the one-pass kernel needs 4 streams")


def test_meta_tensors_run_no_kernel():
    mhc.sinkhorn(torch.zeros(4, 4))
    assert hyperfuse.explain(mhc.sinkhorn, torch.zeros(4, 4, device="meta")) == []


@pytest.mark.parametrize(
    ("change", "options", "words"),
    [
        (lambda layer: layer.uvqk.register_forward_hook(lambda *_: None), {}, "uvqk is hooked"),
        (lambda layer: setattr(layer, "input_norm", torch.nn.RMSNorm(8)), {}, "input_norm is"),
        (lambda layer: setattr(layer, "attention", hstu.attention), {}, "attention is replaced"),
        (lambda _: None, {"alpha": torch.tensor(0.5)}, "alpha is not"),
    ],
)
def test_a_layer_says_why_it_runs_by_parts(change, options, words):
    layer, batch = HSTULayer(8, 2, 4, 4, time_bias=False), (torch.ones(3, 8), torch.tensor([0, 3]))
    assert "parts" not in [choice.kernel for choice in hyperfuse.explain(layer, *batch)]
    change(layer)
    first, *rest = hyperfuse.explain(layer, *batch, **options)
    assert (first.operator, first.kernel) == ("hstu_layer", "parts")
    assert words in first.reason
    assert "hstu_attention" in [choice.operator for choice in rest]
