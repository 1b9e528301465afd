"""The work that is timed, in bf16, and who does it."""

import random
from abc import ABC, abstractmethod
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import ClassVar

import torch
from torch import Tensor

from hyperfuse import _plain, hstu, mhc
from hyperfuse._bench import peers
from hyperfuse._bench.peers import Contender, Results
from hyperfuse._samples import Sampler, in_float64

DTYPE = torch.bfloat16
STREAMS = 4
HEADS = 4


class Case(ABC):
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


@dataclass(frozen=True)
class _MhcCase(Case):
    tokens: int
    width: int = 4096

    operator: ClassVar[str]
    rows_moved: ClassVar[int]  # Of `width` values, a token.

    @property
    def name(self) -> str:
        return f"mhc.{self.operator}/d{self.width}/t{self.tokens}"

    @property
    def least_bytes(self) -> int:
        return self.tokens * self.rows_moved * self.width * DTYPE.itemsize

    def exact(self, *inputs: Tensor) -> Results:
        results: Results = getattr(_plain, self.operator)(*inputs)
        return results

    def contenders(self) -> dict[str, Callable[[], Contender]]:
        return {
            "hyperfuse": partial(Contender, getattr(mhc, self.operator)),
            "eager": partial(Contender, getattr(_plain, self.operator)),
            "compile": partial(peers.compiled, getattr(_plain, self.operator)),
            "liger": getattr(peers, f"liger_{self.operator}"),
        }


class Pre(_MhcCase):
    operator = "pre"
    rows_moved = STREAMS + 1

    def inputs(self, sampler: Sampler) -> tuple[Tensor, ...]:
        return sampler.pre_inputs(self.tokens, STREAMS, self.width, DTYPE)


class Post(_MhcCase):
    operator = "post"
    rows_moved = 2 * STREAMS + 1

    def inputs(self, sampler: Sampler) -> tuple[Tensor, ...]:
        return sampler.post_inputs(self.tokens, STREAMS, self.width, DTYPE)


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
            "compile": partial(peers.compiled, padded),
        }
        if self.equal:
            return found | {"cudnn": partial(peers.cudnn_attention, self.longest)}
        return found | {"meta": partial(peers.meta_attention, self.longest, self.alpha)}


def suite(device: torch.device) -> list[Case]:
    if device.type == "cpu":
        return [
            *(kind(tokens) for kind in (Pre, Post) for tokens in (1, 16, 512)),
            Attention(64, longest=1024, tokens=8192),
        ]
    return [
        *(kind(tokens) for kind in (Pre, Post) for tokens in (1, 16, 512, 8192)),
        *(
            Attention(head_size, longest, equal)
            for head_size in (32, 64, 128, 256)
            for longest, equal in ((1024, True), (4096, True), (4096, False))
        ),
    ]
