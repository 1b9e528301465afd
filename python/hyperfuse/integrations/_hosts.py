"""What the plug-ins share: the host's version, and leaving work to the host."""

import warnings
from functools import cache
from importlib import import_module

import torch
from packaging.specifiers import SpecifierSet

from hyperfuse._torch.library import MAX_SINKHORN_ITERS, MAX_STREAMS, active_backend
from hyperfuse._torch.private import assume_constant_result

_warned: set[tuple[str, str]] = set()


def require(package: str, *, least: str, below: str) -> None:
    found = import_module(package).__version__
    if not SpecifierSet(f">={least}.dev0,<{below}").contains(found, prereleases=True):
        raise ImportError(
            f"{package}: expected a version from {least} and below {below}, got {found}"
        )


@assume_constant_result
def warn_once(host: str, reason: str) -> None:
    if (host, reason) not in _warned:
        _warned.add((host, reason))
        warnings.warn(f"hyperfuse leaves this to {host}'s own code: {reason}", stacklevel=2)


@cache
def _has_backend(device: torch.device) -> bool:
    if device.type != "cuda":
        return device.type in ("cpu", "meta")
    try:
        active_backend(device)
    except ValueError:
        return False
    return True


@assume_constant_result
def why_not_on(device: torch.device) -> str:
    """Returns "" if there are kernels for this device."""
    return "" if _has_backend(device) else f"there are no kernels for {device}"


def why_not_mhc(device: torch.device, streams: int, sinkhorn_iters: int = 1) -> str:
    """Returns "" if mHC's operators take these sizes."""
    if streams > MAX_STREAMS:
        return f"there are over {MAX_STREAMS} streams"
    if not 1 <= sinkhorn_iters <= MAX_SINKHORN_ITERS:
        return f"Sinkhorn's iterations are not 1 to {MAX_SINKHORN_ITERS}"
    return why_not_on(device)


def falls_back(host: str, reason: str) -> bool:
    """Warns of the reason, and returns whether there is one."""
    if reason:
        warn_once(host, reason)
    return bool(reason)
