"""The one line for a model from transformers that has mHC."""

# %% script
from typing import Any

import torch
from transformers import AutoModelForCausalLM, DeepseekV4Config

from compare import compare
from hyperfuse.integrations.transformers import patch

config = DeepseekV4Config(
    vocab_size=100,
    hidden_size=64,
    num_hidden_layers=2,
    num_attention_heads=2,
    o_groups=2,
    n_routed_experts=8,
    moe_intermediate_size=32,
)
models: Any = AutoModelForCausalLM
model = models.from_config(config).eval().requires_grad_(False)  # Or from_pretrained.
text = torch.randint(100, (1, 16))
before = model(text).logits

patch(model)  # The one line.

compare(lambda: model(text).logits, before)
