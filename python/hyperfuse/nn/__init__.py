"""Layers built on the operators."""

from hyperfuse.nn._cache.paged import PagedCache
from hyperfuse.nn._cache.slots import HSTUCache
from hyperfuse.nn._hstu.layer import HSTULayer
from hyperfuse.nn._hstu.stack import HSTUStack
from hyperfuse.nn._mhc.connection import HyperConnection, HyperHead
from hyperfuse.nn._mhc.optimizer import parameter_groups
from hyperfuse.nn._mhc.stack import HyperStack

__all__ = [
    "HSTUCache",
    "HSTULayer",
    "HSTUStack",
    "HyperConnection",
    "HyperHead",
    "HyperStack",
    "PagedCache",
    "parameter_groups",
]
