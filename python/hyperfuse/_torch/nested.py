"""Jagged nested tensors, as the rows and offsets that the operators take."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from hyperfuse._torch.library import may_check_values
from hyperfuse._torch.private import jagged_axis


class Jagged:
    """The offsets and lengths of one nested tensor, which others must share."""

    def __init__(self, name: str, nested: Any, axes: str) -> None:
        _check_jagged(name, nested)
        if nested.dim() != axes.count(",") + 1:
            raise ValueError(f"{name}: expected shape {axes}, got {list(nested.shape)}")
        self._name = name
        self._nested = nested
        self.offsets: Tensor = self._nested.offsets()
        self.lengths: Tensor | None = self._nested.lengths()

    def is_shared_by(self, other: "Jagged") -> bool:
        mine, theirs = self._nested, other._nested
        return mine.offsets() is theirs.offsets() and mine.lengths() is theirs.lengths()

    def rows(self, name: str, value: Any) -> Any:
        """Returns a nested tensor's packed rows, and anything else as it is."""
        if not is_nested(value):
            return value
        _check_jagged(name, value)
        self.require(name, value.offsets(), self._nested.offsets())
        if value.lengths() is not self.lengths:
            self.require(name, _lengths_of(value), _lengths_of(self._nested))
        return value.values()

    def require(self, name: str, given: Tensor | None, own: Tensor) -> None:
        """Where the values cannot be read, a difference makes the offsets bad ones."""
        if given is None or given is own:
            return
        is_alike = (given.shape, given.device) == (own.shape, own.device)
        if not is_alike or (may_check_values(own) and not (given == own).all()):
            raise ValueError(f"{name}: expected the sequences of {self._name}, got others")
        self.offsets = self.offsets.where((given == own).all(), -1)

    def nest(self, rows: Tensor) -> Tensor:
        return torch.nested.nested_tensor_from_jagged(rows, self._nested.offsets(), self.lengths)


def is_nested(value: object) -> bool:
    return isinstance(value, Tensor) and value.is_nested


def refuse_given(**arguments: object) -> None:
    for name, value in arguments.items():
        if value is not None:
            raise ValueError(f"{name}: expected none, since nested tensors have it, got a value")


def forward_nested(
    forward: Callable[..., Tensor], x: Tensor, seq_offsets: Tensor | None, **options: Any
) -> Tensor:
    """Calls a layer's `forward` on the rows of a nested `[B, j, dim]`."""
    jagged = Jagged("x", x, "[B, j, dim]")
    refuse_given(seq_lengths=options.get("seq_lengths"), q_offsets=options.get("q_offsets"))
    jagged.require("seq_offsets", seq_offsets, jagged.offsets)
    options = {name: jagged.rows(name, value) for name, value in options.items()}
    if jagged.lengths is not None:
        options["seq_lengths"] = jagged.lengths
    result = forward(x.values(), jagged.offsets, **options)
    return jagged.nest(result) if options.get("targets_only") is None else result


def _check_jagged(name: str, tensor: Any) -> None:
    if not tensor.is_nested or tensor.layout != torch.jagged:
        got = f"{'a nested' if tensor.is_nested else 'a plain'} one of {tensor.layout}"
        raise ValueError(f"{name}: expected a nested tensor of torch.jagged, got {got}")
    if jagged_axis(tensor) != 1:
        raise ValueError(f"{name}: expected axis 1 to be jagged, got axis {jagged_axis(tensor)}")


def _lengths_of(nested: Any) -> Tensor:
    lengths: Tensor | None = nested.lengths()
    return torch.diff(nested.offsets()) if lengths is None else lengths
