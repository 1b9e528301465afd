"""Where a call's new items go in an `HSTUCache`."""

import torch
from torch import Tensor

from hyperfuse._torch.library import ops
from hyperfuse._torch.operator import Named, Operator, registry


def _cache_rows_shapes(lengths: Tensor, timestamps: Tensor | None, rows: int, **_: object) -> Named:
    def integers(count: int) -> Tensor:
        return lengths.new_empty(count, dtype=torch.int64)

    return {
        "cache_rows": integers(rows),
        "seq_lengths": integers(lengths.shape[0]),
        "kept_lengths": integers(lengths.shape[0]),
        "times": None if timestamps is None else integers(rows),
    }


cache_rows_op = Operator("hstu_cache_rows").register(_cache_rows_shapes)

# after(value, dependency) is a copy of `value` that no compiler can compute before `dependency`.
after = ops.after.default
torch.library.register_fake(after, lambda value, _: torch.empty_like(value), lib=registry)
