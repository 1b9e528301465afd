"""Seeded inputs with the sizes that values have in a model, for benchmarks and tests."""

from collections.abc import Sequence
from itertools import accumulate

import torch
from torch import Tensor


class Sampler:
    def __init__(self, device: torch.device | str, seed: int = 0) -> None:
        self.device = torch.device(device)
        self._generator = torch.Generator(device).manual_seed(seed)

    def normal(self, *shape: int, dtype: torch.dtype = torch.float32) -> Tensor:
        return torch.randn(shape, generator=self._generator, device=self.device, dtype=dtype)

    def uniform(self, *shape: int, low: float = 0.0) -> Tensor:
        """In (`low`, 1)."""
        return torch.empty(shape, device=self.device).uniform_(low, 1, generator=self._generator)

    def pre_inputs(self, tokens: int, n: int, d: int, dtype: torch.dtype) -> tuple[Tensor, ...]:
        """`x, fn, scale, base`."""
        mixes = (2 + n) * n
        fn = self.normal(mixes, n * d) * (n * d) ** -0.5
        return self.normal(tokens, n, d, dtype=dtype), fn, self.normal(3), self.normal(mixes)

    def post_inputs(self, tokens: int, n: int, d: int, dtype: torch.dtype) -> tuple[Tensor, ...]:
        """`h, x, post, comb`."""
        h, x = self.normal(tokens, d, dtype=dtype), self.normal(tokens, n, d, dtype=dtype)
        return h, x, self.normal(tokens, n), self.normal(tokens, n, n)

    def attention_inputs(
        self, lengths: Sequence[int], heads: int, qk_size: int, v_size: int, dtype: torch.dtype
    ) -> tuple[Tensor, ...]:
        """`q, k, v, seq_offsets`."""
        sizes = (qk_size, qk_size, v_size)
        rows = (self.normal(sum(lengths), heads, size, dtype=dtype) for size in sizes)
        return *rows, torch.tensor([0, *accumulate(lengths)], device=self.device)


def in_float64(tensors: Sequence[Tensor]) -> list[Tensor]:
    return [tensor.double() if tensor.is_floating_point() else tensor for tensor in tensors]
