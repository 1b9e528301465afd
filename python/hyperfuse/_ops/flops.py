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


def _attention(
    q: Tensor,
    v: Tensor,
    seq_offsets: Tensor,
    q_offsets: Tensor | None,
    seq_lengths: Tensor | None,
    causal: bool,
    **_: object,
) -> int:
    def twice_the_pairs(queries: int, keys: int) -> int:
        return queries * (2 * keys - (queries if causal else 0))

    if seq_offsets.is_meta or is_fake(seq_offsets):  # No values, so all count as equally long.
        count = twice_the_pairs(q.shape[0], v.shape[0]) // max(seq_offsets.shape[0] - 1, 1)
    else:
        keys = (seq_offsets.diff() if seq_lengths is None else seq_lengths).tolist()
        queries = keys if q_offsets is None else q_offsets.diff().tolist()
        count = sum(map(twice_the_pairs, queries, keys))
    return count * q.shape[1] * (q.shape[2] + v.shape[2])


def _layer_parts(x: Tensor, heads: int, qk_dim: int, v_dim: int, **arguments: Any) -> list[int]:
    """The first product's, attention's and the second product's."""
    q, v = (x.new_empty((x.shape[0], heads, size), device="meta") for size in (qk_dim, v_dim))
    first, second = (
        2 * x.shape[0] * arguments[name].numel() for name in ("uvqk_weight", "output_weight")
    )
    return [first, _attention(q, v, q_offsets=None, **arguments), second]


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
    _register(hstu_layer.layer, _layer)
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
