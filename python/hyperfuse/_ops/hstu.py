"""The HSTU operators, with their results' shapes and their backwards' arguments."""

from typing import Any

import torch
from torch import Tensor

from hyperfuse._ops.autograd import refuse_backward, register_backward
from hyperfuse._ops.library import ops
from hyperfuse._ops.operator import Named, Operator, registry

# The backward's flag that asks for each optional gradient.
_WANTS = {"bias": "wants_bias", "time_weights": "wants_time", "position_weights": "wants_position"}


def detached(arguments: Named) -> Named:
    return {
        name: value.detach() if isinstance(value, Tensor) and value.requires_grad else value
        for name, value in arguments.items()
    }


def _attention_shapes(q: Tensor, v: Tensor, **_: object) -> Named:
    return {"out": v.new_empty((*q.shape[:-1], *v.shape[-1:]))}


def _attention_gradient_shapes(**arguments: Any) -> Named:
    wanted = ["q", "k", "v", *(name for name, flag in _WANTS.items() if arguments[flag])]
    return {f"grad_{name}": arguments[name].new_empty(arguments[name].shape) for name in wanted}


def _attention_backward_arguments(grads: Named, wanted: set[str], _kept: Named) -> Named:
    return {"grad_out": grads["out"]} | {flag: name in wanted for name, flag in _WANTS.items()}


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


def _cache_rows_shapes(lengths: Tensor, timestamps: Tensor | None, rows: int, **_: object) -> Named:
    def integers(count: int) -> Tensor:
        return lengths.new_empty(count, dtype=torch.int64)

    return {
        "cache_rows": integers(rows),
        "seq_lengths": integers(lengths.shape[0]),
        "kept_lengths": integers(lengths.shape[0]),
        "times": None if timestamps is None else integers(rows),
    }


attention, attention_backward = Operator("hstu_attention"), Operator("hstu_attention_backward")
attention.register_shapes(_attention_shapes)
attention_backward.register_shapes(_attention_gradient_shapes)
register_backward(
    attention,
    attention_backward,
    _attention_backward_arguments,
    constants={"scale_tensor": "scale", "mask": "mask"},
)

paged_attention = Operator("hstu_paged_attention")
paged_attention_append = Operator("hstu_paged_attention_append")
for _operator in (paged_attention, paged_attention_append):
    _operator.register_shapes(_attention_shapes)
    refuse_backward(_operator, "hstu.paged_attention")

time_bias, time_bias_backward = Operator("hstu_time_bias"), Operator("hstu_time_bias_backward")
time_bias.register_shapes(_time_bias_shapes)
time_bias_backward.register_shapes(
    lambda weights, **_: {"grad_weights": weights.new_empty(weights.shape)}
)
register_backward(time_bias, time_bias_backward, lambda grads, *_: {"grad_out": grads["out"]})

time_buckets = Operator("hstu_time_buckets")
time_buckets.register_shapes(_time_buckets_shapes)

sum_by_bucket = Operator("hstu_sum_by_bucket")
sum_by_bucket.register_shapes(_sum_by_bucket_shapes)
refuse_backward(sum_by_bucket, "the gradient of hstu.time_bias")

cache_rows = Operator("hstu_cache_rows")
cache_rows.register_shapes(_cache_rows_shapes)

# after(value, dependency) is a copy of `value` that no compiler can compute before `dependency`.
after = ops.after.default
torch.library.register_fake(after, lambda value, _: torch.empty_like(value), lib=registry)
