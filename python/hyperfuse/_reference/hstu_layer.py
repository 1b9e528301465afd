"""What an HSTU layer does between its matrix products and attention."""

import torch
from torch import Tensor
from torch.nn import functional

_WORD = 2**32 - 1
_LEVELS = 2**16


def layer_norm(
    x: Tensor,
    weight: Tensor | None = None,
    bias: Tensor | None = None,
    *,
    eps: float = 1e-6,
    dtype: torch.dtype | None = None,
) -> Tensor:
    return _affine(functional.layer_norm(x, x.shape[-1:], eps=eps), weight, bias).to(
        dtype or x.dtype
    )


def add_layer_norm(
    x: Tensor,
    update: Tensor,
    weight: Tensor | None = None,
    bias: Tensor | None = None,
    *,
    eps: float = 1e-6,
) -> tuple[Tensor, Tensor]:
    x_new = x + update
    return layer_norm(x_new, weight, bias, eps=eps, dtype=update.dtype), x_new


def silu(x: Tensor) -> Tensor:
    return functional.silu(x)


def gated_norm(
    x: Tensor,
    u: Tensor,
    weight: Tensor | None = None,
    bias: Tensor | None = None,
    *,
    eps: float = 1e-6,
    group_norm: bool = False,
    concat: bool = False,
    dropout: float = 0.0,
    seed: Tensor | None = None,
) -> Tensor:
    if group_norm:
        weight, bias = (each if each is None else each[:, None] for each in (weight, bias))
    normed = layer_norm(x if group_norm else x.flatten(1), weight, bias, eps=eps)
    y = silu(u) * normed.flatten(1)
    if concat:
        y = torch.cat([silu(u), x.flatten(1), y], 1)
    if seed is None:
        return functional.dropout(y, dropout)
    size = normed.shape[-1]
    bits = _dropout_bits(seed, len(y), y.shape[1] // size, size)
    threshold = round(dropout * _LEVELS)
    return y * (bits >= threshold) * (_LEVELS / max(_LEVELS - threshold, 1))


def bias_gradient(grad_y: Tensor, *, dtype: torch.dtype | None = None) -> Tensor:
    return grad_y.sum(0, dtype=torch.promote_types(grad_y.dtype, torch.float32)).to(
        dtype or grad_y.dtype
    )


def philox(counter: list[Tensor], key: Tensor) -> list[Tensor]:
    """Computes Philox4x32-7, on words of 32 bits that are held in int64."""
    keys = [key & _WORD, key >> 32 & _WORD]
    for _ in range(7):
        first, second = counter[0] * 0xD2511F53, counter[2] * 0xCD9E8D57
        words = (
            second >> 32 ^ counter[1] ^ keys[0],
            second,
            first >> 32 ^ counter[3] ^ keys[1],
            first,
        )
        counter = [word & _WORD for word in words]
        keys = [keys[0] + 0x9E3779B9, keys[1] + 0xBB67AE85]
    return counter


def _dropout_bits(seed: Tensor, rows: int, segments: int, size: int) -> Tensor:
    axes = (torch.arange(count, device=seed.device) for count in (rows, segments, -(-size // 8)))
    row, segment, run = torch.meshgrid(*axes, indexing="ij")
    words = philox([run, segment, row & _WORD, row >> 32], seed)
    halves = torch.stack([word >> shift & 0xFFFF for word in words for shift in (0, 16)], -1)
    return halves.flatten(2)[..., :size].flatten(1)


def _affine(x: Tensor, weight: Tensor | None, bias: Tensor | None) -> Tensor:
    x = x if weight is None else x * weight
    return x if bias is None else x + bias
