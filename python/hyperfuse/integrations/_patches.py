"""Replaces a host's methods and functions, and puts them back."""

import inspect
import sys
from collections.abc import Callable
from contextlib import suppress
from functools import update_wrapper
from importlib import import_module
from types import FunctionType, ModuleType
from typing import Any

import torch

from hyperfuse.integrations import _fbgemm

# An owner, the name of its function, and ours. Ours takes the host's arguments by name. It may
# return NotImplemented to leave the call to the host, or a `Redirect`.
Override = tuple[Any, str, Callable[..., Any]]


class Redirect(dict[str, Any]):
    """Leaves a call to the host, with these arguments changed."""


class Patches:
    def __init__(self, package: str) -> None:
        self._package = package
        # Each owner, name and the host's own value, or None if it had none.
        self._replaced: list[tuple[Any, str, Any]] = []

    def apply(self, overrides: list[Override]) -> None:
        """Changes nothing if a function of the host's has an argument that ours lacks."""
        wrappers = [self._wrap(ours, getattr(owner, name)) for owner, name, ours in overrides]
        for (owner, name, _), wrapper in zip(overrides, wrappers, strict=True):
            self._replaced.append((owner, name, vars(owner).get(name)))
            self._set(owner, name, wrapper)

    def provide_fbgemm(self) -> None:
        """Stands in for FBGEMM's operators, unless FBGEMM itself loads."""
        with suppress(ImportError, OSError):
            import_module("fbgemm_gpu")
        for name in _fbgemm.__all__:
            if not hasattr(torch.ops.fbgemm, name):
                self._replaced.append((torch.ops.fbgemm, name, None))
                setattr(torch.ops.fbgemm, name, getattr(_fbgemm, name))

    def undo(self) -> None:
        while self._replaced:
            owner, name, original = self._replaced.pop()
            if original is None:
                delattr(owner, name)
            else:
                self._set(owner, name, original)

    def _set(self, owner: Any, name: str, value: Any) -> None:
        """The host's modules import each other's functions by name."""
        if isinstance(owner, ModuleType):
            before = getattr(owner, name)
            for path, module in list(sys.modules.items()):
                if path.startswith(f"{self._package}.") and vars(module).get(name) is before:
                    setattr(module, name, value)
        setattr(owner, name, value)

    def _wrap(self, ours: Callable[..., Any], original: Any) -> Callable[..., Any]:
        theirs, known = (inspect.signature(each).parameters for each in (original, ours))
        names = [name for name, each in theirs.items() if each.kind is each.POSITIONAL_OR_KEYWORD]
        defaults = {
            name: each.default for name, each in theirs.items() if each.default is not each.empty
        }
        takes_any = any(each.kind is each.VAR_KEYWORD for each in known.values())
        if not takes_any and (unknown := [name for name in names if name not in known]):
            raise ImportError(
                f"{self._package}: expected a version whose {original.__qualname__} we know, "
                f"got one with the arguments {unknown}"
            )
        replaced, redirect = self._replaced, Redirect

        def call(*args: Any, **kwargs: Any) -> Any:
            if not replaced:
                return original(*args, **kwargs)
            arguments = {**defaults, **dict(zip(names, args, strict=False), **kwargs)}
            result = ours(*args[len(names) :], **arguments)
            if type(result) is redirect:
                return original(*args[len(names) :], **{**arguments, **result})
            return original(*args, **kwargs) if result is NotImplemented else result

        # TorchScript reads the original's source, and looks its names up in the wrapper's globals.
        globals_ = inspect.unwrap(original).__globals__
        return update_wrapper(
            FunctionType(call.__code__, globals_, closure=call.__closure__), original
        )
