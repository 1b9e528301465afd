"""Finds whatever the operator would refuse in a sharded call, before any row is sent."""

import torch
from torch import Tensor

from hyperfuse._torch import ranks
from hyperfuse._torch.operator import Named, operators
from hyperfuse.hstu._shards.shards import SequenceShards

# The operator's arguments that have a row for each query, for each key and for each sequence.
OF_QUERIES = ("q", "query_timestamps", "scale_tensor", "key_ranges")
OF_KEYS = ("k", "v", "timestamps")
OF_SEQUENCES = ("seq_lengths", "num_targets", "num_contexts")


def checked_facts(shards: SequenceShards, arguments: Named) -> ranks.Facts:
    """Checks this rank's arguments, and returns what the others' must agree with."""
    if arguments["q_offsets"] is not None:
        raise ValueError("q_offsets: expected none with `shards`, got a value")
    for name in ("scale_tensor", "mask"):
        if (
            arguments[name] is not None
            and arguments[name].requires_grad
            and torch.is_grad_enabled()
        ):
            raise ValueError(
                f"{_public(name)}: expected a constant, got a tensor that requires a gradient"
            )
    per_sequence = {name: arguments[name] for name in OF_SEQUENCES}
    counts = shards._checked_counts(arguments["seq_offsets"], **per_sequence)
    lengths = counts.get("seq_lengths", shards._layout.lengths)
    empty = {name: arguments[name][:0] for name in counts} | _without_rows(shards, arguments)
    for name in ("bias", "mask"):
        if (dense := arguments[name]) is not None and dense.dim() == 4:
            if len(dense) not in (1, len(lengths)):
                raise ValueError(f"{name}: expected 1 or {len(lengths)} matrices, got {len(dense)}")
            if (longest := lengths.max(initial=0)) > (most := arguments["max_seq_len"]):
                raise ValueError(f"max_seq_len: expected {longest}, to cover `{name}`, got {most}")
            empty[name] = dense[:1]
    for name in ("timestamps", "query_timestamps"):
        times = arguments[name] if arguments["time_weights"] is not None else None
        if times is not None and times.is_floating_point() and not times.isfinite().all():
            raise ValueError(f"{name}: expected finite times, got {times[~times.isfinite()][0]}")
    with torch.no_grad():  # A batch of no sequences gets every other check.
        offsets = arguments["q"].new_zeros(1, dtype=torch.int64)
        operators["hstu_attention"].call(**arguments | empty | {"seq_offsets": offsets})
    facts = {name: _described(name, each) for name, each in arguments.items()}
    facts |= {name: ranks.digest(each) for name, each in counts.items()}
    facts["targets_only"] = shards._queries and ranks.digest(shards._queries.cuts)
    return facts | {"seq_offsets": shards._digest, "recompute": shards._results is not None}


def _without_rows(shards: SequenceShards, arguments: Named) -> Named:
    empty = {}
    for layout, names in (
        (shards._queries or shards._layout, OF_QUERIES),
        (shards._layout, OF_KEYS),
    ):
        count = layout.counts[shards._rank]
        for name in names:
            if (rows := arguments[name]) is None or (name == "scale_tensor" and rows.numel() == 1):
                continue
            if rows.shape[:1] != (count,):
                raise ValueError(
                    f"{_public(name)}: expected this rank's {count} rows, from `shards.split`, "
                    f"got shape {list(rows.shape)}"
                )
            empty[name] = rows[:0]
    return empty


def _described(name: str, value: object) -> object:
    if not isinstance(value, Tensor):
        return value
    shape = list(value.shape[name in OF_QUERIES or name in OF_KEYS :])
    gradient = " with a gradient" * (value.requires_grad and torch.is_grad_enabled())
    return f"{value.dtype} {[] if name == 'scale_tensor' else shape}{gradient}"


def _public(name: str) -> str:
    return name.removesuffix("_tensor")
