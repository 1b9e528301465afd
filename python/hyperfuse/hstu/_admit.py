"""The operators by which the caches know who wrote their contents, and who may."""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor

from hyperfuse._torch.library import ops, reraise
from hyperfuse._torch.operator import registry
from hyperfuse._torch.private import below_autograd, call_boxed, handle_and_schema

CHECKSUM_PARTS: int = ops.query("checksum_parts")


def _eager(name: str) -> Callable[..., Any]:
    """Returns the shortest way into an operator that has no gradient, for real tensors."""
    handle, _ = handle_and_schema(getattr(ops, name).default)

    def call(*arguments: object) -> Any:
        try:
            with below_autograd():
                return call_boxed(handle, *arguments)
        except RuntimeError as error:
            reraise(error)

    return call


admit_now = _eager("hstu_admit")
clear_pages, copy_pages = _eager("hstu_clear_pages"), _eager("hstu_copy_pages")
_checksum, _checksum_now = ops.hstu_checksum.default, _eager("hstu_checksum")
# Raises a GPU's next bad value if there is one, and otherwise returns how many it has raised.
check_errors = _eager("check_errors")
appending_calls = partial(_eager("query"), "appending_calls")

# A traced call with pages lies between these two. Where this package is imported, `nn` gives them
# kernels that find the cache's open block.
begin_call, end_call = ops.hstu_begin_call.default, ops.after_all.default


def without_offloaded(weights: list[Tensor]) -> list[Tensor]:
    """An offloaded weight would send a call to the meta kernel, which writes nothing."""
    return [each for each in weights if not each.is_meta]


def checksum(like: Tensor, tensors: list[Tensor], seed: int) -> Tensor:
    """Returns int64 parts on `like`'s device, whose sum is the checksum of the tensors there."""
    tensors = without_offloaded(tensors)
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
