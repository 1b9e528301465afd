"""A TransformerBlock of GPT layers, from the local spec. It needs a GPU."""

from dataclasses import replace
from typing import Any

import torch
from megatron.core import parallel_state, tensor_parallel
from megatron.core.models.gpt.gpt_layer_specs import get_gpt_layer_local_submodules
from megatron.core.transformer import HyperConnectionTransformerLayer, hyper_connection
from megatron.core.transformer.module import convert_module_to_dtype_except_fp32_marked
from megatron.core.transformer.spec_utils import ModuleSpec
from megatron.core.transformer.transformer_block import TransformerBlock
from megatron.core.transformer.transformer_config import TransformerConfig
from torch import Tensor, nn

from hyperfuse.integrations.megatron import patch
from steps import STREAMS, Comparisons, Sizes, both_steps


class Connections(nn.Module):
    """A block's mHC modules, with nothing between `pre` and `post`."""

    def __init__(self, block: nn.Module) -> None:
        super().__init__()
        kind = hyper_connection.HyperConnectionModule
        self.connections: Any = nn.ModuleList(m for m in block.modules() if isinstance(m, kind))

    def forward(self, x: Tensor) -> Tensor:
        for each in self.connections:
            y, comb, post, x = each(x, return_residual=True)
            x = each.fused_h_res_h_post_bda(comb, x, post, (y, None), 0.0, self.training, True)
        return x


def build(sizes: Sizes, use_fused_mhc: bool = False) -> Any:
    config = TransformerConfig(
        num_layers=sizes.layers,
        hidden_size=sizes.width,
        num_attention_heads=32,
        hidden_dropout=0.0,
        attention_dropout=0.0,
        add_bias_linear=False,
        bf16=True,
        params_dtype=torch.bfloat16,
        enable_mhc_connections=True,
        use_fused_mhc=use_fused_mhc,
    )
    submodules = replace(
        get_gpt_layer_local_submodules(),
        self_attention_hyper_connection=hyper_connection.HyperConnectionModule,
        mlp_hyper_connection=hyper_connection.HyperConnectionModule,
    )
    spec = ModuleSpec(HyperConnectionTransformerLayer, submodules=submodules)
    block = TransformerBlock(config, spec).to(sizes.device)
    return convert_module_to_dtype_except_fp32_marked(block, torch.bfloat16)


def comparisons(sizes: Sizes) -> Comparisons:
    store = torch.distributed.HashStore()  # type: ignore[attr-defined]
    torch.distributed.init_process_group("gloo", store=store, rank=0, world_size=1)
    parallel_state.initialize_model_parallel()
    tensor_parallel.model_parallel_cuda_manual_seed(0)
    blocks = {"native": build(sizes), "fused": build(sizes, True), "hyperfuse": patch(build(sizes))}
    sequences, length = sizes.batch

    def inputs(width: int) -> tuple[Tensor, Tensor]:
        return sizes.normal(length, sequences, width), sizes.normal(1, 1, width)

    parts: dict[str, nn.Module] = {name: Connections(each) for name, each in blocks.items()}
    yield from both_steps("mHC alone", parts, *inputs(STREAMS * sizes.width))
    yield from both_steps("whole block", blocks, *inputs(sizes.width), attention_mask=None)
    torch.distributed.destroy_process_group()
