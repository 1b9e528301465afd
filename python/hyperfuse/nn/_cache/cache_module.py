"""What keeps a cache's buffers to one process: they describe its users, and not the model."""

import copyreg
import weakref
from collections.abc import Callable
from multiprocessing.reduction import ForkingPickler
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.modules.module import register_module_module_registration_hook
from torch.nn.parallel import DistributedDataParallel
from typing_extensions import Self

_wrappers: weakref.WeakSet[DistributedDataParallel] = weakref.WeakSet()


class CacheModule(nn.Module):
    """DDP does not broadcast its buffers, and another process gets a copy of them."""

    def __init_subclass__(cls) -> None:
        ForkingPickler.register(cls, _reduce_to_copy)

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> Self:
        def convert(tensor: Tensor) -> Tensor:
            # `share_memory` works in place.
            if tensor.is_cpu and (probe := fn(tensor.new_empty(1))).is_cpu and probe.is_shared():
                return tensor
            return self._converted(tensor, fn)

        with torch.inference_mode(False):
            super()._apply(convert, recurse)  # type: ignore[no-untyped-call]
        return self

    def _converted(self, tensor: Tensor, fn: Callable[[Tensor], Tensor]) -> Tensor:
        return fn(tensor)

    def __setstate__(self, state: dict[str, Any]) -> None:
        """A copy that is made in inference mode must work outside it too."""
        super().__setstate__(state)  # type: ignore[no-untyped-call]
        with torch.inference_mode(False):
            for name, buffer in self._buffers.items():
                if buffer is not None and buffer.is_inference():
                    self._buffers[name] = buffer.clone()


def _reduce_to_copy(module: CacheModule) -> tuple[Any, ...]:
    """Pickles a copy, where `torch.multiprocessing` would share the memory itself."""
    state = module.__getstate__()  # type: ignore[no-untyped-call]
    buffers = {
        name: each if each is None else each.clone() for name, each in module._buffers.items()
    }
    return copyreg.__newobj__, (type(module),), state | {"_buffers": buffers}  # type: ignore[attr-defined]


def _ignore_caches(wrapper: DistributedDataParallel, prefix: str, module: nn.Module) -> None:
    for name, inner in module.named_modules(prefix=prefix, remove_duplicate=False):
        if isinstance(inner, CacheModule):
            wrapper.parameters_to_ignore.update(
                f"{name}.{buffer}".lstrip(".") for buffer in inner._buffers
            )


def _on_registration(parent: nn.Module, name: str, module: nn.Module | None) -> None:
    """DDP asks only the root module which buffers to leave alone, and that is the user's."""
    if module is None or torch.compiler.is_compiling():
        return
    if isinstance(parent, DistributedDataParallel) and name == "module":
        _wrappers.add(parent)
        _ignore_caches(parent, "", module)
    elif _wrappers and any(isinstance(each, CacheModule) for each in module.modules()):
        for wrapper in _wrappers:
            for prefix, inner in wrapper.module.named_modules(remove_duplicate=False):
                if inner is parent:
                    _ignore_caches(wrapper, f"{prefix}.{name}".lstrip("."), module)


register_module_module_registration_hook(_on_registration)
