"""HyperConnection, HyperHead and HyperStack."""

import copy

import pytest
import torch
from torch import nn
from torch.testing import assert_close

from helpers import BF16, FP16, FP32, assert_same_bits
from hyperfuse import _reference, mhc
from hyperfuse.nn import HSTULayer, HyperConnection, HyperHead, HyperStack

D = 48
shifted_or_not = pytest.mark.parametrize("shifted", [False, True], ids=["plain", "shifted"])


class Sublayer(nn.Module):
    def __init__(self):
        super().__init__()
        self.linear = nn.Linear(D, D)
        self.calls = 0

    def forward(self, y, gain=1.0, *, shift=0.0):
        self.calls += 1
        return torch.tanh(self.linear(y)) * gain + shift, "more"


def trained(module):
    """With weights that are far from the first ones."""
    with torch.no_grad():
        for name, weight in module.named_parameters():
            if name.endswith(("scale", "base", "out_norm_weight")):
                weight.normal_()
    return module


def new_stack(count=4, streams=4, **options):
    torch.manual_seed(0)
    return HyperStack([Sublayer() for _ in range(count)], D, streams, **options)


def weights_of(module):
    return module.fn, module.scale, module.base


def run_unfused(stack, x, *args, **kwargs):
    x = torch.stack([x] * 4, -2)
    gate = torch.eye(4, device=x.device)[0].expand(x.shape[:-1]) if stack.shifted else None
    for step, sublayer in zip(stack.connections, stack.sublayers, strict=True):
        y, post, comb, next_gate = _reference.pre_shifted(
            x, gate, *weights_of(step), out_norm_weight=step.out_norm_weight, sinkhorn_iters=5
        )
        gate = next_gate if stack.shifted else None
        x = _reference.post(sublayer(y, *args, **kwargs)[0], x, post, comb)
    return (
        _reference.collapse(x, gate)
        if stack.shifted
        else _reference.head(x, *weights_of(stack.head))
    )


def with_gradients(result, module):
    return result, *torch.autograd.grad(result.sin().sum(), list(module.parameters()))


def test_a_connection_is_pre_or_post_pre(sampler):
    settings = {
        "sinkhorn_iters": 3,
        "eps": 1e-2,
        "norm_eps": 0.1,
        "post_mult": 1.5,
        "out_norm_eps": 0.2,
    }
    step = trained(HyperConnection(D, 3, out_norm=True, device=sampler.device, **settings))
    settings["out_norm_weight"] = step.out_norm_weight
    h, x, post, comb = sampler.mhc_inputs("post", 9, 3, D, BF16)
    assert_same_bits(step(x), mhc.pre(x, *weights_of(step), **settings))
    assert_same_bits(
        step(x, h, post, comb), mhc.post_pre(h, x, post, comb, *weights_of(step), **settings)
    )


@shifted_or_not
@pytest.mark.parametrize("out_norm", [False, True])
def test_the_stack_is_its_formula(sampler, shifted, out_norm):
    stack = trained(new_stack(shifted=shifted, out_norm=out_norm, sinkhorn_iters=5)).to(
        sampler.device
    )
    x = sampler.normal(2, 7, D)
    ours = with_gradients(stack(x, 0.5, shift=0.1), stack)
    assert_close(
        ours, with_gradients(run_unfused(stack, x, 0.5, shift=0.1), stack), rtol=1e-3, atol=2e-4
    )


@shifted_or_not
@pytest.mark.parametrize("streams", [1, 4, 8])
def test_a_new_stack_is_close_to_a_plain_residual_network(shifted, streams):
    stack = new_stack(8, streams, shifted=shifted)
    x = expected = torch.randn(64, D)
    for sublayer in stack.sublayers:
        expected = expected + sublayer(expected)[0]
    assert (stack(x) - expected).norm() < 0.02 * expected.norm()


@shifted_or_not
def test_checkpoints_recompute_and_change_nothing(sampler, shifted):
    kept, recomputed = (
        trained(new_stack(5, shifted=shifted, checkpoint_every=every)).to(sampler.device)
        for every in (0, 2)
    )
    x = sampler.normal(6, D)
    assert_same_bits(with_gradients(recomputed(x), recomputed), with_gradients(kept(x), kept))
    assert [[each.calls for each in stack.sublayers] for stack in (kept, recomputed)] == [
        [1] * 5,
        [2] * 5,
    ]


@shifted_or_not
def test_two_stages_are_one_stack(sampler, shifted):
    whole = trained(new_stack(shifted=shifted)).to(sampler.device)
    first = HyperStack(whole.sublayers[:1], D, shifted=shifted, streams_out=True)
    second = HyperStack(whole.sublayers[1:], D, shifted=shifted, streams_in=True)
    first.connections, second.connections = whole.connections[:1], whole.connections[1:]
    second.head = whole.head
    x = sampler.normal(6, D)
    between = first(x, 0.5)
    assert_same_bits(second(*(between if shifted else [between]), 0.5), whole(x, 0.5))
    assert first.head is None


def test_every_connection_is_called_and_all_but_the_first_fuse():
    stack, fused = new_stack(3), []
    for step in stack.connections:
        step.register_forward_hook(lambda _, __, results: fused.append(len(results) == 4))
    stack(torch.randn(0, D))
    assert fused == [False, True, True]


@pytest.mark.parametrize(
    "convert", [lambda m: m.to(BF16), lambda m: m.half(), lambda m: m.type(FP16)]
)
def test_weights_stay_fp32_and_unrounded(sampler, convert):
    stack = trained(new_stack(out_norm=True)).to(sampler.device)
    before = copy.deepcopy(stack.state_dict())
    convert(stack)
    for name, weight in stack.state_dict().items():
        narrowed = name.startswith("sublayers")
        assert (weight.itemsize == 2) if narrowed else torch.equal(weight, before[name]), name
    x = sampler.normal(5, D, dtype=stack.sublayers[0].linear.weight.dtype)
    assert stack(x).dtype == x.dtype


def test_dtype_arguments():
    assert HyperHead(D, dtype=BF16).fn.dtype == FP32
    stack = new_stack(2, dtype=torch.float64)
    assert torch.autograd.gradcheck(stack.double(), torch.randn(1, D).double().requires_grad_())


def test_construction_on_the_meta_device():
    with torch.device("meta"):
        stack = new_stack(out_norm=True)
        assert stack(torch.empty(3, D)).shape == (3, D)
    stack.to_empty(device="cpu")
    for weight in stack.parameters():
        nn.init.constant_(weight, torch.nan)
    stack.reset_parameters()
    for name, fresh in new_stack(out_norm=True).named_parameters():
        if name.endswith("fn"):
            assert_close(stack.get_parameter(name).std(), fresh.std(), rtol=0.2, atol=0)
        elif not name.startswith("sublayers"):
            assert_same_bits(stack.get_parameter(name), fresh)


def test_the_state_dict_has_the_stored_layout():
    state = HyperStack([nn.Identity()], 8, 2, out_norm=True).state_dict()
    assert {name: tuple(weight.shape) for name, weight in state.items()} == {
        "connections.0.fn": (8, 16),
        "connections.0.base": (8,),
        "connections.0.scale": (3,),
        "connections.0.out_norm_weight": (8,),
        "head.fn": (2, 16),
        "head.base": (2,),
        "head.scale": (1,),
    }


@pytest.mark.large
@shifted_or_not
def test_the_stack_compiles_and_autocasts(best_sampler, shifted):
    stack = HyperStack([nn.Linear(D, D) for _ in range(3)], D, shifted=shifted, checkpoint_every=2)
    stack = trained(stack).to(best_sampler.device)
    torch.compiler.reset()
    compiled = torch.compile(stack, fullgraph=True, dynamic=True, backend="aot_eager")
    for tokens in (5, 11):
        x = best_sampler.normal(tokens, D)
        with torch.autocast(best_sampler.device.type, BF16):
            results = compiled(x), stack(x)
        assert_close(*(with_gradients(result, stack) for result in results))


X = torch.zeros(2, 4, D)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: HyperConnection(D, 9), "streams: expected an integer from 1 to 8, got 9"),
        (lambda: HyperHead(0), "dim: expected an integer of at least 1, got 0"),
        (lambda: HyperStack([], D), "sublayers: expected at least one, got none"),
        (lambda: new_stack(checkpoint_every=-1), "checkpoint_every: expected"),
        (lambda: new_stack()(torch.zeros(3, 5)), r"x: expected shape \[..., 48\], got \[3, 5\]"),
        (lambda: new_stack(streams_in=True)(X[:, 0]), r"x: expected shape \[..., 4, 48\]"),
        (lambda: new_stack(streams_in=True, shifted=True)(X), "gate: expected the previous"),
        (lambda: HyperConnection(D, shifted=True)(X), "gate: expected a tensor"),
        (lambda: HyperConnection(D)(X, gate=X[..., 0]), "gate: expected none"),
        (lambda: HyperConnection(D)(X, X[:, 0]), "post: expected h, post and comb together"),
    ],
)
def test_errors(call, message):
    with pytest.raises(ValueError, match=message):
        call()


class Branch(Sublayer):
    def forward(self, y):
        return super().forward(y)[0]


@pytest.mark.parametrize("streams", [1, 2, 4, 8])
@pytest.mark.parametrize(
    "options",
    [{}, {"shifted": True}, {"mix_streams": False, "post_eps": 0.1}, {"post_mult": 1.5}],
    ids=["plain", "shifted", "unmixed", "post_mult"],
)
def test_an_identity_stack_is_the_plain_residual(sampler, streams, options):
    stack = HyperStack([Branch() for _ in range(4)], D, streams, init="identity", **options)
    x = expected = sampler.normal(9, D)
    for sublayer in stack.to(sampler.device).sublayers:
        expected = expected + sublayer(expected)
    assert_close(stack(x), expected, rtol=0, atol=5e-5)
    trained(stack).reset_parameters()
    assert_close(stack(x), expected, rtol=0, atol=5e-5)


@pytest.mark.parametrize("mix_streams", [True, False])
@pytest.mark.parametrize("optimizer", [torch.optim.SGD, torch.optim.Adam])
def test_an_identity_stack_s_streams_part(sampler, optimizer, mix_streams):
    torch.manual_seed(0)
    stack = HyperStack([Branch() for _ in range(4)], D, init="identity", mix_streams=mix_streams)
    x, target = sampler.normal(2, 32, D)
    steps = optimizer(stack.to(sampler.device).parameters(), lr=0.01)
    for _ in range(5):
        steps.zero_grad()
        (stack(x) - target).square().sum(1).mean().backward()
        steps.step()
    assert [name for name, weight in stack.named_parameters() if not weight.grad.any()] == []
    stack.streams_out = True
    assert stack(x).std(-2).mean() > 1e-3


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"init": "zeros"}, "init: expected one of"),
        ({"init": "identity", "post_mult": 0.5}, "post_mult: expected that post can be 1"),
        ({"init": "identity", "eps": 0.25}, "eps: expected under 0.25"),
    ],
)
def test_an_impossible_init_is_refused(options, message):
    with pytest.raises(ValueError, match=message):
        new_stack(**options)


def test_whole_blocks_lose_their_own_residual():
    torch.manual_seed(0)
    blocks = [nn.TransformerEncoderLayer(16, 2, 8, 0.0, norm_first=True) for _ in range(2)]
    for sublayers in (blocks, [nn.Sequential(*blocks)], [HSTULayer(16, 2, 8, 8)]):
        with pytest.raises(ValueError, match=r"^whole_blocks: expected True"):
            HyperStack(sublayers, 16)
    x, stack = torch.randn(5, 16), HyperStack(blocks, 16, whole_blocks=True, init="identity")
    torch.testing.assert_close(stack(x), nn.Sequential(*blocks)(x), rtol=1e-4, atol=1e-4)


def test_what_a_policy_has_rounded_is_refused():
    connection, head, x = HyperConnection(16), HyperHead(16), torch.randn(3, 4, 16).bfloat16()
    y, post, comb = connection(x)
    calls = [
        lambda: connection(x, y, post.bfloat16(), comb),
        lambda: connection(x, y, post, comb.half()),
    ]
    for each in (connection, head):
        weights = {name: weight.bfloat16() for name, weight in each.named_parameters()}
        calls.append(
            lambda each=each, weights=weights: torch.func.functional_call(each, weights, x)
        )
    for call in calls:
        with pytest.raises(ValueError, match=r"expected float32.*hyperfuse\.distributed\.shard"):
            call()


@pytest.mark.parametrize("is_argument", [True, False])
def test_a_sublayer_with_a_cache_is_not_recomputed(is_argument):
    class Attention(nn.Module):
        def __init__(self):
            super().__init__()
            self.cache = []

        def forward(self, y, past=None):
            (self.cache if past is None else past["keys"]).append(y.sin())
            return y.cos()

    stack, past = HyperStack([Attention()], 16, checkpoint_every=1), {"keys": []}
    arguments = torch.randn(3, 16), *[past] * is_argument
    with torch.no_grad():
        stack(*arguments)
    with pytest.raises(ValueError, match=r"^checkpoint_every: expected 0 for sublayers that add"):
        stack(*arguments)


def test_initialising_keeps_what_transformers_has_loaded():
    initialization = pytest.importorskip("transformers.initialization")
    connection = HyperConnection(16)
    for weight in (connection.scale, connection.base):
        nn.init.constant_(weight, 7)._is_hf_initialized = True
    nn.init.zeros_(connection.fn)
    with initialization.guard_torch_init_functions():
        connection.reset_parameters()
    assert connection.fn.all()
    assert {*connection.scale.tolist(), *connection.base.tolist()} == {7}
