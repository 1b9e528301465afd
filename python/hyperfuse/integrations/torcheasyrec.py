"""hyperfuse in TorchEasyRec's HSTU modules."""

from importlib import import_module
from typing import Any

from torch import Tensor

from hyperfuse._torch.private import is_plain
from hyperfuse.hstu._layer import Batch
from hyperfuse.hstu._targets import take_rows, targets_of
from hyperfuse.integrations._patches import Override, Patches
from hyperfuse.integrations._stu import layers, operators

__all__ = ["patch", "unpatch"]

_patches = Patches("tzrec")
_classes: dict[str, Any] = {}


def patch() -> None:
    """Makes its `STULayer`, `STUStack` and `HSTUTransducer`, and the functions under them, ours.

    It changes the classes, so it holds for models built before and after it, in this process.
    Parameters and `state_dict`s stay the host's.
    """
    unpatch()
    stu, transducer = (
        import_module(f"tzrec.modules.gr.{name}") for name in ("stu", "hstu_transducer")
    )
    _classes.update(
        layer=stu.STULayer,
        stack=stu.STUStack,
        transducer=transducer.HSTUTransducer,
        kernel=stu.Kernel,
    )
    position = import_module("tzrec.ops.position")
    overrides: list[Override] = [
        *operators.shared_overrides("tzrec"),
        (position, "add_positional_embeddings", operators.add_positional_embeddings),
        (stu.STULayer, "kernel", _layer_kernel),
        (stu.STULayer, "forward", _layer_forward),
        (stu.STUStack, "forward", _stack_forward),
        (transducer.HSTUTransducer, "forward", _transducer_forward),
    ]
    _patches.apply(overrides)
    _patches.provide_fbgemm()


def unpatch() -> None:
    """Undoes `patch`."""
    _patches.undo()


def _layer_kernel(self: Any) -> Any:
    """The host refuses semi-local attention under its default kernel, and ours has it."""
    return _classes["kernel"].PYTORCH if self._sla_k1 or self._sla_k2 else NotImplemented


def _layer_forward(
    self: Any,
    x: Tensor,
    x_offsets: Tensor,
    max_seq_len: int,
    num_targets: Tensor | None,
    max_kv_caching_len: int,
    kv_caching_lengths: Tensor | None,
    prev_attn_func: Tensor | None,
    prev_attn_func_sig: str | None,
) -> Any:
    # A semi-local layer on its own must return its mask in the host's form.
    if (
        kv_caching_lengths is not None
        or self._sla_k1
        or self._sla_k2
        or not layers.can_fuse([self], x)
    ):
        return NotImplemented
    return layers.run(
        [self], x, Batch(x_offsets, num_targets=num_targets), max_seq_len
    ), prev_attn_func


def _can_fuse(stack: Any, x: Tensor) -> bool:
    inner = list(stack._stu_layers)
    return layers.are_plain(inner, _classes["layer"]) and layers.can_fuse(inner, x)


def _run_stack(
    stack: Any, x: Tensor, batch: Batch, longest: int, total_targets: int | None = None
) -> tuple[Tensor, Any, int, Any]:
    """Returns what the host's `forward` does. With `total_targets`, the rows are only those."""
    inner, plan = list(stack._stu_layers), None
    if stack._truncate_tail_len > 0:
        cut = stack._truncate_split_layer
        x, inner = layers.run(inner[:cut], x, batch, longest), inner[cut:]
        x, offsets, longest, plan = inner[0].truncate_input(
            x,
            batch.seq_offsets,
            longest,
            batch.num_targets,
            truncate_tail_len=stack._truncate_tail_len,
        )
        batch = batch._replace(seq_offsets=offsets)
    targets = None if total_targets is None else targets_of(x, batch, total_targets)
    return layers.run(inner, x, batch, longest, targets), batch.seq_offsets, longest, plan


def _stack_forward(
    self: Any,
    x: Tensor,
    x_offsets: Tensor,
    max_seq_len: int,
    num_targets: Tensor | None,
    max_kv_caching_len: int,
    kv_caching_lengths: Tensor | None,
) -> Any:
    if kv_caching_lengths is not None or not _can_fuse(self, x):
        return NotImplemented
    return _run_stack(self, x, Batch(x_offsets, num_targets=num_targets), max_seq_len)


def _transducer_forward(self: Any, grouped_features: Any) -> Any:
    """Returns the candidates' rows, for which alone the last layer runs."""
    stack = self._stu_module
    is_own = type(self) is _classes["transducer"] and is_plain(stack, _classes["stack"])
    # A traced model's features are one proxy, or a dictionary of them.
    is_traced = not isinstance(grouped_features, dict) or not all(
        isinstance(each, Tensor) for each in grouped_features.values()
    )
    if not is_own or is_traced or self._return_full_embeddings:
        return NotImplemented
    longest, _, total, _, offsets, times, x, counts = self._preprocess(grouped_features)
    batch = Batch(offsets, num_targets=counts)
    times = take_rows(times, targets_of(x, batch, total).rows)
    if _can_fuse(stack, x):
        x = _run_stack(stack, x, batch, longest, total)[0]
    else:
        x, offsets, *_ = stack(x=x, x_offsets=offsets, max_seq_len=longest, num_targets=counts)
        x = take_rows(x, targets_of(x, batch._replace(seq_offsets=offsets), total).rows)
    if self._input_preprocessor.interleave_targets():
        x, times = x[::2], times[::2]
    return self._output_postprocessor(seq_embeddings=x, seq_timestamps=times), None
