"""Fused mHC and HSTU operators for PyTorch."""

from hyperfuse import _migrations as _migrations
from hyperfuse import compat, distributed, hstu, integrations, jagged, mhc, nn, retrieval
from hyperfuse._torch.explain import KernelChoice, explain
from hyperfuse._torch.library import check

__all__ = [
    "KernelChoice",
    "check",
    "compat",
    "distributed",
    "explain",
    "hstu",
    "integrations",
    "jagged",
    "mhc",
    "nn",
    "retrieval",
]
__version__ = "0.2.0"
