"""Layers built on the operators."""

from hyperfuse.nn._cache import HSTUCache
from hyperfuse.nn._connection import HyperConnection, HyperHead
from hyperfuse.nn._hstu import HSTULayer
from hyperfuse.nn._hstu_stack import HSTUStack
from hyperfuse.nn._paged_cache import PagedCache
from hyperfuse.nn._stack import HyperStack

__all__ = [
    "HSTUCache",
    "HSTULayer",
    "HSTUStack",
    "HyperConnection",
    "HyperHead",
    "HyperStack",
    "PagedCache",
]
