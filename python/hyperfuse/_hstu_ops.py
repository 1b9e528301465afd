"""The HSTU operators' arguments, their result shapes, for tracing, and their autograd formulas."""

from typing import Any, NamedTuple

from torch import Tensor
from torch.library import register_autograd, register_fake

from hyperfuse._library import MaybeTensors, call, ops, refuse_backward, save_inputs


class AttentionArguments(NamedTuple):
    """In the operators' order: what has a gradient, the other tensors, the settings."""

    q: Tensor
    k: Tensor
    v: Tensor
    bias: Tensor | None
    seq_offsets: Tensor
    q_offsets: Tensor | None = None
    seq_lengths: Tensor | None = None
    num_targets: Tensor | None = None
    mask: Tensor | None = None
    scale_tensor: Tensor | None = None
    max_seq_len: int = 0
    alpha: float = 1.0
    scale: float | None = None
    causal: bool = True
    max_attn_len: int = 0
    min_full_attn_seq_len: int = 0
    contextual_seq_len: int = 0


def attention_gradients(
    grad_out: Tensor, arguments: AttentionArguments, *, wants_bias: bool = False
) -> tuple[Tensor, Tensor, Tensor, Tensor | None]:
    """Of `q`, `k`, `v` and `bias`."""
    operator = ops.hstu_attention_backward.default
    grad_q, grad_k, grad_v, grad_bias = call(operator, grad_out, wants_bias, *arguments)
    return grad_q, grad_k, grad_v, grad_bias


def _attention_shape(q: Tensor, _k: Tensor, v: Tensor, *_: object) -> Tensor:
    return v.new_empty((*q.shape[:-1], *v.shape[-1:]))


def _gradient_shapes(_grad_out: Tensor, wants_bias: bool, *inputs: Any) -> MaybeTensors:
    q, k, v, bias = inputs[:4]
    wanted = (q, k, v, bias if wants_bias else None)
    return tuple(None if tensor is None else tensor.new_empty(tensor.shape) for tensor in wanted)


def _attention_backward(ctx: Any, grad_out: Tensor) -> MaybeTensors:
    arguments = AttentionArguments(*ctx.saved_tensors, *ctx.settings)
    gradients = attention_gradients(grad_out, arguments, wants_bias=ctx.needs_input_grad[3])
    return *gradients, *(None for _ in arguments[len(gradients) :])


register_fake("hyperfuse::hstu_attention", _attention_shape)
register_fake("hyperfuse::hstu_attention_backward", _gradient_shapes)
register_autograd(
    "hyperfuse::hstu_attention",
    _attention_backward,
    setup_context=lambda ctx, inputs, output: save_inputs(ctx, inputs),
)
refuse_backward("hyperfuse::hstu_attention_backward", "the gradient of hstu.attention")
