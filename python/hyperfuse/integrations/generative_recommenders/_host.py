"""Finding the host's code, and leaving work to it."""

import pkgutil
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import cache
from importlib import import_module
from types import ModuleType
from typing import Any, NoReturn

import torch
from torch import Tensor

from hyperfuse._torch.explain import note_route
from hyperfuse.integrations._hosts import falls_back

PACKAGE = "generative_recommenders"
# What the ranking modules import at their top, and patched code never calls.
_UNUSED_IMPORTS = ("triton.runtime.autotuner", "torchrec.modules.sorted_index_select")


@cache
def research(module: str) -> Any:
    return import_module(f"{PACKAGE}.research.{module}")


def production(module: str) -> Any:
    name = f"{PACKAGE}.{module}"
    return sys.modules.get(name) or import_module(name)


class _StandIn(ModuleType):
    def __getattr__(self, name: str) -> Callable[..., NoReturn]:
        if name.startswith("__"):
            raise AttributeError(name)

        def refuse(*_: object, **__: object) -> NoReturn:
            raise ImportError(f"{self.__name__}.{name} needs a package that is not installed")

        return refuse


@contextmanager
def with_stand_ins() -> Iterator[None]:
    """Lets the ranking modules be imported without Triton or TorchRec."""
    missing = []
    for name in _UNUSED_IMPORTS:
        try:
            import_module(name)
        except (ImportError, OSError):
            missing += [name.rsplit(".", cut)[0] for cut in range(name.count(".") + 1)]
    if "triton" in missing:
        # The host's imports start CUDA, and torch then looks for Triton. It must not find ours.
        if torch.cuda.is_available():
            torch.cuda.init()
        kernels = production("ops.triton")
        for each in pkgutil.iter_modules(kernels.__path__, f"{kernels.__name__}."):
            sys.modules.setdefault(each.name, _StandIn(each.name))
    stand_ins = {name: _StandIn(name) for name in missing if sys.modules.get(name) is None}
    sys.modules.update(stand_ins)
    try:
        yield
    finally:  # No other code may take them for the real packages.
        for name in stand_ins:
            del sys.modules[name]


def is_left_to_host(what: str, like: Tensor, reason: str) -> bool:
    """Tells `explain` the reason and warns of it once, if there is one."""
    if reason:
        note_route(what, like, "host", reason)
    return falls_back("generative-recommenders", reason)
