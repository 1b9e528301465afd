"""The time bias as a dense tensor, and its buckets."""

import torch
from torch import Tensor

from hyperfuse._torch.autograd import define_backward, refuse_backward
from hyperfuse._torch.checked import checked
from hyperfuse._torch.operator import Named, Operator


@checked
def time_bias(
    weights: Tensor, timestamps: Tensor, *, bucket_divisor: float = 0.301, repeat: int = 1
) -> Tensor:
    """Builds the time bias of every pair of events, for every layer.

    Args:
        weights: `[K + 1, layers]`, with up to 65536 layers.
        timestamps: `[B, S]`, as integers or finite floats, which keep their fractions.
        bucket_divisor: As in `hstu.RelativeBias`.
        repeat: The number of rows and columns for each event. `repeat S` is at most 2^24.

    Returns:
        `[layers, B, repeat S, repeat S]`, in the weights' type. Entry `[l, b, i, j]` is
        `weights[bucket, l]`, for the bucket of events `i // repeat` and `j // repeat`.
    """
    return time_bias_op.call(
        weights=weights, timestamps=timestamps, bucket_divisor=bucket_divisor, repeat=repeat
    )["out"]


@checked
def time_buckets(
    timestamps: Tensor, *, num_buckets: int = 128, bucket_divisor: float = 0.301
) -> Tensor:
    """Returns the bucket of each pair of events, as int32 `[B, S, S]`.

    Args:
        timestamps, bucket_divisor: As in `hstu.time_bias`.
        num_buckets: The last bucket, K, from 0 to 1024.
    """
    return time_buckets_op.call(
        timestamps=timestamps, num_buckets=num_buckets, bucket_divisor=bucket_divisor
    )["out"]


def _pairs_shape(timestamps: Tensor, repeat: int = 1) -> tuple[int, ...]:
    if timestamps.dim() != 2:
        raise ValueError(f"timestamps: expected shape [B, S], got {list(timestamps.shape)}")
    sequences, size = timestamps.shape
    return sequences, repeat * size, repeat * size


def _time_bias_shapes(weights: Tensor, timestamps: Tensor, repeat: int, **_: object) -> Named:
    return {"out": weights.new_empty((*weights.shape[1:], *_pairs_shape(timestamps, repeat)))}


def _time_buckets_shapes(timestamps: Tensor, **_: object) -> Named:
    return {"out": timestamps.new_empty(_pairs_shape(timestamps), dtype=torch.int32)}


def _sum_by_bucket_shapes(terms: Tensor, count: int, **_: object) -> Named:
    return {"sums": terms.new_empty((terms.shape[0], count), dtype=torch.float32)}


time_bias_op = Operator("hstu_time_bias").register(_time_bias_shapes)
time_bias_backward_op = define_backward(time_bias_op)
time_buckets_op = Operator("hstu_time_buckets").register(_time_buckets_shapes)
sum_by_bucket_op = Operator("hstu_sum_by_bucket").register(_sum_by_bucket_shapes)
refuse_backward(sum_by_bucket_op, "the gradient of hstu.time_bias")
