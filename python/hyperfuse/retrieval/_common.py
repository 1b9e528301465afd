"""What the loss and the searches share."""

import torch
from torch import Tensor

from hyperfuse._torch.autocast import autocast_dtype


def query_for(table: Tensor, query: Tensor) -> Tensor:
    """Under autocast a float32 query may meet a 16-bit table, which is too large to convert."""
    is_wider = query.dtype == torch.float32 and table.dtype in (torch.bfloat16, torch.float16)
    return query.to(table.dtype) if is_wider and autocast_dtype(query) else query


def result_dtype(query: Tensor) -> torch.dtype:
    return torch.float64 if query.dtype == torch.float64 else torch.float32
