"""The hosts' functions on our operators. Each takes the arguments of both hosts, by name.

Under `torch.fx` they call the registered operators themselves, so that the graph can be scripted
and run without Python.
"""

from collections.abc import Callable
from functools import wraps
from importlib import import_module
from typing import Any

import torch
from torch import Tensor
from torch.fx import Proxy
from torch.nn.functional import dropout, pad

from hyperfuse import jagged
from hyperfuse._torch.explain import note_route
from hyperfuse._torch.library import MAX_HEAD_SIZE, MAX_NORM_WIDTH
from hyperfuse.hstu._attention import attention_op
from hyperfuse.hstu._encode_positions import TIME_BUCKETS, encode_positions_op
from hyperfuse.hstu._norm import (
    CONCATS,
    GATES,
    draw_seed,
    gated_norm_op,
    layer_norm_op,
    number_of,
    silu_op,
    swish_layer_norm_op,
)
from hyperfuse.integrations._hosts import falls_back, why_not_on
from hyperfuse.integrations._patches import Override, Redirect
from hyperfuse.integrations._stu import attention
from hyperfuse.jagged._concat import concat_op, split_op


def why_not(x: Any, widest: int | None = MAX_NORM_WIDTH) -> str:
    """Returns "" if our operators take these rows."""
    if isinstance(x, Proxy):
        return ""
    if x.is_cuda and x.dtype == torch.float64:
        return "there is no kernel for float64"
    if widest and x.shape[-1] > widest:
        return f"a row is over {widest} wide"
    return why_not_on(x.device)


def is_left_to_host(what: str, x: Tensor, reason: str) -> bool:
    """Tells `explain` the reason and warns of it once, if there is one."""
    if reason:
        note_route(what, x, "host", reason)
    return falls_back("the host", reason)


def _if_served(name: str, widest: int | None = MAX_NORM_WIDTH) -> Callable[[Any], Any]:
    """Leaves a call to the host unless our operators take the argument of that name."""

    def decorate(function: Callable[..., Any]) -> Callable[..., Any]:
        @wraps(function)
        def call(**arguments: Any) -> Any:
            rows = arguments[name]
            if is_left_to_host(function.__name__, rows, why_not(rows, widest)):
                return NotImplemented
            return function(**arguments)

        return call

    return decorate


def _on_rows(operator: Any, x: Tensor, **arguments: Any) -> Tensor:
    is_matrix = not isinstance(x, Proxy) and x.dim() == 2
    y: Tensor = operator.call(x=x if is_matrix else x.reshape(-1, x.size(-1)), **arguments)["y"]
    return y if is_matrix else y.view_as(x)


@_if_served("x")
def layer_norm(x: Tensor, weight: Tensor, bias: Tensor, eps: float, kernel: object) -> Tensor:
    return _on_rows(layer_norm_op, x, weight=weight, bias=bias, eps=eps)


@_if_served("x")
def rms_norm(x: Tensor, weight: Tensor, eps: float, kernel: object, silu: bool = False) -> Tensor:
    y = _on_rows(layer_norm_op, x, weight=weight, eps=eps, rms=True)
    return _on_rows(silu_op, y) if silu else y


@_if_served("x")
def swish_layer_norm(x: Tensor, weight: Tensor, bias: Tensor, eps: float, kernel: object) -> Tensor:
    return _on_rows(swish_layer_norm_op, x, weight=weight, bias=bias, eps=eps)


def _two_parts(left: Any, right: Any, lengths: tuple[Any, Any]) -> dict[str, Any]:
    """A side without offsets has its longest length in every sequence."""
    return {
        "count": 2,
        **({"length0": lengths[0]} if left is None else {"offsets0": left}),
        **({"length1": lengths[1]} if right is None else {"offsets1": right}),
    }


@_if_served("values_left", None)
def concat_2D_jagged(
    values_left: Tensor,
    values_right: Tensor,
    max_len_left: int | None,
    max_len_right: int | None,
    offsets_left: Tensor | None,
    offsets_right: Tensor | None,
    kernel: object,
    max_seq_len: int = 0,
) -> Tensor:
    layout = _two_parts(offsets_left, offsets_right, (max_len_left, max_len_right))
    if isinstance(values_left, Proxy) or values_left.dtype != values_right.dtype:
        dtype = torch.result_type(values_left, values_right)
        values_left, values_right = values_left.to(dtype), values_right.to(dtype)
    return concat_op.call(part0=values_left, part1=values_right, **layout)["values"]


@_if_served("values", None)
def split_2D_jagged(
    max_seq_len: int,
    values: Tensor,
    total_len_left: Any,
    total_len_right: Any,
    max_len_left: Any,
    max_len_right: Any,
    offsets_left: Any,
    offsets_right: Any,
    kernel: object,
) -> tuple[Tensor, Tensor]:
    left, right, total = total_len_left, total_len_right, values.size(0)
    if offsets_left is None:
        left = (offsets_right.size(0) - 1) * max_len_left
    elif offsets_right is None:
        right = (offsets_left.size(0) - 1) * max_len_right
    elif left is None and right is None:
        left = offsets_left[-1].item()  # The hosts wait for the device here too.
    results = split_op.call(
        values=values,
        total0=total - right if left is None else left,
        total1=total - left if right is None else right,
        **_two_parts(offsets_left, offsets_right, (max_len_left, max_len_right)),
    )
    return results["part0"], results["part1"]


def _around_contexts(offsets: Tensor, contexts: int) -> list[Tensor]:
    """Returns the offsets of each sequence's first rows, and of its others."""
    first = jagged.lengths_to_offsets(offsets.diff().clamp(max=contexts))
    return [first, offsets - first]


@_if_served("x", None)
def hstu_split_l2_embeddings(
    max_seq_len: int,
    x: Tensor,
    prefix_offsets: Tensor,
    l2_offsets: Tensor,
    contextual_seq_len: int,
    kernel: object,
) -> tuple[Tensor, Tensor]:
    first, rest = _around_contexts(l2_offsets, contextual_seq_len)
    offsets = [first, prefix_offsets, rest]
    totals = torch.stack([each[-1].long() for each in offsets]).tolist()
    contexts, prefix, others = jagged.split(x, offsets, totals)
    return prefix, jagged.concat([contexts, others], [first, rest])[0] if totals[0] else others


@_if_served("l2_x", None)
def hstu_concat_l2_embeddings(
    max_prefix_len: int,
    prefix_x: Tensor,
    prefix_offsets: Tensor,
    max_l2_len: int,
    l2_x: Tensor,
    l2_offsets: Tensor,
    contextual_seq_len: int,
    kernel: object,
) -> Tensor:
    prefix_x = prefix_x.to(l2_x.dtype)
    if contextual_seq_len == 0:
        return jagged.concat([prefix_x, l2_x], [prefix_offsets, l2_offsets])[0]
    first, rest = _around_contexts(l2_offsets, contextual_seq_len)
    count = int(first[-1])
    contexts, others = jagged.split(l2_x, [first, rest], [count, len(l2_x) - count])
    return jagged.concat([contexts, prefix_x, others], [first, prefix_offsets, rest])[0]


@_if_served("seq_embeddings")
def add_positional_embeddings(
    alpha: float,
    max_seq_len: int,
    position_embeddings_weight: Tensor,
    seq_offsets: Tensor,
    seq_lengths: Tensor,
    seq_embeddings: Tensor,
    num_targets: Tensor | None,
    interleave_targets: bool,
    kernel: object,
    max_contextual_seq_len: int = 0,
    timestamp_embeddings_weight: Tensor | None = None,
    timestamps: Tensor | None = None,
    time_bucket_fn: str = "sqrt",
    time_bucket_increments: float = 60.0,
    query_time: Any = None,
) -> Tensor:
    """Also serves as `add_timestamp_positional_embeddings`."""
    if query_time is not None and timestamps is not None:
        query_time = query_time.flatten().to(timestamps.dtype)
    if num_targets is not None:  # The hosts allow more targets than a sequence has rows.
        num_targets = (num_targets * 2 if interleave_targets else num_targets).minimum(seq_lengths)
    return encode_positions_op.call(
        x=seq_embeddings,
        seq_offsets=seq_offsets,
        position_weights=position_embeddings_weight,
        alpha=alpha,
        num_targets=num_targets,
        contextual_seq_len=max_contextual_seq_len,
        time_weights=timestamp_embeddings_weight,
        timestamps=timestamps,
        query_times=query_time,
        time_bucket=number_of("time_bucket_fn", time_bucket_fn, TIME_BUCKETS),
        time_unit=time_bucket_increments,
    )["out"]


@_if_served("attn")
def hstu_compute_output(
    attn: Tensor,
    u: Tensor,
    x: Tensor,
    norm_weight: Tensor,
    norm_bias: Tensor,
    norm_eps: float,
    output_weight: Tensor,
    num_heads: int,
    linear_dim: int,
    dropout_ratio: float,
    training: bool,
    group_norm: bool,
    recompute_y_in_backward: bool,
    kernel: Any,
    concat_ux: bool = False,
    concat_u: bool = False,
    concat_x: bool = False,
    mul_u_activation_type: str = "none",
) -> Any:
    gate = "identity" if mul_u_activation_type == "none" else mul_u_activation_type
    concat = "ux" if concat_ux else "u" * concat_u + "x" * concat_x
    # No model has these, and the host's own kernels disagree on some.
    if (
        linear_dim > MAX_HEAD_SIZE
        or (gate != "identity" and (concat_u or group_norm))
        or (group_norm and len(concat) == 1)
    ):
        return in_pytorch_on_cpu(kernel, x)
    rate, is_traced = dropout_ratio if training else 0.0, isinstance(attn, Proxy)
    gated = gated_norm_op.call(
        x=attn.unflatten(1, (num_heads, linear_dim)),
        u=u.to(attn.dtype),
        weight=norm_weight,
        bias=norm_bias,
        eps=norm_eps,
        group_norm=group_norm,
        concat=bool(concat),
        concat_parts=CONCATS.index(concat or "ux"),
        gate=number_of("mul_u_activation_type", gate, GATES),
        **({} if is_traced else {"dropout": rate, "seed": draw_seed(rate, attn)}),
    )["y"]
    gated = dropout(gated, rate) if is_traced and rate else gated
    return torch.addmm(x, gated, output_weight.to(x.dtype)).to(attn.dtype)


def hstu_mha(**arguments: Any) -> Any:
    q, func = arguments["q"], arguments.get("attn_func")
    reason = why_not(q, MAX_HEAD_SIZE) or why_not(arguments["v"], MAX_HEAD_SIZE)
    if arguments["dropout_pr"] and arguments["training"]:
        reason = "attention has dropout"
    if is_left_to_host("hstu_mha", q, reason):
        return NotImplemented
    if not isinstance(q, Proxy):
        # Stochastic depth passes no rows, but still the targets.
        if q.shape[0] == 0:
            arguments["num_targets"] = None
        return attention.hstu_mha(**arguments)
    names = "q k v seq_offsets max_seq_len alpha causal max_attn_len min_full_attn_seq_len"
    of_masks = ("num_targets", "contextual_seq_len") if func is None else ()
    return attention_op.call(
        **{name: arguments[name] for name in (*names.split(), *of_masks)},
        scale=attention.scale_of(arguments.get("scaling_seqlen", -1)),
        scale_tensor=arguments.get("attn_scale"),
        key_ranges=None if func is None else pad(func[0].t(), (1, 0)).unflatten(1, (-1, 2)),
    )["out"]


def delta_hstu_mha(**arguments: Any) -> Any:
    q = arguments["delta_q"]
    reason = why_not(q, MAX_HEAD_SIZE) or why_not(arguments["v"], MAX_HEAD_SIZE)
    if is_left_to_host("delta_hstu_mha", q, reason):
        return NotImplemented
    return attention.delta_hstu_mha(**arguments)


def by_parts(kernel: Any, **arguments: Any) -> Any:
    """For a function whose PyTorch form is made of others here, and of matrix products."""
    rows = (
        arguments["x"]
        if "x" in arguments
        else arguments.get("values", arguments.get("values_left"))
    )
    return NotImplemented if why_not(rows, None) else Redirect(kernel=type(kernel).PYTORCH)


def in_pytorch_on_cpu(kernel: Any, jagged: Any, **_: object) -> Any:
    """For a function that we leave to the host, whose default kernel needs a GPU."""
    is_on_cpu = not isinstance(jagged, Proxy) and jagged.is_cpu
    return Redirect(kernel=type(kernel).PYTORCH) if is_on_cpu else NotImplemented


def shared_overrides(package: str) -> list[Override]:
    """Returns those for the functions that both hosts have under `ops`."""
    by_module: dict[str, dict[str, Any]] = {
        "layer_norm": {
            "layer_norm": layer_norm,
            "rms_norm": rms_norm,
            "swish_layer_norm": swish_layer_norm,
        },
        "hstu_attention": {"hstu_mha": hstu_mha, "delta_hstu_mha": delta_hstu_mha},
        "hstu_compute": {
            "hstu_compute_output": hstu_compute_output,
            "hstu_compute_uqvk": by_parts,
            "hstu_preprocess_and_attention": by_parts,
        },
        "jagged_tensors": {
            "concat_2D_jagged": concat_2D_jagged,
            "split_2D_jagged": split_2D_jagged,
            "jagged_dense_bmm_broadcast_add": in_pytorch_on_cpu,
        },
        "position": {"add_timestamp_positional_embeddings": add_positional_embeddings},
    }
    return [
        (import_module(f"{package}.ops.{module}"), name, ours)
        for module, functions in by_module.items()
        for name, ours in functions.items()
    ]
