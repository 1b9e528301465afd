"""Attention on DTensors: the heads may be sharded, and the rows are whole."""

from collections.abc import Callable
from typing import Any

from torch import Tensor

from hyperfuse._torch import ranks
from hyperfuse._torch.operator import Named

_WITH_HEADS = ("q", "k", "v", "bias", "mask")  # On their second axis.


def attend_by_heads(run: Callable[..., Named], **arguments: Any) -> Named:
    """Follows `q`'s placements where the heads divide. A plain tensor counts as replicated."""
    dtensor, q, k = ranks.dtensor, arguments["q"], arguments["k"]
    mesh, whole, by_heads = q.device_mesh, dtensor.Replicate(), dtensor.Shard(1)
    for name in "qk":
        if arguments[name].dim() != 3:
            raise ValueError(
                f"{name}: expected shape [total, H, D], got {[*arguments[name].shape]}"
            )
    are_split, parts = [], 1
    for size, placement in zip(mesh.shape, q.placements, strict=True):
        divides = q.shape[1] % (parts * size) == 0 and (
            k.shape[1] == 1 or k.shape[1] % (parts * size) == 0
        )
        are_split.append(placement == by_heads and divides)
        parts *= size if are_split[-1] else 1

    def placed(where_split: object) -> list[Any]:
        return [where_split if is_split else whole for is_split in are_split]

    def local(name: str, value: Any) -> Any:
        if not isinstance(value, Tensor):
            return value
        has_heads = name in _WITH_HEADS and value.dim() > 1 and value.shape[1] > 1
        if has_heads and value.shape[1] not in (q.shape[1], k.shape[1] if name in "kv" else 1):
            raise ValueError(f"{name}: expected heads that match q's and k's, got {value.shape[1]}")
        spread: Any = value if ranks.is_dtensor(value) else dtensor.DTensor.from_local(value, mesh)
        spread = spread.redistribute(mesh, placed(by_heads if has_heads else whole))
        return spread.to_local(grad_placements=placed(by_heads if has_heads else dtensor.Partial()))

    out = run(**{name: local(name, value) for name, value in arguments.items()})["out"]
    return {"out": dtensor.DTensor.from_local(out, mesh, placed(by_heads))}
