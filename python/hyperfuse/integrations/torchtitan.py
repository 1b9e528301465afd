"""Overrides for torchtitan: `--override hyperfuse.integrations.torchtitan.deepseek_v4`.

torchtitan refuses an override inside another. So beside other overrides within the model, name
`hc_pre`, `hc_post` and `hc_head` instead.
"""

from dataclasses import dataclass
from typing import Any

from torch import Tensor

from hyperfuse import mhc
from hyperfuse.integrations import _fused_norm
from hyperfuse.integrations._hosts import falls_back, require, why_not_mhc

require("torchtitan", least="0.4", below="0.5")

from torchtitan.config.override import derive, override
from torchtitan.models.deepseek_v4 import mhc as _host
from torchtitan.models.deepseek_v4.model import DeepSeekV4Model, DeepSeekV4TransformerBlock

__all__ = ["HcHead", "HcPost", "HcPre", "deepseek_v4", "hc_head", "hc_post", "hc_pre"]

_HOST = "torchtitan"


class HcPre(_host.HcPre):
    """torchtitan's module on `mhc.pre`, with the same configuration, weights and calls."""

    @dataclass(kw_only=True, slots=True)
    class Config(_host.HcPre.Config):
        pass

    def forward(self, x: Tensor) -> Any:
        """Returns `y, post, comb`.

        Args:
            x: The streams, `[..., n, d]`.
        """
        iters = self.sinkhorn.sinkhorn_iters
        if falls_back(_HOST, why_not_mhc(x.device, self.hc_mult, iters)):
            _fused_norm.unlink(self)
            return super().forward(x)
        return mhc.pre(
            x,
            self.hc_fn,
            self.hc_scale,
            self.hc_base,
            sinkhorn_iters=iters,
            eps=self.sinkhorn.eps,
            norm_eps=self.norm_eps,
            eps_after_softmax=False,
            **_fused_norm.settings_of(self),
        )


class HcPost(_host.HcPost):
    """torchtitan's module on `mhc.post`, with the same configuration and calls."""

    @dataclass(kw_only=True, slots=True)
    class Config(_host.HcPost.Config):
        pass

    def forward(self, x: Tensor, residual: Tensor, post: Tensor, comb: Tensor) -> Any:
        """Returns the new streams.

        Args:
            x: The sublayer's output, `[..., d]`.
            residual: The streams, `[..., n, d]`.
            post, comb: As in `mhc.post`.
        """
        reason = why_not_mhc(x.device, residual.shape[-2])
        if x.dtype != residual.dtype:
            reason = "a sublayer changes the streams' type"
        if falls_back(_HOST, reason):
            return super().forward(x, residual, post, comb)
        return mhc.post(x, residual, post, comb)


class HcHead(_host.HcHead):
    """torchtitan's module on `mhc.head`, with the same configuration, weights and calls."""

    @dataclass(kw_only=True, slots=True)
    class Config(_host.HcHead.Config):
        pass

    def forward(self, x: Tensor) -> Any:
        """Returns `[..., d]`.

        Args:
            x: The streams, `[..., n, d]`.
        """
        if falls_back(_HOST, why_not_mhc(x.device, x.shape[-2])):
            return super().forward(x)
        weights = self.hc_fn, self.hc_scale, self.hc_base
        return mhc.head(x, *weights, eps=self.eps, norm_eps=self.norm_eps)


class Block(DeepSeekV4TransformerBlock):
    """The host's block, with each norm inside the `pre` before it."""

    @dataclass(kw_only=True, slots=True)
    class Config(DeepSeekV4TransformerBlock.Config):
        pass

    def __init__(self, config: Config) -> None:
        super().__init__(config)
        for pre, norm in (self.hc_attn_pre, "attention_norm"), (self.hc_ffn_pre, "ffn_norm"):
            if type(pre) is HcPre:
                _fused_norm.link(pre, self, norm)


@override(target=_host.HcPre.Config, exact=True, description="mHC's pre on hyperfuse")
def hc_pre(config: Any) -> Any:
    """The override for `HcPre` alone.

    Args:
        config: That of torchtitan's module.
    """
    return derive(config, HcPre.Config)


@override(target=_host.HcPost.Config, exact=True, description="mHC's post on hyperfuse")
def hc_post(config: Any) -> Any:
    """The override for `HcPost` alone.

    Args:
        config: That of torchtitan's module.
    """
    return derive(config, HcPost.Config)


@override(target=_host.HcHead.Config, exact=True, description="mHC's head on hyperfuse")
def hc_head(config: Any) -> Any:
    """The override for `HcHead` alone.

    Args:
        config: That of torchtitan's module.
    """
    return derive(config, HcHead.Config)


@override(target=DeepSeekV4Model.Config, description="All of mHC on hyperfuse")
def deepseek_v4(config: Any) -> Any:
    """The override for all of a model's mHC, which also fuses each block's two norms.

    Args:
        config: That of torchtitan's `DeepSeekV4Model`.
    """
    for kind, factory in (_host.HcPre, hc_pre), (_host.HcPost, hc_post), (_host.HcHead, hc_head):
        for _, node, parent, name in list(config.traverse(kind.Config)):
            if type(node) is kind.Config:
                setattr(parent, name, factory(node))
            elif type(node).__module__ != __name__:
                falls_back(_HOST, f"{type(node).__module__} has its own {kind.__name__}")
    config.layers = [
        derive(each, Block.Config) if type(each) is DeepSeekV4TransformerBlock.Config else each
        for each in config.layers
    ]
    return config
