"""HSTU: attention with SiLU in place of softmax, over sequences packed end to end."""

from hyperfuse.hstu._attention import RelativeBias, attention
from hyperfuse.hstu._norm import add_layer_norm, bias_gradient, gated_norm, layer_norm, silu
from hyperfuse.hstu._paged import paged_attention
from hyperfuse.hstu._time_bias import time_bias, time_buckets

__all__ = [
    "RelativeBias",
    "add_layer_norm",
    "attention",
    "bias_gradient",
    "gated_norm",
    "layer_norm",
    "paged_attention",
    "silu",
    "time_bias",
    "time_buckets",
]
