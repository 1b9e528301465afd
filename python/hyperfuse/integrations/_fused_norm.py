"""Moves a host's RMS norm into the `pre` before it, where its layer calls the two in turn.

The norm keeps its weight and its place, and passes its input on.
"""

from typing import Any

from torch import Tensor, nn

from hyperfuse.integrations._patched_class import own_class, set_forward

_LINK = "_hyperfuse_norm"  # On the connection: the layer's children, the norm's name, the norm.


def _is_rms_norm(norm: Any) -> bool:
    kind = own_class(norm)
    package = kind.__module__.partition(".")[0]
    if kind.__name__ != "RMSNorm" or package not in ("torch", "torchtitan", "transformer_engine"):
        return False
    has_weight = getattr(norm, "weight", None) is not None and norm.weight.dim() == 1
    is_plain = "forward" not in vars(norm) and not getattr(norm, "zero_centered_gamma", False)
    return has_weight and is_plain and norm.eps is not None


def _pass_on(_norm: nn.Module, input: Tensor) -> Tensor:
    return input


def link(connection: nn.Module, layer: nn.Module, norm_name: str) -> None:
    """Does nothing unless that is a plain RMS norm."""
    norm = getattr(layer, norm_name)
    if _LINK not in vars(connection) and _is_rms_norm(norm):
        vars(connection)[_LINK] = layer._modules, norm_name, norm
        set_forward(norm, _pass_on)


def unlink(connection: nn.Module) -> None:
    if _LINK in vars(connection):
        set_forward(vars(connection).pop(_LINK)[2], None)


def settings_of(connection: nn.Module) -> dict[str, Any]:
    """Returns `pre`'s keywords for the norm. One that was replaced or wrapped since runs itself."""
    if (linked := getattr(connection, _LINK, None)) is None:
        return {}
    children, name, norm = linked
    if children[name] is not norm:
        unlink(connection)
        return {}
    return {"out_norm_weight": norm.weight, "out_norm_eps": norm.eps}
