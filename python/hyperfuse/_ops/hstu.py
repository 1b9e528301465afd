"""The HSTU operators' arguments, their result shapes, for tracing, and their autograd formulas."""

from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.library import register_fake

from hyperfuse._ops.library import MaybeTensors, call, ops, refuse_backward, register_with_backward


class AttentionArguments(NamedTuple):
    """In the operators' order: what has a gradient, the other tensors, the settings."""

    q: Tensor
    k: Tensor
    v: Tensor
    bias: Tensor | None
    time_weights: Tensor | None
    position_weights: Tensor | None
    seq_offsets: Tensor
    q_offsets: Tensor | None = None
    seq_lengths: Tensor | None = None
    num_targets: Tensor | None = None
    mask: Tensor | None = None
    scale_tensor: Tensor | None = None
    timestamps: Tensor | None = None
    query_timestamps: Tensor | None = None
    max_seq_len: int = 0
    alpha: float = 1.0
    scale: float | None = None
    causal: bool = True
    max_attn_len: int = 0
    min_full_attn_seq_len: int = 0
    contextual_seq_len: int = 0
    bucket_divisor: float = 0.301


def _attention_shape(q: Tensor, _k: Tensor, v: Tensor, *_: object) -> Tensor:
    return v.new_empty((*q.shape[:-1], *v.shape[-1:]))


def _gradient_shapes(_grad_out: Tensor, *inputs: Any) -> MaybeTensors:
    wanted = (True, True, True, *inputs[:3])
    pairs = zip(wanted, inputs[3:9], strict=True)
    return tuple(tensor.new_empty(tensor.shape) if wants else None for wants, tensor in pairs)


def _attention_backward(ctx: Any, grad_out: Tensor) -> MaybeTensors:
    wanted = ctx.needs_input_grad
    operator = ops.hstu_attention_backward.default
    gradients = call(operator, grad_out, *wanted[3:6], *ctx.saved_tensors, *ctx.settings)
    return *gradients, *(None for _ in wanted[len(gradients) :])


def _pairs_shape(timestamps: Tensor, repeat: int = 1) -> tuple[int, ...]:
    if timestamps.dim() != 2:
        raise ValueError(f"timestamps: expected shape [B, S], got {list(timestamps.shape)}")
    sequences, size = timestamps.shape
    return sequences, repeat * size, repeat * size


def _time_bias_shape(weights: Tensor, timestamps: Tensor, _divisor: float, repeat: int) -> Tensor:
    return weights.new_empty((*weights.shape[1:], *_pairs_shape(timestamps, repeat)))


def _time_bias_backward(ctx: Any, grad_out: Tensor) -> MaybeTensors:
    operator = ops.hstu_time_bias_backward.default
    return call(operator, grad_out, *ctx.saved_tensors, *ctx.settings), None, None, None


register_with_backward("hstu", "attention", _attention_shape, _gradient_shapes, _attention_backward)
register_with_backward(
    "hstu",
    "time_bias",
    _time_bias_shape,
    lambda _grad_out, weights, *_: weights.new_empty(weights.shape),
    _time_bias_backward,
)
register_fake(
    "hyperfuse::hstu_time_buckets",
    lambda timestamps, *_: timestamps.new_empty(_pairs_shape(timestamps), dtype=torch.int32),
)
register_fake(
    "hyperfuse::hstu_sum_by_bucket",
    lambda terms, _buckets, count, _: terms.new_empty((terms.shape[0], count), dtype=torch.float32),
)
refuse_backward("hyperfuse::hstu_sum_by_bucket", "the gradient of hstu.time_bias")
