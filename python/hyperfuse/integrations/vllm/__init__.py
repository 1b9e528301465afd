"""A vLLM plug-in for mHC. vLLM finds it by its entry point, and `HYPERFUSE_VLLM=1` turns it on."""

import inspect
import os
import sys
from collections.abc import Callable
from functools import cache, wraps
from importlib import import_module
from typing import Any

from hyperfuse.integrations._hosts import require, warn_once
from hyperfuse.integrations.vllm import _forms as forms

__all__ = ["enable", "register"]

_Form = Callable[[forms.Arguments], Any]

_OPERATORS: dict[str, _Form] = {
    "MHCPreOp": forms.pre,
    "MHCPostOp": forms.post,
    "MHCFusedPostPreOp": forms.post_pre,
    "MHCPreDelayedOp": forms.any_shifted,
    "HCHeadOp": forms.head_operator,
}
# DeepSeek-V4 and V4.1 on NVIDIA's GPUs import these by name, from these modules of `kernels.mhc`.
_FUNCTIONS: dict[str, _Form] = {
    "tilelang.mhc_pre_tilelang": forms.pre,
    "tilelang.mhc_pre_broadcast_tilelang": forms.pre_broadcast,
    "tilelang.mhc_post_tilelang": forms.post,
    "tilelang.mhc_fused_post_pre_tilelang": forms.post_pre,
    "tilelang.mhc_fused_post_pre_tilelang_reuse_residual": forms.post_pre,
    "tilelang.mhc_pre_delayed_tilelang": forms.pre_shifted,
    "tilelang.mhc_fused_post_pre_delayed_tilelang": forms.post_pre_shifted,
    "tilelang.hc_head_fused_kernel_tilelang": forms.head,
    "triton.hc_collapse_triton": forms.collapse,
}


def _in_place_of(theirs: Callable[..., Any], form: _Form, declared: Callable[..., Any]) -> Any:
    """Returns a function with the arguments of `declared`. It runs `form`, or else `theirs`."""
    parameters = inspect.signature(declared).parameters
    if unknown := parameters.keys() - forms.KNOWN_ARGUMENTS - {"self"}:
        raise ImportError(
            f"vllm: expected the known arguments in {declared.__qualname__}, got {sorted(unknown)}"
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
            warn_once("vLLM", reason.args[0])
        return theirs(*args, **kwargs)

    return serve


def _find(path: str) -> Any:
    module, _, name = f"vllm.model_executor.{path}".rpartition(".")
    found = getattr(import_module(module), name, None)
    if found is None:
        raise ImportError(f"vllm: expected {name} in {module}, got none")
    return found


@cache
def enable() -> None:
    """Turns the plug-in on in this process alone. Call it before a model is built."""
    require("vllm", least="0.35", below="0.37")
    operators = {}
    for name, form in _OPERATORS.items():
        if name in _find("custom_op.op_registry_oot"):
            raise ImportError(f"vllm: expected its own {name}, got another plug-in's")
        theirs = _find(f"layers.mhc.{name}")
        forward = _in_place_of(theirs.forward, form, theirs.forward_cuda)
        operators[name] = type(f"Hyperfuse{name}", (theirs,), {"forward": forward})
    functions = {}
    for path, form in _FUNCTIONS.items():
        theirs = _find(f"kernels.mhc.{path}")
        functions[id(theirs)] = _in_place_of(theirs, form, theirs)

    for name, operator in operators.items():
        _find("custom_op.CustomOp").register_oot(operator, name=name)
    for name, module in list(sys.modules.items()):
        if name.startswith("vllm.") and module is not None:
            names = vars(module)
            names.update(
                {key: functions[id(old)] for key, old in names.items() if id(old) in functions}
            )


def register() -> None:
    """The entry point, which vLLM calls in each of its processes."""
    setting = os.environ.get("HYPERFUSE_VLLM", "")
    if setting not in ("", "0", "1"):
        raise ValueError(f"HYPERFUSE_VLLM: expected 0 or 1, got {setting!r}")
    if setting == "1":
        enable()
