"""DeepSeek-V4's first layers with few experts, and bf16 weights as FSDP2 provides them."""

from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torchtitan.config.parallelism import ParallelismConfig
from torchtitan.distributed.local_compile import apply_local_compile
from torchtitan.models.common.linear import GroupedLinear
from torchtitan.models.common.moe import MoE
from torchtitan.models.deepseek_v4 import build_model_config
from torchtitan.models.deepseek_v4 import mhc as host

from hyperfuse.integrations.torchtitan import deepseek_v4
from steps import EXPERTS, STREAMS, Comparisons, Sizes, both_steps

FLAVORS = {256: "debugmodel", 4096: "deepseek_v4_flash", 7168: "deepseek_v4_pro"}  # By width.


class Connections(nn.Module):
    """A block's mHC modules, with nothing between `pre` and `post`."""

    def __init__(self, block: Any) -> None:
        super().__init__()
        self.pres, self.post = nn.ModuleList([block.hc_attn_pre, block.hc_ffn_pre]), block.hc_post

    def forward(self, x: Tensor) -> Tensor:
        for pre in self.pres:
            y, post, comb = pre(x)
            x = self.post(y, x, post, comb)
        return x


def configure(sizes: Sizes) -> Any:
    config = build_model_config(
        FLAVORS[sizes.width],
        parallelism=ParallelismConfig(),
        seq_len=sizes.batch[1],
        indexer_loss_coeff=0,
    )
    if sizes.layers > config.n_layers:
        raise SystemExit(f"--layers: expected at most {config.n_layers}, got {sizes.layers}")
    config.layers, config.n_layers = config.layers[: sizes.layers], sizes.layers
    for _, moe, *_ in config.traverse(MoE.Config):
        moe.num_experts = moe.router.num_experts = moe.router.gate.out_features = EXPERTS
        moe.routed_experts.token_dispatcher.num_experts = EXPERTS
    for _, linear, *_ in config.traverse(GroupedLinear.Config):
        linear.group_size = EXPERTS
    return config


def build(config: Any, device: torch.device) -> Any:
    with device:
        model = config.build()
        model.init_states()
    for weight in model.parameters():  # `to` would drop the imaginary parts of RoPE's buffers.
        weight.data = weight.data.bfloat16()
    apply_local_compile(config.local_compile_regions)
    return model


def comparisons(sizes: Sizes) -> Comparisons:
    if sizes.width not in FLAVORS:
        raise SystemExit(f"--width: expected one of {[*FLAVORS]}, got {sizes.width}")
    configs = {
        "eager": configure(sizes),
        "compile": configure(sizes),
        "hyperfuse": deepseek_v4(configure(sizes)),
    }
    models = {name: build(config, sizes.device) for name, config in configs.items()}
    parts: dict[str, nn.Module] = {
        name: nn.Sequential(*map(Connections, each.layers.values()))
        for name, each in models.items()
    }
    for layer in parts["compile"].children():
        layer.compile(dynamic=False)
    many, one = (sizes.normal(tokens, STREAMS, sizes.width) for tokens in (sizes.tokens, 1))
    yield from both_steps("mHC alone", parts, many, one)

    for module in models["compile"].modules():
        if isinstance(module, (host.HcPre, host.HcPost, host.HcHead)):
            module.compile(dynamic=False)
    sequences, length = sizes.batch
    positions = torch.arange(length, device=sizes.device).repeat(sequences)
    text = torch.randint_like(positions, configs["eager"].vocab_size)
    documents = models["eager"]._get_attention_metadata(positions)

    def train(model: Any) -> None:
        model.train()(text, positions, documents).mean().backward()
        model.zero_grad()

    yield "whole model, training", {name: partial(train, each) for name, each in models.items()}
