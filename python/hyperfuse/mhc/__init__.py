"""Manifold-constrained hyper-connections: `n` residual streams of width `d` a token.

Below, `...` is any number of leading dimensions, and `M = (2 + n) n`. Every function is
differentiable in every tensor.
"""

from hyperfuse.mhc import _sharding  # noqa: F401  It registers DTensor's rules.
from hyperfuse.mhc._broadcast import broadcast, collapse, distribute
from hyperfuse.mhc._logits import logits
from hyperfuse.mhc._post import post
from hyperfuse.mhc._pre import head, post_pre, post_pre_shifted, pre, pre_shifted
from hyperfuse.mhc._sinkhorn import sinkhorn

__all__ = [
    "broadcast",
    "collapse",
    "distribute",
    "head",
    "logits",
    "post",
    "post_pre",
    "post_pre_shifted",
    "pre",
    "pre_shifted",
    "sinkhorn",
]
