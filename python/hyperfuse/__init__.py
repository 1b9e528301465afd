"""Fused mHC and HSTU operators for PyTorch."""

from hyperfuse import compat, hstu, integrations, mhc, nn

__all__ = ["compat", "hstu", "integrations", "mhc", "nn"]
__version__ = "0.1.0"
