"""The operators by which the caches know who wrote their contents, and who may."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from hyperfuse._ops.library import ops, reraise
from hyperfuse._ops.operator import registry

CHECKSUM_PARTS = 128


def _eager(name: str) -> Callable[..., Any]:
    """The shortest way into an operator that has no gradient, for real tensors."""
    handle = getattr(ops, name).default._handle

    def call(*arguments: object) -> Any:
        try:
            with torch._C._AutoDispatchBelowAutograd():
                return torch._C._dispatch_call_boxed(handle, *arguments)
        except RuntimeError as error:
            reraise(error)

    return call


admit_now = _eager("hstu_admit")
clear_pages = _eager("hstu_clear_pages")
_checksum, _checksum_now = ops.hstu_checksum.default, _eager("hstu_checksum")
# How many bad values on a GPU have been raised, and how many calls have appended to pages. It
# raises the next bad value, if there is one.
counters = _eager("hstu_counters")

# A traced call with pages lies between these two. Where this package is imported, `nn` gives them
# kernels that find the cache's open block.
begin_call, end_call = ops.hstu_begin_call.default, ops.hstu_end_call.default


def checksum(like: Tensor, tensors: list[Tensor], seed: int) -> Tensor:
    """An int64 vector on `like`'s device, whose sum is the checksum of the tensors there."""
    if torch.compiler.is_compiling() or type(like) is not Tensor or like.is_meta:
        return _checksum(like, [each.detach() for each in tensors], seed)  # type: ignore[no-any-return]
    return _checksum_now(like, tensors, seed)  # type: ignore[no-any-return]


def _checksum_shape(like: Tensor, *_: object) -> Tensor:
    return like.new_empty(CHECKSUM_PARTS, dtype=torch.int64)


def _admitted_shape(_table: Tensor, cached_lengths: Tensor, *_: object) -> Tensor:
    return cached_lengths.new_empty(cached_lengths.shape, dtype=torch.int32)


def raise_no_backward(*_: object) -> Any:
    raise NotImplementedError(
        "a call with a cache has no backward, since its cached items have none. Train without the "
        "cache, or detach the call's result"
    )


def _keep_inputs(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
    ctx.save_for_backward(*inputs[1])


def _end_call_backward(ctx: Any, grad: Tensor) -> tuple[None, list[Tensor], None]:
    """A compiler traces this along with the forward, so the error must come from an operator."""
    return None, [ops.hstu_no_backward(grad, each) for each in ctx.saved_tensors], None


registry.define("hstu_no_backward(Tensor grad, Tensor of) -> Tensor")
registry.impl("hstu_no_backward", raise_no_backward, "CompositeExplicitAutograd")
for _operator, _shapes in (
    (_checksum, _checksum_shape),
    (begin_call, _admitted_shape),
    (end_call, lambda result, *_: torch.empty_like(result)),
    (ops.hstu_no_backward.default, lambda _, of: torch.empty_like(of)),
):
    torch.library.register_fake(_operator, _shapes, lib=registry)
torch.library.register_autograd(
    end_call, _end_call_backward, setup_context=_keep_inputs, lib=registry
)
