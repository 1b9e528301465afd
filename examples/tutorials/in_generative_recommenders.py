"""The one line for Meta's generative-recommenders, a checkout of which must be on the path."""

# %% script
import hyperfuse.integrations.generative_recommenders.patched  # The one line.

# isort: split
import torch
from generative_recommenders.modules.stu import STULayer, STULayerConfig

layer = STULayer(STULayerConfig(embedding_dim=64, num_heads=2, hidden_dim=32, attention_dim=32))
offsets, targets = torch.tensor([0, 100, 130]), torch.tensor([5, 5])
for choice in hyperfuse.explain(layer, torch.randn(130, 64), offsets.diff(), offsets, 100, targets):
    print(choice.operator, "ran on", choice.backend)
