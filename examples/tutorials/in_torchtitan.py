"""What torchtitan's `--override` does, shown on the first mHC step of its debug model."""

# %% script
from typing import Any

import torch
from torchtitan.config.override import OverrideConfig, apply_overrides
from torchtitan_recipes.tests.models.deepseek_v4 import deepseek_v4_debugmodel

from compare import compare


def first_sublayer_input(config: Any) -> Any:
    torch.manual_seed(0)
    model = config.model.build().requires_grad_(False)
    model.init_states()
    block = model.layers["0"]
    return block.attention_norm(block.hc_attn_pre(torch.randn(16, 4, config.model.dim))[0])


config = deepseek_v4_debugmodel(128)
before = first_sublayer_input(config)

# The one line. The trainer runs it for `--override`.
apply_overrides(OverrideConfig(imports=["hyperfuse.integrations.torchtitan.deepseek_v4"]), config)

compare(lambda: first_sublayer_input(config), before)
