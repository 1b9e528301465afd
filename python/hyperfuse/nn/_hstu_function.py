"""A whole HSTU layer as one autograd node, for eager training.

Knowing the whole layer, its backward can fill one gradient of `u, v, q, k` in place, add the
residual's gradient within the norm's kernel, and recompute what is cheap.
"""

from typing import Any, NamedTuple, NoReturn

import torch
from torch import Tensor
from torch.autograd import forward_ad
from torch.nn.functional import linear

from hyperfuse._hstu_layer import draw_seed
from hyperfuse._ops import hstu as attention_ops
from hyperfuse._ops import hstu_layer as ops

_TENSOR_OPTIONS = ("seq_offsets", "timestamps", "query_timestamps", "num_targets", "seq_lengths", "bias", "mask")
_SETTING_TYPES = {
    **dict.fromkeys(("max_seq_len", "max_attn_len", "min_full_attn_seq_len", "contextual_seq_len"), (int,)),
    **dict.fromkeys(("alpha", "scale", "bucket_divisor"), (float, int)),
    "causal": (bool,),
}
_PLAIN_TYPES = (Tensor, torch.nn.Parameter)


class Weights(NamedTuple):
    """Or their gradients, or whether those are needed. Each but the two matrices may be None."""

    input_norm_weight: Any
    input_norm_bias: Any
    uvqk_weight: Any
    uvqk_bias: Any
    time_weights: Any
    position_weights: Any
    output_norm_weight: Any
    output_norm_bias: Any
    output_weight: Any
    output_bias: Any


class Settings(NamedTuple):
    heads: int
    qk_dim: int
    v_dim: int
    dtype: torch.dtype  # Of the matrix products.
    input_eps: float
    silu_on_u_only: bool
    recompute: bool
    gated_norm: dict[str, Any]  # That operator's settings.


def is_eager_training() -> bool:
    """Tracers and transforms need the layer's operators one by one."""
    return not (
        torch.compiler.is_compiling()
        or not torch.is_grad_enabled()
        or forward_ad._current_level >= 0
        or torch._C._are_functorch_transforms_active()
        or torch._C._get_tracing_state()
    )


def takes_tensors(*tensors: object) -> bool:
    return all(each is None or (type(each) in _PLAIN_TYPES and not each.is_meta) for each in tensors)  # type: ignore[attr-defined]


def takes_options(options: dict[str, Any]) -> bool:
    """Whether `hstu.attention` would pass them on as they are, and none needs a gradient."""
    return options["seq_offsets"] is not None and all(
        value is None or (takes_tensors(value) and not value.requires_grad)
        if name in _TENSOR_OPTIONS
        else type(value) in _SETTING_TYPES.get(name, ())
        for name, value in options.items()
    )


class HSTUFunction(torch.autograd.Function):
    """From `x` and the update that is still to be added to it, to their sum and the next update."""

    @staticmethod
    def forward(
        ctx: Any, settings: Settings, options: dict[str, Any], x: Tensor, update: Tensor | None, *parameters: Tensor | None
    ) -> tuple[Tensor, Tensor]:
        weights = _with_matrices_in(settings.dtype, Weights(*parameters))
        normed, x = _input_norm(settings, weights, x, update)
        uvqk = linear(normed, weights.uvqk_weight, weights.uvqk_bias)
        u, vqk = _split_off_u(settings, uvqk)
        activated = _activate(settings, vqk)
        attended = attention_ops.attention.call(**_attention_inputs(settings, weights, activated), **options)["out"]
        seed = draw_seed(settings.gated_norm["dropout"], x)
        gated = ops.gated_norm.call(**_gate_inputs(settings, weights, attended, u, seed))["y"]

        ctx.settings, ctx.options, ctx.bias_dtype = settings, dict(options), Weights(*parameters).output_weight.dtype
        ctx.save_for_backward(
            *weights,
            *(ctx.options.pop(name, None) for name in _TENSOR_OPTIONS),
            x,
            attended,
            seed,
            *([None] * 5 if settings.recompute else [normed, u, vqk, activated, gated]),
        )
        return x, linear(gated, weights.output_weight, weights.output_bias)

    @staticmethod
    def backward(ctx: Any, grad_x: Tensor, grad_update: Tensor) -> tuple[Tensor | None, ...]:
        saved = ctx.saved_tensors
        with torch.no_grad(), torch._C._DisableAutocast():
            grad_x, of_weights = _gradients(ctx, list(saved), grad_x, grad_update)
        grads = [grad_x, grad_x, *of_weights]
        grads = [grad if needed else None for grad, needed in zip(grads, ctx.needs_input_grad[2:], strict=True)]
        if torch.is_grad_enabled():
            grads = [_Final.apply(grad, grad_update, *saved) for grad in grads]
        return None, None, *grads


class _Final(torch.autograd.Function):
    """A gradient that depends on the other tensors, and raises if it is differentiated."""

    @staticmethod
    def forward(_ctx: Any, grad: Tensor | None, *_: Tensor | None) -> Tensor | None:
        return grad if grad is None else grad.clone()

    @staticmethod
    def backward(_ctx: Any, *_: Tensor) -> NoReturn:
        raise NotImplementedError("the gradient of HSTULayer has no backward")


def _gradients(ctx: Any, saved: list[Any], grad_x: Tensor, grad_update: Tensor) -> tuple[Tensor, Weights]:
    """Recomputes each tensor as late as it can, and drops it as soon as it can."""
    settings: Settings = ctx.settings
    weights, needs = Weights(*saved[: len(Weights._fields)]), Weights(*ctx.needs_input_grad[4:])
    *option_tensors, x, attended, seed, normed, u, vqk, activated, gated = saved[len(weights) :]
    width, bias_dtype = settings.heads * settings.v_dim, ops.dtype_number(ctx.bias_dtype)

    def project(columns: slice) -> Tensor:
        bias = weights.uvqk_bias
        return linear(normed, weights.uvqk_weight[columns], None if bias is None else bias[columns])

    def bias_gradient(grad: Tensor, is_needed: bool) -> Tensor | None:
        return ops.bias_gradient.call(grad_y=grad, dtype=bias_dtype)["grad_bias"] if is_needed else None

    if settings.recompute:
        normed, _ = _input_norm(settings, weights, x, None)
        u = project(slice(width))
    gate_inputs = _gate_inputs(settings, weights, attended, u, seed)
    if settings.recompute and needs.output_weight:
        gated = ops.gated_norm.call(**gate_inputs)["y"]
    grad_output_weight = torch.mm(grad_update.T, gated) if needs.output_weight else None
    del gated, u

    grad_uvqk = grad_update.new_empty((len(x), len(weights.uvqk_weight)))
    grad_u, grad_vqk = _split_off_u(settings, grad_uvqk)
    of_gate = ops.gated_norm_backward_out.call(
        grad_u=grad_u,
        grad_y=torch.mm(grad_update, weights.output_weight),
        wants_weight=needs.output_norm_weight,
        wants_bias=needs.output_norm_bias,
        **gate_inputs,
    )
    del gate_inputs

    if settings.recompute:
        vqk = project(slice(width, None))
        activated = _activate(settings, vqk)
    grad_v, grad_q, grad_k = _by_heads(settings, grad_vqk)
    of_attention = attention_ops.attention_backward_out.call(
        grad_q=grad_q,
        grad_k=grad_k,
        grad_v=grad_v,
        grad_out=of_gate.pop("grad_x"),
        wants_time=needs.time_weights,
        wants_position=needs.position_weights,
        **_attention_inputs(settings, weights, activated),
        **dict(zip(_TENSOR_OPTIONS, option_tensors, strict=True)),
        **ctx.options,
    )
    if not settings.silu_on_u_only:
        ops.silu_backward_out.call(grad_x=grad_vqk, grad_y=grad_vqk, x=vqk)
    del vqk, activated

    of_norm = ops.layer_norm_backward.call(
        grad_y=torch.mm(grad_uvqk, weights.uvqk_weight),
        grad_x_new=grad_x,
        wants_weight=needs.input_norm_weight,
        wants_bias=needs.input_norm_bias,
        x=x,
        weight=weights.input_norm_weight,
        bias=weights.input_norm_bias,
        eps=settings.input_eps,
    )
    return of_norm["grad_x"], Weights(
        input_norm_weight=of_norm["grad_weight"],
        input_norm_bias=of_norm["grad_bias"],
        uvqk_weight=torch.mm(grad_uvqk.T, normed) if needs.uvqk_weight else None,
        uvqk_bias=bias_gradient(grad_uvqk, needs.uvqk_bias),
        time_weights=of_attention["grad_time_weights"],
        position_weights=of_attention["grad_position_weights"],
        output_norm_weight=of_gate["grad_weight"],
        output_norm_bias=of_gate["grad_bias"],
        output_weight=grad_output_weight,
        output_bias=bias_gradient(grad_update, needs.output_bias),
    )


def _with_matrices_in(dtype: torch.dtype, weights: Weights) -> Weights:
    """The casts that autocast would make."""
    names = ("uvqk_weight", "uvqk_bias", "output_weight", "output_bias")
    given = ((name, getattr(weights, name)) for name in names)
    return weights._replace(**{name: each.to(dtype) for name, each in given if each is not None and each.dtype != dtype})


def _input_norm(settings: Settings, weights: Weights, x: Tensor, update: Tensor | None) -> tuple[Tensor, Tensor]:
    results = ops.layer_norm.call(
        x=x,
        update=update,
        weight=weights.input_norm_weight,
        bias=weights.input_norm_bias,
        eps=settings.input_eps,
        dtype=ops.dtype_number(settings.dtype),
    )
    return results["y"], x if update is None else results["x_new"]


def _split_off_u(settings: Settings, uvqk: Tensor) -> tuple[Tensor, ...]:
    width = settings.heads * settings.v_dim
    return uvqk.split_with_sizes((width, uvqk.shape[1] - width), 1)


def _activate(settings: Settings, vqk: Tensor) -> Tensor:
    return vqk if settings.silu_on_u_only else ops.silu.call(x=vqk)["y"]


def _by_heads(settings: Settings, vqk: Tensor) -> list[Tensor]:
    heads, sizes = settings.heads, (settings.v_dim, settings.qk_dim, settings.qk_dim)
    parts = vqk.split_with_sizes([heads * size for size in sizes], 1)
    return [part.view(vqk.shape[0], heads, size) for part, size in zip(parts, sizes, strict=True)]


def _attention_inputs(settings: Settings, weights: Weights, vqk: Tensor) -> dict[str, Any]:
    v, q, k = _by_heads(settings, vqk)
    return {"q": q, "k": k, "v": v, "time_weights": weights.time_weights, "position_weights": weights.position_weights}


def _gate_inputs(settings: Settings, weights: Weights, attended: Tensor, u: Tensor, seed: Tensor | None) -> dict[str, Any]:
    weight, bias = weights.output_norm_weight, weights.output_norm_bias
    return {"x": attended, "u": u, "weight": weight, "bias": bias, "seed": seed, **settings.gated_norm}
