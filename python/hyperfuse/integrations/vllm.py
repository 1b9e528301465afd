"""A vLLM plug-in for mHC. vLLM finds it by its entry point, and `HYPERFUSE_VLLM=1` turns it on."""

import sys
from functools import cache
from importlib import import_module
from typing import Any

from hyperfuse.integrations import _server_forms as forms
from hyperfuse.integrations._hosts import require
from hyperfuse.integrations._servers import in_place_of, is_turned_on

__all__ = ["enable", "register"]

_OPERATORS: dict[str, forms.Form] = {
    "MHCPreOp": forms.pre,
    "MHCPostOp": forms.post,
    "MHCFusedPostPreOp": forms.post_pre,
    "MHCPreDelayedOp": forms.any_shifted,
    "HCHeadOp": forms.renamed(
        forms.head, hs_flat="hidden_states", fn="hc_fn", rms_eps="rms_norm_eps"
    ),
}
# DeepSeek-V4 and V4.1 on NVIDIA's GPUs import these by name, from these modules of `kernels.mhc`.
_FUNCTIONS: dict[str, forms.Form] = {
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
        forward = in_place_of("vLLM", theirs.forward, form, theirs.forward_cuda)
        operators[name] = type(f"Hyperfuse{name}", (theirs,), {"forward": forward})
    functions = {}
    for path, form in _FUNCTIONS.items():
        theirs = _find(f"kernels.mhc.{path}")
        functions[id(theirs)] = in_place_of("vLLM", theirs, form, theirs)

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
    if is_turned_on("HYPERFUSE_VLLM"):
        enable()
