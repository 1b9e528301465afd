"""A whole HSTU layer as one operator. The tuples' fields are named as its arguments."""

from typing import Any, NamedTuple

import torch
from torch import Tensor

from hyperfuse._torch.autocast import allows_tf32
from hyperfuse._torch.autograd import (
    Sum,
    call_backward,
    define_backward,
    refuse_backward,
    register_gradients,
)
from hyperfuse._torch.library import active_backend
from hyperfuse._torch.operator import Named, Operator
from hyperfuse._torch.private import jit_tracing_state
from hyperfuse.hstu._attention import attention_flops
from hyperfuse.hstu._norm import draw_seed

_LEAST_RESIDUAL_ELEMENTS, _TILE_COLUMNS = 2**24, 256


class LayerWeights(NamedTuple):
    input_norm_weight: Tensor | None
    input_norm_bias: Tensor | None
    uvqk_weight: Tensor
    uvqk_bias: Tensor | None
    output_norm_weight: Tensor | None
    output_norm_bias: Tensor | None
    output_weight: Tensor
    output_bias: Tensor | None
    time_weights: Tensor | None
    position_weights: Tensor | None

    def with_products_in(self, dtype: torch.dtype) -> "LayerWeights":
        cast: list[Any] = list(self)
        for name in ("uvqk_weight", "uvqk_bias", "output_weight", "output_bias"):
            if (weight := getattr(self, name)) is not None:
                cast[self._fields.index(name)] = weight.to(dtype)
        return LayerWeights(*cast)


class LayerSettings(NamedTuple):
    heads: int
    kv_heads: int
    qk_dim: int
    v_dim: int
    input_norm_eps: float
    output_norm_eps: float
    dropout: float
    recompute: bool
    silu_on_u_only: bool = False
    group_norm: bool = False
    concat: bool = False
    target_aware: bool = True
    concat_parts: int = 0
    gate: int = 0
    input_norm_rms: bool = False
    output_norm_rms: bool = False


class AttentionSettings(NamedTuple):
    max_seq_len: int
    alpha: float = 1.0
    scale: float | Tensor | None = None
    causal: bool = True
    max_attn_len: int = 0
    min_full_attn_seq_len: int = 0
    contextual_seq_len: int = 0
    bucket_divisor: float = 0.301


class Batch(NamedTuple):
    seq_offsets: Tensor | None
    timestamps: Tensor | None = None
    query_timestamps: Tensor | None = None
    num_targets: Tensor | None = None
    seq_lengths: Tensor | None = None
    num_contexts: Tensor | None = None
    key_ranges: Tensor | None = None
    bias: Tensor | None = None
    mask: Tensor | None = None
    target_group_size: int = 1


class Pages(NamedTuple):
    k_pages: Tensor
    v_pages: Tensor
    timestamp_pages: Tensor | None
    k_scale: Tensor | None
    v_scale: Tensor | None
    page_table: Tensor
    cached_lengths: Tensor


def must_recompute() -> bool:
    """Says whether a call should save little, whatever its layer's option is.

    `torch.jit.trace` needs the same graph with and without gradients.
    """
    return not torch.is_grad_enabled() or (
        not torch.compiler.is_compiling() and bool(jit_tracing_state())
    )


def layer(
    x: Tensor,
    update: Tensor | None,
    weights: LayerWeights,
    settings: LayerSettings,
    attention: AttentionSettings,
    batch: Batch,
    pages: Pages | None = None,
) -> tuple[Tensor, Tensor | None]:
    """Returns the layer's result as two terms: its input `x + update`, and its own update.

    So a stack adds each residual within the next layer's norm. Where the last product can add it,
    the first term is the whole result, and the second is None.
    """
    seed = draw_seed(settings.dropout, x)
    operator = layer_op if pages is None else paged_layer_op
    if pages is None and update is None and product_adds_residual(x, weights):
        operator = residual_layer_op
    results = operator.call(
        x,
        update,
        seed,
        *weights,
        *settings,
        *attention,
        *batch,
        *pages or (),
        allow_tf32=allows_tf32(weights.uvqk_weight),
    )
    if operator is residual_layer_op:
        return results["out"], None
    return results["x_new"], results["next_update"]


def product_adds_residual(x: Tensor, weights: LayerWeights) -> bool:
    """Says whether Hopper's product suits it. A traced graph must serve every number of rows."""
    return (
        not torch.compiler.is_compiling()
        and not jit_tracing_state()
        and x.numel() >= _LEAST_RESIDUAL_ELEMENTS
        and x.shape[-1] % _TILE_COLUMNS == 0
        and x.dtype == weights.output_weight.dtype
        and x.itemsize == 2
        and x.is_cuda
        and active_backend(x.device) == "sm90"
    )


def total(x: Tensor, update: Tensor | None) -> Tensor:
    """Adds the two terms of a layer's result."""
    return x if update is None else x + update


def layer_shapes(x: Tensor, uvqk_weight: Tensor, output_weight: Tensor, **arguments: Any) -> Named:
    def rows(*sizes: int) -> Tensor:
        return uvqk_weight.new_empty((x.shape[0], *sizes))

    heads, v_dim, width = arguments["heads"], arguments["v_dim"], uvqk_weight.shape[0]
    shapes = {
        "x_new": x.new_empty(x.shape),
        "next_update": rows(x.shape[1]),
        "saved_attended": rows(heads, v_dim),
    }
    if arguments["recompute"]:
        return shapes
    return shapes | {
        "saved_normed": rows(x.shape[1]),
        "saved_uvqk": rows(width),
        "saved_activated": None if arguments["silu_on_u_only"] else rows(width - heads * v_dim),
        "saved_gated": rows(output_weight.shape[1]),
    }


def _residual_shapes(**arguments: Any) -> Named:
    shapes = layer_shapes(**arguments)
    return shapes | {"out": shapes["x_new"]}


def _residual_gradients(grads: Named, wanted: set[str], kept: Named) -> Named:
    names = layer_backward_op.result_names
    bits = sum(
        1 << bit for bit, name in enumerate(names) if bit and name.removeprefix("grad_") in wanted
    )
    given = {"grad_x_new": grads["out"], "grad_next_update": grads["out"], "wanted": bits}
    return call_backward(layer_backward_op, kept | given)


def _flops_of_parts(x: Tensor, heads: int, qk_dim: int, v_dim: int, **arguments: Any) -> list[int]:
    """Counts the first product, attention and the second product."""
    q, v = (x.new_empty((x.shape[0], heads, size), device="meta") for size in (qk_dim, v_dim))
    first, second = (
        2 * x.shape[0] * arguments[name].numel() for name in ("uvqk_weight", "output_weight")
    )
    return [first, attention_flops(q, v, **arguments), second]


def layer_flops(**arguments: Any) -> int:
    return sum(_flops_of_parts(**arguments))


def backward_flops(wanted: int, count_parts: Any = _flops_of_parts, **arguments: Any) -> int:
    wants = {name: wanted >> bit & 1 for bit, name in enumerate(layer_backward_op.result_names)}
    first, attention, second = count_parts(**arguments)
    first *= 1 + wants["grad_uvqk_weight"] + arguments["recompute"]
    return int(first + attention * 5 // 2 + second * (1 + wants["grad_output_weight"]))


def fill_gradients(grads: Named, kept: Named) -> Named:
    is_given = grads["next_update"] is not None
    return {} if is_given else {"next_update": kept["uvqk_weight"].new_zeros(kept["x"].shape)}


layer_op = Operator("hstu_layer").register(layer_shapes, layer_flops)
layer_backward_op = define_backward(
    layer_op, backward_flops, fill=fill_gradients, total=Sum("x_new", "x", "update")
)
residual_layer_op = Operator("hstu_residual_layer").register(_residual_shapes, layer_flops)
register_gradients(residual_layer_op, _residual_gradients)
paged_layer_op = Operator("hstu_paged_layer").register(layer_shapes, layer_flops)
refuse_backward(paged_layer_op, "a layer with a cache")

_TUPLES = LayerWeights, LayerSettings, AttentionSettings, Batch
BY_POSITION = ["x", "update", "seed", *(name for kind in _TUPLES for name in kind._fields)]
layer_op.take_by_position(BY_POSITION)
residual_layer_op.take_by_position(BY_POSITION)
paged_layer_op.take_by_position([*BY_POSITION, *Pages._fields])
