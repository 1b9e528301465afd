"""Whether anyone watches a module's calls, or has changed what they do."""

from torch import nn
from torch.nn.modules.module import _has_any_global_hook


def is_hooked(module: nn.Module, idle_forward_hooks: int = 0) -> bool:
    return bool(
        len(module._forward_hooks) > idle_forward_hooks
        or module._forward_pre_hooks
        or module._backward_hooks
        or module._backward_pre_hooks
        or _has_any_global_hook()
    )


def is_intercepted(module: nn.Module) -> bool:
    """Offloading replaces an instance's `forward`, and provides the weights only within it."""
    return is_hooked(module) or "forward" in vars(module)


def is_plain(module: nn.Module, kind: type[nn.Module]) -> bool:
    """Whether a fused kernel may stand in for a call of it. Sharding and LoRA change its class."""
    # Not `is_intercepted`, since every eager call of a layer asks this several times.
    return type(module) is kind and not (
        module._forward_hooks
        or module._forward_pre_hooks
        or module._backward_hooks
        or module._backward_pre_hooks
        or "forward" in module.__dict__
        or _has_any_global_hook()
    )
