"""FSDP2 for a model with mHC, whose weights must not be rounded."""

from collections import Counter
from collections.abc import Iterator
from functools import partial
from typing import TYPE_CHECKING, Any, TypeVar

import torch
from torch import nn

from hyperfuse._torch.private import keep_unrounded
from hyperfuse.nn import HyperConnection, HyperHead, HyperStack

if TYPE_CHECKING:
    from torch.distributed.device_mesh import DeviceMesh

_Model = TypeVar("_Model", bound=nn.Module)
_MHC = (HyperConnection, HyperHead)


def shard(model: _Model, mesh: "DeviceMesh", dtype: torch.dtype = torch.bfloat16) -> _Model:
    """Applies FSDP2 in place, keeps mHC's weights in fp32, and returns the model.

    Each member of an outermost `ModuleList` is gathered on its own, and the rest with the model.
    mHC's weights travel with the others, and so add no collective. Gradients are summed in fp32.

    Args:
        model: Any module, also one on the meta device.
        mesh: The ranks over which its weights are sharded.
        dtype: The type in which the rest of the model computes.
    """
    if not isinstance(model, nn.Module):
        raise ValueError(f"model: expected a module, got {type(model).__name__}")
    if dtype not in (torch.bfloat16, torch.float16, torch.float32):
        raise ValueError(f"dtype: expected bfloat16, float16 or float32, got {dtype!r}")
    of_mhc = [module for module in model.modules() if isinstance(module, _MHC)]
    wide = {id(weight) for module in of_mhc for weight in module.parameters()}
    others = [weight for weight in model.parameters() if id(weight) not in wide]
    blocks = _blocks(model)
    in_blocks = {id(weight) for block in blocks for weight in block.parameters()}
    if any(weight.requires_grad and weight.dtype != torch.float32 for weight in others):
        blocks = of_mhc + blocks  # FSDP2 stores one type in a group.
    elif wide - in_blocks and all(id(weight) in in_blocks for weight in others):
        blocks = blocks[1:]  # The model's own group would hold nothing else.
    for block in blocks:
        if block is not model:
            _fully_shard(block, mesh, dtype, wide, casts_inputs=False)
    # These may be given `post`, `comb` or a gate.
    takes_streams = isinstance(model, _MHC) or (isinstance(model, HyperStack) and model.streams_in)
    _fully_shard(model, mesh, dtype, wide, casts_inputs=not takes_streams)
    return model


def _members(module: nn.Module) -> Iterator[nn.Module]:
    for child in module.children():
        is_member = (
            isinstance(module, nn.ModuleList) and type(child).forward is not nn.Module.forward
        )
        yield from [child] if is_member else _members(child)


def _blocks(model: nn.Module) -> list[nn.Module]:
    """Weights that several modules share must stay in one group, which is the model's."""
    uses = Counter(id(each) for module in model.modules() for each in module.parameters(False))
    return [
        block
        for block in dict.fromkeys(_members(model))
        if not isinstance(block, _MHC) and {uses[id(each)] for each in block.parameters()} == {1}
    ]


def _fully_shard(
    module: Any, mesh: "DeviceMesh", dtype: torch.dtype, wide: set[int], casts_inputs: bool
) -> None:
    """Shards one module. `wide` has the ids of the weights that keep their type."""
    from torch.distributed.fsdp import MixedPrecisionPolicy, fully_shard

    policy = partial(MixedPrecisionPolicy, dtype, torch.float32, cast_forward_inputs=casts_inputs)
    own = [weight for weight in module.parameters() if id(weight) in wide]
    if hasattr(MixedPrecisionPolicy, "param_dtype_override_fn"):
        kept = {id(weight): weight.dtype for weight in own}
        override = policy(param_dtype_override_fn=lambda weight: kept.get(id(weight)))
        fully_shard(module, mesh=mesh, mp_policy=override)
        return
    fully_shard(module, mesh=mesh, mp_policy=policy())
    if own and dtype != torch.float32:
        keep_unrounded(module, _MHC, MixedPrecisionPolicy(None, torch.float32))
