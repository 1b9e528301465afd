"""DTensor's rules for the mHC operators: the tokens may be sharded, and the weights are whole."""

from functools import partial
from typing import Any

import torch
from torch import Tensor

from hyperfuse._torch.operator import Named, Operator, operators
from hyperfuse._torch.ranks import is_dtensor
from hyperfuse.mhc import _broadcast, _logits, _pre, _sinkhorn  # noqa: F401  They define the operators.

_WEIGHTS = frozenset({"fn", "scale", "base", "out_norm_weight", "weights"})

# For each operator and its backward, an argument and how many of its last axes are not the tokens'.
_TOKEN_AXES = {
    **dict.fromkeys(("pre", "pre_inference", "post", "logits"), ("x", 2)),
    **dict.fromkeys(("head", "head_norm", "collapse", "collapse_norm"), ("x", 2)),
    "distribute": ("h", 1),
    "broadcast": ("x", 1),
    "sinkhorn": ("logits", 2),
}


def like_parameter(values: Tensor, parameter: Any) -> Tensor:
    """Lays out `values`, which every rank has whole, like a parameter that may be sharded."""
    if not is_dtensor(parameter):
        return values
    mesh, placements = parameter.device_mesh, parameter.placements
    return dtensor.distribute_tensor(values, mesh, placements, src_data_rank=None)


def _is_returned(operator: Operator, result: str, arguments: Named) -> bool:
    if result == "saved":
        return operator is not _pre.pre_inference_op
    if result == "grad_fn":
        return bool(arguments.get("wants_fn", True))
    needs = {"x_new": "h", "next_gate": "gate"}.get(result)
    if result.startswith("grad_"):
        needs = result.removeprefix("grad_")
    return needs is None or arguments[needs] is not None


def _strategies(
    operator: Operator, token_argument: str, other_axes: int, *values: Any
) -> list[tuple[list[Any], list[Any]]]:
    """Returns pairs of the results' placements and the arguments'."""
    arguments = operator.name_arguments(values)
    inputs = [name if hasattr(arguments[name], "placements") else None for name in arguments]
    results = [
        name.removeprefix("grad_") if _is_returned(operator, name, arguments) else None
        for name in operator.result_names
    ]

    def place(names: list[str | None], tokens: object, weights: object) -> list[Any]:
        return [None if name is None else weights if name in _WEIGHTS else tokens for name in names]

    whole, inputs = dtensor.Replicate(), inputs[: len(values)]
    # `broadcast` folds its copies into the first axis.
    first_axis = int(operator.name.startswith("mhc_broadcast"))
    shards = map(dtensor.Shard, range(first_axis, arguments[token_argument].ndim - other_axes))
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

    for _name, _axes in _TOKEN_AXES.items():
        for _operator in filter(
            None, map(operators.get, (f"mhc_{_name}", f"mhc_{_name}_backward"))
        ):
            register_sharding(_operator.overload)(partial(_strategies, _operator, *_axes))
