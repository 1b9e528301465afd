"""The one line for code that calls NVIDIA's or FBGEMM's attention."""

# %% script
import torch
from torch.nn.functional import silu

from compare import compare
from hyperfuse.integrations.nvidia import hstu_attn_varlen_func  # The one line.

q, k, v = torch.randn(3, 100, 2, 64)  # One sequence of 100 items, with 2 heads of 64.
offsets = torch.tensor([0, 100], dtype=torch.int32)
weights = silu(torch.einsum("ihd,jhd->hij", q, k)) / 100
formula = torch.einsum("hij,jhd->ihd", weights, v)

compare(lambda: hstu_attn_varlen_func(q, k, v, offsets, offsets, None, None, 100, 100), formula)
