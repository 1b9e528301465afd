"""mHC for Megatron-Core: a module for the layer spec, and `patch` for layers that take no spec."""

from collections.abc import Callable
from contextlib import nullcontext
from functools import partial
from typing import Any, TypeVar

import torch
from torch import Tensor, nn

from hyperfuse.integrations import _fused_backward, _fused_norm
from hyperfuse.integrations._hosts import falls_back, require, why_not_mhc

require("megatron.core", least="0.21", below="0.22")

from megatron.core.tensor_parallel.random import CheckpointWithoutOutput
from megatron.core.transformer import HyperConnectionTransformerLayer
from megatron.core.transformer import hyper_connection as _host
from megatron.core.utils import ensure_params_ready

__all__ = ["HyperConnectionModule", "patch"]

_HOST = "Megatron-Core"
_WITHOUT_GRADIENTS = "_hyperfuse_without_gradients"  # A note on `post`.
_Model = TypeVar("_Model", bound=nn.Module)


class HyperConnectionModule(_host.HyperConnectionModule):
    """Megatron-Core's module, with its parameters and options. The coefficients stay in fp32."""

    def forward(
        self,
        hidden_states: Tensor,
        mhc_recompute_manager: Any = None,
        return_residual: bool = False,
        *,
        checkpoint_fn: Callable[..., Any] | None = None,
    ) -> Any:
        """Maps the streams to `y, comb, post`.

        Args:
            hidden_states: The streams, `[s, b, n d]`.
            mhc_recompute_manager, checkpoint_fn: As in Megatron-Core's own module.
            return_residual: Also returns the streams.
        """
        reason = why_not_mhc(hidden_states.device, self.n, self.sinkhorn_iterations)
        if self.sinkhorn_eps != self.compute_h_eps:
            reason = "the gate and Sinkhorn have different epsilons"
        if falls_back(_HOST, reason):
            _fused_norm.unlink(self)
            return super().forward(
                hidden_states, mhc_recompute_manager, return_residual, checkpoint_fn=checkpoint_fn
            )
        if mhc_recompute_manager is not None:
            if checkpoint_fn is not None:
                raise ValueError("checkpoint_fn: expected none beside a manager, got one")
            checkpoint_fn = CheckpointWithoutOutput(ckpt_manager=mhc_recompute_manager).checkpoint
        norm = _fused_norm.settings_of(self)
        norm_weights = [norm.pop("out_norm_weight")] if norm else []
        # No call of their modules comes first, whose hook would wait for an overlapped gather.
        ensure_params_ready((self.mapping_proj.weight, *norm_weights))
        scale = torch.cat([self.alpha_pre, self.alpha_post, self.alpha_res])
        inputs = hidden_states, self.mapping_proj.weight, scale, self.bias, *norm_weights
        pre = partial(self._pre, **norm)
        results = pre(*inputs) if checkpoint_fn is None else checkpoint_fn(pre, *inputs)
        if not (torch.is_grad_enabled() or torch.compiler.is_compiling()):
            vars(results[2])[_WITHOUT_GRADIENTS] = True
        return (*results, hidden_states) if return_residual else results

    def _pre(
        self,
        hidden_states: Tensor,
        fn: Tensor,
        scale: Tensor,
        base: Tensor,
        norm_weight: Tensor | None = None,
        **norm: float,
    ) -> tuple[Tensor, Tensor, Tensor]:
        y, post, comb = _fused_backward.pre(
            hidden_states,
            self.n,
            fn,
            scale,
            base,
            out_norm_weight=norm_weight,
            **norm,
            sinkhorn_iters=self.sinkhorn_iterations,
            eps=self.sinkhorn_eps,
            norm_eps=self.norm_eps,
            norm_eps_inside_sqrt=self.config.mhc_norm_eps_inside_sqrt,
        )
        return y, comb, post

    def _compute_write(
        self,
        h_res: Tensor,
        original_residual: Tensor,
        h_post: Tensor,
        x: Tensor,
        bias: Tensor | None,
        **options: Any,
    ) -> Any:
        """Runs `post`. Megatron-Core calls this directly or under its recomputation."""
        dtype = original_residual.dtype
        reason = why_not_mhc(x.device, self.n)
        if options["training"] and options["dropout_prob"] > 0:
            reason = "hidden_dropout acts on each stream apart"
        if falls_back(_HOST, reason):
            if not self.config.mhc_keep_mappings_in_fp32:
                h_res, h_post = h_res.to(dtype), h_post.to(dtype)
            return super()._compute_write(h_res, original_residual, h_post, x, bias, **options)
        # The host turns gradients on here even in inference, which would keep all the streams.
        is_inference = not torch.compiler.is_compiling() and _WITHOUT_GRADIENTS in vars(h_post)
        with torch.no_grad() if is_inference else nullcontext():
            h = x.to(dtype) if bias is None else (x.to(dtype) + bias).to(dtype)
            return _fused_backward.post(h, original_residual, h_post, h_res)


def patch(model: _Model) -> _Model:
    """Gives each of the model's mHC modules our class, and returns the model.

    Each then takes in the RMS norm that follows it.

    Args:
        model: Any module that holds Megatron-Core's mHC modules. It is changed in place.
    """
    modules = model.named_modules() if isinstance(model, nn.Module) else ()
    found = {path: each for path, each in modules if isinstance(each, _host.HyperConnectionModule)}
    if not found:
        raise ValueError(
            f"model: expected one that holds a HyperConnectionModule, got {type(model).__name__}"
        )
    for path, module in found.items():
        if type(module) not in (_host.HyperConnectionModule, HyperConnectionModule):
            raise ValueError(
                f"model: expected {_HOST}'s own HyperConnectionModule in {path!r}, "
                f"got {type(module).__name__}"
            )
    for module in found.values():
        module.__class__ = HyperConnectionModule
    layer: Any
    for layer in model.modules():
        if type(layer) is HyperConnectionTransformerLayer and not _discards_norms(layer.config):
            _fused_norm.link(layer.self_attention_hyper_connection, layer, "input_layernorm")
            _fused_norm.link(layer.mlp_hyper_connection, layer, "pre_mlp_layernorm")
    return model


def _discards_norms(config: Any) -> bool:
    """Says whether a norm's input or result is freed apart from the other, as they would be one."""
    is_selective = config.recompute_granularity == "selective"
    recomputes = is_selective and {"layernorm", "mhc"} & {*config.recompute_modules}
    return bool(recomputes or config.fine_grained_activation_offloading)
