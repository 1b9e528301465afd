"""What one call gives every layer, from the keywords of `forward`."""

from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.fx import Proxy

from hyperfuse._torch.autocast import autocast_dtype
from hyperfuse._torch.checked import checked
from hyperfuse._torch.private import is_plain
from hyperfuse.hstu._layer import AttentionSettings, Batch
from hyperfuse.hstu._targets import Targets, targets_of
from hyperfuse.nn._checks import as_constants, without_further

PLAIN_TENSORS = (Tensor, nn.Parameter)
_OF_BATCH, _OF_SETTINGS = frozenset(Batch._fields), frozenset(AttentionSettings._fields)
# The types that the whole layer takes without converting. Any other number must be an int.
_NUMBERS = dict.fromkeys(("alpha", "scale", "bucket_divisor"), (float, int)) | {"causal": (bool,)}


class Inputs(NamedTuple):
    batch: Batch
    overrides: dict[str, Any]  # Of a layer's `AttentionSettings`.
    further: dict[str, object]  # Only a replaced `attention` knows these.
    paging: tuple[Any, Any]  # `page_table, cached_lengths`
    why_not_whole: str  # Empty if the whole layer's operator takes all this.

    def refuse_with_cache(self, *names: str) -> None:
        for name in names:
            if getattr(self.batch, name) is not None:
                raise ValueError(f"{name}: expected none with this cache, got a value")


def inputs_of(
    seq_offsets: Tensor | None,
    timestamps: Tensor | None,
    query_timestamps: Tensor | None,
    options: dict[str, Any],
    has_pages: bool,
) -> Inputs:
    of_batch, overrides, further = {}, {}, {}
    for name, value in options.items():
        if name in _OF_BATCH:
            of_batch[name] = value
        elif name in _OF_SETTINGS:
            overrides[name] = value
        elif name == "relative_bias":
            raise ValueError("relative_bias: expected none, since the layer has its own, got one")
        elif name not in ("q_offsets", "q_lengths"):
            further[name] = value
        elif value is not None:
            raise ValueError(
                "q_offsets: expected none, since each row of x is a query, got a value"
            )
    paging = (
        (further.pop("page_table", None), further.pop("cached_lengths", None))
        if has_pages
        else (None, None)
    )
    batch = Batch(seq_offsets, timestamps, query_timestamps, **of_batch)
    reason = _why_not_whole(batch, overrides, paging if has_pages else ())
    return Inputs(
        batch,
        overrides,
        further,
        paging,
        "the call has a keyword of its own" if further else reason,
    )


def _why_not_whole(batch: Batch, overrides: dict[str, Any], paging: tuple[Any, ...]) -> str:
    for tensor in (*batch[:-1], *paging):
        if tensor is not None and (
            type(tensor) not in PLAIN_TENSORS
            or tensor.is_meta
            or (tensor.requires_grad and tensor is not batch.bias)
        ):
            return "a tensor of the batch is traced, of a subclass or needs a gradient"
    if batch.seq_offsets is None or (paging and (paging[0] is None or paging[1] is None)):
        return "a tensor of the batch is missing"
    for name, value in (*overrides.items(), ("target_group_size", batch.target_group_size)):
        if type(value) not in _NUMBERS.get(name, (int,)):
            return f"{name} is not one of Python's own numbers"
    return ""


def attention_settings(layer: Any, inputs: Inputs) -> AttentionSettings:
    own, overrides = layer._settings, inputs.overrides
    if not (overrides or torch.compiler.is_compiling()):
        return AttentionSettings(bucket_divisor=layer.bucket_divisor, **own)
    # A call's `max_seq_len` gives the size of its `bias` or `mask`, and not the scale.
    if (
        "max_seq_len" in overrides
        and "scale" not in overrides
        and inputs.batch.bias is None
        and inputs.batch.mask is None
    ):
        given, length = overrides["max_seq_len"], own["max_seq_len"]
        if own["scale"] == 1 / length and (isinstance(given, Proxy) or given != length):
            raise ValueError(
                f"max_seq_len: expected the layer's {length}, which set its scale, or else a "
                f"`scale` too, got {given}"
            )
    return AttentionSettings(
        **as_constants(own | {"bucket_divisor": layer.bucket_divisor}) | overrides
    )


def known_options(
    x: Tensor, seq_offsets: Tensor | None, options: dict[str, Any]
) -> tuple[Tensor, dict[str, Any], Targets | None]:
    """Takes `targets_only` out of the options, as those rows."""
    # `torch.fx` gives a traced root one proxy for all its keywords. There must then be none.
    if isinstance(options, Proxy):
        return without_further(x, "options", options), {}, None
    if (total := options.pop("targets_only", None)) is None:
        return x, options, None
    counts: dict[str, Any] = {name: options.get(name) for name in ("num_targets", "seq_lengths")}
    return x, options, targets_of(x, Batch(seq_offsets, **counts), total)


def rows_for(layer: Any, x: Tensor) -> Tensor:
    """Checks `x`. PyTorch's own kernels let a meta tensor through, and do not name the argument."""
    x = checked_rows(x, layer.dim)
    weight = layer._modules["uvqk"]._parameters.get("weight")
    if (
        not isinstance(x, Tensor)
        or weight is None
        or (x.device == weight.device and x.dtype == weight.dtype)
    ):
        return x
    norm = layer.input_norm
    is_own_norm = is_plain(norm, nn.LayerNorm) or is_plain(norm, nn.RMSNorm)
    if not (is_own_norm and is_plain(layer.uvqk, nn.Linear)):
        return x
    if x.device != weight.device:
        raise ValueError(f"x: expected a tensor on {weight.device}, got one on {x.device}")
    if type(weight) is nn.Parameter and not (
        layer._casts_weights or x.is_meta or autocast_dtype(x)
    ):
        raise ValueError(f"x: expected the layer's {weight.dtype}, got {x.dtype}")
    return x


@checked
def checked_rows(x: Tensor, dim: int) -> Tensor:
    if x.dim() != 2 or x.shape[1] != dim:
        raise ValueError(f"x: expected shape [total, {dim}], got {list(x.shape)}")
    return x


@checked
def checked_offsets(seq_offsets: Tensor) -> Tensor:
    return seq_offsets
