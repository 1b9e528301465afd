"""Fused mHC and HSTU operators for PyTorch."""

from hyperfuse import compat, distributed, hstu, integrations, mhc, nn
from hyperfuse._explain import KernelChoice, explain
from hyperfuse._ops.flops import register_flops as _register_flops
from hyperfuse._ops.library import check

__all__ = [
    "KernelChoice",
    "check",
    "compat",
    "distributed",
    "explain",
    "hstu",
    "integrations",
    "mhc",
    "nn",
]
__version__ = "0.1.0"

_register_flops()
