"""Runs the mHC steps of a model from Hugging Face's transformers on hyperfuse.

Only the modules' `forward` is replaced, in a subclass. Their parameters and hooks stay.
"""

from collections.abc import Callable
from typing import Any, TypeVar

from torch import nn

from hyperfuse.integrations._hosts import falls_back, require, why_not_mhc
from hyperfuse.integrations._patched_class import forward_of, own_class, set_forward
from hyperfuse.integrations.transformers import _forwards as forwards
from hyperfuse.integrations.transformers._structure import agrees, forward_for

_HOST = "transformers"
_Model = TypeVar("_Model", bound=nn.Module)


def require_transformers() -> None:
    require(_HOST, least="5.17", below="6")


def _slot_of(module: nn.Module) -> str:
    """Accelerate's `device_map` puts its own `forward` around the one that it keeps here."""
    return "_old_forward" if "_old_forward" in vars(module) else "forward"


def _is_of_pickle(module: nn.Module) -> bool:
    """Formats 1 and 2 have our `forward` on the instance."""
    forward = getattr(vars(module).get(_slot_of(module)), "func", None)
    return str(getattr(forward, "__module__", "")).startswith("hyperfuse.")


def _is_patched(module: nn.Module) -> bool:
    return getattr(forward_of(module), "__module__", None) == forwards.__name__ or _is_of_pickle(
        module
    )


def has_own_forward(module: nn.Module) -> bool:
    bound = getattr(getattr(module, _slot_of(module)), "__func__", None)
    is_own = own_class(module).__module__.startswith("transformers.")
    return is_own and (bound is type(module).forward or (bound is None and _is_of_pickle(module)))


def _find(model: Any) -> list[tuple[str, Any, Callable[..., Any]]]:
    modules = list(model.named_modules()) if isinstance(model, nn.Module) else []
    found = [(path, each, forward) for path, each in modules if (forward := forward_for(each))]
    if found:
        return found
    why = ""
    if any(type(each).__name__.endswith("GatedResidual") for _, each in modules):
        why = ", whose streams have a gate for each channel, which mHC cannot express"
    raise ValueError(
        "model: expected a DeepseekV4ForCausalLM, or another module that holds the mHC modules "
        f"of deepseek_v4, glm5_next, hy_v4 or hy_v4_vl, got {type(model).__name__}{why}"
    )


def patch(model: _Model) -> _Model:
    """Moves a model's mHC to our kernels, and returns it. Its `state_dict` stays as it is.

    Args:
        model: A `deepseek_v4`, `glm5_next`, `hy_v4` or `hy_v4_vl`. It is changed in place.
    """
    found = _find(model)
    require_transformers()
    # Another loop might need the streams between the layers.
    found = [
        each for each in found if each[2] is not forwards.run_model or has_own_forward(each[1])
    ]
    for path, module, _ in found:
        if not has_own_forward(module):
            name = own_class(module).__name__
            raise ValueError(f"model: expected {name}'s own forward in {path!r}, got another")
    for _, module, forward in found:
        if forward in (forwards.connection_forward, forwards.head_forward):
            device = (module.fn if forward is forwards.connection_forward else module.hc_fn).device
            iters = getattr(module, "hc_sinkhorn_iters", 1)
            if falls_back(_HOST, why_not_mhc(device, module.hc_mult, iters)):
                return model
    for path, module, forward in reversed(found):  # A layer's check relies on its connections'.
        if not agrees(module, forward):
            name = own_class(module).__name__
            raise ValueError(f"model: expected a known formula in {path!r}, got {name}'s own")
    for _, module, forward in found:
        set_forward(module, forward)
    for module in model.modules():
        if "attn_hc" in module._modules and not _is_patched(module):
            falls_back(
                _HOST, f"`post` in {type(module).__name__}, which is a layer of an unknown kind"
            )
    return model


def unpatch(model: _Model) -> _Model:
    """Undoes `patch`, if it was done, and returns the model.

    Args:
        model: It is changed in place.
    """
    if not isinstance(model, nn.Module):
        raise ValueError(f"model: expected a module, got {type(model).__name__}")
    for module in filter(_is_patched, model.modules()):
        # Someone may have put another `forward` around ours since.
        kept = {} if _is_of_pickle(module) else dict(vars(module))
        set_forward(module, None)
        if "forward" in kept:
            module.forward = kept["forward"]
    return model
