"""Fused mHC and HSTU operators for PyTorch."""

from hyperfuse import hstu, mhc

__all__ = ["hstu", "mhc"]
__version__ = "0.1.0"
