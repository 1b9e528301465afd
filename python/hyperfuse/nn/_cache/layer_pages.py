"""One layer's part of a `PagedCache`."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn

from hyperfuse._torch.checked import checked
from hyperfuse.nn._cache.cache_module import CacheModule
from hyperfuse.nn._checks import keys_dtype, zeros

FP8 = torch.float8_e4m3fn

# A scale that `choose_scales` chose has this mantissa, which tells it from a user's in any copy.
_MANTISSA, _CHOSEN = 2**23 - 1, 0xA5A5
_CHOSEN_ONE = 1 + _CHOSEN / 2**23
_LARGEST = 448 / 1.05  # FP8's, less room for the projection's rounding.


class LayerPages(CacheModule):
    """Buffers named as `paged_attention`'s arguments. Rows are padded, so that they are aligned."""

    k_pages: Tensor
    v_pages: Tensor
    timestamp_pages: Tensor | None
    k_scale: Tensor | None
    v_scale: Tensor | None

    def __init__(self, layer: Any, pages: int, page_size: int, dtype: torch.dtype | None) -> None:
        super().__init__()
        weight = layer.uvqk.weight
        dtype = dtype or keys_dtype(weight)
        self.qk_dim, self.v_dim = layer.qk_dim, layer.v_dim
        unit = 16 if dtype == FP8 else 8

        def add(name: str, is_needed: bool, kind: torch.dtype, *sizes: int) -> None:
            buffer = zeros(sizes, weight.device, kind) if is_needed else None
            self.register_buffer(name, buffer, persistent=False)

        for name, size in (("k", self.qk_dim), ("v", self.v_dim)):
            add(f"{name}_pages", True, dtype, pages, page_size, layer.kv_heads, size + -size % unit)
            add(f"{name}_scale", dtype == FP8, torch.float32, layer.kv_heads)
        add("timestamp_pages", layer.time_weights is not None, torch.int64, pages, page_size)
        for scale in self.scales():
            scale.fill_(_CHOSEN_ONE)

    def pools(self) -> list[Tensor]:
        own = self._buffers
        pools = own["k_pages"], own["v_pages"], own["timestamp_pages"]
        return [each for each in pools if each is not None]

    def scales(self) -> list[Tensor]:
        scales = self._buffers["k_scale"], self._buffers["v_scale"]
        return [each for each in scales if each is not None]

    def choose_scales(self, layer: Any) -> None:
        """Sets those that no user gave, so that nothing can saturate. It does not synchronise."""
        if not self.scales() or self.k_pages.is_meta:
            return
        bounds = _bounds(layer)
        for scale, bound in zip(self.scales(), bounds or (None, None), strict=True):
            # Without a bound it is negative, so that a call asks for the user's.
            power: Any = -1
            if bound is not None:
                least = (bound.to(scale.device) / _LARGEST).nan_to_num(1).clamp(2.0**-100, 2.0**100)
                power = least.log2().ceil().exp2()
            is_chosen = scale.view(torch.int32) & _MANTISSA == _CHOSEN
            scale.copy_(torch.where(is_chosen, power * _CHOSEN_ONE, scale))

    def _converted(self, tensor: Tensor, fn: Callable[[Tensor], Tensor]) -> Tensor:
        """`to(dtype)` leaves FP8 pages as they are, and `to_empty` their scales."""
        if self.k_pages.dtype != FP8:
            return fn(tensor)
        probe = fn(tensor.new_empty(0))
        if tensor.dim() > 1 and probe.dtype == tensor.dtype:
            return fn(tensor)
        if tensor.is_meta and tensor.dim() == 1:
            return torch.full_like(tensor, _CHOSEN_ONE, device=probe.device)
        return tensor.to(probe.device)


@torch.no_grad()
def _bounds(layer: Any) -> tuple[Tensor, Tensor] | None:
    """Bounds each head's keys and values, for any input.

    A standardised row has length at most sqrt(dim), and SiLU makes nothing larger. A typical value
    is sqrt(dim) times smaller than its bound, which FP8's exponent covers with room to spare.
    """
    norm, linear = layer.input_norm, layer.uvqk
    if type(norm) is not nn.LayerNorm or type(linear) is not nn.Linear or linear.weight.is_meta:
        return None

    def whole(weight: Any, otherwise: float = 0) -> Any:
        if weight is None:
            return otherwise
        return (weight.full_tensor() if hasattr(weight, "full_tensor") else weight).float()

    weight = whole(linear.weight)
    spread = torch.linalg.vector_norm(weight * whole(norm.weight, 1), dim=1) * layer.dim**0.5
    bound = spread + ((weight * whole(norm.bias)).sum(1) + whole(linear.bias)).abs()
    v, _, k = bound[layer.heads * layer.v_dim :].split(layer._vqk_widths())
    return k.view(layer.kv_heads, -1).amax(1), v.view(layer.kv_heads, -1).amax(1)


@checked
def page_arguments(
    like: Tensor, cache: LayerPages
) -> tuple[Tensor, Tensor, Tensor | None, Tensor | None, Tensor | None]:
    """Returns the first five of `Pages`. `like` has the device and type of the new keys."""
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
