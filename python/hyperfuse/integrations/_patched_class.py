"""Gives a module another `forward` through a subclass of the same name.

A function on the instance would stay bound to it in replicas, keep it alive, and bypass whatever
the host wraps around a class's `forward`, such as checkpointing.
"""

from collections.abc import Callable
from functools import cache
from typing import Any

from torch import nn

Forward = Callable[..., Any]


def own_class(module: nn.Module) -> type[nn.Module]:
    """Returns the class that has its unpatched `forward`. Sharding makes subclasses too."""
    return next(
        kind
        for kind in type(module).__mro__
        if "forward" in vars(kind) and "replaced_by" not in vars(kind) and not _is_wrapper(kind)
    )


def _is_wrapper(kind: Any) -> bool:
    """transformers gives every subclass of a layer a `forward` that wraps the inherited one."""
    inherited = getattr(super(kind, kind), "forward", None)
    return getattr(kind.forward, "__wrapped__", kind) is inherited


def forward_of(module: nn.Module) -> Forward | None:
    """Returns the function that `set_forward` gave it."""
    return getattr(type(module), "replaced_by", None)


def set_forward(module: nn.Module, forward: Forward | None) -> None:
    """Gives it a `forward` that takes the module first. None restores the class's own."""
    kinds = type(module).__mro__
    old: Any = next((kind for kind in kinds if "replaced_by" in vars(kind)), None)
    old = old or next(kind for kind in kinds if not _is_derived_by_torch(kind))
    host = vars(old).get("host_class", old)
    module.__class__ = _rebased(type(module), old, _subclass(host, forward) if forward else host)
    if "_old_forward" in vars(module):  # Accelerate's `device_map` calls this one from its own.
        vars(module)["_old_forward"] = type(module).forward.__get__(module)
    else:
        vars(module).pop("forward", None)


@cache
def _subclass(host: Any, replacement: Forward) -> type:
    def forward(self: nn.Module, *args: Any, **kwargs: Any) -> Any:
        return replacement(self, *args, **kwargs)

    def reduce(self: nn.Module, _protocol: int) -> tuple[Any, ...]:
        return _new, (host, replacement), self.__getstate__()

    vars(forward)["__wrapped__"] = host.forward  # Trainers choose columns by its signature.
    members = {
        "forward": forward,
        "replaced_by": staticmethod(replacement),
        "host_class": host,
        "__reduce_ex__": reduce,
    }
    return type(host.__name__, (host,), members | {"__module__": host.__module__})


def _new(host: type, replacement: Forward) -> Any:
    return object.__new__(_subclass(host, replacement))


def _is_derived_by_torch(kind: type) -> bool:
    place = kind.__module__
    is_helper = place.startswith("torch.") and not place.startswith("torch.nn.modules.")
    return is_helper or kind.__name__.startswith("FSDP")


def _rebased(kind: type, old: type, new: type) -> type:
    """PyTorch derives classes from `old` to shard or parametrise it, and expects them on top."""
    if kind is old or old is new or not issubclass(kind, old):
        return new if kind is old else kind
    generated = ("forward", "__dict__", "__weakref__")
    members = {name: value for name, value in vars(kind).items() if name not in generated}
    return type(kind.__name__, tuple(_rebased(base, old, new) for base in kind.__bases__), members)
