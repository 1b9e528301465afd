"""Adds mHC to a language model. docs/tutorials explains each step.

It takes the name or the folder of a Llama, Qwen or Mistral, and by default downloads SmolLM2.
"""

# %% imports
import sys
import tempfile
from pydoc_data.topics import topics
from typing import Any

import torch
from torch import nn
from transformers import AutoModelForCausalLM, AutoTokenizer

from hyperfuse.integrations.transformers import add_hyper_connections, from_pretrained
from hyperfuse.nn import HyperStack, parameter_groups

device = "cuda" if torch.cuda.is_available() else "cpu"
torch.manual_seed(0)

# %% load
name = sys.argv[1] if sys.argv[1:] else "HuggingFaceTB/SmolLM2-135M"
model: Any = AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32, device_map=device)
tokenizer: Any = AutoTokenizer.from_pretrained(name)

tokens = tokenizer.encode(topics["assignment"] + topics["compound"], verbose=False)
rows = torch.tensor(tokens, device=device).unfold(0, 64, 64)  # [rows, 64 tokens]
held_out, *batches = rows[torch.randperm(len(rows))].split(2)


@torch.no_grad()
def held_out_loss(model: Any) -> float:
    return float(model.eval()(held_out, labels=held_out).loss)


print(f"loss as trained:  {held_out_loss(model):.3f}")

# %% add
add_hyper_connections(model, streams=4)
print(f"loss with mHC:    {held_out_loss(model):.3f}")

# %% train
groups = parameter_groups(model, weight_decay=0.01, mhc_lr=3e-3)
optimizer = torch.optim.AdamW(groups, lr=1e-4, fused=True)
for batch in batches[:10]:
    model.train()(batch, labels=batch, use_cache=False).loss.backward()
    optimizer.step()
    optimizer.zero_grad()
print(f"loss, fine-tuned: {held_out_loss(model):.3f}")

# %% save
with tempfile.TemporaryDirectory() as folder:
    model.save_pretrained(folder)
    reloaded = from_pretrained(folder, device_map=device)
    print(f"loss, reloaded:   {held_out_loss(reloaded):.3f}")

# %% own
sublayers = [nn.Sequential(nn.Linear(64, 256), nn.GELU(), nn.Linear(256, 64)) for _ in range(4)]
stack = HyperStack(sublayers, dim=64, streams=4, out_norm=True, init="identity").to(device)

x = plain = torch.randn(2, 10, 64, device=device)
for sublayer in sublayers:  # The loop that the stack replaces.
    plain = plain + sublayer(torch.rms_norm(plain, [64], eps=1e-6))
torch.testing.assert_close(stack(x), plain, atol=1e-3, rtol=1e-3)
