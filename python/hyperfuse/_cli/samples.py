"""Seeded inputs with the sizes that values have in a model, for benchmarks and tests."""

import inspect
from collections.abc import Callable, Sequence
from itertools import accumulate
from typing import Any

import torch
from torch import Tensor

from hyperfuse import mhc


def tensor_names(operator: str, mix_streams: bool = True) -> list[str]:
    parameters = inspect.signature(getattr(mhc, operator)).parameters.values()
    names = [each.name for each in parameters if each.kind is not each.KEYWORD_ONLY]
    return [name for name in names if mix_streams or name != "comb"]


def without_comb(function: Callable[..., Any]) -> Callable[..., Any]:
    """Wraps `post` or a form of `pre` so that it does not mix, and has no `comb`."""
    name = function.__name__

    def call(*inputs: Tensor, **settings: Any) -> Any:
        arguments = (*inputs[:3], None, *inputs[3:]) if name.startswith("post") else inputs
        if name == "post":
            return function(*arguments)
        results = function(*arguments, mix_streams=False, **settings)
        return tuple(result for result in results if result is not None)

    return call


class Sampler:
    def __init__(self, device: torch.device | str, seed: int = 0) -> None:
        self.device = torch.device(device)
        self._generator = torch.Generator(device).manual_seed(seed)

    def normal(self, *shape: int, dtype: torch.dtype = torch.float32) -> Tensor:
        return torch.randn(shape, generator=self._generator, device=self.device, dtype=dtype)

    def uniform(self, *shape: int, low: float = 0.0) -> Tensor:
        """Returns values between `low` and 1."""
        return torch.empty(shape, device=self.device).uniform_(low, 1, generator=self._generator)

    def timestamps(self, *shape: int) -> Tensor:
        """Returns Unix seconds, sorted along the last axis, with gaps of a second to 3 months."""
        return 1_700_000_000 + ((90 * 86400) ** self.uniform(*shape)).long().cumsum(-1)

    def mhc_inputs(
        self,
        operator: str,
        tokens: int,
        n: int,
        d: int,
        dtype: torch.dtype,
        mix_streams: bool = True,
    ) -> tuple[Tensor, ...]:
        """Returns the tensors that a function of `hyperfuse.mhc` takes by position.

        Without `mix_streams` they are those of `without_comb`.
        """
        scales = 1 if operator == "head" else 2 + mix_streams
        rows = 8 * n + 1 if operator == "logits" else sum([n, n, n * n][:scales])
        shapes = {
            "x": (min(tokens, 2), -(-tokens // 2), d)
            if operator == "broadcast"
            else (tokens, n, d),
            "h": (tokens, d),
            "fn": (rows, n * d),
            "scale": (scales,),
            "base": (rows,),
            "weights": (n,),
            **dict.fromkeys(("post", "gate"), (tokens, n)),
            **dict.fromkeys(("comb", "logits"), (tokens, n, n)),
        }

        def sample(name: str) -> Tensor:
            values = self.normal(
                *shapes[name], dtype=dtype if name in ("x", "h") else torch.float32
            )
            return values * (n * d) ** -0.5 if name == "fn" else values

        return tuple(map(sample, tensor_names(operator, mix_streams)))

    def attention_inputs(
        self, lengths: Sequence[int], heads: int, qk_size: int, v_size: int, dtype: torch.dtype
    ) -> tuple[Tensor, ...]:
        """Returns `q, k, v, seq_offsets`."""
        sizes = (qk_size, qk_size, v_size)
        rows = (self.normal(sum(lengths), heads, size, dtype=dtype) for size in sizes)
        return *rows, torch.tensor([0, *accumulate(lengths)], device=self.device)


def in_float64(tensors: Sequence[Tensor]) -> list[Tensor]:
    return [tensor.double() if tensor.is_floating_point() else tensor for tensor in tensors]


def as_tuple(results: Tensor | tuple[Tensor, ...]) -> tuple[Tensor, ...]:
    return results if isinstance(results, tuple) else (results,)
