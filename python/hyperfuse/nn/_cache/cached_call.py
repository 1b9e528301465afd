"""What holds for a call with either cache: it is for inference."""

from collections.abc import Sequence
from contextlib import AbstractContextManager, nullcontext
from typing import Any

import torch
from torch import Tensor, nn
from torch.fx import Proxy

from hyperfuse._torch.checked import checked
from hyperfuse.hstu import _admit as _ops
from hyperfuse.nn._checks import is_exporting


def without_gradients() -> AbstractContextManager[None]:
    """An exported graph cannot change buffers under `no_grad`, so there `finish` detaches."""
    is_needed = torch.is_grad_enabled() and not torch.compiler.is_compiling()
    return torch.no_grad() if is_needed else nullcontext()


def with_no_dropout(layer: Any, x: Tensor, cache: Any) -> Tensor:
    if isinstance(x, Proxy):
        return without_dropout(x, layer.dropout, cache)
    check_no_dropout(layer._modules["dropout"])
    return x


def check_no_dropout(dropout: Any) -> None:
    if dropout.training and (rate := getattr(dropout, "p", 0)):
        raise ValueError(
            f"cache: expected a layer without active dropout, got one that drops {rate}. "
            "Call the model's eval()"
        )


@checked
def without_dropout(x: Tensor, dropout: nn.Module, cache: nn.Module | None) -> Tensor:
    """Returns `x`. A graph from `torch.fx` follows `train` and `eval`, so it repeats the check."""
    if cache is not None:
        check_no_dropout(dropout)
    return x


class _NoBackward(torch.autograd.Function):
    @staticmethod
    def forward(_ctx: Any, results: list[Tensor], *_inputs: Tensor) -> Tensor:
        return results[0]

    @staticmethod
    def backward(ctx: Any, *grads: Any) -> Any:
        return _ops.raise_no_backward(ctx, *grads)


def finish(
    result: Tensor, x: Tensor, weights: Sequence[Tensor], page_table: Tensor | None = None
) -> Tensor:
    """Returns `result`, with a backward that raises if it would have reached `x` or a weight.

    In a graph it also tells the cache of `page_table` that every layer has run.
    """
    is_traced = torch.compiler.is_compiling()
    inputs = []
    if is_traced and is_exporting():  # It may later run with gradients.
        inputs = [x, *weights]
    elif torch.is_grad_enabled():
        inputs = [each for each in (x, *weights) if each.requires_grad]
    result = result.detach() if is_traced or result.requires_grad else result
    if is_traced and (inputs or page_table is not None):
        result = _ops.end_call(result, inputs, page_table)
    elif inputs:
        result = _NoBackward.apply([result], *inputs)
    return result
