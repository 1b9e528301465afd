"""What an HSTU model does around its matrix products and attention."""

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
    norm: str = "layer",
) -> Tensor:
    standardise = functional.rms_norm if norm == "rms" else functional.layer_norm
    return _affine(standardise(x, [x.shape[-1]], eps=eps), weight, bias).to(dtype or x.dtype)


def add_layer_norm(
    x: Tensor,
    update: Tensor,
    weight: Tensor | None = None,
    bias: Tensor | None = None,
    *,
    eps: float = 1e-6,
    norm: str = "layer",
) -> tuple[Tensor, Tensor]:
    x_new = x + update
    return layer_norm(x_new, weight, bias, eps=eps, dtype=update.dtype, norm=norm), x_new


def swish_layer_norm(
    x: Tensor, weight: Tensor | None, bias: Tensor | None, *, eps: float = 1e-5
) -> Tensor:
    return x * layer_norm(x, weight, bias, eps=eps).sigmoid()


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
    concat: bool | str = False,
    dropout: float = 0.0,
    seed: Tensor | None = None,
    norm: str = "layer",
    gate: str = "silu",
) -> Tensor:
    if group_norm:
        weight, bias = (each if each is None else each[:, None] for each in (weight, bias))
    normed = layer_norm(x if group_norm else x.flatten(1), weight, bias, eps=eps, norm=norm)
    u = {"silu": silu(u), "sigmoid": u.sigmoid(), "identity": u}[gate]
    parts = {"u": u, "x": x.flatten(1), "a": normed.flatten(1)}
    before = concat if isinstance(concat, str) else "ux" * concat
    y = torch.cat([*(parts[letter] for letter in before), u * parts["a"]], 1)
    return _dropped(y, normed.shape[-1], dropout, seed)


def encode_positions(
    x: Tensor,
    seq_offsets: Tensor,
    position_weights: Tensor,
    *,
    alpha: float = 1.0,
    num_targets: Tensor | None = None,
    contextual_seq_len: int = 0,
    interleave_targets: bool = False,
    time_weights: Tensor | None = None,
    timestamps: Tensor | None = None,
    query_times: Tensor | None = None,
    time_unit: float = 60.0,
    time_bucket: str = "sqrt",
    start: Tensor | None = None,
    dropout: float = 0.0,
    seed: Tensor | None = None,
) -> Tensor:
    rows, offsets = torch.arange(len(x), device=x.device), seq_offsets.long().contiguous()
    b = torch.searchsorted(offsets[1:-1], rows, right=True)
    i, history = rows - offsets[b], offsets.diff()
    if num_targets is not None:
        history = history - num_targets * (1 + interleave_targets)
    place, last = i.minimum(history[b]), len(position_weights) - 1
    if time_weights is None or timestamps is None:
        added = position_weights[(place if start is None else place + start[b]).clamp(0, last)]
    else:
        position = torch.where(i < contextual_seq_len, i, history[b] - place + contextual_seq_len)
        now = timestamps[(offsets[1:] - 1)[b]] if query_times is None else query_times[b]
        gaps = (now.double() - timestamps.double()).float().clamp(min=1e-6)
        # Dividing by a number would multiply by its rounded reciprocal.
        units = gaps / torch.full_like(gaps, time_unit)
        bucket = (units.double().sqrt() if time_bucket == "sqrt" else units.double().log()).float()
        added = position_weights[position.clamp(0, last)]
        added = added + time_weights[bucket.clamp(0, len(time_weights) - 1).long()]
    is_used = (rows >= offsets[0]) & (rows < offsets[-1])
    out = (alpha * x + added.to(x.dtype)).where(is_used[:, None], 0)
    return _dropped(out, x.shape[1], dropout, seed)


def _dropped(y: Tensor, size: int, dropout: float, seed: Tensor | None) -> Tensor:
    """`size` is that of a segment."""
    if seed is None:
        return functional.dropout(y, dropout)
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
