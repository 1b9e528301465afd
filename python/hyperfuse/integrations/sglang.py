"""An SGLang plug-in for mHC. It has an entry point, and `HYPERFUSE_SGLANG=1` turns it on."""

from collections import defaultdict
from collections.abc import Callable
from functools import cache, partial
from importlib import import_module
from typing import Any

from hyperfuse.integrations import _server_forms as forms
from hyperfuse.integrations._hosts import require
from hyperfuse.integrations._servers import in_place_of, is_turned_on

__all__ = ["enable", "register"]

_KERNELS = "sglang.kernels.ops.layernorm"


def _with_symmetric_y(form: forms.Form) -> forms.Form:
    """The experts write into `y`, and NCCL has a faster all-reduce for memory from its own pool."""
    allocator = import_module("sglang.srt.distributed.device_communicators.pynccl_allocator")
    host = import_module(f"{_KERNELS}.mhc")

    def run(given: forms.Arguments) -> Any:
        *others, y = form(given)
        if allocator.is_symmetric_memory_enabled() and host.is_allocation_symmetric():
            with host.use_symmetric_memory(host.get_parallel().tp_group):
                y = y.clone()
        return *others, y

    return run


def _find(path: str) -> Any:
    module, _, name = f"{_KERNELS}.{path}".rpartition(".")
    if (found := getattr(import_module(module), name, None)) is None:
        raise ImportError(f"sglang: expected {name} in {module}, got none")
    return found


def _hook(ours: Callable[..., Any], _theirs: Any, /, *args: Any, **kwargs: Any) -> Any:
    return ours(*args, **kwargs)


@cache
def enable() -> None:
    """Turns the plug-in on in this process alone. Call it before a model is built."""
    require("sglang", least="1.0.1", below="1.1")
    served = {
        "mhc.mhc_pre": _with_symmetric_y(forms.pre),
        "mhc.mhc_post": forms.post,
        "mhc.mhc_fused_post_pre": _with_symmetric_y(forms.post_pre),
        "mhc_head.fused_hc_head": forms.renamed(
            forms.head, hs_flat="x", fn="hc_fn", rms_eps="norm_eps"
        ),
    }
    theirs = {path: _find(path) for path in served}
    ours = {
        path: in_place_of("SGLang", theirs[path], form, theirs[path])
        for path, form in served.items()
    }
    hooks = import_module("sglang.srt.plugins.hook_registry")
    # SGLang applies its registry after every plug-in has run, and only logs a hook that fails. One
    # of our own can be applied and checked now, without closing theirs to later plug-ins.
    registry: Any = type(
        "Registry", (hooks.HookRegistry,), {"_hooks": defaultdict(list), "_patched": set()}
    )
    for path, function in ours.items():
        registry.register(f"{_KERNELS}.{path}", partial(_hook, function), hooks.HookType.AROUND)
    registry.apply_hooks()
    for path, function in theirs.items():
        if _find(path) is function:
            raise ImportError(f"sglang: expected our hook on {path}, got none. Its log says why")


def register() -> None:
    """The entry point, which SGLang calls in each of its processes."""
    try:
        if is_turned_on("HYPERFUSE_SGLANG"):
            enable()
    except Exception as error:  # SGLang would log it, and serve without us.
        raise SystemExit(f"hyperfuse: {error}") from error
