"""Meta's `STULayer`, `STUStack` and `HSTUTransducer`, and the functions under them."""

from typing import Any

from torch import Tensor
from torch.nn.functional import dropout

from hyperfuse import hstu
from hyperfuse._torch.private import is_plain
from hyperfuse.hstu._layer import Batch
from hyperfuse.hstu._targets import take_rows, targets_of
from hyperfuse.integrations._patches import Override
from hyperfuse.integrations._stu import layers, operators
from hyperfuse.integrations.generative_recommenders._host import PACKAGE, production


def overrides() -> list[Override]:
    rows, stu = production("ops.jagged_tensors"), production("modules.stu")
    return [
        *operators.shared_overrides(PACKAGE),
        (rows, "hstu_concat_l2_embeddings", operators.hstu_concat_l2_embeddings),
        (rows, "hstu_split_l2_embeddings", operators.hstu_split_l2_embeddings),
        (rows, "concat_2D_jagged_multirow", operators.by_parts),
        (rows, "split_2D_jagged_multirow", operators.by_parts),
        (stu.STULayer, "forward", _stu_forward),
        (stu.STUStack, "forward", _stu_forward),
        (production("modules.hstu_transducer").HSTUTransducer, "forward", _transducer_forward),
    ]


def _layers_in(module: Any) -> list[Any]:
    """Returns its layers, or none if they have to be called."""
    stu = production("modules.stu")
    if isinstance(module, stu.STULayer):
        return [module]
    inner = list(module._stu_layers)
    return inner if layers.are_plain(inner, stu.STULayer) else []


def _stu_forward(
    self: Any,
    x: Tensor,
    x_lengths: Tensor,
    x_offsets: Tensor,
    max_seq_len: int,
    num_targets: Tensor | None,
    max_kv_caching_len: int,
    kv_caching_lengths: Tensor | None,
) -> Any:
    inner = _layers_in(self)
    if kv_caching_lengths is not None or not inner or not layers.can_fuse(inner, x):
        return NotImplemented
    return layers.run(inner, x, Batch(x_offsets, num_targets=num_targets), max_seq_len)


def _transducer_forward(
    self: Any,
    max_uih_len: int,
    max_targets: int,
    total_uih_len: int,
    total_targets: int,
    seq_lengths: Tensor,
    seq_embeddings: Tensor,
    seq_timestamps: Tensor,
    num_targets: Tensor,
    seq_payloads: dict[str, Tensor] | None,
) -> Any:
    """Returns the candidates' rows, for which alone the last layer runs."""
    is_own_class = type(self) is production("modules.hstu_transducer").HSTUTransducer
    if not is_own_class or self._return_full_embeddings or self._listwise_training:
        return NotImplemented
    stack = self._stu_module
    inner = _layers_in(stack) if is_plain(stack, production("modules.stu").STUStack) else []
    if not inner or not layers.can_fuse(inner, seq_embeddings):
        return NotImplemented

    dtype = None if self._is_inference else seq_embeddings.dtype
    longest, _, total, lengths, offsets, times, x, counts, payloads = self._input_preprocessor(
        max_uih_len=max_uih_len,
        max_targets=max_targets,
        total_uih_len=total_uih_len,
        total_targets=total_targets,
        seq_lengths=seq_lengths,
        seq_timestamps=seq_timestamps,
        seq_embeddings=seq_embeddings if dtype is None else seq_embeddings.to(self._training_dtype),
        num_targets=num_targets,
        seq_payloads={} if seq_payloads is None else seq_payloads,
    )
    x = _encode(self, x, longest, lengths, offsets, times, counts)
    batch = Batch(offsets, num_targets=counts)
    targets = targets_of(x, batch, total)
    if layers.can_fuse(inner, x):
        x = layers.run(inner, x, batch, longest, targets)
    else:
        x = take_rows(stack(x, lengths, offsets, longest, counts), targets.rows)
    times = take_rows(times, targets.rows)
    if self._input_preprocessor.interleave_targets():
        x, times = x[::2], times[::2]
    x = self._output_postprocessor(seq_embeddings=x, seq_timestamps=times, seq_payloads=payloads)
    return x if dtype is None else x.to(dtype), None


def _encode(
    transducer: Any,
    x: Tensor,
    longest: int,
    lengths: Tensor,
    offsets: Tensor,
    times: Tensor,
    counts: Tensor,
) -> Tensor:
    """The encoder and the dropout after it."""
    encoder = transducer._positional_encoder
    rate = transducer._input_dropout_ratio if transducer.training else 0.0
    kind = production("modules.positional_encoder").HSTUPositionalEncoder
    if is_plain(encoder, kind) and not operators.why_not(x):
        return hstu.encode_positions(
            x,
            offsets,
            encoder._position_embeddings_weight,
            alpha=encoder._embedding_dim**0.5,
            num_targets=counts,
            contextual_seq_len=encoder._contextual_seq_len,
            time_weights=encoder._timestamp_embeddings_weight,
            timestamps=times,
            dropout=rate,
        )
    if encoder is not None:
        x = encoder(
            max_seq_len=longest,
            seq_lengths=lengths,
            seq_offsets=offsets,
            seq_timestamps=times,
            seq_embeddings=x,
            num_targets=counts,
        )
    return dropout(x, rate)
