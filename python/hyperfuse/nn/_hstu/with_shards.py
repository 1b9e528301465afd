"""An HSTU layer on this rank's rows of a batch: context parallelism."""

from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.utils.checkpoint import checkpoint

from hyperfuse._torch import ranks
from hyperfuse._torch.checked import converted
from hyperfuse._torch.explain import note_route
from hyperfuse._torch.private import outside_graphs
from hyperfuse.hstu._layer import Batch
from hyperfuse.hstu._shards.layout import Array, Layout, ranges, starts_of, upload, upload_offsets
from hyperfuse.hstu._shards.shards import SequenceShards
from hyperfuse.hstu._targets import of_targets, take_rows, targets_batch
from hyperfuse.nn._hstu import parts
from hyperfuse.nn._hstu.inputs import attention_settings, inputs_of, rows_for


class _OwnRows(NamedTuple):
    batch: Batch  # This rank's part of each sequence, for the input norm.
    targets: Layout | None  # Without `targets_only` this and `target_rows` are None.
    target_rows: Tensor | None
    numbers: Tensor  # Of the result's rows in the whole batch, by which dropout draws.


def shards_of(options: Any) -> SequenceShards | None:
    """Takes `shards` out of a call's keywords, which under `torch.fx` may be one proxy."""
    if not isinstance(options, dict) or (shards := options.pop("shards", None)) is None:
        return None
    found: SequenceShards = converted("shards", shards, (SequenceShards,))
    return found


@outside_graphs
def forward_with_shards(
    layer: Any,
    x: Tensor,
    seq_offsets: Tensor | None,
    times: tuple[Tensor | None, Tensor | None],
    options: dict[str, Any],
    shards: SequenceShards,
) -> Tensor:
    with ranks.sharing_errors(shards._group):
        if options.pop("cache") is not None:
            raise ValueError("cache: expected none with `shards`, got one")
        count = shards._layout.counts[shards._rank]
        if converted("x", x, (Tensor,)).is_nested or x.shape[:1] != (count,):
            raise ValueError(
                f"x: expected this rank's {count} rows, from `shards.split`, got {list(x.shape)}"
            )
        x, total = rows_for(layer, x), options.pop("targets_only", None)
        inputs = inputs_of(seq_offsets, *times, options, False)
        own, settings = (
            _own_rows(shards, inputs.batch, total, x.device),
            attention_settings(layer, inputs),
        )
        if (rows := own.target_rows) is not None:
            settings = settings._replace(scale=of_targets("scale", settings.scale, x, rows))
            inputs = inputs._replace(batch=targets_batch(inputs.batch, x, rows))
    note_route("hstu_layer", x, "parts", "its rows are sharded")
    recomputes = parts.checkpoints(layer, x)
    inputs.further["shards"] = shards._for_layer(
        own.targets, recomputes and layer._keeps_attention()
    )

    def run(x: Tensor) -> Tensor:
        _, u, *qkv = (
            parts.project(layer, x, None, own.batch)
            if rows is None
            else parts.project_for_targets(layer, x, None, own.batch, rows)
        )
        return parts.output(layer, parts.attend(layer, qkv, inputs, settings), u, own.numbers)

    update: Tensor = checkpoint(run, x, use_reentrant=False) if recomputes else run(x)
    if rows is None or own.targets is None:
        return x + update
    return shards._levelled(take_rows(x, rows) + update, own.targets)


def _own_rows(shards: SequenceShards, batch: Batch, total: Any, device: torch.device) -> _OwnRows:
    counts = shards._checked_counts(
        batch.seq_offsets, seq_lengths=batch.seq_lengths, num_targets=batch.num_targets
    )
    if total is not None:
        converted("num_targets", batch.num_targets, (Tensor,))
        if converted("targets_only", total, (int,)) != (expected := counts["num_targets"].sum()):
            raise ValueError(
                f"targets_only: expected {expected}, the sum of num_targets, got {total}"
            )
    key = "rows", device, total is None, *((name, each.tobytes()) for name, each in counts.items())
    return shards._once(key, lambda: _find_own_rows(shards, counts, total is not None, device))


def _find_own_rows(
    shards: SequenceShards, counts: dict[str, Array], targets_only: bool, device: torch.device
) -> _OwnRows:
    layout, rank = shards._layout, shards._rank
    ends = counts.get("seq_lengths", layout.lengths)
    targets = layout.part(ends - counts.get("num_targets", 0), ends)
    used, target_counts = layout.part(0 * ends, ends).sizes[:, rank], targets.sizes[:, rank]
    own: dict[str, Any] = {"seq_lengths": used, "num_targets": target_counts}
    own = {name: upload(own[name], device) for name in counts}
    batch = Batch(upload_offsets(layout.sizes[:, rank], device), **own)
    numbers = layout.rows_of(rank, device)
    if not targets_only:
        return _OwnRows(batch, None, None, numbers)
    rows = ranges(starts_of(layout.sizes[:, rank]) + used - target_counts, target_counts, device)
    return _OwnRows(batch, targets, rows, numbers[rows])
