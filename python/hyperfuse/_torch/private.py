"""Every private name of PyTorch that the package uses, so that a new version has one file to check.

A module's own `_modules`, `_parameters`, `_buffers` and `_apply` are for subclasses, and not here.
"""

from collections.abc import Callable, Iterable
from typing import Any, TypeVar

import torch
from torch import Tensor, nn
from torch._C import DispatchKeySet as DispatchKeySet
from torch._C._functorch import is_legacy_batchedtensor as is_legacy_batchedtensor
from torch._functorch.utils import (
    enable_single_level_autograd_function as enable_single_level_autograd_function,
)
from torch._subclasses.fake_tensor import FakeTensor as FakeTensor
from torch._subclasses.fake_tensor import is_fake as is_fake
from torch.autograd import forward_ad
from torch.nn.modules.module import _has_any_global_hook
from torch.utils._python_dispatch import TorchDispatchMode as TorchDispatchMode
from torch.utils._python_dispatch import _disable_current_modes
from torch.utils._pytree import tree_leaves as tree_leaves
from torch.utils._pytree import tree_map as tree_map
from torch.utils._pytree import tree_map_only as tree_map_only

_Function = TypeVar("_Function")

UNWRAP_OPTIONAL = "torch.jit._unwrap_optional"  # In TorchScript.

SingleLevelFunction = torch.autograd.function._SingleLevelFunction
add_batch_dim, remove_batch_dim = torch._add_batch_dim, torch._remove_batch_dim
after_autograd_keys = torch._C._after_autograd_keyset
any_requires_grad = torch._C._any_requires_grad
are_transforms_active = torch._C._are_functorch_transforms_active
below_autograd, call_boxed = torch._C._AutoDispatchBelowAutograd, torch._C._dispatch_call_boxed
disable_dispatch_modes = _disable_current_modes
foreach_copy = torch._foreach_copy_
is_any_autocast_enabled = torch._C._is_any_autocast_enabled
is_whole_backward: Callable[[], bool] = torch.autograd._is_checkpoint_valid
jit_tracing_state, parse_schema = torch._C._get_tracing_state, torch._C.parse_schema
rebuild_tensor = torch._utils._rebuild_tensor_v3
set_forward_ad_enabled = forward_ad._set_fwd_grad_enabled
top_saved_tensors_hooks = torch._C._autograd._top_saved_tensors_default_hooks
unsafe_view = torch.ops.aten._unsafe_view.default


def assume_constant_result(function: _Function) -> _Function:
    """Does what `torch.compiler.assume_constant_result` does, without its slow import of Dynamo."""
    vars(function)["_dynamo_marked_constant"] = True
    return function


def outside_graphs(function: _Function) -> _Function:
    """Does what `torch.compiler.disable` does, but imports Dynamo only at the first call."""
    return torch._disable_dynamo(function)  # type: ignore[attr-defined, call-overload, no-any-return]


def handle_and_schema(overload: Any) -> tuple[Any, torch.FunctionSchema]:
    return overload._handle, overload._schema


def script_function_from_graph(name: str, graph: Any) -> Any:
    bindings: Any = torch._C  # Later versions of torch have no TorchScript.
    return bindings._create_function_from_graph(name, graph)


def is_forward_ad_active() -> bool:
    return forward_ad._current_level >= 0


def has_primary_context(gpu: int) -> bool:
    return torch._C._cuda_hasPrimaryContext(gpu)


def current_raw_stream(gpu: int) -> int:
    return torch._C._cuda_getCurrentRawStream(gpu)


def version_of(tensor: Tensor) -> int:
    return 0 if tensor.is_inference() else tensor._version


def has_gradient_hooks(tensor: Tensor) -> bool:
    return bool(tensor._backward_hooks)


def jagged_axis(nested: Any) -> int:
    return int(nested._ragged_idx)


def is_compiled(module: nn.Module) -> bool:
    return module._compiled_call_impl is not None


def forward_hooks(module: nn.Module) -> Iterable[Callable[..., Any]]:
    return module._forward_hooks.values()


def is_hooked(module: nn.Module, idle_forward_hooks: int = 0) -> bool:
    return bool(
        len(module._forward_hooks) > idle_forward_hooks
        or module._forward_pre_hooks
        or module._backward_hooks
        or module._backward_pre_hooks
        or _has_any_global_hook()
    )


def is_intercepted(module: nn.Module) -> bool:
    """Says whether it has hooks or, as under offloading, an instance's own `forward`."""
    return is_hooked(module) or "forward" in vars(module)


def is_plain(module: nn.Module, kind: type[nn.Module]) -> bool:
    """Says whether a fused kernel may stand in for it. Sharding and LoRA change its class."""
    # Not `is_intercepted`, since every eager call of a layer asks this several times.
    return type(module) is kind and not (
        module._forward_hooks
        or module._forward_pre_hooks
        or module._backward_hooks
        or module._backward_pre_hooks
        or "forward" in module.__dict__
        or _has_any_global_hook()
    )


def keep_unrounded(sharded: Any, kinds: tuple[type, ...], policy: Any) -> None:
    """Gives the weights of these modules their own policy, where FSDP2 has no option for that."""
    if (group := sharded._get_fsdp_state()._fsdp_param_group) is None:
        return
    for weight in group.fsdp_params:
        if isinstance(weight._module_info.module, kinds):
            weight.init_dtype_attrs = lambda _, set_types=weight.init_dtype_attrs: set_types(policy)
    post_backward = group.post_backward

    def widen_and_reduce(*arguments: Any) -> None:
        """FSDP2 then reduces gradients of one type only."""
        for weight in group.fsdp_params:
            if hasattr(weight, "_unsharded_param"):
                weight.accumulate_unsharded_grad_if_needed()
                weight.to_accumulated_grad_if_needed()
        post_backward(*arguments)

    group.post_backward = widen_and_reduce
