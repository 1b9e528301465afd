"""What `HYPERFUSE_SGLANG=1` does, shown on one of the functions that SGLang's models call."""

# %% script
import torch
from sglang.kernels.ops.layernorm import mhc

from compare import compare
from hyperfuse.integrations.sglang import enable

h, streams = torch.randn(16, 256).bfloat16(), torch.randn(16, 4, 256).bfloat16()
inputs = h, streams, torch.rand(16, 4, 1), torch.rand(16, 4, 4)
before = mhc._mhc_post_torch(*inputs)

enable()  # The one line. The server runs it in each process for HYPERFUSE_SGLANG=1.

compare(lambda: mhc.mhc_post(*inputs), before)
