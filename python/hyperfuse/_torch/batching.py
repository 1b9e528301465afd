"""`vmap` of an operator, as a loop."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from hyperfuse._torch import private
from hyperfuse._torch.private import tree_map, tree_map_only


def register_batching(overload: Any, registry: torch.library.Library) -> None:
    def rule(info: Any, dims: Sequence[int | None], *values: Any) -> tuple[Any, Any]:
        results = _loop(overload, values, dims, info.batch_size)
        return results, tree_map_only(Tensor, lambda _: 0, results)

    def legacy_rule(*values: Any) -> Any:
        """Batches for the older vmap behind `vectorize` and `is_grads_batched`."""
        dims = [0 if _is_legacy_batched(value) else None for value in values]
        plain = [
            value if dim is None else private.remove_batch_dim(value, 1, 1, 0)
            for value, dim in zip(values, dims, strict=True)
        ]
        if any(map(_is_legacy_batched, plain)):
            raise NotImplementedError(f"{overload.name()} takes one level of `vectorize`")
        results = _loop(overload, plain, dims, len(plain[dims.index(0)]))
        return tree_map_only(Tensor, lambda each: private.add_batch_dim(each, 0, 1), results)

    torch.library.register_vmap(overload, rule, lib=registry)
    registry.impl(overload, legacy_rule, "Batched")


def _is_legacy_batched(value: object) -> bool:
    return isinstance(value, Tensor) and private.is_legacy_batchedtensor(value)


def _loop(overload: Any, values: Sequence[Any], dims: Sequence[int | None], count: int) -> Any:
    """Returns the results, stacked. An empty batch takes its shapes from one call on zeros."""

    def entry(value: Any, dim: int | None, index: int) -> Any:
        if dim is None:
            return value
        return value.select(dim, index) if count else value.sum(dim, dtype=value.dtype)

    calls = [
        overload(*(entry(value, dim, index) for value, dim in zip(values, dims, strict=True)))
        for index in range(max(count, 1))
    ]
    return tree_map(lambda *each: None if each[0] is None else torch.stack(each)[:count], *calls)
