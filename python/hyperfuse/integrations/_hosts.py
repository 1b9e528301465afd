"""What the plug-ins share: the host's version, and leaving work to the host."""

import re
import warnings
from functools import cache
from importlib import import_module

import torch

from hyperfuse._dynamo import assume_constant_result
from hyperfuse._ops.library import active_backend

_MOST_STREAMS = 8
_MOST_SINKHORN_ITERS = 100

_warned: set[tuple[str, str]] = set()


def require(package: str, *, least: str, below: str) -> None:
    def numbers(text: str) -> list[int]:
        return [int(part) for part in re.findall(r"\d+", text)[:2]]

    found = import_module(package).__version__
    if not numbers(least) <= numbers(found) < numbers(below):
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
    """Empty if there are kernels for it."""
    return "" if _has_backend(device) else f"there are no kernels for {device}"


def why_not_mhc(device: torch.device, streams: int, sinkhorn_iters: int = 1) -> str:
    """Empty if mHC's operators take this."""
    if streams > _MOST_STREAMS:
        return f"there are over {_MOST_STREAMS} streams"
    if not 1 <= sinkhorn_iters <= _MOST_SINKHORN_ITERS:
        return f"Sinkhorn's iterations are not 1 to {_MOST_SINKHORN_ITERS}"
    return why_not_on(device)


def falls_back(host: str, reason: str) -> bool:
    """Whether there is a reason, of which it warns."""
    if reason:
        warn_once(host, reason)
    return bool(reason)
