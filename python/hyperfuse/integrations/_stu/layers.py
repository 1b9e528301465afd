"""The hosts' `STULayer`s as our fused layers, on their own parameters."""

from collections.abc import Sequence
from itertools import pairwise
from typing import Any

import torch
from torch import Tensor

from hyperfuse._torch.library import MAX_HEAD_SIZE, MAX_NORM_WIDTH
from hyperfuse._torch.private import is_any_autocast_enabled, is_plain
from hyperfuse.hstu._layer import (
    AttentionSettings,
    Batch,
    LayerSettings,
    LayerWeights,
    must_recompute,
)
from hyperfuse.hstu._stack import layers as run_layers
from hyperfuse.hstu._targets import Targets
from hyperfuse.integrations._stu.attention import scale_of
from hyperfuse.integrations._stu.operators import why_not
from hyperfuse.nn._checks import is_exporting
from hyperfuse.nn._hstu.inputs import PLAIN_TENSORS
from hyperfuse.nn._hstu.parts import product_dtype
from hyperfuse.nn._hstu.stu import STU_NAMES

_EPS = 1e-6


def are_plain(layers: Sequence[Any], kind: type) -> bool:
    """Says whether they need not be called, being neither hooked, wrapped nor sharded."""
    return len(layers) > 0 and all(is_plain(each, kind) for each in layers)


def can_fuse(layers: Sequence[Any], x: Tensor) -> bool:
    """If not, the host's own code runs them, on the functions in `operators`."""
    if type(x) not in PLAIN_TENSORS or x.is_meta or why_not(x) or is_exporting():
        return False
    if is_any_autocast_enabled() and product_dtype(x) is None:
        return False
    return all(
        max(each._attention_dim, each._hidden_dim) <= MAX_HEAD_SIZE
        and each._num_heads * each._hidden_dim <= MAX_NORM_WIDTH
        and all(type(getattr(each, name)) in PLAIN_TENSORS for name in STU_NAMES)
        and not (_local_windows(each) and each._max_attn_len)
        for each in layers
    )


def run(
    layers: Sequence[Any],
    x: Tensor,
    batch: Batch,
    max_seq_len: int,
    targets: Targets | None = None,
) -> Tensor:
    """Returns their result, or only its rows `targets`. It needs `can_fuse`."""
    dtype = (product_dtype(x) if is_any_autocast_enabled() else None) or x.dtype
    if x.shape[0] == 0:  # Stochastic depth passes no rows, but still the targets.
        batch = batch._replace(num_targets=None)
    masks = [_masks_of(each, max_seq_len) for each in layers]
    starts = [i for i in range(len(layers)) if i == 0 or masks[i] != masks[i - 1]]
    for start, end in pairwise([*starts, len(layers)]):
        group = layers[start:end]
        attention, windows, is_target_aware = masks[start]
        own_batch = batch
        if windows:
            counts = batch.num_targets if is_target_aware else None
            own_batch = batch._replace(
                key_ranges=_semi_local(x, batch.seq_offsets, counts, *windows)
            )
        x = run_layers(
            x,
            [*map(_weights_of, group)],
            [*map(_settings_of, group)],
            attention,
            own_batch,
            dtype,
            is_transposed=True,
            targets=targets if end == len(layers) else None,
        )
    return x.to(dtype)


def _local_windows(layer: Any) -> tuple[int, ...]:
    """Returns how many latest and first items a query sees in TorchEasyRec's semi-local mask."""
    latest, first = getattr(layer, "_sla_k1", 0), getattr(layer, "_sla_k2", 0)
    return (latest, max(first, layer._contextual_seq_len)) if latest or first else ()


def _masks_of(layer: Any, max_seq_len: int) -> tuple[AttentionSettings, tuple[int, ...], bool]:
    windows = _local_windows(layer)
    attention = AttentionSettings(
        max_seq_len,
        layer._attn_alpha,
        scale_of(getattr(layer, "_scaling_seqlen", -1)),
        layer._causal,
        layer._max_attn_len,
        contextual_seq_len=0 if windows else layer._contextual_seq_len,
    )
    return attention, windows, layer._target_aware


def _semi_local(
    x: Tensor, offsets: Any, num_targets: Tensor | None, latest: int, first: int
) -> Tensor:
    """Returns the `key_ranges`. A target sees the whole history, and not itself."""
    rows = torch.arange(x.shape[0], device=x.device)
    sequence = torch.searchsorted(offsets[1:-1].long().contiguous(), rows, right=True)
    history = (offsets.diff() if num_targets is None else offsets.diff() - num_targets)[sequence]
    ends = rows - offsets[sequence] + 1
    is_target = ends > history
    ends = ends.minimum(history)
    near = (ends - latest).masked_fill(is_target, 0)
    return torch.stack([ends * 0, ends.clamp(max=first), near, ends], 1).view(-1, 2, 2)


def _weights_of(layer: Any) -> LayerWeights:
    *others, output = (getattr(layer, name) for name in STU_NAMES)
    return LayerWeights(*others, output.T, None, None, None)  # type: ignore[call-arg]


def _settings_of(layer: Any) -> LayerSettings:
    recomputes = layer._recompute_normed_x or layer._recompute_uvqk or layer._recompute_y
    return LayerSettings(
        layer._num_heads,
        layer._num_heads,
        layer._attention_dim,
        layer._hidden_dim,
        _EPS,
        _EPS,
        dropout=layer._output_dropout_ratio if layer.training else 0.0,
        recompute=recomputes or must_recompute(),
        silu_on_u_only=True,
        group_norm=layer._use_group_norm,
        concat=True,
        target_aware=layer._target_aware,
    )
