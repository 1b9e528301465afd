"""HSTU attention's cases. All are causal."""

import random
from collections.abc import Callable
from dataclasses import dataclass
from functools import cache, partial
from itertools import pairwise
from types import ModuleType
from typing import Any

import torch
from torch import Tensor
from torch.nn.attention import SDPBackend

from hyperfuse import _reference, hstu
from hyperfuse._cli.bench import peers
from hyperfuse._cli.bench.case import Case
from hyperfuse._cli.bench.peers import Contender, Results, with_gradients
from hyperfuse._cli.samples import Sampler

_HEADS = 4
# A name's ending, and the work beside the forward's.
_WAYS = {"forward": ("", 1.0), "backward": ("_backward", 2.5), "both": ("+backward", 3.5)}


@dataclass(frozen=True)
class Attention(Case):
    """The lengths are all `longest` if `equal`, and otherwise uniform from 1 to it.

    The inputs are `q, k, v`, any weights and timestamps, `seq_offsets`, and for a backward the
    result's gradient.
    """

    head_size: int
    longest: int = 4096
    equal: bool = False
    tokens: int = 131072
    sequences: int | None = None  # In place of `tokens`.
    way: str = "forward"
    window: int = 0
    heads: int = _HEADS
    dtype: torch.dtype = torch.bfloat16

    @property
    def name(self) -> str:
        return (
            f"hstu.attention{_WAYS[self.way][0]}{self._options}"
            f"/d{self.head_size}/{self._lengths_name}/t{sum(self.lengths)}"
        )

    @property
    def lengths(self) -> list[int]:
        draw = random.Random(0)
        if self.sequences is not None:
            return [draw.randint(1, self.longest) for _ in range(self.sequences)]
        lengths: list[int] = []
        while (left := self.tokens - sum(lengths)) > 0:
            lengths.append(min(left, self.longest if self.equal else draw.randint(1, self.longest)))
        return lengths

    @property
    def alpha(self) -> float:
        return float(self.head_size**-0.5)

    @property
    def flops(self) -> int | None:
        hidden = (max(length - self.window, 0) for length in self.lengths if self.window)
        pairs = sum(length**2 for length in self.lengths) - sum(side**2 for side in hidden)
        return round(pairs * self.heads * 2 * self.head_size * _WAYS[self.way][1])

    @property
    def is_captured(self) -> bool:
        # A backward runs on its forward's stream, which would be outside the capture.
        return self.way != "backward"

    def inputs(self, sampler: Sampler) -> tuple[Tensor, ...]:
        size = self.head_size
        q, k, v, offsets = sampler.attention_inputs(
            self.lengths, self.heads, size, size, self.dtype
        )
        grads = [] if self.way == "forward" else [sampler.normal(*v.shape, dtype=self.dtype)]
        return q, k, v, *self._extras(sampler), offsets, *grads

    def exact(self, *inputs: Tensor) -> Results:
        """Computes one sequence or head at a time, since memory grows as its square."""
        if self.way == "forward":
            return self._forward(_reference, *inputs)
        *arguments, offsets, grad = inputs
        weights = [tensor for tensor in arguments[3:] if tensor.is_floating_point()]
        times = arguments[3 + len(weights) :]
        sums = [torch.zeros_like(tensor) for tensor in (*arguments[:3], *weights)]
        plain = self._either_way(partial(self._forward, _reference))
        for begin, end in pairwise(offsets.tolist()):
            step = 1 if end - begin > 4096 else self.heads
            for head in range(0, self.heads, step):
                place = (slice(begin, end), slice(head, head + step))
                alone = offsets.new_tensor([0, end - begin])
                rows = (tensor[place] for tensor in arguments[:3])
                part = plain.prepare(
                    *rows, *weights, *(t[begin:end] for t in times), alone, grad[place]
                )
                for index, gradient in enumerate(plain.run(*part)):
                    sums[index][place if index < 3 else ...] += gradient
        return tuple(sums)

    def contenders(self) -> dict[str, Callable[[], Contender]]:
        found = {"hyperfuse": partial(self._either_way, partial(self._forward, hstu))}
        return {**found, **self._peers()}

    @property
    def _options(self) -> str:
        return f"+window{self.window}" * (self.window > 0) + "+fp32" * (self.dtype == torch.float32)

    @property
    def _lengths_name(self) -> str:
        return f"{'all' if self.equal else 'upto'}{self.longest}"

    def _extras(self, _sampler: Sampler) -> tuple[Tensor, ...]:
        return ()

    def _forward(self, module: ModuleType, *inputs: Tensor) -> Results:
        out: Tensor = module.attention(
            *inputs, self.longest, alpha=self.alpha, max_attn_len=self.window
        )
        return out

    def _either_way(self, forward: Callable[..., Results]) -> Contender:
        if self.way == "forward":
            return Contender(forward)
        if self.way == "backward":
            return peers.backward_alone(forward)
        return Contender(with_gradients(forward, -1))

    def _without_extras(self, kind: type["Attention"]) -> Contender:
        """Returns our own kernel on a simpler case of the same sizes."""
        plain = kind(**vars(self))
        ours, last = plain.contenders()["hyperfuse"](), -1 if self.way == "forward" else -2
        return Contender(
            ours.run,
            lambda *inputs: ours.prepare(*inputs[:3], *inputs[last:]),
            lambda *inputs: plain.exact(*inputs[:3], *inputs[last:]),
        )

    def _padded(self, *inputs: Tensor) -> Results:
        q, k, v, offsets = inputs
        return _reference.padded_attention(q, k, v, offsets, self.longest, alpha=self.alpha)

    def _padded_peers(self) -> dict[str, Callable[[], Contender]]:
        return {
            "eager": partial(self._either_way, self._padded),
            "compile": lambda: self._either_way(peers.compiled(self._padded)),
        }

    def _peers(self) -> dict[str, Callable[[], Contender]]:
        if self.window:
            return {}
        found = self._padded_peers()
        if self.dtype == torch.float32 or self.way == "both":
            return found
        backward = self.way == "backward"
        if self.equal:
            softmax = partial(peers.softmax_attention, self.longest, self.way)
            return found | {"cudnn": softmax, "flash": partial(softmax, SDPBackend.FLASH_ATTENTION)}
        meta = partial(peers.meta_attention, self.longest, self.alpha, backward=backward)
        return found | {"meta": meta}


class Short(Attention):
    """Bound by memory: each tensor is read or written once."""

    @property
    def flops(self) -> None:
        return None

    @property
    def least_bytes(self) -> int:
        tensors = {"forward": 4, "backward": 7, "both": 11}[self.way]
        return tensors * sum(self.lengths) * self.heads * self.head_size * self.dtype.itemsize


class AttentionHostTime(Attention):
    times_the_host = True

    @property
    def name(self) -> str:
        return f"{super().name}/host"

    def _peers(self) -> dict[str, Callable[[], Contender]]:
        return {"add": peers.add}


class OneLong(Attention):
    @property
    def lengths(self) -> list[int]:
        return [*[64] * 250, self.longest, *[64] * 250]

    @property
    def _lengths_name(self) -> str:
        return f"one{self.longest}"


class DenseBias(Attention):
    """With one bias for all sequences and heads, and its gradient."""

    @property
    def _options(self) -> str:
        return "+bias"

    def _extras(self, sampler: Sampler) -> tuple[Tensor, ...]:
        return (sampler.normal(1, 1, self.longest, self.longest, dtype=self.dtype),)

    def _forward(self, module: ModuleType, *inputs: Tensor) -> Results:
        q, k, v, bias, offsets = inputs
        out: Tensor = module.attention(q, k, v, offsets, self.longest, alpha=self.alpha, bias=bias)
        return out

    def _peers(self) -> dict[str, Callable[[], Contender]]:
        return {}


class FullBias(DenseBias):
    """With a bias for each sequence and head."""

    @property
    def _options(self) -> str:
        return "+full_bias"

    def exact(self, *inputs: Tensor) -> Results:
        plain = self._either_way(partial(self._forward, _reference))
        return plain.run(*plain.prepare(*inputs))

    def _extras(self, sampler: Sampler) -> tuple[Tensor, ...]:
        shape = len(self.lengths), self.heads, self.longest, self.longest
        return (sampler.normal(*shape, dtype=self.dtype),)

    def _peers(self) -> dict[str, Callable[[], Contender]]:
        nvidia = partial(peers.nvidia_attention, self.longest, self.alpha, self.exact)
        return {"nvidia": partial(nvidia, backward=self.way != "forward")}


class Relative(Attention):
    """With both terms of the relative bias, in fp32, and sorted timestamps."""

    @property
    def _options(self) -> str:
        return f"+relative{super()._options}"

    def _extras(self, sampler: Sampler) -> tuple[Tensor, ...]:
        times = torch.cat([sampler.timestamps(length) for length in self.lengths])
        return sampler.normal(129), sampler.normal(2 * self.longest - 1), times

    def _forward(self, module: ModuleType, *inputs: Tensor) -> Results:
        return self._with_bias(module.attention, *inputs)

    def _padded(self, *inputs: Tensor) -> Results:
        return self._with_bias(_reference.padded_attention, *inputs)

    def _with_bias(self, attention: Callable[..., Results], *inputs: Tensor) -> Results:
        *rows, by_time, by_position, times, offsets = inputs
        bias = hstu.RelativeBias(by_time, times, position_weights=by_position)
        return attention(*rows, offsets, self.longest, alpha=self.alpha, relative_bias=bias)

    def _peers(self) -> dict[str, Callable[[], Contender]]:
        return {"unbiased": partial(self._without_extras, Attention), **self._padded_peers()}


class KeyRanges(Attention):
    """A window of 256 keys, and the first 128."""

    @property
    def flops(self) -> int:
        pairs = sum(min(i + 1, 256 + 128) for length in self.lengths for i in range(length))
        return round(pairs * self.heads * 4 * self.head_size * _WAYS[self.way][1])

    @property
    def _options(self) -> str:
        return "+key_ranges"

    def _extras(self, sampler: Sampler) -> tuple[Tensor, ...]:
        ends = torch.cat([torch.arange(length) + 1 for length in self.lengths])
        bounds = torch.stack([ends * 0, ends * 0 + 128, ends - 256, ends], 1)
        return (bounds.view(-1, 2, 2).to(sampler.device, torch.int32),)

    def _forward(self, module: ModuleType, *inputs: Tensor) -> Results:
        q, k, v, ranges, offsets = inputs
        out: Tensor = module.attention(
            q, k, v, offsets, self.longest, alpha=self.alpha, key_ranges=ranges
        )
        return out

    def _peers(self) -> dict[str, Callable[[], Contender]]:
        return {"causal": partial(self._without_extras, Attention)}


@cache
def _counts(count: int, sequences: int, device: torch.device) -> Tensor:
    return torch.full((sequences,), count, device=device)


class Targets(Attention):
    """Each sequence ends with 256 targets."""

    def _masks(self, _counted: Callable[[int], Tensor]) -> dict[str, Any]:
        return {}

    def _forward(self, module: ModuleType, *inputs: Tensor) -> Results:
        counted = partial(_counts, sequences=len(inputs[3]) - 1, device=inputs[3].device)
        out: Tensor = module.attention(
            *inputs,
            self.longest,
            alpha=self.alpha,
            num_targets=counted(256),
            **self._masks(counted),
        )
        return out


class ScalarContext(Targets):
    def _masks(self, _counted: Callable[[int], Tensor]) -> dict[str, Any]:
        return {"contextual_seq_len": 8}


class ContextsAndGroups(Targets):
    """Its peers have no groups, and the same context as one number or none."""

    @property
    def _options(self) -> str:
        return "+contexts+groups"

    def _masks(self, counted: Callable[[int], Tensor]) -> dict[str, Any]:
        return {"num_contexts": counted(8), "target_group_size": 4}

    def _peers(self) -> dict[str, Callable[[], Contender]]:
        kinds = {"scalar": ScalarContext, "causal": Targets}
        return {name: partial(self._without_extras, kind) for name, kind in kinds.items()}


class Tf32(Attention):
    """fp32 with tf32 allowed, beside the only fused attention that PyTorch has for fp32."""

    allows_tf32 = True

    @property
    def _options(self) -> str:
        return "+tf32"

    def _peers(self) -> dict[str, Callable[[], Contender]]:
        backend = SDPBackend.EFFICIENT_ATTENTION
        return {"efficient": partial(peers.softmax_attention, self.longest, self.way, backend)}
