"""The steps that are timed: a forward and backward of many tokens, and a forward of one."""

from collections.abc import Callable, Iterator
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

STREAMS, EXPERTS = 4, 8

Steps = dict[str, Callable[[], object]]  # By the name of the setting.
Comparisons = Iterator[tuple[str, Steps]]


class Sizes(NamedTuple):
    layers: int
    tokens: int
    width: int
    device: torch.device

    @property
    def batch(self) -> tuple[int, int]:
        """The sequences of a training step, and their length."""
        length = min(self.tokens, 1024)
        return self.tokens // length, length

    def normal(self, *shape: int) -> Tensor:
        return torch.randn(shape, dtype=torch.bfloat16, device=self.device)


def both_steps(
    title: str, models: dict[str, nn.Module], many: Tensor, one: Tensor, **options: Any
) -> Comparisons:
    """For models whose result is shaped as their input."""

    def train(model: nn.Module) -> None:
        model.zero_grad()
        model(many.detach().requires_grad_(), **options).backward(many)

    @torch.no_grad()
    def decode(model: nn.Module) -> None:
        model(one, **options)

    yield (
        f"{title}, training",
        {name: partial(train, each.train()) for name, each in models.items()},
    )
    yield (
        f"{title}, decoding",
        {name: partial(decode, each.eval()) for name, each in models.items()},
    )
