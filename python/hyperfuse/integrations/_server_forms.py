"""vLLM's and SGLang's forms of mHC. Each takes a call's arguments by their names.

There `post` is `[..., n, 1]`, and the coefficients come before `y`.
"""

from collections.abc import Callable, Mapping
from typing import Any

import torch
from torch import Tensor

from hyperfuse import mhc
from hyperfuse.integrations._hosts import why_not_mhc

Arguments = Mapping[str, Any]
Form = Callable[[Arguments], Any]

# The last line only tunes their kernels, or is `fn` in another layout.
KNOWN_ARGUMENTS = {
    *("residual", "x", "sublayer_out", "post_layer_mix", "comb_res_mix", "pre_mix", "capture_aux"),
    *("fn", "hc_scale", "hc_base", "norm_weight", "norm_eps", "rms_eps", "hc_pre_eps"),
    *("hc_sinkhorn_eps", "hc_post_mult_value", "sinkhorn_repeat"),
    *("hs_flat", "hidden_states", "hc_fn", "rms_norm_eps", "hc_eps", "eps_outside_sqrt"),
    *("n_splits", "n_splits_pre", "tile_n", "fn_broadcast", "fn_packed"),
}


class Unsupported(Exception):
    """Raised before any work, with the reason."""


def _check(streams: Tensor, sinkhorn_iters: int = 1) -> Tensor:
    if reason := why_not_mhc(streams.device, streams.shape[-2], sinkhorn_iters):
        raise Unsupported(reason)
    return streams


def _previous(given: Arguments, h: str = "x") -> tuple[Tensor, Tensor, Tensor, Tensor]:
    """`post`'s arguments."""
    x = _check(given["residual"])
    return given[h], x, given["post_layer_mix"].reshape(x.shape[:-1]), given["comb_res_mix"]


def _weights(given: Arguments) -> tuple[Tensor, Tensor, Tensor]:
    return given["fn"], given["hc_scale"], given["hc_base"]


def _settings(given: Arguments) -> dict[str, Any]:
    _check(given["residual"], given["sinkhorn_repeat"])
    if given["hc_pre_eps"] != given["hc_sinkhorn_eps"]:
        raise Unsupported("the gate and Sinkhorn have different epsilons")
    norm = {"out_norm_weight": given["norm_weight"], "out_norm_eps": given["norm_eps"]}
    return {
        "sinkhorn_iters": given["sinkhorn_repeat"],
        "eps": given["hc_pre_eps"],
        "norm_eps": given["rms_eps"],
        "post_mult": given["hc_post_mult_value"],
        "norm_eps_inside_sqrt": not given.get("eps_outside_sqrt"),
        **({} if given["norm_weight"] is None else norm),
    }


def _gate(given: Arguments) -> Tensor:
    """Returns the gate. A model's first layer has none, and takes stream 0."""
    gate: Tensor | None = given["pre_mix"]
    if gate is None:
        x = given["residual"]
        gate = x.new_zeros(x.shape[:-1], dtype=torch.float32)
        gate[..., 0].fill_(1)
    return gate


def pre(given: Arguments) -> tuple[Tensor, ...]:
    x = given["residual"]
    y, post, comb = mhc.pre(x, *_weights(given), **_settings(given))
    return post.unsqueeze(-1), comb, y


def pre_broadcast(given: Arguments) -> tuple[Tensor, ...]:
    """Runs `pre` on `[T, d]`, which it copies into the streams."""
    embedded = given["residual"]
    streams = given["fn"].shape[1] // embedded.shape[1]
    x = embedded.unsqueeze(1).repeat(1, streams, 1)
    return x, *pre({**given, "residual": x})


def post(given: Arguments) -> Tensor:
    return mhc.post(*_previous(given))


def post_pre(given: Arguments) -> tuple[Tensor, ...]:
    settings = _settings(given)
    x_new, y, post, comb = mhc.post_pre(*_previous(given), *_weights(given), **settings)
    return x_new, post.unsqueeze(-1), comb, y


def pre_shifted(given: Arguments) -> tuple[Tensor, ...]:
    x = given["residual"]
    settings = _settings(given)
    if given["x"] is not None:
        raise Unsupported("the first layer projects its embedding, and not its streams")
    y, post, comb, next_gate = mhc.pre_shifted(x, _gate(given), *_weights(given), **settings)
    return post.unsqueeze(-1), comb, y, next_gate


def _post_pre_shifted(given: Arguments, h: str) -> tuple[Tensor, ...]:
    settings = _settings(given)
    x_new, y, post, comb, next_gate = mhc.post_pre_shifted(
        *_previous(given, h), _gate(given), *_weights(given), **settings
    )
    return x_new, post.unsqueeze(-1), comb, y, next_gate


def post_pre_shifted(given: Arguments) -> tuple[Tensor, ...]:
    """The last result is the mean of the new streams, which has no rows without `capture_aux`."""
    x_new, *others = _post_pre_shifted(given, "x")
    mean = x_new.mean(1) if given["capture_aux"] else x_new.new_empty(0, x_new.shape[2])
    return x_new, *others, mean


def any_shifted(given: Arguments) -> tuple[Tensor, ...]:
    """Runs the shifted `pre`, with or without a `post` before it. The streams come first."""
    if given["sublayer_out"] is None:
        return given["residual"], *pre_shifted(given)
    if given["x"] is not None:
        raise Unsupported("a layer projects another input than its streams")
    return _post_pre_shifted(given, "sublayer_out")


def head(given: Arguments) -> Tensor:
    x = _check(given["hs_flat"])
    return mhc.head(
        x,
        *_weights(given),
        eps=given["hc_eps"],
        norm_eps=given["rms_eps"],
        norm_eps_inside_sqrt=not given.get("eps_outside_sqrt"),
    )


def renamed(form: Form, **names: str) -> Form:
    """Returns the form for a function that has those other names for some arguments."""
    return lambda given: form({**given, **{name: given[other] for name, other in names.items()}})


def collapse(given: Arguments) -> Tensor:
    return mhc.collapse(_check(given["x"]), given["pre_mix"])
