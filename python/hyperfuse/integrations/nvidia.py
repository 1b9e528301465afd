"""Drop-in replacements for the attention functions of NVIDIA's recsys-examples and FBGEMM."""

from collections.abc import Sequence
from numbers import Integral
from typing import Any

import torch
from torch import Tensor

from hyperfuse._torch.checked import checked
from hyperfuse._torch.library import MAX_COUNT, may_check_values
from hyperfuse._torch.operator import detached
from hyperfuse.hstu._attention import attention_op
from hyperfuse.hstu._paged import paged_op
from hyperfuse.integrations._mask_function import key_ranges_of

__all__ = ["cuda_hstu_attn_varlen", "hstu_attn_qkvpacked_func", "hstu_attn_varlen_func"]

_UNLIMITED = MAX_COUNT
_CAUSAL = (-1, 0)
# For the operators' messages.
_THEIR_NAMES = {
    "seq_offsets": "cu_seqlens_k",
    "q_offsets": "cu_seqlens_q",
    "seq_lengths": "seqused_k",
    "q_lengths": "seqused_q",
    "max_seq_len": "max_seqlen_k",
    "bias": "rab",
    "k_pages": "kv_cache",
    "v_pages": "kv_cache",
    "page_table": "page_ids",
    "last_page_lengths": "last_page_lens",
}


@checked
def hstu_attn_varlen_func(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    cu_seqlens_q: Tensor,
    cu_seqlens_k: Tensor,
    seqused_q: Tensor | None,
    seqused_k: Tensor | None,
    max_seqlen_q: int,
    max_seqlen_k: int,
    scaling_seqlen: int = -1,
    num_contexts: Tensor | None = None,
    num_targets: Tensor | None = None,
    target_group_size: int = 1,
    window_size: Sequence[int] = (-1, -1),
    alpha: float = 1.0,
    rab: Tensor | None = None,
    has_drab: bool = False,
    kv_cache: Tensor | None = None,
    page_offsets: Tensor | None = None,
    page_ids: Tensor | None = None,
    last_page_lens: Tensor | None = None,
    func: Tensor | None = None,
    quant_mode: int | None = -1,
) -> Tensor:
    """Returns `silu(alpha (q k + rab)) v / scaling_seqlen` over the visible keys.

    Args:
        q, k, v, num_contexts, num_targets, target_group_size: As in `hstu.attention`.
        cu_seqlens_q, cu_seqlens_k: `[B + 1]` offsets. Queries are the last positions of their
            sequence. Where the two are equal, pass the same tensor: that allows the fastest
            kernels.
        seqused_q, seqused_k: `[B]`, the rows in use in each slot, or None for all.
        max_seqlen_q, max_seqlen_k: The most rows that a sequence has.
        scaling_seqlen: Divides the result. With -1 it is `max_seqlen_q`.
        window_size: `(left, right)`, with -1 for no limit. `num_contexts` and `num_targets` need
            `(-1, 0)`.
        alpha: Multiplies the scores, with their `rab`.
        rab: A dense bias, which is added before `alpha` applies.
        has_drab: Whether `rab` gets a gradient.
        kv_cache: Pages that hold every item but the targets. With them the result has no gradient.
            With `rab` or `seqused_q`, each sequence is first copied out of its pages.
        page_offsets: Where each sequence's entries of `page_ids` start.
        page_ids: The sequences' pages. These three arrays may be longer than the batch needs.
        last_page_lens: The rows in use in each sequence's last page.
        func: `[heads, 2 R - 1, rows of q]`, with R up to 8. A query sees the keys
            `[0, f0), [f1, f2), ...` of its column in head 0, within the right window. It replaces
            the other masks.
        quant_mode: It is refused unless it is -1.
    """
    window = _checked_window(window_size, num_contexts=num_contexts, num_targets=num_targets)
    _check_settings(max_seqlen_q, max_seqlen_k, scaling_seqlen, quant_mode)
    if has_drab and rab is None:
        raise ValueError("rab: expected a tensor, since has_drab is True, got None")
    if kv_cache is not None and (kv_cache.dim() != 5 or kv_cache.shape[1] != 2):
        raise ValueError(
            f"kv_cache: expected shape [pages, 2, page_size, H, D], got {list(kv_cache.shape)}"
        )
    paging = {"page_offsets": page_offsets, "page_ids": page_ids, "last_page_lens": last_page_lens}
    for name, value in paging.items():
        if (value is None) != (kv_cache is None):
            raise ValueError(f"{name}: expected it together with kv_cache, got only one of the two")
    if page_offsets is not None and last_page_lens is not None and page_offsets.dim() == 1:
        # Their CUDA graphs size these for the largest batch.
        page_offsets = page_offsets[: cu_seqlens_q.numel()]
        last_page_lens = (
            last_page_lens[: cu_seqlens_q.numel() - 1] if last_page_lens.dim() else last_page_lens
        )
        paging |= {"page_offsets": page_offsets, "last_page_lens": last_page_lens}
    _check_counts(
        q,
        {"cu_seqlens_q": cu_seqlens_q, "cu_seqlens_k": cu_seqlens_k, "page_offsets": page_offsets},
        seqused_q=seqused_q,
        seqused_k=seqused_k,
        num_contexts=num_contexts,
        num_targets=num_targets,
        last_page_lens=last_page_lens,
    )
    queries, keys = _Slots(cu_seqlens_q, seqused_q), _Slots(cu_seqlens_k, seqused_k)
    arguments: dict[str, Any] = {
        "q": q,
        "k": k,
        "v": v,
        "max_seq_len": max_seqlen_k,
        "alpha": alpha,
        "scale": 1 / (max(max_seqlen_q, 1) if scaling_seqlen == -1 else scaling_seqlen),
        "num_targets": num_targets,
        "target_group_size": target_group_size,
        **_window_arguments(window, func, q, queries, keys),
    }
    if func is not None:  # It replaces the targets' mask. One group of all is plainly causal.
        arguments["target_group_size"] = _UNLIMITED
    elif num_contexts is not None:  # Their context ends with the history.
        history = keys.lengths() if num_targets is None else keys.lengths() - num_targets
        arguments["num_contexts"] = num_contexts.minimum(history)
    if rab is not None:
        rab = rab if has_drab else rab.detach()
        arguments |= {"bias": rab[:, None] if rab.dim() == 3 else rab, "bias_scale": alpha}
    try:
        if kv_cache is None:
            return _attend(arguments, queries, keys)
        return _attend_paged(detached(arguments), queries, keys, kv_cache.detach(), paging)
    except ValueError as error:
        name, _, rest = str(error).partition(":")
        raise ValueError(f"{_THEIR_NAMES.get(name, name)}:{rest}") from None


@checked
def hstu_attn_qkvpacked_func(
    qkv: Tensor,
    cu_seqlens_q: Tensor,
    cu_seqlens_k: Tensor,
    seqused_q: Tensor | None,
    seqused_k: Tensor | None,
    max_seqlen_q: int,
    max_seqlen_k: int,
    scaling_seqlen: int = -1,
    num_contexts: Tensor | None = None,
    num_targets: Tensor | None = None,
    target_group_size: int = 1,
    window_size: Sequence[int] = (-1, -1),
    alpha: float = 1.0,
    rab: Tensor | None = None,
    has_drab: bool = False,
    func: Tensor | None = None,
) -> Tensor:
    """Calls `hstu_attn_varlen_func` on one tensor that holds `q`, `k` and `v`.

    Args:
        qkv: `[total, 3, H, D]`, which is not copied.
        cu_seqlens_q, cu_seqlens_k, seqused_q, seqused_k: As in `hstu_attn_varlen_func`.
        max_seqlen_q, max_seqlen_k, scaling_seqlen, num_contexts: As in `hstu_attn_varlen_func`.
        num_targets, target_group_size, window_size, alpha: As in `hstu_attn_varlen_func`.
        rab, has_drab, func: As in `hstu_attn_varlen_func`.
    """
    if qkv.dim() != 4 or qkv.shape[1] != 3:
        raise ValueError(f"qkv: expected shape [total, 3, H, D], got {list(qkv.shape)}")
    q, k, v = qkv.unbind(1)
    rows = cu_seqlens_q, cu_seqlens_k, seqused_q, seqused_k, max_seqlen_q, max_seqlen_k
    masks = num_contexts, num_targets, target_group_size, window_size
    return hstu_attn_varlen_func(
        q, k, v, *rows, scaling_seqlen, *masks, alpha, rab, has_drab, func=func
    )


@checked
def cuda_hstu_attn_varlen(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    cu_seqlens_q: Tensor,
    cu_seqlens_k: Tensor,
    seqused_q: Tensor | None,
    seqused_k: Tensor | None,
    max_seqlen_q: int,
    max_seqlen_k: int,
    scaling_seqlen: int,
    num_targets: Tensor | None,
    window_size: Sequence[int] = (-1, -1),
    alpha: float = 1.0,
    is_train: bool = True,
) -> Tensor:
    """Calls `hstu_attn_varlen_func`, on any device.

    Args:
        q, k, v, cu_seqlens_q, cu_seqlens_k, seqused_q, seqused_k: As in `hstu_attn_varlen_func`.
        max_seqlen_q, max_seqlen_k, scaling_seqlen, num_targets: As in `hstu_attn_varlen_func`.
        window_size, alpha: As in `hstu_attn_varlen_func`.
        is_train: If False, the result has no gradient.
    """
    if not is_train:
        q, k, v = q.detach(), k.detach(), v.detach()
    rows = cu_seqlens_q, cu_seqlens_k, seqused_q, seqused_k, max_seqlen_q, max_seqlen_k
    return hstu_attn_varlen_func(
        q, k, v, *rows, scaling_seqlen, None, num_targets, 1, window_size, alpha
    )


class _Slots:
    def __init__(self, offsets: Tensor, used: Tensor | None) -> None:
        self.offsets, self.used = offsets, used

    def lengths(self) -> Tensor:
        return self.offsets.diff() if self.used is None else self.used


def _checked_window(window: Sequence[int], **causal_only: Tensor | None) -> tuple[int, int]:
    if len(window) != 2 or not all(isinstance(side, Integral | torch.SymInt) for side in window):
        raise ValueError(f"window_size: expected two integers, got {window!r:.40}")
    left, right = (min(max(int(side), -1), _UNLIMITED) for side in window)
    for name, value in causal_only.items():
        if value is not None and (left, right) != _CAUSAL:
            raise ValueError(f"window_size: expected {_CAUSAL} with {name}, got {window}")
    return left, right


def _check_settings(queries: int, keys: int, scaling_seqlen: int, quant_mode: int | None) -> None:
    for name, longest in (("max_seqlen_q", queries), ("max_seqlen_k", keys)):
        if longest < 0:
            raise ValueError(f"{name}: expected at least 0, got {longest}")
    if scaling_seqlen < 1 and scaling_seqlen != -1:
        raise ValueError(f"scaling_seqlen: expected -1 or at least 1, got {scaling_seqlen}")
    if quant_mode not in (None, -1):
        raise ValueError(f"quant_mode: expected -1, since no product is in FP8, got {quant_mode}")


def _check_counts(q: Tensor, offsets: dict[str, Any], **counts: Tensor | None) -> None:
    """Checks the counts that are used here before any operator can check them."""
    sequences = max(offsets["cu_seqlens_q"].numel() - 1, 0)
    for name, tensor in (offsets | counts).items():
        size = sequences + (name in offsets)
        if tensor is not None and (
            tensor.dtype not in (torch.int32, torch.int64)
            or tensor.shape != (size,)
            or tensor.device != q.device
        ):
            raise ValueError(
                f"{name}: expected int32 or int64 [{size}] on {q.device}, "
                f"got {tensor.dtype} {list(tensor.shape)} on {tensor.device}"
            )


def _window_arguments(
    window: tuple[int, int], func: Tensor | None, q: Tensor, queries: _Slots, keys: _Slots
) -> dict[str, Any]:
    left, right = window
    ranges = None if func is None else key_ranges_of("func", func, q)
    if ranges is not None:
        left = -1
    if (left < 0 and right <= 0) or (left > 0 and right in (0, left)) or len(queries.offsets) == 1:
        return {"causal": right == 0, "max_attn_len": max(left, 0), "key_ranges": ranges}
    rows = torch.arange(q.shape[0], device=q.device)
    sequence = torch.searchsorted(queries.offsets[1:-1].contiguous(), rows, right=True)
    positions = rows + (keys.lengths() - queries.lengths() - queries.offsets[:-1])[sequence]
    ends = positions + (_UNLIMITED if right < 0 else right + 1)
    if ranges is None:
        ranges = torch.stack([positions - (_UNLIMITED if left < 0 else left), ends], 1)[:, None]
    else:
        ranges = ranges.minimum(ends[:, None, None])
    return {"causal": right == 0, "key_ranges": ranges}


def _is_same(one: Tensor | None, other: Tensor | None) -> bool:
    if one is None or other is None or torch.compiler.is_compiling() or type(one) is not Tensor:
        return one is other
    return one is other or (one.dtype == other.dtype and not one.is_meta and one.is_set_to(other))


def _attend(arguments: dict[str, Any], queries: _Slots, keys: _Slots) -> Tensor:
    arguments |= {"seq_offsets": keys.offsets, "seq_lengths": keys.used}
    # Without `q_offsets`, more kernels apply.
    is_self_attention = (
        _is_same(queries.offsets, keys.offsets)
        and _is_same(queries.used, keys.used)
        and arguments["q"].shape[:1] == arguments["k"].shape[:1]
    )
    if not is_self_attention:
        arguments |= {"q_offsets": queries.offsets, "q_lengths": queries.used}
    return attention_op.call(**arguments)["out"]


def _attend_paged(
    arguments: dict[str, Any], queries: _Slots, keys: _Slots, cache: Tensor, paging: dict[str, Any]
) -> Tensor:
    """Attends to pages that hold all but the targets. `k` and `v` are laid out as `q`."""
    offsets, ids, last_lengths = paging.values()
    targets = arguments["num_targets"]
    is_gathered = "bias" in arguments or queries.used is not None
    if is_gathered or may_check_values(offsets):
        in_pages = ((offsets.diff() - 1) * cache.shape[2] + last_lengths) * (offsets.diff() > 0)
        lengths = in_pages if targets is None else in_pages + targets
        if may_check_values(offsets) and (differs := lengths != keys.lengths()).any():
            index = int(differs.int().argmax())
            raise ValueError(
                f"{'cu_seqlens_k' if keys.used is None else 'seqused_k'}: expected the "
                f"{int(lengths[index])} items in pages and targets of sequence {index}, "
                f"got {int(keys.lengths()[index])}"
            )
        if is_gathered:
            return _attend_gathered(arguments, queries, cache, offsets, ids, in_pages, lengths)
    return paged_op.call(
        **arguments,
        q_offsets=queries.offsets,
        k_pages=cache[:, 0],
        v_pages=cache[:, 1],
        page_table=ids,
        page_offsets=offsets,
        last_page_lengths=last_lengths,
        append=False,
    )["out"]


def _attend_gathered(
    arguments: dict[str, Any],
    queries: _Slots,
    cache: Tensor,
    offsets: Tensor,
    ids: Tensor,
    in_pages: Tensor,
    lengths: Tensor,
) -> Tensor:
    """The paged kernel takes no `rab` or `seqused_q`, so each sequence is copied to a slot."""
    k, slot, page_size = arguments["k"], arguments["max_seq_len"], cache.shape[2]
    for name in "kv":
        new = arguments[name]
        if (cache.dtype, cache.device, cache.shape[3:]) != (new.dtype, new.device, new.shape[1:]):
            raise ValueError(
                f"kv_cache: expected rows like {name}'s {new.dtype} {list(new.shape[1:])} on "
                f"{new.device}, got {cache.dtype} {list(cache.shape[3:])} on {cache.device}"
            )
    if ids.dim() != 1 or ids.dtype not in (torch.int32, torch.int64) or ids.device != k.device:
        raise ValueError(
            f"page_ids: expected a vector of integers on {k.device}, "
            f"got {ids.dtype} {list(ids.shape)} on {ids.device}"
        )
    positions = torch.arange(slot, device=k.device)
    is_cached = positions < in_pages[:, None]
    entries = (offsets[:-1, None] + positions // page_size).clamp(-1, len(ids))
    pages = torch.nn.functional.pad(ids, (0, 1), value=-1)[entries]
    is_bad = (is_cached & ((pages < 0) | (pages >= len(cache)))).any(1)
    if may_check_values(is_bad) and is_bad.any():
        raise ValueError(
            f"page_ids: expected numbers of the {len(cache)} pages, "
            f"got another in sequence {int(is_bad.int().argmax())}"
        )
    if may_check_values(lengths) and (lengths > slot).any():
        raise ValueError(f"max_seqlen_k: expected at least {int(lengths.max())}, got {slot}")
    rows = (queries.offsets[:-1] + queries.lengths() - lengths)[:, None] + positions
    for index, name in enumerate("kv" if len(k) and len(cache) else ""):
        cached = cache[pages.clamp(0, len(cache) - 1), index, positions % page_size]
        new = arguments[name][rows.clamp(0, len(k) - 1)]
        arguments[name] = cached.where(is_cached[..., None, None], new).flatten(0, 1)
    if not len(cache):  # Then the targets are all there is.
        return _attend(arguments, queries, _Slots(queries.offsets, lengths.where(~is_bad, -1)))
    slots = torch.arange(len(offsets), device=k.device) * (slot if len(k) else 0)
    return _attend(arguments, queries, _Slots(slots, lengths.where(~is_bad, -1) * (len(k) > 0)))
