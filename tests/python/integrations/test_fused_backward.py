"""Whatever a host does between `post` and `pre`, the gradients are those of the separate calls."""

import gc
import weakref
from types import SimpleNamespace

import pytest
import torch
from torch.testing import assert_close
from torch.utils.checkpoint import checkpoint

import hyperfuse
from hyperfuse import mhc
from hyperfuse._cli.samples import Sampler
from hyperfuse.integrations import _fused_backward as fused

N, D = 4, 128
SETTINGS = {"sinkhorn_iters": 5, "norm_eps": 0.1, "norm_eps_inside_sqrt": False}
APART = SimpleNamespace(
    pre=lambda x, n, *weights, **settings: mhc.pre(x.unflatten(-1, (n, -1)), *weights, **settings),
    post=lambda h, x, *others: mhc.post(h, x.unflatten(-1, (N, -1)), *others).flatten(-2),
)


@pytest.fixture
def leaves(device):
    x, *weights = Sampler(device).mhc_inputs("pre", 11, N, D, torch.float32)
    return [each.requires_grad_() for each in (x.flatten(-2), *weights)]


def sublayer(calls, x, *weights, residual=lambda x: x):
    y, post, comb = calls.pre(x, N, *weights, **SETTINGS)
    return calls.post(y.sin(), residual(x), post, comb)


def chain(calls, leaves, between=lambda x: x, **options):
    """The loss, and the streams after each sublayer."""
    x, *weights = leaves
    streams = []
    for _ in range(3):
        streams.append(x := between(sublayer(calls, x, *weights, **options)))
    return x.cos().sum(), streams


def assert_as_apart(step, leaves):
    """`step` runs a backward, and may return more gradients."""

    def gradients(calls):
        for each in leaves:
            each.grad = None
        return step(calls), [each.grad for each in leaves]

    assert_close(gradients(fused), gradients(APART), rtol=1e-4, atol=1e-3)


def post_backwards(work):
    return sum(each.operator == "mhc_post_backward" for each in hyperfuse.explain(work))


@pytest.mark.parametrize("frozen", [None, 0, 1])
def test_only_the_last_post_has_its_own_backward(leaves, frozen):
    if frozen is not None:
        leaves[frozen].requires_grad_(False)
    assert_as_apart(lambda calls: chain(calls, leaves)[0].backward(), leaves)
    assert post_backwards(lambda: chain(fused, leaves)[0].backward()) == 1


def test_the_streams_may_have_other_uses(leaves):
    def step(calls):
        loss, streams = chain(calls, leaves)
        (loss + streams[0].square().sum()).backward()

    assert_as_apart(step, leaves)


def test_hooks_get_the_streams_gradient_and_may_change_it(leaves):
    def step(calls):
        loss, streams = chain(calls, leaves)
        streams[0].retain_grad()
        streams[1].register_hook(lambda grad: 2 * grad)
        kept = streams[0]
        del streams
        loss.backward()
        return kept.grad

    assert_as_apart(step, leaves)


def test_a_backward_may_stop_at_the_streams(leaves):
    def step(calls):
        loss, streams = chain(calls, leaves)
        loss.backward(inputs=[streams[0]], retain_graph=True)
        return streams[0].grad.clone(), torch.autograd.grad(loss, [streams[1], *leaves])

    assert_as_apart(step, leaves)


def scaled_unseen(x):
    x.detach().mul_(2)
    return x


@pytest.mark.parametrize("between", [torch.clone, lambda x: x.mul_(2), scaled_unseen])
def test_the_streams_may_be_changed(leaves, between):
    assert_as_apart(lambda calls: chain(calls, leaves, between)[0].backward(), leaves)


def test_post_may_get_other_streams_than_pre(leaves):
    assert_as_apart(lambda calls: chain(calls, leaves, residual=torch.tanh)[0].backward(), leaves)


@pytest.mark.parametrize("use_reentrant", [False, True])
def test_checkpointing(leaves, use_reentrant):
    def step(calls):
        def two(x, *weights):
            return sublayer(calls, sublayer(calls, x, *weights), *weights)

        x, weights = sublayer(calls, *leaves), leaves[1:]
        x = checkpoint(two, x, *weights, use_reentrant=use_reentrant)
        two(x, *weights).cos().sum().backward()

    assert_as_apart(step, leaves)


def test_it_compiles_whole(leaves):
    def step(calls):
        compiled = torch.compile(chain, backend="aot_eager", fullgraph=True)
        compiled(calls, leaves)[0].backward()

    assert_as_apart(step, leaves)


@pytest.mark.parametrize("runs_backward", [False, True])
def test_the_streams_are_freed_without_the_collector(leaves, runs_backward):
    gc.disable()
    try:
        loss, streams = chain(fused, leaves)
        storages = [weakref.ref(each.untyped_storage()) for each in streams]
        del streams
        if runs_backward:
            loss.backward()
        else:
            del loss
        assert [each() for each in storages] == [None] * 3
    finally:
        gc.enable()


def test_a_reentrant_checkpoint_whose_host_writes_with_gradients(leaves):
    """Its result is the very tensor that `post` gave, with another node."""

    def step(calls):
        x, *weights = leaves

        def layer(x):
            y, post, comb = calls.pre(x, N, *weights, **SETTINGS)
            with torch.enable_grad():
                return calls.post(y.sin() + weights[2].sum(), x, post, comb)

        sublayer(calls, checkpoint(layer, x, use_reentrant=True), *weights).cos().sum().backward()

    assert_as_apart(step, leaves)
