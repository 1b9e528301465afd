"""What the plug-ins for vLLM and SGLang share: their switch, and standing in for a function."""

import inspect
import os
from collections.abc import Callable
from functools import wraps
from typing import Any

from hyperfuse.integrations import _server_forms as forms
from hyperfuse.integrations._hosts import warn_once


def is_turned_on(variable: str) -> bool:
    setting = os.environ.get(variable, "")
    if setting not in ("", "0", "1"):
        raise ValueError(f"{variable}: expected 0 or 1, got {setting!r}")
    return setting == "1"


def in_place_of(
    host: str, theirs: Callable[..., Any], form: forms.Form, declared: Callable[..., Any]
) -> Any:
    """Returns a function with the arguments of `declared`. It runs `form`, or else `theirs`."""
    parameters = inspect.signature(declared).parameters
    if unknown := parameters.keys() - forms.KNOWN_ARGUMENTS - {"self"}:
        raise ImportError(
            f"{host.lower()}: expected the known arguments in {declared.__qualname__}, "
            f"got {sorted(unknown)}"
        )
    names = tuple(parameters)
    defaults = {name: p.default for name, p in parameters.items() if p.default is not p.empty}

    @wraps(theirs)
    def serve(*args: Any, **kwargs: Any) -> Any:
        given = {**defaults, **dict(zip(names, args, strict=False)), **kwargs}
        if {*given} != {*names} or len(args) > len(names) or {*names[: len(args)]} & {*kwargs}:
            raise TypeError(f"{declared.__qualname__}: expected {names}, got {tuple(given)}")
        try:
            return form(given)
        except forms.Unsupported as reason:
            warn_once(host, reason.args[0])
        return theirs(*args, **kwargs)

    return serve
