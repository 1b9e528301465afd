"""The one line for TorchEasyRec."""

# %% script
import torch
from tzrec.modules.gr.stu import STULayer

import hyperfuse

hyperfuse.integrations.torcheasyrec.patch()  # The one line.

layer = STULayer(embedding_dim=64, num_heads=2, hidden_dim=32, attention_dim=32)
offsets, targets = torch.tensor([0, 100, 130]), torch.tensor([5, 5])
for choice in hyperfuse.explain(layer, torch.randn(130, 64), offsets, 100, targets):
    print(choice.operator, "ran on", choice.backend)
