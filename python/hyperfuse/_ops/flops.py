"""What `FlopCounterMode` counts. docs/behaviour.md has the formulas."""

from collections.abc import Callable
from typing import Any

from torch import Tensor
from torch._subclasses.fake_tensor import is_fake
from torch.utils.flop_counter import register_flop_formula

from hyperfuse._ops import hstu, hstu_layer, mhc
from hyperfuse._ops.operator import Operator


def _collapse(x: Tensor, **_: object) -> int:
    return 2 * x.numel()


def _post(x: Tensor, **_: object) -> int:
    return 2 * x.numel() * (x.shape[-2] + 1)


def _pre(x: Tensor, fn: Tensor, h: Tensor | None = None, **_: object) -> int:
    return 2 * x.numel() * fn.shape[0] + _collapse(x) + (0 if h is None else _post(x))


def _products(q: Tensor, v: Tensor, queries: Tensor, keys: Tensor, causal: bool) -> int:
    """From each sequence's counts."""

    def twice_the_pairs(queries: int, keys: int) -> int:
        return queries * (2 * keys - (queries if causal else 0))

    if keys.is_meta or is_fake(keys):  # No values, so all count as equally long.
        count = twice_the_pairs(q.shape[0], v.shape[0]) // max(keys.shape[0], 1)
    else:
        count = sum(map(twice_the_pairs, queries.tolist(), keys.tolist()))
    return count * q.shape[1] * (q.shape[2] + v.shape[2])


def _attention(
    q: Tensor,
    v: Tensor,
    seq_offsets: Tensor,
    seq_lengths: Tensor | None,
    causal: bool,
    q_offsets: Tensor | None = None,
    q_lengths: Tensor | None = None,
    cached_lengths: Tensor | None = None,
    **_: object,
) -> int:
    keys = seq_offsets.diff() if seq_lengths is None else seq_lengths
    queries = keys if q_offsets is None else q_offsets.diff() if q_lengths is None else q_lengths
    return _products(
        q, v, queries, keys if cached_lengths is None else keys + cached_lengths, causal
    )


def _paged_attention(
    k_pages: Tensor, page_offsets: Tensor | None, last_page_lengths: Tensor, **arguments: Any
) -> int:
    offsets, targets, lengths = arguments["q_offsets"], arguments["num_targets"], None
    if page_offsets is not None:
        in_pages = (page_offsets.diff() - 1) * k_pages.shape[1] + last_page_lengths
        lengths = in_pages.clamp(min=0) + (0 if targets is None else targets)
    return _attention(seq_offsets=offsets, seq_lengths=lengths, **arguments)


def _layer_parts(x: Tensor, heads: int, qk_dim: int, v_dim: int, **arguments: Any) -> list[int]:
    """The first product's, attention's and the second product's."""
    q, v = (x.new_empty((x.shape[0], heads, size), device="meta") for size in (qk_dim, v_dim))
    first, second = (
        2 * x.shape[0] * arguments[name].numel() for name in ("uvqk_weight", "output_weight")
    )
    return [first, _attention(q, v, **arguments), second]


def _layer(**arguments: Any) -> int:
    return sum(_layer_parts(**arguments))


def _layer_backward(**arguments: Any) -> int:
    first, attention, second = _layer_parts(**arguments)
    first *= 1 + arguments["wants_uvqk_weight"] + arguments["recompute"]
    return int(first + attention * 5 // 2 + second * (1 + arguments["wants_output_weight"]))


def _register(operator: Operator, formula: Callable[..., int], halves: int = 2) -> None:
    def count(*values: Any, **_: object) -> int:
        return formula(**operator.name_arguments(values)) * halves // 2

    for each in filter(None, (operator, operator.dynamic)):
        register_flop_formula(each.overload.overloadpacket, get_raw=True)(count)


def register_flops() -> None:
    _register(mhc.pre_inference, _pre)
    _register(hstu.attention, _attention)
    _register(hstu.attention_backward, _attention, halves=5)
    _register(hstu.paged_attention, _paged_attention)
    _register(hstu.paged_attention_append, _paged_attention)
    _register(hstu_layer.layer, _layer)
    _register(hstu_layer.paged_layer, _layer)
    _register(hstu_layer.layer_backward, _layer_backward)
    formulas: list[tuple[Operator, Operator, Callable[..., int]]] = [
        (mhc.pre, mhc.pre_backward, _pre),
        (mhc.head, mhc.head_backward, _pre),
        (mhc.post, mhc.post_backward, _post),
        (mhc.collapse, mhc.collapse_backward, _collapse),
    ]
    for forward, backward, formula in formulas:
        _register(forward, formula)
        _register(backward, formula, halves=4)
