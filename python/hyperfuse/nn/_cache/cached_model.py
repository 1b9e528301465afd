"""What a cache must know of a model: the weights and settings that decide its keys and values."""

import hashlib
from collections.abc import Iterable, Sequence
from functools import lru_cache
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.fx import Proxy
from torch.fx.experimental.symbolic_shapes import guard_scalar

from hyperfuse._torch.checked import converted
from hyperfuse._torch.private import assume_constant_result
from hyperfuse.hstu._norm import GATES, concat_number, number_of

# What would change a layer's results for the items that it has seen already. These are the numbers
# of the C++ `Lookahead`.
NOTHING, LATER_ITEMS, ALL_LATER_ROWS = 0, 1, 2

# The checksum of items from a release that kept none. It matches any.
UNKNOWN = -1

_OVERRIDES = {
    "alpha": float,
    "scale": float,
    "causal": bool,
    "max_attn_len": int,
    "min_full_attn_seq_len": int,
    "contextual_seq_len": int,
    "bucket_divisor": float,
}
OF_WINDOW = ("max_attn_len", "min_full_attn_seq_len", "contextual_seq_len")
_PLAIN = (nn.Parameter, Tensor)


def weights_of(module: nn.Module) -> list[Tensor]:
    """Returns its parameters' own memory, several times as fast as `parameters` finds them."""
    weights: list[Any] = []
    for weight in module._parameters.values():
        if type(weight) in _PLAIN:
            weights.append(weight)
        elif weight is not None:
            weights += _inner_tensors(weight)
    for inner in module._modules.values():
        if inner is not None and (inner._parameters or inner._modules):
            weights += weights_of(inner)
    return weights


def _inner_tensors(tensor: Any) -> list[Tensor]:
    """Returns the plain tensors inside a sharded or quantised one."""
    if hasattr(tensor, "to_local"):
        return [tensor.to_local()]
    if not hasattr(tensor, "__tensor_flatten__"):
        return [tensor]
    parts = (getattr(tensor, name) for name in tensor.__tensor_flatten__()[0])
    return [each for part in parts for each in _inner_tensors(part)]


def settings_of(layer: Any) -> tuple[float, ...]:
    first, last = layer._modules["input_norm"], layer._modules["output_norm"]
    return (
        layer.heads,
        layer.kv_heads,
        layer.qk_dim,
        layer.v_dim,
        layer.silu_on_u_only,
        bool(layer.concat_output),
        layer.target_aware,
        layer.bucket_divisor,
        vars(first).get("eps", 0),
        vars(last).get("eps", 0),
        vars(last).get("num_groups", 0),
        *layer._settings.values(),
        *kinds_of(layer),
    )


def kinds_of(layer: Any) -> tuple[int, ...]:
    """Returns the kinds of its concatenation, gate and two norms, which by default are 0."""
    norms = layer._modules["input_norm"], layer._modules["output_norm"]
    concat = concat_number("concat_output", layer.concat_output)
    return (
        concat,
        number_of("gate", layer.gate, GATES),
        *(isinstance(each, nn.RMSNorm) for each in norms),
    )


def _own_numbers(options: dict[str, Any]) -> dict[str, float]:
    """Returns those of a call's options that stand for a layer's settings."""
    numbers = {}
    for name, value in options.items():
        if name not in _OVERRIDES or value is None or isinstance(value, Proxy):
            continue
        if name != "scale" or not isinstance(value, Tensor):
            numbers[name] = converted(name, value, (_OVERRIDES[name],))
    return numbers


def overrides_of(layer: Any, options: dict[str, Any], has_contexts: bool) -> tuple[float, ...]:
    """Says how a call's options differ from the layer's own. It is empty if they do not."""
    found: tuple[float, ...] = (-1,) if has_contexts else ()
    for name, value in sorted(_own_numbers(options).items()):
        if value != layer._settings.get(name, layer.bucket_divisor):
            found += (list(_OVERRIDES).index(name), value)
    return found


def lookahead_of(layer: Any, options: dict[str, Any], has_contexts: bool) -> int:
    settings = layer._settings | _own_numbers(options)
    if not settings["causal"]:
        return ALL_LATER_ROWS
    has_context = settings["contextual_seq_len"] or has_contexts
    if not (has_context or (settings["min_full_attn_seq_len"] and settings["max_attn_len"])):
        return NOTHING
    return LATER_ITEMS if layer.target_aware else ALL_LATER_ROWS


def hash_of(numbers: tuple[float, ...]) -> int:
    """Returns a hash that is the same in every process, and 0 for no numbers."""
    if torch.compiler.is_compiling():
        # Dynamo cannot guard on such a result itself, but on a sum it need not.
        return _constant_hash(*[guard_scalar(number) for number in numbers]) + 0
    return _hash(numbers)


@assume_constant_result
def _constant_hash(*numbers: float) -> int:
    return _hash(numbers)


@lru_cache(256)
def _hash(numbers: tuple[float, ...]) -> int:
    digest = hashlib.blake2b(np.array(numbers, np.float64).tobytes(), digest_size=7).digest()
    return int.from_bytes(digest, "little") if numbers else 0


def fingerprint(layers: Iterable[tuple[Sequence[float], Iterable[Tensor]]]) -> str:
    """Returns a SHA-256 of each layer's settings and weights."""
    digest = hashlib.sha256()
    for settings, weights in layers:
        digest.update(np.array(settings, np.float64).tobytes())
        for weight in weights:
            digest.update(
                weight.detach().cpu().contiguous().view(-1).view(torch.uint8).numpy().data
            )
    return digest.hexdigest()
