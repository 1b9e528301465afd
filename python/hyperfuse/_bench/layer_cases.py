"""A training step of a stack of HSTU layers, with dropout."""

import copy
import random
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from importlib import import_module
from itertools import accumulate
from types import ModuleType
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.functional import linear, silu

from hyperfuse import _reference, hstu
from hyperfuse._bench import peers
from hyperfuse._bench.case import Case, with_gradients
from hyperfuse._bench.peers import Contender, Results
from hyperfuse._samples import Sampler, as_tuple
from hyperfuse.nn import HSTULayer, HSTUStack
from hyperfuse.nn._hstu import STU_NAMES, STU_OPTIONS

_LAYERS = 3
_DROPOUT = 0.2
# Sequences are independent, so float64 need only follow the first few.
_CHECKED_SEQUENCES = 3

# From `x, offsets, timestamps, num_targets`.
Forward = Callable[..., Tensor]


@dataclass(frozen=True)
class Layers(Case):
    """Meta's `STULayer` with one target if `is_stu`, and otherwise the paper's layer.

    The inputs are `x, seq_offsets, timestamps, num_targets`, and the result's gradient.
    """

    shape: str
    dim: int
    heads: int
    sequences: int
    longest: int
    is_stu: bool
    recompute: bool = False
    autocast: bool = False  # With fp32 weights and residuals.
    dtype: torch.dtype = torch.bfloat16

    is_whole_model = True

    @property
    def name(self) -> str:
        options = "+recompute" * self.recompute + "+autocast" * self.autocast + "+fp32" * (self.dtype == torch.float32)
        return f"nn.HSTUStack+backward{options}/{self.shape}"

    @property
    def lengths(self) -> list[int]:
        draw = random.Random(0)
        return [draw.randint(1, self.longest) for _ in range(self.sequences)]

    @property
    def flops(self) -> int:
        products = 6 * sum(self.lengths) * self.dim**2 * (7 if self.is_stu else 5)
        return _LAYERS * (products + 7 * self.dim * sum(length**2 for length in self.lengths))

    def inputs(self, sampler: Sampler) -> tuple[Tensor, ...]:
        lengths = self.lengths
        x, grad = (sampler.normal(sum(lengths), self.dim, dtype=self._stored_dtype) for _ in range(2))
        offsets = torch.tensor([0, *accumulate(lengths)], device=sampler.device)
        times = torch.cat([sampler.timestamps(length) for length in lengths])
        return x, offsets, times, offsets.new_full([len(lengths)], int(self.is_stu)), grad

    def exact(self, *inputs: Tensor) -> Results:
        x, offsets, times, targets, grad = inputs
        rows, stack = self._checked_rows, self._stack(x.device).double().eval()
        firsts = x[rows], offsets[: _CHECKED_SEQUENCES + 1], times[rows], targets[:_CHECKED_SEQUENCES]
        return _step(partial(_unfused, _reference, stack), stack, *firsts, grad[rows])[:2]

    def contenders(self) -> dict[str, Callable[[], Contender]]:
        def unfused(stack: HSTUStack) -> Forward:
            return partial(_unfused, hstu, stack)

        found = {
            "hyperfuse": partial(self._contender, _fused),
            "parts": self._parts,
            "eager": partial(self._contender, unfused),
            "compile": partial(self._contender, lambda stack: peers.compiled(unfused(stack))),
        }
        if self.is_stu and not self.autocast:
            found["meta"] = self._meta
        return found

    @property
    def _stored_dtype(self) -> torch.dtype:
        return torch.float32 if self.autocast else self.dtype

    @property
    def _checked_rows(self) -> slice:
        return slice(sum(self.lengths[:_CHECKED_SEQUENCES]))

    def _stack(self, device: torch.device) -> HSTUStack:
        size = self.dim // self.heads
        options: dict[str, Any] = {"alpha": size**-0.5, **STU_OPTIONS} if self.is_stu else {}
        options |= {"max_seq_len": self.longest, "dropout": _DROPOUT, "recompute": self.recompute}
        with torch.random.fork_rng([]):
            torch.default_generator.manual_seed(0)
            stack = HSTUStack(HSTULayer(self.dim, self.heads, size, size, **options) for _ in range(_LAYERS))
        return stack.to(device, self._stored_dtype)

    def _contender(self, forward_of: Callable[[Any], Forward], convert: Callable[[HSTUStack], nn.Module] = copy.copy) -> Contender:
        """Its result is checked without dropout."""
        steps: dict[bool, Callable[..., Results]] = {}

        def prepare(*inputs: Tensor) -> tuple[Tensor, ...]:
            for trains in {True, False} - steps.keys():
                model = convert(self._stack(inputs[0].device)).train(trains)
                forward = torch.autocast(inputs[0].device.type, self.dtype, self.autocast, cache_enabled=False)(forward_of(model))
                steps[trains] = partial(_step, forward, model)
            return inputs

        def check(*inputs: Tensor) -> Results:
            return tuple(result[self._checked_rows] for result in steps[False](*inputs)[:2])

        return Contender(lambda *inputs: steps[True](*inputs), prepare, check=check)

    def _meta(self) -> Contender:
        stu = import_module("generative_recommenders.modules.stu")
        kernels = import_module("generative_recommenders.common").HammerKernel
        size = self.dim // self.heads
        config = stu.STULayerConfig(self.dim, self.heads, size, size, output_dropout_ratio=_DROPOUT)

        def convert(stack: HSTUStack) -> nn.Module:
            model = stu.STUStack([stu.STULayer(config) for _ in stack.layers])
            model.set_hammer_kernel(kernels.TRITON)
            for theirs, ours in zip(model._stu_layers, stack.layers, strict=True):
                state = ours.state_dict()
                theirs.load_state_dict({key: state[name].t().contiguous() for key, name in STU_NAMES.items()}, assign=True)
            return model  # type: ignore[no-any-return]

        def forward_of(model: nn.Module) -> Forward:
            return lambda x, offsets, _times, targets: model(x, offsets.diff(), offsets, self.longest, targets)

        return self._contender(forward_of, convert)

    def _parts(self) -> Contender:
        """Each layer's two matrix products and attention, both ways, with nothing between them."""

        def prepare(*inputs: Tensor) -> tuple[Tensor, ...]:
            x, *batch, grad = (each.to(self.dtype) if each.is_floating_point() else each for each in inputs)
            layer: Any = self._stack(x.device).to(self.dtype).layers[0]
            layers[:] = [layer]
            uvqk = linear(x, layer.uvqk.weight).detach()
            return x, *batch, grad, uvqk, uvqk[:, : layer.output.in_features].contiguous()

        def attend(module: ModuleType, layer: Any, uvqk: Tensor, *batch: Tensor) -> tuple[Tensor, list[Tensor]]:
            leaves = [rows.detach().requires_grad_() for rows in uvqk.unflatten(1, (4, self.heads, -1)).unbind(1)[1:]]
            return _attention(module, layer, *leaves, *batch), leaves

        def run(*inputs: Tensor) -> Results:
            x, *batch, grad, uvqk, gated = inputs
            (layer,) = layers
            weights = [each for each in (layer.time_weights, layer.position_weights) if each is not None]
            for _ in range(_LAYERS):
                with_gradients(linear, 2)(x, layer.uvqk.weight, uvqk)
                with_gradients(linear, 2)(gated, layer.output.weight, grad)
                attended, leaves = attend(hstu, layer, uvqk, *batch)
                torch.autograd.grad(attended, leaves + weights, grad.view_as(attended))
            return attended.detach()

        def exact(*inputs: Tensor) -> Results:
            x, offsets, times, targets, _ = inputs
            rows, layer = self._checked_rows, copy.deepcopy(layers[0]).double()
            batch = offsets[: _CHECKED_SEQUENCES + 1], times[rows], targets[:_CHECKED_SEQUENCES]
            return attend(_reference, layer, linear(x[rows], layer.uvqk.weight), *batch)[0].detach()

        layers: list[Any] = []
        return Contender(run, prepare, exact, check=lambda *inputs: as_tuple(run(*inputs))[0][self._checked_rows])


def _step(forward: Forward, model: nn.Module, *inputs: Tensor) -> tuple[Tensor, ...]:
    x, *batch, grad = inputs
    x = x.detach().requires_grad_()
    out = forward(x, *batch)
    return out.detach(), *torch.autograd.grad(out, [x, *model.parameters()], grad)


def _fused(stack: HSTUStack) -> Forward:
    return lambda x, offsets, times, targets: stack(x, offsets, times, num_targets=targets)


def _attention(module: ModuleType, layer: Any, *inputs: Tensor) -> Tensor:
    v, q, k, offsets, times, targets = inputs
    bias = hstu.RelativeBias(layer.time_weights, times, position_weights=layer.position_weights)
    out: Tensor = module.attention(q, k, v, offsets, num_targets=targets, relative_bias=bias, **layer._settings)
    return out


def _unfused(module: ModuleType, stack: Any, x: Tensor, *batch: Tensor) -> Tensor:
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
