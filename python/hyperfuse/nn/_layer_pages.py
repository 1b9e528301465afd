"""One layer's part of a `PagedCache`."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn

from hyperfuse._arguments import checked

FP8 = torch.float8_e4m3fn
# `paged_attention`'s names for what `page_arguments` returns.
PAGE_ARGUMENTS = ("k_pages", "v_pages", "timestamp_pages", "k_scale", "v_scale")


class LayerPages(nn.Module):
    """Buffers named as `paged_attention`'s arguments. Rows are padded, so that they are aligned."""

    k_pages: Tensor
    v_pages: Tensor
    timestamp_pages: Tensor | None
    k_scale: Tensor | None
    v_scale: Tensor | None

    def __init__(self, layer: Any, pages: int, page_size: int, dtype: torch.dtype | None) -> None:
        super().__init__()
        weight = layer.uvqk.weight
        dtype = dtype or weight.dtype
        self.qk_dim, self.v_dim = layer.qk_dim, layer.v_dim
        unit = 16 if dtype == FP8 else 8

        def add(name: str, is_needed: bool, kind: torch.dtype, *sizes: int) -> None:
            buffer = torch.empty(sizes, device=weight.device, dtype=kind) if is_needed else None
            self.register_buffer(name, buffer, persistent=False)

        for name, size in (("k", self.qk_dim), ("v", self.v_dim)):
            add(f"{name}_pages", True, dtype, pages, page_size, layer.kv_heads, size + -size % unit)
            add(f"{name}_scale", dtype == FP8, torch.float32, layer.kv_heads)
        add("timestamp_pages", layer.time_weights is not None, torch.int64, pages, page_size)
        self.reset_parameters()

    def reset_parameters(self) -> None:
        for name, buffer in self.named_buffers():
            buffer.fill_(name.endswith("_scale"))

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> "LayerPages":
        """`to(dtype)` leaves FP8 pages and their scales as they are."""

        def move(tensor: Tensor) -> Tensor:
            probe = fn(tensor.new_empty(0))
            return fn(tensor) if probe.dtype == tensor.dtype else tensor.to(probe.device)

        super()._apply(move if self.k_pages.dtype == FP8 else fn, recurse)  # type: ignore[no-untyped-call]
        return self


@checked
def page_arguments(
    like: Tensor, cache: LayerPages
) -> tuple[Tensor, Tensor, Tensor | None, Tensor | None, Tensor | None]:
    """`like` has the device and type of the new keys."""
    buffers: dict[str, Any] = cache._buffers
    keys, values = buffers["k_pages"], buffers["v_pages"]
    if keys.device != like.device:
        raise ValueError(f"cache: expected one on {like.device}, got one on {keys.device}")
    if keys.dtype not in (like.dtype, FP8):
        raise ValueError(
            f"cache: expected pages of the keys' {like.dtype} or of {FP8}, got {keys.dtype}"
        )
    if (keys.shape[3], values.shape[3]) != (cache.qk_dim, cache.v_dim):
        keys, values = keys[..., : cache.qk_dim], values[..., : cache.v_dim]
    return keys, values, buffers["timestamp_pages"], buffers["k_scale"], buffers["v_scale"]
