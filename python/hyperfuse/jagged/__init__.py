"""Sequences packed end to end, and their padded form. No function synchronises."""

from hyperfuse.jagged._concat import concat, split
from hyperfuse.jagged._lengths_to_offsets import lengths_to_offsets
from hyperfuse.jagged._padded import from_padded, to_padded

__all__ = ["concat", "from_padded", "lengths_to_offsets", "split", "to_padded"]
