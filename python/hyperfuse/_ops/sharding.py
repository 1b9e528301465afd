"""DTensor's rules for the mHC operators: the tokens may be sharded, and the weights are whole."""

from collections.abc import Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor

from hyperfuse._ops.library import ops

_WEIGHTS = frozenset({"fn", "scale", "base", "out_norm_weight", "weights"})

# For each operator, an argument and how many of its last axes are not the tokens'.
_TOKEN_AXES = {
    "pre": ("x", 2),
    "head": ("x", 2),
    "post": ("x", 2),
    "collapse": ("x", 2),
    "distribute": ("h", 1),
    "broadcast": ("x", 1),
    "sinkhorn": ("logits", 2),
}


def like_parameter(values: Tensor, parameter: Tensor) -> Tensor:
    """`values`, which every rank has whole, laid out as a parameter that may be sharded."""
    if not torch.distributed.is_available() or not isinstance(parameter, dtensor.DTensor):
        return values
    mesh, placements = parameter.device_mesh, parameter.placements
    return dtensor.distribute_tensor(values, mesh, placements, src_data_rank=None)


def _results_of(operator: Any, given: dict[str, Any]) -> Sequence[str | None]:
    """For each result None if it is absent, and otherwise the input that it is laid out like."""
    name = operator._schema.name.removeprefix("hyperfuse::mhc_")
    if name.endswith("_backward"):
        inputs = [
            key for key in given if not key.startswith("grad") and key not in ("saved", "wants_fn")
        ]
        present = given | {"fn": given.get("fn") if given.get("wants_fn", True) else None}
        return [
            None if present[key] is None else key for key in inputs[: len(operator._schema.returns)]
        ]
    if name.startswith("pre"):
        optional = (None if given[key] is None else key for key in ("h", "gate"))
        return ["x", "x", "x", *optional, "x" if name == "pre" else None]
    return ["x"] * len(operator._schema.returns)


def _strategies(operator: Any, name: str, *arguments: Any) -> list[tuple[list[Any], list[Any]]]:
    names = [argument.name for argument in operator._schema.arguments]
    given = dict(zip(names, arguments, strict=True))
    inputs = [key if hasattr(value, "placements") else None for key, value in given.items()]
    results = _results_of(operator, given)

    def place(keys: Sequence[str | None], tokens: object, weights: object) -> list[Any]:
        return [None if key is None else weights if key in _WEIGHTS else tokens for key in keys]

    whole = dtensor.Replicate()
    argument, tail = _TOKEN_AXES[name]
    # `broadcast` folds its copies into the first axis.
    shards = map(dtensor.Shard, range(name == "broadcast", given[argument].ndim - tail))
    return [
        (place(results, whole, whole), place(inputs, whole, whole)),
        *(
            (place(results, shard, dtensor.Partial()), place(inputs, shard, whole))
            for shard in shards
        ),
    ]


if torch.distributed.is_available():
    from torch.distributed import tensor as dtensor
    from torch.distributed.tensor.experimental import register_sharding

    for _name in _TOKEN_AXES:
        for _ending in ("", "_backward", "_inference")[: 3 if _name == "pre" else 2]:
            _operator = getattr(ops, f"mhc_{_name}{_ending}").default
            register_sharding(_operator)(partial(_strategies, _operator, _name))
