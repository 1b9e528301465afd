"""The one line for Megatron-Core, which needs a GPU."""

# %% script
from dataclasses import replace

import torch
from megatron.core import parallel_state, tensor_parallel, transformer
from megatron.core.models.gpt.gpt_layer_specs import get_gpt_layer_local_submodules
from megatron.core.transformer.hyper_connection import HyperConnectionModule

from compare import compare
from hyperfuse.integrations.megatron import patch

if not torch.distributed.is_initialized():  # Your trainer does this.
    torch.distributed.init_process_group("gloo", "tcp://127.0.0.1:0", world_size=1, rank=0)
    parallel_state.initialize_model_parallel()
tensor_parallel.model_parallel_cuda_manual_seed(0)

config = transformer.TransformerConfig(
    num_layers=1, hidden_size=64, num_attention_heads=4, enable_mhc_connections=True
)
submodules = replace(
    get_gpt_layer_local_submodules(),
    self_attention_hyper_connection=HyperConnectionModule,
    mlp_hyper_connection=HyperConnectionModule,
)
device = torch.cuda.current_device()
model = transformer.HyperConnectionTransformerLayer(config, submodules).to(device)
model.eval().requires_grad_(False)
streams = torch.randn(16, 2, 4 * 64, device=device)
mask = torch.ones(1, 1, 16, 16, device=device).triu(1).bool()
before = model(streams, attention_mask=mask)[0]

patch(model)  # The one line.

compare(lambda: model(streams, attention_mask=mask)[0], before)
