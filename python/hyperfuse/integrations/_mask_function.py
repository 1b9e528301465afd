"""NVIDIA's `func`, which TorchEasyRec calls `attn_func`, as `key_ranges`."""

import torch
from torch import Tensor
from torch.nn.functional import pad

_MOST_BOUNDS = 15


def key_ranges_of(name: str, func: Tensor, q: Tensor) -> Tensor:
    """A query sees `[0, f0), [f1, f2), ...` of its column. As in their kernels, head 0 counts."""
    shape, rows = list(func.shape), q.shape[0]
    has_axes = len(shape) == 3 and shape[0] > 0 and shape[2] >= rows
    if not has_axes or shape[1] % 2 == 0 or shape[1] > _MOST_BOUNDS:
        raise ValueError(
            f"{name}: expected shape [heads, an odd number to {_MOST_BOUNDS}, at least the {rows} "
            f"rows of q], got {shape}"
        )
    if func.dtype not in (torch.int32, torch.int64) or func.device != q.device:
        raise ValueError(
            f"{name}: expected int32 or int64 on {q.device}, got {func.dtype} on {func.device}"
        )
    return torch.unflatten(pad(func[0, :, :rows].T, (1, 0)), 1, (-1, 2))
