"""Fused mHC and HSTU operators for PyTorch."""

from hyperfuse import compat, hstu, mhc

__all__ = ["compat", "hstu", "mhc"]
__version__ = "0.1.0"
