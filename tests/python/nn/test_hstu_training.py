"""HSTULayer's fused training step, against its own submodules called one by one; and HSTUStack."""

import copy
import pickle
from contextlib import nullcontext

import pytest
import torch
from torch import nn
from torch.nn.functional import silu
from torch.testing import assert_close
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils.checkpoint import checkpoint
from torch.utils.flop_counter import FlopCounterMode

import hyperfuse
from helpers import BF16, FP16, FP32, assert_same_bits, assert_within
from hyperfuse import _reference, hstu
from hyperfuse._cli.samples import Sampler
from hyperfuse.nn import HSTULayer, HSTUStack, HyperStack
from hyperfuse.nn._hstu.stu import STU_OPTIONS

D = 24
KINDS = {
    "paper": {},
    "stu": STU_OPTIONS,
    "grouped stu": STU_OPTIONS | {"group_norm": True},
    "everything": {
        "uvqk_bias": True,
        "affine_norms": True,
        "concat_output": True,
        "max_attn_len": 9,
    },
    "rms": {"norm": "rms", "gate": "sigmoid", "concat_output": "ua", "affine_norms": True},
}
SUBMODULES = ["input_norm", "uvqk", "output_norm", "dropout", "output"]
each_kind = pytest.mark.parametrize("kind", KINDS)
either_memory = pytest.mark.parametrize("recompute", [False, True], ids=["keep", "recompute"])


def new_stack(device="cpu", kind="paper", layers=2, sizes=(8, 16), **options):
    torch.manual_seed(0)
    options = {"max_seq_len": 50, "scale": 0.3, "eps": 0.01} | KINDS[kind] | options
    stack = HSTUStack(HSTULayer(D, 2, *sizes, **options) for _ in range(layers))
    for weight in stack.parameters():
        nn.init.normal_(weight, std=0.3)
    return stack.to(device)


def new_batch(device="cpu", dtype=FP32):
    """The first two rows and the last three are padding."""
    sampler = Sampler(device)
    offsets = torch.tensor([2, 72, 72, 372], device=device)
    return sampler.normal(375, D).to(dtype), offsets, sampler.timestamps(375)


def step(forward, model, x, *batch, seed=0, **options):
    torch.manual_seed(seed)
    x = x.detach().requires_grad_()
    out = forward(x, *batch, **options)
    leaves = [x, *(weight for weight in model.parameters() if weight.requires_grad)]
    grad = Sampler(x.device, 1).normal(*x.shape).to(BF16).to(out.dtype)
    return out, *torch.autograd.grad(out, leaves, grad)


def formula(stack):
    def forward(x, offsets, times, **options):
        for layer in stack.layers:
            uvqk = layer.uvqk(layer.input_norm(x))
            widths = [2 * size for size in (layer.v_dim, layer.v_dim, layer.qk_dim, layer.qk_dim)]
            u, *rows = uvqk.split(widths, 1)
            u = silu(u) if layer.gate == "silu" else u.sigmoid()
            rows = rows if layer.silu_on_u_only else map(silu, rows)
            v, q, k = (each.unflatten(1, (2, -1)) for each in rows)
            bias = hstu.RelativeBias(layer.time_weights, times, None, layer.position_weights)
            out = _reference.attention(
                q, k, v, offsets, relative_bias=bias, **layer._settings | options
            )
            is_grouped = isinstance(layer.output_norm, nn.GroupNorm)
            normed = layer.output_norm(out if is_grouped else out.flatten(1)).flatten(1)
            before = {False: [], True: [u, out.flatten(1)], "ua": [u, normed]}[layer.concat_output]
            x = x + layer.output(torch.cat([*before, u * normed], 1))
        return x

    return forward


def operators_of(function, *arguments):
    return [
        choice.operator.removeprefix("hstu_") for choice in hyperfuse.explain(function, *arguments)
    ]


@each_kind
@either_memory
@pytest.mark.parametrize("precision", [FP32, BF16, FP16, "autocast"], ids=str)
def test_accuracy(device, kind, recompute, precision):
    dtype = FP32 if precision == "autocast" else precision
    stack = new_stack(device, kind, recompute=recompute).to(dtype)
    exact = copy.deepcopy(stack).double()
    x, *batch = new_batch(device, dtype)
    options = {"num_targets": torch.tensor([3, 0, 1], device=device)}
    cast = torch.autocast(device.type, BF16, precision == "autocast")
    ours, plain = (
        step(cast(each), stack, x, *batch, **options) for each in (stack, formula(stack))
    )
    truths = step(formula(exact), exact, x.double(), *batch, **options)
    results = list(zip(ours, plain, truths, strict=True))
    # Over a group norm's two weights PyTorch may be nearly exact by luck, so those are pooled.
    if few := [ways for ways in results if len(ways[0]) == 2]:
        assert_within(3, "group weights", *map(torch.cat, zip(*few, strict=True)))
    for index, ways in enumerate(results):
        if len(ways[0]) > 2:
            assert_within(3 if index else 2, f"result {index}", *ways)


@each_kind
@either_memory
@pytest.mark.parametrize("sizes", [(8, 16), (5, 3), (16, 7)], ids=str)
def test_the_whole_layer_gives_what_the_operators_give_one_by_one(device, kind, recompute, sizes):
    stack = new_stack(device, kind, sizes=sizes, dropout=0.3, recompute=recompute)
    batch = new_batch(device)
    options = {"seq_lengths": torch.tensor([60, 0, 290], device=device)}
    assert "stack_backward" in operators_of(lambda: step(stack, stack, *batch, **options))
    fused = step(stack, stack, *batch, **options)
    for layer in stack.layers:
        layer.output.register_forward_hook(lambda *_: None)
    assert "attention_backward" in operators_of(lambda: step(stack, stack, *batch, **options))
    for ours, expected in zip(fused, step(stack, stack, *batch, **options), strict=True):
        assert_close(ours, expected, rtol=0, atol=1e-4 * float(expected.detach().abs().max()))


@each_kind
@pytest.mark.parametrize("dtype", [FP32, BF16], ids=str)
def test_a_stack_is_its_layers_in_turn(device, kind, dtype):
    stack, batch = (
        new_stack(device, kind, layers=3, dropout=0.2).to(dtype),
        new_batch(device, dtype),
    )

    def in_turn(x, *rest):
        for layer in stack.layers:
            x = layer(x, *rest)
        return x

    assert_same_bits(step(stack, stack, *batch), step(in_turn, stack, *batch))
    with torch.no_grad():
        assert_same_bits(stack.eval()(*batch), in_turn(*batch))


def test_a_training_step_launches_nothing_but_the_operators_and_the_products(best_device):
    stack, batch = new_stack(best_device, "stu", layers=1), new_batch(best_device)
    x, grad = batch[0].requires_grad_(), torch.ones_like(batch[0])
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU]) as profile:
        torch.autograd.grad(stack(*batch), [x, *stack.parameters()], grad)
    names = {event.name for event in profile.events()}
    assert "aten::mm" in names
    assert not names & {
        "aten::cat",
        "aten::clone",
        "aten::sum",
        "aten::mul",
        "aten::add_",
        "aten::zero_",
    }


@pytest.mark.parametrize("is_hooked", [False, True])
def test_recompute_keeps_the_input_and_attentions_result(is_hooked):
    def kept_columns(recompute):
        stack, (x, *batch) = (
            new_stack("cpu", "stu", 1, dropout=0.1, recompute=recompute),
            new_batch(),
        )
        if is_hooked:
            stack.layers[0].uvqk.register_forward_hook(lambda *_: None)
        storages = {}

        def note(tensor):
            if tensor.is_floating_point() and len(tensor) == len(x):
                storages[tensor.untyped_storage().data_ptr()] = tensor
            return tensor

        with torch.autograd.graph.saved_tensors_hooks(note, lambda tensor: tensor):
            stack(x.requires_grad_(), *batch)
        return sum(each.untyped_storage().nbytes() for each in storages.values()) // 4 // len(x)

    assert kept_columns(True) == (D if is_hooked else D + 32)
    assert kept_columns(False) == 2 * D + 96 + 32 + 96


@either_memory
@pytest.mark.parametrize("reentrant", [False, True])
def test_dropout_follows_the_seed_and_checkpointing(best_device, recompute, reentrant):
    stack, (x, *batch) = (
        new_stack(best_device, dropout=0.4, recompute=recompute),
        new_batch(best_device),
    )

    def gradients(forward, seed):
        torch.manual_seed(seed)
        stack.zero_grad()
        forward(x.detach().requires_grad_(), *batch).sin().sum().backward()
        return tuple(weight.grad for weight in stack.parameters())

    first = gradients(stack, 1)
    assert_same_bits(
        gradients(lambda *inputs: checkpoint(stack, *inputs, use_reentrant=reentrant), 1), first
    )
    assert not torch.equal(gradients(stack, 2)[0], first[0])


@either_memory
def test_a_cuda_graph_drops_other_values_each_time(gpu, recompute):
    stack, batch = new_stack(gpu, dropout=0.4, recompute=recompute).to(BF16), new_batch(gpu, BF16)
    leaves = [batch[0].requires_grad_(), *stack.parameters()]

    def run():
        out = stack(*batch)
        return out.detach(), *torch.autograd.grad(out, leaves, out.detach())

    torch.manual_seed(5)
    expected, graph = [run(), run()], torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        results = run()
    torch.manual_seed(5)
    for each in expected:
        graph.replay()
        assert_same_bits(results, each)
    assert not torch.equal(expected[0][0], expected[1][0])


class Doubled(nn.Module):
    def __init__(self, inner):
        super().__init__()
        self.inner = inner

    def forward(self, *arguments, **options):
        return 2 * self.inner(*arguments, **options)


def double_by_hook(owner, name):
    getattr(owner, name).register_forward_hook(lambda _module, _inputs, out: 2 * out)


def double_by_wrapping(owner, name):
    setattr(owner, name, Doubled(getattr(owner, name)))


def double_by_forward(owner, name):
    module = getattr(owner, name)
    module.forward = Doubled(module.forward).forward


def double_by_subclass(owner, name):
    module, kind = getattr(owner, name), type(getattr(owner, name))
    module.__class__ = type(
        "Sharded",
        (kind,),
        {"forward": lambda *inputs, **options: 2 * kind.forward(*inputs, **options)},
    )


each_change = pytest.mark.parametrize(
    "change", [double_by_hook, double_by_wrapping, double_by_forward, double_by_subclass]
)


@either_memory
@each_change
@pytest.mark.parametrize("name", SUBMODULES)
def test_a_changed_submodule_is_still_called(name, change, recompute):
    stack, batch = (
        new_stack(kind="everything", recompute=recompute).double(),
        new_batch(dtype=torch.float64),
    )
    expected = copy.deepcopy(stack)
    change(stack.layers[1], name)
    if name == "dropout":
        expected.layers[1].output.register_forward_pre_hook(lambda _module, inputs: 2 * inputs[0])
    else:
        double_by_hook(expected.layers[1], name)
    assert_close(step(stack, stack, *batch), step(formula(expected), expected, *batch))


@each_change
def test_a_stack_calls_a_changed_layer(change):
    stack, batch = new_stack(layers=3), new_batch()
    first, second, third = copy.deepcopy(stack).layers
    change(stack.layers, "1")
    assert_close(stack(*batch), third(2 * second(first(*batch), *batch[1:]), *batch[1:]))


@either_memory
@pytest.mark.parametrize("on_instance", [False, True])
def test_a_replaced_attention_is_still_called(on_instance, recompute):
    stack, batch = new_stack(recompute=recompute), new_batch()
    expected = step(stack, stack, *batch, alpha=0.25)

    def attention(q, k, v, seq_offsets, **options):
        return hstu.attention(q / 4, k, v, seq_offsets, **options)

    for layer in stack.layers:
        if on_instance:
            layer.attention = attention
        else:
            layer.__class__ = type("Other", (HSTULayer,), {"attention": staticmethod(attention)})
    assert_close(step(stack, stack, *batch), expected, rtol=1e-4, atol=1e-4)


@either_memory
def test_frozen_weights_and_a_dense_bias_that_trains(recompute):
    stack, batch = (
        new_stack(kind="everything", recompute=recompute).double(),
        new_batch(dtype=torch.float64),
    )
    for weight in list(stack.parameters())[::3]:
        weight.requires_grad_(False)
    assert_close(step(stack, stack, *batch), step(formula(stack), stack, *batch))
    stack.bias = nn.Parameter(Sampler("cpu").normal(1, 2, 300, 300).double())
    options = {"bias": stack.bias, "max_seq_len": 300}
    assert_close(
        step(stack, stack, *batch, **options), step(formula(stack), stack, *batch, **options)
    )


def test_norms_past_the_operators_limit():
    torch.manual_seed(0)
    stack = HSTUStack([HSTULayer(4100, 2, 4, 4, max_seq_len=9)])
    batch = torch.randn(5, 4100), torch.tensor([0, 5]), torch.arange(5)
    assert_close(
        step(stack, stack, *batch), step(formula(stack), stack, *batch), rtol=1e-3, atol=1e-3
    )


def test_a_second_derivative_is_refused():
    stack, (x, *batch) = new_stack(), new_batch()
    out = stack(x.requires_grad_(), *batch)
    (grad,) = torch.autograd.grad(out.sum(), x, create_graph=True)
    with pytest.raises(NotImplementedError, match="has no backward"):
        torch.autograd.grad(out.sum() + grad.square().sum(), list(stack.parameters()))


def test_a_batch_of_gradients():
    stack, (x, *batch) = new_stack(kind="everything"), new_batch()
    out, grads = stack(x.requires_grad_(), *batch), Sampler("cpu", 1).normal(2, *x.shape)
    leaves = [x, *stack.parameters()]
    each = [torch.autograd.grad(out, leaves, grad, retain_graph=True) for grad in grads]
    expected = tuple(map(torch.stack, zip(*each, strict=True)))
    assert_close(
        torch.autograd.grad(out, leaves, grads, is_grads_batched=True, retain_graph=True),
        expected,
        rtol=1e-3,
        atol=1e-3,
    )
    vmapped = torch.vmap(lambda grad: torch.autograd.grad(out, leaves, grad, retain_graph=True))
    assert_close(vmapped(grads), expected, rtol=1e-3, atol=1e-3)


def test_the_flops_are_counted_whenever_the_counter_starts():
    stack, (x, *batch) = new_stack(), new_batch()
    counts = []
    for counts_forward in (False, True):
        with FlopCounterMode(display=False) if counts_forward else nullcontext():
            out = stack(x.requires_grad_(), *batch)
        with FlopCounterMode(display=False) as counter:
            out.sum().backward()
        counts.append(counter.get_total_flops())
    assert counts[0] == counts[1] > 0


@pytest.mark.large
@either_memory
def test_a_compiled_stack_trains(best_device, recompute):
    stack, batch = (
        new_stack(best_device, "everything", dropout=0.3, recompute=recompute),
        new_batch(best_device),
    )
    torch.compiler.reset()
    same_seeds = {"fallback_random": True}
    compiled = torch.compile(stack, fullgraph=True, dynamic=True, options=same_seeds)
    for ours, expected in zip(
        step(compiled, stack, *batch), step(stack, stack, *batch), strict=True
    ):
        assert_close(ours, expected, rtol=0, atol=1e-4 * float(expected.detach().abs().max()))


@pytest.mark.large
def test_a_compiled_layer_is_one_operator_and_an_exported_one_is_public_ones():
    stack, batch, graphs = new_stack(layers=1), new_batch(), []
    torch.compiler.reset()
    torch.compile(stack, fullgraph=True, backend=lambda graph, _: graphs.append(graph) or graph)(
        *batch
    )
    assert "hstu_layer.default" in graphs[0].code
    for strict in (False, True):
        code = torch.export.export(stack, batch, strict=strict).graph_module.code
        assert "hstu_gated_norm" in code
        assert "hstu_layer.default" not in code


class CallRecorder(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.calls = []

    def __torch_dispatch__(self, operator, _types, arguments=(), keywords=None):
        if operator.namespace == "hyperfuse" and "attention" not in operator.name():
            self.calls.append((operator, arguments))
        return operator(*arguments, **keywords or {})


@pytest.mark.large
@pytest.mark.parametrize("way", ["whole", "recompute", "by parts"])
def test_opcheck(best_device, way):
    stack = new_stack(best_device, "everything", dropout=0.2, recompute=way == "recompute")
    if way == "by parts":
        for layer in stack.layers:
            layer.output.register_forward_hook(lambda *_: None)
    with CallRecorder() as recorder, torch.autocast(best_device.type, BF16):
        hstu.bias_gradient(step(stack, stack, *new_batch(best_device))[1], dtype=BF16)
    assert len({operator for operator, _ in recorder.calls}) == (7 if way == "by parts" else 3)
    for operator, arguments in recorder.calls:
        trains = "backward" not in operator.name() and "gradient" not in operator.name()
        leaves = tuple(
            each.detach().requires_grad_(trains and each.is_floating_point())
            if torch.is_tensor(each)
            else each
            for each in arguments
        )
        assert set(torch.library.opcheck(operator, leaves).values()) == {"SUCCESS"}


def test_a_stack_stores_its_layers_and_nothing_else():
    stack, batch = new_stack(recompute=True), new_batch()
    keys = new_stack().layers[0].state_dict()
    assert list(stack.state_dict()) == [f"layers.{index}.{key}" for index in (0, 1) for key in keys]
    assert_same_bits(pickle.loads(pickle.dumps(stack))(*batch), stack(*batch))
    stack.reset_parameters()
    assert not any(layer.output.bias.any() for layer in stack.layers)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: HSTUStack([]), "layers: expected at least one, got none"),
        (lambda: HSTUStack([len]), "layers: expected modules, got builtin"),
        (
            lambda: HSTUStack(HSTULayer(dim, 1, 4, 4) for dim in (4, 8)),
            r"layers: expected one dim, got \[4, 8\]",
        ),
        (
            lambda: new_stack()(*new_batch(), cache=new_stack().layers[0].new_cache(3, 9)),
            "cache: expected a PagedCache, from new_cache, got HSTUCache",
        ),
        (lambda: new_stack()(*new_batch(dtype=BF16)), "x: expected the layer's torch.float32"),
    ],
)
def test_errors(call, message):
    with pytest.raises(ValueError, match=message):
        call()


@pytest.mark.parametrize("route", ["whole", "recomputed", "by parts", "another norm"])
@pytest.mark.parametrize("value", [torch.nan, torch.inf])
def test_padding_reaches_no_gradient(sampler, route, value):
    torch.manual_seed(0)
    options = {"affine_norms": True, "uvqk_bias": True, "recompute": route == "recomputed"}
    stack = HSTUStack(HSTULayer(16, 2, 8, 8, **options) for _ in range(2)).to(sampler.device)
    for layer in stack.layers:
        hooked = {"by parts": layer.uvqk, "another norm": layer.input_norm}.get(route)
        hooked and hooked.register_forward_hook(lambda *_: None)
    x, times = sampler.normal(32, 16), sampler.timestamps(32)
    x[21:] = value
    offsets = torch.tensor([0, 9, 21], device=sampler.device)
    padded, alone = (
        torch.autograd.grad(
            stack(x[:n], offsets, times[:n])[:21].sin().sum(), [*stack.parameters()]
        )
        for n in (32, 21)
    )
    torch.testing.assert_close(padded, alone, rtol=1e-3, atol=1e-4)


def test_an_item_of_a_history_that_is_nan_is_not_hidden(sampler):
    x = sampler.normal(4, 16).index_fill(0, torch.tensor(1, device=sampler.device), torch.nan)
    offsets = torch.tensor([0, 4], device=sampler.device)
    assert HSTULayer(16, 2, 8, 8).to(x.device)(x, offsets, sampler.timestamps(4))[1:].isnan().all()


def test_a_keyword_is_obeyed_or_refused():
    layer, x, offsets = (
        HSTULayer(16, 2, 8, 8, time_bias=False),
        torch.randn(4, 16),
        torch.tensor([0, 4]),
    )
    with pytest.raises(ValueError, match=r"^q_offsets: expected none"):
        layer(x, offsets, q_offsets=torch.tensor([0, 2]))
    with pytest.raises(ValueError, match=r"^max_seq_len: expected the layer's 1024"):
        layer(x, offsets, max_seq_len=9)
    assert torch.equal(layer(x, offsets, max_seq_len=9, scale=0.5), layer(x, offsets, scale=0.5))


@pytest.mark.parametrize(
    "trace", [torch.export.export, lambda module, _: torch.fx.symbolic_trace(module)]
)
def test_a_tracer_refuses_to_drop_recomputation(trace):
    x = torch.randn(4, 16)
    for name, module, inputs in (
        (
            "recompute",
            HSTULayer(16, 2, 8, 8, time_bias=False, recompute=True),
            (x, torch.tensor([0, 4])),
        ),
        ("checkpoint_every", HyperStack([torch.nn.Tanh()], 16, checkpoint_every=1), (x,)),
    ):
        with pytest.raises(ValueError, match=f"^{name}: expected it off"):
            trace(module, inputs)
        trace(module.eval(), inputs)
