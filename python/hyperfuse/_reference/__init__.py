"""The formulas in plain PyTorch operators, under the public functions' names.

On float64 inputs they are the truth that tests and benchmarks compare with. On other inputs they
are what a model without this library runs.
"""

from hyperfuse._reference.hstu import attention, padded_attention, time_bias, time_buckets, visible
from hyperfuse._reference.hstu_layer import (
    add_layer_norm,
    bias_gradient,
    gated_norm,
    layer_norm,
    silu,
)
from hyperfuse._reference.mhc import (
    broadcast,
    collapse,
    distribute,
    head,
    post,
    post_pre,
    post_pre_shifted,
    pre,
    pre_shifted,
    sinkhorn,
)

__all__ = [
    "add_layer_norm",
    "attention",
    "bias_gradient",
    "broadcast",
    "collapse",
    "distribute",
    "gated_norm",
    "head",
    "layer_norm",
    "padded_attention",
    "post",
    "post_pre",
    "post_pre_shifted",
    "pre",
    "pre_shifted",
    "silu",
    "sinkhorn",
    "time_bias",
    "time_buckets",
    "visible",
]
