"""`HSTUJagged.jagged_forward` on our layers, with the host's own parameters."""

from collections.abc import Callable
from functools import lru_cache
from typing import Any

import torch
from torch import Tensor, nn

from hyperfuse import jagged
from hyperfuse._torch.library import MAX_HEAD_SIZE, MAX_NORM_WIDTH
from hyperfuse._torch.private import is_plain
from hyperfuse.hstu._layer import (
    AttentionSettings,
    Batch,
    LayerSettings,
    LayerWeights,
    must_recompute,
)
from hyperfuse.hstu._stack import layers
from hyperfuse.integrations._hosts import why_not_on
from hyperfuse.integrations.generative_recommenders._host import is_left_to_host, research
from hyperfuse.nn._hstu.inputs import PLAIN_TENSORS

# Past this, the layers keep only their inputs and attention's results, and compute the rest again.
_MOST_SAVED_BYTES = 2 * 2**30
_MOST_BUCKETS = 1024


def jagged_forward(
    self: Any,
    x: Tensor,
    x_offsets: Tensor,
    all_timestamps: Tensor | None,
    invalid_attn_mask: Tensor,
    delta_x_offsets: object = None,
    cache: object = None,
    return_cache_states: bool = False,
) -> Any:
    blocks, length = list(self._attention_layers), invalid_attn_mask.shape[-1]
    has_times = all_timestamps is not None
    reason = (
        "the call uses the layers' caches"
        if delta_x_offsets is not None or return_cache_states
        else _why_not_inputs(x, all_timestamps, invalid_attn_mask)
        or max((_why_not_block(block, length, has_times) for block in blocks), default="")
    )
    # As in the host, its own setting replaces the caller's autocast, and only on a GPU.
    product_dtype = self._autocast_dtype if x.is_cuda else None
    weights = [] if reason else [_weights_of(block, has_times) for block in blocks]
    if is_left_to_host("HSTUJagged", x, reason or _why_not_weights(x, weights, product_dtype)):
        return NotImplemented

    batch = Batch(x_offsets)
    if all_timestamps is not None:
        # A query has the time of the next event, and the last one its own.
        pairs = torch.cat([all_timestamps, all_timestamps[:, -1:]], 1).unfold(1, 2, 1)
        of_keys, of_queries = jagged.from_padded(pairs, x_offsets, len(x)).unbind(1)
        batch = Batch(x_offsets, of_keys, of_queries)
    saved_columns = sum(2 * x.shape[1] + 2 * each.uvqk_weight.shape[1] for each in weights)
    is_large = len(x) * saved_columns * x.element_size() > _MOST_SAVED_BYTES
    settings = [_settings_of(block, is_large or must_recompute()) for block in blocks]
    return layers(
        x, weights, settings, AttentionSettings(length), batch, product_dtype, is_transposed=True
    ), []


def _why_not_inputs(x: Tensor, timestamps: Tensor | None, mask: Tensor) -> str:
    if reason := why_not_on(x.device):
        return reason
    if x.is_cpu and torch.is_autocast_enabled("cpu"):
        return "autocast is on for the CPU"
    if timestamps is not None and timestamps.dtype not in (torch.int32, torch.int64):
        return "the timestamps are not int32 or int64"
    if timestamps is not None and timestamps.shape[1:] != mask.shape[-1:]:
        return "the timestamps and the mask differ in length"
    if mask.requires_grad or not torch.equal(
        mask, _causal(mask.shape[-1], mask.dtype, mask.device)
    ):
        return "the attention mask is not the causal one"
    return ""


@lru_cache(4)
def _causal(length: int, dtype: torch.dtype, device: torch.device) -> Tensor:
    return torch.ones(length, length, dtype=dtype, device=device).tril_()


def _why_not_block(block: Any, length: int, has_times: bool) -> str:
    host, modules = research("modeling.sequential.hstu"), block._modules
    if not is_plain(block, host.SequentialTransductionUnitJagged) or not is_plain(
        modules["_o"], nn.Linear
    ):
        return "a layer is hooked or replaced"
    if block._normalization not in ("rel_bias", "hstu_rel_bias"):
        return f"the normalization is {block._normalization}"
    if block._linear_activation != "silu" or block._concat_ua:
        return "linear_activation is not silu, or concat_ua is on"
    if (
        max(block._attention_dim, block._linear_dim) > MAX_HEAD_SIZE
        or max(block._embedding_dim, block._num_heads * block._linear_dim) > MAX_NORM_WIDTH
    ):
        return f"a head is over {MAX_HEAD_SIZE} wide, or a layer over {MAX_NORM_WIDTH}"
    if not has_times:
        return ""
    bias = modules.get("_rel_attn_bias")
    if (
        not is_plain(bias, host.RelativeBucketedTimeAndPositionBasedBias)
        or bias._max_seq_len != length
    ):
        return "the relative bias is hooked, replaced or of another length"
    if bias._num_buckets > _MOST_BUCKETS or not _is_usual_bucket(bias._bucketization_fn):
        return "the time buckets are not the paper's"
    return ""


@lru_cache(1024)
def _is_usual_bucket(bucket_of: Callable[[Tensor], Tensor]) -> bool:
    """It is a lambda, so only its values can tell."""
    gaps = (1.01 ** torch.arange(-1, 4000, dtype=torch.float64, device="cpu")).long()
    gaps = torch.cat([gaps, -gaps])
    usual = (gaps.abs().clamp(min=1).log() / AttentionSettings(1).bucket_divisor).long()
    return torch.equal(bucket_of(gaps), usual)


def _why_not_weights(
    x: Tensor, weights: list[LayerWeights], product_dtype: torch.dtype | None
) -> str:
    if any(each is not None and type(each) not in PLAIN_TENSORS for own in weights for each in own):
        return "a weight is quantised or sharded"
    if product_dtype is None:
        suits = all(own.uvqk_weight.dtype == x.dtype for own in weights)
    else:
        suits = x.dtype in (product_dtype, torch.float32)
    if not suits or (x.is_cuda and x.dtype == torch.float64):
        return "there is no kernel for these types"
    return ""


def _weights_of(block: Any, has_times: bool) -> LayerWeights:
    output, bias = block._modules["_o"], block._modules.get("_rel_attn_bias")
    relative = (bias._ts_w, bias._pos_w) if has_times else (None, None)
    return LayerWeights(
        None, None, block._uvqk, None, None, None, output.weight, output.bias, *relative
    )


def _settings_of(block: Any, recompute: bool) -> LayerSettings:
    heads, dropout = block._num_heads, block._dropout_ratio if block.training else 0.0
    sizes = heads, heads, block._attention_dim, block._linear_dim
    return LayerSettings(*sizes, block._eps, block._eps, dropout, recompute)
