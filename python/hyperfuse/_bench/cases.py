"""The work that is timed, in bf16, and who does it."""

import random
from abc import ABC, abstractmethod
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from types import ModuleType

import torch
from torch import Tensor

from hyperfuse import _plain, hstu, mhc
from hyperfuse._bench import peers
from hyperfuse._bench.peers import Contender, Results
from hyperfuse._samples import Sampler, as_tuple, in_float64, tensor_names

DTYPE = torch.bfloat16
STREAMS = 4
HEADS = 4
_TOKENS_AT_ONCE = 8192


class Case(ABC):
    times_the_host = False  # Otherwise the device's time counts.

    @property
    @abstractmethod
    def name(self) -> str: ...

    @abstractmethod
    def inputs(self, sampler: Sampler) -> tuple[Tensor, ...]: ...

    @abstractmethod
    def exact(self, *inputs: Tensor) -> Results:
        """The formula, to be given float64 inputs."""

    @abstractmethod
    def contenders(self) -> dict[str, Callable[[], Contender]]:
        """By name. Making one raises ImportError if its package is missing."""

    def truth(self, inputs: tuple[Tensor, ...], contender: Contender) -> Results:
        return (contender.exact or self.exact)(*in_float64(inputs))

    @property
    def least_bytes(self) -> int | None:
        """For work that is bound by memory."""
        return None

    @property
    def flops(self) -> int | None:
        """For work that is bound by arithmetic."""
        return None


# The least rows of d bf16 values that a token moves, forward and backward.
_ROWS_MOVED = {
    "pre": (5, 9),
    "post": (9, 14),
    "post_pre": (10, 15),
    "post_pre_shifted": (10, 15),
    "distribute": (9, 10),
    "broadcast": (5, 6),
}


def _with_gradients(function: Callable[..., Results], count: int) -> Callable[..., Results]:
    """From `count` inputs and then the results' gradients, to the inputs' gradients."""

    def run(*tensors: Tensor) -> Results:
        inputs = [tensor.detach().requires_grad_() for tensor in tensors[:count]]
        return torch.autograd.grad(function(*inputs), inputs, tensors[count:])

    return run


@dataclass(frozen=True)
class Mhc(Case):
    """`norm` fuses the output norm, and `trains` runs the forward and then the backward."""

    operator: str
    tokens: int = 8192
    width: int = 4096
    norm: bool = False
    trains: bool = False

    @property
    def name(self) -> str:
        options = "+norm" * self.norm + "+backward" * self.trains
        return f"mhc.{self.operator}{options}/d{self.width}/t{self.tokens}"

    @property
    def least_bytes(self) -> int:
        forward, backward = _ROWS_MOVED[self.operator]
        return self.tokens * (forward + backward * self.trains) * self.width * DTYPE.itemsize

    def inputs(self, sampler: Sampler) -> tuple[Tensor, ...]:
        inputs = sampler.mhc_inputs(self.operator, self.tokens, STREAMS, self.width, DTYPE)
        if self.norm:
            inputs += (sampler.normal(self.width, dtype=DTYPE),)
        if self.trains:
            results = as_tuple(self._forward(mhc)(*inputs))
            inputs += tuple(sampler.normal(*each.shape, dtype=each.dtype) for each in results)
        return inputs

    def exact(self, *inputs: Tensor) -> Results:
        formula = self._whole(self._forward(_plain))
        if self.tokens <= _TOKENS_AT_ONCE:
            return formula(*inputs)
        # In float64 the plain formula takes over a megabyte a token.
        pieces = [
            as_tuple(formula(*(t[rows] if len(t) == self.tokens else t for t in inputs)))
            for start in range(0, self.tokens, _TOKENS_AT_ONCE)
            for rows in [slice(start, start + _TOKENS_AT_ONCE)]
        ]
        return tuple(map(torch.cat, zip(*pieces, strict=True)))

    def contenders(self) -> dict[str, Callable[[], Contender]]:
        plain = self._forward(_plain)
        found: dict[str, Callable[[], Contender]] = {
            "hyperfuse": lambda: Contender(self._whole(self._forward(mhc))),
            "eager": lambda: Contender(self._whole(plain)),
            "compile": lambda: Contender(self._whole(peers.compiled(plain))),
        }
        if self.operator in ("pre", "post", "post_pre") and not self.norm:
            found["liger"] = self._liger
        return found

    def _liger(self) -> Contender:
        forward, prepare = peers.liger(self.operator)
        return Contender(self._whole(forward), prepare)

    def _forward(self, module: ModuleType) -> Callable[..., Results]:
        function: Callable[..., Results] = getattr(module, self.operator)
        if self.norm:
            return lambda *inputs: function(*inputs[:-1], out_norm_weight=inputs[-1])
        return function

    def _whole(self, forward: Callable[..., Results]) -> Callable[..., Results]:
        if not self.trains:
            return forward
        return _with_gradients(forward, len(tensor_names(self.operator)) + self.norm)


class HostTime(Mhc):
    """What an eager call costs the host, beside PyTorch's simplest operator."""

    times_the_host = True

    @property
    def name(self) -> str:
        return f"{super().name}/host"

    def contenders(self) -> dict[str, Callable[[], Contender]]:
        def add(x: Tensor, *_: Tensor) -> Tensor:
            return torch.add(x, x)

        return {
            "hyperfuse": super().contenders()["hyperfuse"],
            "add": partial(Contender, add, exact=add),
        }


@dataclass(frozen=True)
class Attention(Case):
    """Causal. The lengths are all `longest` if `equal`, and otherwise uniform from 1 to it."""

    head_size: int
    longest: int = 4096
    equal: bool = False
    tokens: int = 131072

    @property
    def name(self) -> str:
        lengths = f"{'all' if self.equal else 'upto'}{self.longest}"
        return f"hstu.attention/d{self.head_size}/{lengths}/t{self.tokens}"

    @property
    def lengths(self) -> list[int]:
        draw = random.Random(0)
        lengths: list[int] = []
        while (left := self.tokens - sum(lengths)) > 0:
            lengths.append(min(left, self.longest if self.equal else draw.randint(1, self.longest)))
        return lengths

    @property
    def alpha(self) -> float:
        return float(self.head_size**-0.5)

    @property
    def flops(self) -> int:
        return sum(length**2 for length in self.lengths) * HEADS * 2 * self.head_size

    def inputs(self, sampler: Sampler) -> tuple[Tensor, ...]:
        return sampler.attention_inputs(self.lengths, HEADS, self.head_size, self.head_size, DTYPE)

    def exact(self, *inputs: Tensor) -> Results:
        q, k, v, offsets = inputs
        return _plain.attention(q, k, v, offsets, self.longest, alpha=self.alpha)

    def contenders(self) -> dict[str, Callable[[], Contender]]:
        padded = partial(_plain.padded_attention, max_seq_len=self.longest, alpha=self.alpha)
        ours = partial(hstu.attention, max_seq_len=self.longest, alpha=self.alpha)
        found: dict[str, Callable[[], Contender]] = {
            "hyperfuse": partial(Contender, ours),
            "eager": partial(Contender, padded),
            "compile": lambda: Contender(peers.compiled(padded)),
        }
        if self.equal:
            return found | {"cudnn": partial(peers.cudnn_attention, self.longest)}
        return found | {"meta": partial(peers.meta_attention, self.longest, self.alpha)}


def suite(device: torch.device) -> list[Case]:
    if device.type == "cpu":
        return [
            *(Mhc(name, tokens) for name in ("pre", "post", "post_pre") for tokens in (1, 16, 512)),
            Mhc("post_pre", 512, trains=True),
            Attention(64, longest=1024, tokens=8192),
        ]
    return [
        *(Mhc(name, tokens) for name in ("pre", "post") for tokens in (1, 16, 512, 8192)),
        *(Mhc("post_pre", tokens) for tokens in (*(2**power for power in range(16)), 81920)),
        Mhc("post_pre_shifted"),
        HostTime("pre", 16),
        *(
            Mhc(name, width=width)
            for name in ("pre", "post_pre", "post_pre_shifted")
            for width in (1024, 5120, 7168)
        ),
        *(Mhc("post_pre", tokens, norm=True) for tokens in (16, 8192)),
        *(Mhc(name) for name in ("distribute", "broadcast")),
        *(
            Mhc(name, trains=True)
            for name in ("post_pre", "pre", "post", "distribute", "broadcast")
        ),
        *(
            Attention(head_size, longest, equal)
            for head_size in (32, 64, 128, 256)
            for longest, equal in ((1024, True), (4096, True), (4096, False))
        ),
    ]
