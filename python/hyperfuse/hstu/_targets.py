"""A last layer that computes `k` and `v` for every row, and all else for the targets alone."""

from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor

from hyperfuse._torch.autocast import allows_tf32
from hyperfuse._torch.autograd import Sum, define_backward
from hyperfuse._torch.checked import checked
from hyperfuse._torch.operator import Named, Operator
from hyperfuse.hstu import _layer
from hyperfuse.hstu._attention import attention_flops
from hyperfuse.hstu._layer import AttentionSettings, Batch, LayerSettings, LayerWeights
from hyperfuse.hstu._norm import draw_seed


class Targets(NamedTuple):
    q_offsets: Tensor  # [B + 1]
    rows: Tensor  # Each target's row of x, or -1 after a bad value on a GPU.


def targets_of(x: Tensor, batch: Batch, total: int) -> Targets:
    given: tuple[Any, ...] = batch.seq_offsets, batch.num_targets, batch.seq_lengths
    return Targets(*target_rows(x, total, *given))


@checked
def target_rows(
    x: Tensor,
    targets_only: int,
    seq_offsets: Tensor,
    num_targets: Tensor,
    seq_lengths: Tensor | None,
) -> tuple[Tensor, Tensor]:
    results = target_rows_op.call(
        seq_offsets=seq_offsets,
        seq_lengths=seq_lengths,
        num_targets=num_targets,
        target_ends=num_targets.cumsum(0),
        total=x.shape[0],
        targets_only=targets_only,
    )
    return results["q_offsets"], results["rows"]


@checked
def take_rows(values: Tensor, rows: Tensor) -> Tensor:
    """Returns `values[rows]`. Row -1 is NaN or 0, so that it shows nothing of another user."""
    is_missing = (rows < 0).view(-1, *[1] * (values.dim() - 1))
    fill = torch.nan if values.is_floating_point() else 0
    return values.index_select(0, rows.clamp(min=0)).masked_fill(is_missing, fill)


@checked
def of_targets(name: str, value: object, x: Tensor, rows: Tensor) -> Any:
    """Returns the targets' share of an argument of attention that may have a value for each row."""
    if not isinstance(value, Tensor) or (name == "scale" and value.numel() == 1):
        return value
    if value.shape[:1] != x.shape[:1]:
        raise ValueError(f"{name}: expected {x.shape[0]} rows, as x has, got {list(value.shape)}")
    return take_rows(value, rows)


def targets_batch(batch: Batch, x: Tensor, rows: Tensor) -> Batch:
    for name in ("query_timestamps", "key_ranges"):
        if (value := getattr(batch, name)) is not None:
            batch = batch._replace(**{name: of_targets(name, value, x, rows)})
    return batch


def queries_first(weight: Tensor, heads: int, kv_heads: int, qk_dim: int, v_dim: int) -> Tensor:
    """Puts the first product's rows in the order u, q, v, k."""
    u, v, q, k = weight.split([heads * v_dim, kv_heads * v_dim, heads * qk_dim, kv_heads * qk_dim])
    return torch.cat([u, q, v, k])


def target_layer(
    x: Tensor,
    update: Tensor | None,
    weights: LayerWeights,
    settings: LayerSettings,
    attention: AttentionSettings,
    batch: Batch,
    targets: Targets,
) -> Tensor:
    """Returns the targets' rows of the layer's result, whose input is `x + update`."""
    sizes, bias = settings[:4], weights.uvqk_bias
    weights = weights._replace(
        uvqk_weight=queries_first(weights.uvqk_weight, *sizes),
        uvqk_bias=None if bias is None else queries_first(bias, *sizes),
    )
    results = target_layer_op.call(
        x,
        update,
        draw_seed(settings.dropout, x),
        *weights,
        *settings,
        *attention,
        *targets_batch(batch, x, targets.rows),
        q_offsets=targets.q_offsets,
        target_rows=targets.rows,
        allow_tf32=allows_tf32(weights.uvqk_weight),
    )
    return results["x_targets"] + results["next_update"]


def _rows_shapes(seq_offsets: Tensor, targets_only: int, **_: object) -> Named:
    empty = partial(seq_offsets.new_empty, dtype=torch.int64)
    return {"q_offsets": empty(seq_offsets.shape), "rows": empty(targets_only)}


def _key_width(heads: int, kv_heads: int | None, qk_dim: int, v_dim: int, **_: object) -> int:
    return (kv_heads or heads) * (qk_dim + v_dim)


def _shapes(x: Tensor, target_rows: Tensor, uvqk_weight: Tensor, **arguments: Any) -> Named:
    (total, dim), count, empty = x.shape, target_rows.shape[0], uvqk_weight.new_empty
    shapes = {
        "x_targets": x.new_empty((count, dim)),
        "x_new": None if arguments["update"] is None else x.new_empty(x.shape),
        "next_update": empty((count, dim)),
        "saved_attended": empty((count, arguments["heads"], arguments["v_dim"])),
    }
    if arguments["recompute"]:
        return shapes
    return shapes | {
        "saved_normed": empty(x.shape),
        "saved_uvqk": empty((total, _key_width(**arguments))),
    }


def _flops_of_parts(x: Tensor, target_rows: Tensor, **arguments: Any) -> list[int]:
    (total, dim), count, heads = x.shape, target_rows.shape[0], arguments["heads"]
    q = x.new_empty((count, heads, arguments["qk_dim"]), device="meta")
    v = x.new_empty((total, heads, arguments["v_dim"]), device="meta")
    columns = count * arguments["uvqk_weight"].shape[0] + (total - count) * _key_width(**arguments)
    second = 2 * count * arguments["output_weight"].numel()
    return [2 * columns * dim, attention_flops(q, v, **arguments), second]


def _fill_gradients(grads: Named, kept: Named) -> Named:
    if grads["next_update"] is not None:
        return {}
    shape = kept["target_rows"].shape[0], kept["x"].shape[1]
    return {"next_update": kept["uvqk_weight"].new_zeros(shape)}


target_rows_op = Operator("hstu_target_rows").register(_rows_shapes)
target_layer_op = Operator("hstu_target_layer").register(
    _shapes, lambda **arguments: sum(_flops_of_parts(**arguments))
)
define_backward(
    target_layer_op,
    partial(_layer.backward_flops, count_parts=_flops_of_parts),
    fill=_fill_gradients,
    total=Sum("x_new", "x", "update"),
)
target_layer_op.take_by_position(_layer.BY_POSITION)
