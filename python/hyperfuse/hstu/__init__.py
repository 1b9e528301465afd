"""HSTU: attention with SiLU in place of softmax, over sequences packed end to end."""

from hyperfuse.hstu._attention import RelativeBias, attention
from hyperfuse.hstu._encode_positions import encode_positions
from hyperfuse.hstu._norm import (
    add_layer_norm,
    bias_gradient,
    gated_norm,
    layer_norm,
    silu,
    swish_layer_norm,
)
from hyperfuse.hstu._paged import paged_attention
from hyperfuse.hstu._time_bias import time_bias, time_buckets

__all__ = [
    "RelativeBias",
    "add_layer_norm",
    "attention",
    "bias_gradient",
    "encode_positions",
    "gated_norm",
    "layer_norm",
    "paged_attention",
    "silu",
    "swish_layer_norm",
    "time_bias",
    "time_buckets",
]
