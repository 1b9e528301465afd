"""What `HYPERFUSE_VLLM=1` does, shown on one of the functions that vLLM's models call."""

# %% script
import torch
from vllm.model_executor.kernels.mhc import tilelang
from vllm.model_executor.kernels.mhc.torch import mhc_post_torch

from compare import compare
from hyperfuse.integrations.vllm import enable

h, streams = torch.randn(16, 256).bfloat16(), torch.randn(16, 4, 256).bfloat16()
inputs = h, streams, torch.rand(16, 4, 1), torch.rand(16, 4, 4)
before = mhc_post_torch(*inputs)

enable()  # The one line. The server runs it in each process for HYPERFUSE_VLLM=1.

compare(lambda: tilelang.mhc_post_tilelang(*inputs), before)
