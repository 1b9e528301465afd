"""A stack of HSTU layers: a training step with dropout, or inference."""

import copy
import random
from collections.abc import Callable
from dataclasses import dataclass
from functools import cache, partial
from itertools import accumulate
from types import ModuleType
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.functional import linear, silu

from hyperfuse import _reference, hstu
from hyperfuse._cli.bench import peers
from hyperfuse._cli.bench.case import Case
from hyperfuse._cli.bench.peers import Contender, Results, with_gradients
from hyperfuse._cli.samples import Sampler
from hyperfuse.nn import HSTULayer, HSTUStack
from hyperfuse.nn._hstu.stu import STU_NAMES, STU_OPTIONS

_DROPOUT = 0.2
_CHECKED_PAIRS = 2**26
# How each kind of layer differs from the paper's.
_OPTIONS: dict[str, dict[str, Any]] = {
    "paper": {},
    "stu": STU_OPTIONS,
    "nvidia": STU_OPTIONS
    | {"silu_on_u_only": False, "concat_output": False, "contextual_seq_len": 3},
}

# From `x, offsets, timestamps, num_targets`.
Forward = Callable[..., Any]


@dataclass(frozen=True)
class Layers(Case):
    """The paper's layers, Meta's `STULayer`s or NVIDIA's.

    The inputs are `x, seq_offsets, timestamps, num_targets`, and the result's gradient.
    """

    shape: str
    dim: int
    heads: int
    sequences: int
    longest: int
    kind: str
    layers: int = 3
    targets: int = 0  # In each sequence.
    are_equal: bool = False  # Otherwise the lengths are uniform.
    trains: bool = True
    targets_only: bool = False
    recompute: bool = False
    autocast: bool = False  # With fp32 weights and residuals.
    dtype: torch.dtype = torch.bfloat16

    is_whole_model = True

    @property
    def name(self) -> str:
        options = (
            "+recompute" * self.recompute
            + "+targets_only" * self.targets_only
            + "+autocast" * self.autocast
            + "+fp32" * (self.dtype == torch.float32)
        )
        return f"nn.HSTUStack{'+backward' * self.trains}{options}/{self.shape}"

    @property
    def lengths(self) -> list[int]:
        draw = random.Random(0)
        return [
            draw.randint(self.longest if self.are_equal else 1, self.longest)
            for _ in range(self.sequences)
        ]

    @property
    def flops(self) -> int | None:
        if self.targets_only or not self.trains:
            return None
        products = 6 * sum(self.lengths) * self.dim**2 * (7 if self.kind == "stu" else 5)
        return self.layers * (products + 7 * self.dim * sum(length**2 for length in self.lengths))

    def inputs(self, sampler: Sampler) -> tuple[Tensor, ...]:
        lengths = self.lengths
        x, grad = (
            sampler.normal(sum(lengths), self.dim, dtype=self._stored_dtype) for _ in range(2)
        )
        offsets = torch.tensor([0, *accumulate(lengths)], device=sampler.device)
        times = torch.cat([sampler.timestamps(length) for length in lengths])
        targets = offsets.new_full([len(lengths)], self.targets)
        return x, offsets, times, targets, grad[: self._result_rows(len(lengths))].clone()

    def exact(self, *inputs: Tensor) -> Results:
        stack = self.stack(inputs[0].device).double().eval()
        forward = self._then_targets(partial(unfused, _reference, stack))
        return self._step(forward, stack, *self.checked_part(*inputs))[:2]

    def checked_part(self, *inputs: Tensor) -> tuple[Tensor, ...]:
        x, offsets, times, targets, grad = inputs
        rows, count = self.checked_rows, self._checked_sequences
        return (
            x[rows],
            offsets[: count + 1],
            times[rows],
            targets[:count],
            grad[: self._result_rows(count)],
        )

    def contenders(self) -> dict[str, Callable[[], Contender]]:
        def plain(stack: HSTUStack) -> Forward:
            return self._then_targets(partial(unfused, hstu, stack))

        total = self.sequences * self.targets if self.targets_only else None
        found: dict[str, Callable[[], Contender]] = {
            "hyperfuse": partial(self._contender, partial(_fused, targets_only=total)),
            "eager": partial(self._contender, plain),
            "compile": partial(self._contender, lambda stack: peers.compiled(plain(stack))),
        }
        if self.trains and not self.targets_only:
            found["parts"] = self._parts
        if self.kind == "stu" and not self.autocast:
            found["meta"] = self._meta
        return found

    def _result_rows(self, sequences: int) -> int:
        return sequences * self.targets if self.targets_only else sum(self.lengths[:sequences])

    def _then_targets(self, forward: Forward) -> Forward:
        """A peer computes every row, and the targets' are taken from those."""

        def of_targets(x: Tensor, offsets: Tensor, *others: Tensor) -> Any:
            rows = offsets[1:, None] + torch.arange(-self.targets, 0, device=x.device)
            return forward(x, offsets, *others).index_select(0, rows.flatten())

        return of_targets if self.targets_only else forward

    def _step(self, forward: Forward, model: nn.Module, *inputs: Tensor) -> tuple[Tensor, ...]:
        if self.trains:
            return _step(forward, model, *inputs)
        with torch.no_grad():
            return (forward(*inputs[:-1]),)

    @property
    def _checked_sequences(self) -> int:
        """Sequences are independent, so float64 need only follow the first few."""
        return 3 if self.layers * self.longest**2 <= _CHECKED_PAIRS else 1

    @property
    def _stored_dtype(self) -> torch.dtype:
        return torch.float32 if self.autocast else self.dtype

    @property
    def checked_rows(self) -> slice:
        return slice(sum(self.lengths[: self._checked_sequences]))

    def stack(self, device: torch.device) -> HSTUStack:
        size = self.dim // self.heads
        options = _OPTIONS[self.kind] | ({} if self.kind == "paper" else {"alpha": size**-0.5})
        options |= {"max_seq_len": self.longest, "dropout": _DROPOUT, "recompute": self.recompute}
        with torch.random.fork_rng([]):
            torch.default_generator.manual_seed(0)
            stack = HSTUStack(
                HSTULayer(self.dim, self.heads, size, size, **options) for _ in range(self.layers)
            )
        return stack.to(device, self._stored_dtype)

    def _contender(
        self,
        forward_of: Callable[[Any], Forward],
        convert: Callable[[HSTUStack], nn.Module] = copy.copy,
    ) -> Contender:
        """Returns a contender whose result is checked without dropout."""
        steps: dict[bool, Callable[..., Results]] = {}

        def prepare(*inputs: Tensor) -> tuple[Tensor, ...]:
            for trains in {self.trains, False} - steps.keys():
                model = convert(self.stack(inputs[0].device)).train(trains)
                forward = torch.autocast(
                    inputs[0].device.type, self.dtype, self.autocast, cache_enabled=False
                )(forward_of(model))
                steps[trains] = partial(self._step, forward, model)
            return inputs

        def check(*inputs: Tensor) -> Results:
            out, *grads = steps[False](*inputs)[:2]
            rows = self._result_rows(self._checked_sequences)
            return out[:rows], *(each[self.checked_rows] for each in grads)

        return Contender(lambda *inputs: steps[self.trains](*inputs), prepare, check=check)

    def _meta(self) -> Contender:
        stu, kernels = peers.meta_module("modules.stu"), peers.meta_module("common").HammerKernel
        peers.without_meta_tma()
        size = self.dim // self.heads
        config = stu.STULayerConfig(self.dim, self.heads, size, size, output_dropout_ratio=_DROPOUT)

        def convert(stack: HSTUStack) -> nn.Module:
            model = stu.STUStack([stu.STULayer(config) for _ in stack.layers])
            model.set_hammer_kernel(kernels.TRITON)
            for theirs, ours in zip(model._stu_layers, stack.layers, strict=True):
                state = ours.state_dict()
                theirs.load_state_dict(
                    {key: state[name].t().contiguous() for key, name in STU_NAMES.items()},
                    assign=True,
                )
            return model  # type: ignore[no-any-return]

        def forward_of(model: nn.Module) -> Forward:
            return self._then_targets(
                lambda x, offsets, _times, targets: model(
                    x, offsets.diff(), offsets, self.longest, targets
                )
            )

        return self._contender(forward_of, convert)

    def _parts(self) -> Contender:
        parts = _Parts(self)
        return Contender(parts.run, parts.prepare, parts.exact, parts.check)


@dataclass(frozen=True)
class LayersHostTime(Case):
    """The host's time for a training step of the paper's layers, on a batch that is no work."""

    layers: int
    dim: int

    times_the_host = True
    allows_tf32 = True
    rotates_inputs = False

    @property
    def name(self) -> str:
        return f"nn.HSTUStack+backward/host/d{self.dim}/layers{self.layers}"

    def inputs(self, sampler: Sampler) -> tuple[Tensor, ...]:
        x, grad = sampler.normal(2, 32, self.dim)
        offsets = torch.tensor([0, len(x)], device=sampler.device)
        return x, offsets, sampler.timestamps(len(x)), offsets[:1], grad

    def exact(self, *inputs: Tensor) -> Results:
        stack = self._stack(inputs[0].device).double().eval()
        return _step(partial(unfused, _reference, stack), stack, *inputs)[:2]

    def contenders(self) -> dict[str, Callable[[], Contender]]:
        def ours() -> Contender:
            on = cache(self._stack)

            def run(x: Tensor, offsets: Tensor, times: Tensor, _: Tensor, grad: Tensor) -> Tensor:
                stack, weights = on(x.device), weights_on(x.device)
                for weight in weights:
                    weight.grad = None
                stack(x, offsets, times).backward(grad)
                return x

            def check(*inputs: Tensor) -> Results:
                stack = self._stack(inputs[0].device).eval()
                return _step(_fused(stack), stack, *inputs)[:2]

            weights_on = cache(lambda device: [*on(device).parameters()])
            return Contender(run, check=check)

        return {"hyperfuse": ours, "add": peers.add}

    def _stack(self, device: torch.device) -> HSTUStack:
        with torch.random.fork_rng([]):
            torch.default_generator.manual_seed(0)
            layers = (
                HSTULayer(
                    self.dim, 8, self.dim // 8, self.dim // 8, max_seq_len=200, dropout=_DROPOUT
                )
                for _ in range(self.layers)
            )
            return HSTUStack(layers).to(device)


class _Parts:
    """Each layer's two matrix products and attention, both ways, with nothing between them."""

    def __init__(self, case: Layers) -> None:
        self._case = case
        self._layer: Any = None

    def prepare(self, x: Tensor, *others: Tensor) -> tuple[Tensor, ...]:
        *batch, grad = others
        x, grad = x.to(self._case.dtype), grad.to(self._case.dtype)
        self._layer = self._case.stack(x.device).to(x.dtype).layers[0]
        uvqk = linear(x, self._layer.uvqk.weight).detach()
        return x, *batch, grad, uvqk, uvqk[:, : self._layer.output.in_features].contiguous()

    def run(self, *inputs: Tensor) -> Tensor:
        x, *batch, grad, uvqk, gated = inputs
        layer = self._layer
        weights = list(layer.parameters(recurse=False))
        for _ in range(self._case.layers):
            with_gradients(linear, 2)(x, layer.uvqk.weight, uvqk)
            with_gradients(linear, 2)(gated, layer.output.weight, grad)
            vqk = [rows.requires_grad_() for rows in self._by_heads(uvqk)]
            attended = _attention(hstu, layer, *vqk, *batch)
            torch.autograd.grad(attended, vqk + weights, grad.view_as(attended))
        return attended.detach()

    def check(self, *inputs: Tensor) -> Tensor:
        return self.run(*inputs)[self._case.checked_rows]

    def exact(self, *inputs: Tensor) -> Tensor:
        x, *batch, _ = self._case.checked_part(*inputs)
        layer = copy.deepcopy(self._layer).double().requires_grad_(False)
        return _attention(_reference, layer, *self._by_heads(linear(x, layer.uvqk.weight)), *batch)

    def _by_heads(self, uvqk: Tensor) -> list[Tensor]:
        return [
            each.detach() for each in uvqk.unflatten(1, (4, self._case.heads, -1)).unbind(1)[1:]
        ]


def _step(forward: Forward, model: nn.Module, *inputs: Tensor) -> tuple[Tensor, ...]:
    x, *batch, grad = inputs
    x = x.detach().requires_grad_()
    out = forward(x, *batch)
    return out.detach(), *torch.autograd.grad(out, [x, *model.parameters()], grad)


def _fused(stack: HSTUStack, targets_only: int | None = None) -> Forward:
    return lambda x, offsets, times, targets: stack(
        x, offsets, times, num_targets=targets, targets_only=targets_only
    )


def _attention(module: ModuleType, layer: Any, *inputs: Tensor) -> Tensor:
    v, q, k, offsets, times, targets = inputs
    bias = hstu.RelativeBias(layer.time_weights, times, position_weights=layer.position_weights)
    out: Tensor = module.attention(
        q, k, v, offsets, num_targets=targets, relative_bias=bias, **layer._settings
    )
    return out


def unfused(module: ModuleType, stack: Any, x: Tensor, *batch: Any) -> Tensor:
    """PyTorch's operators around `module`'s attention."""
    for layer in stack.layers:
        uvqk = layer.uvqk(layer.input_norm(x))
        u, *vqk = (uvqk if layer.silu_on_u_only else silu(uvqk)).chunk(4, 1)
        u = silu(u) if layer.silu_on_u_only else u
        by_heads = (rows.unflatten(1, (layer.heads, -1)) for rows in vqk)
        attended = _attention(module, layer, *by_heads, *batch).flatten(1)
        gated = u * layer.output_norm(attended)
        gated = torch.cat([u, attended, gated], 1) if layer.concat_output else gated
        x = x + layer.output(layer.dropout(gated))
    return x
