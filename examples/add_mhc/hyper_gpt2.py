"""GPT-2 with mHC in place of its residual."""

from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn
from transformers import GPT2Config, GPT2LMHeadModel

from hyperfuse.nn import HyperStack


class HyperGPT2(nn.Module):
    """It shares the original's weights, and at first gives its logits. It takes no padding."""

    def __init__(self, original: Any) -> None:
        super().__init__()
        # Without a mask, only this form of attention is causal.
        original.set_attn_implementation("sdpa")
        self.config, body = original.config, original.transformer
        self.tokens, self.positions, self.dropout = body.wte, body.wpe, body.drop
        self.norm, self.output = body.ln_f, original.lm_head
        # A whole block adds its own residual, which the stack adds too. So take its branches.
        branches = [
            nn.Sequential(*branch)
            for block in body.h
            for branch in ((block.ln_1, block.attn), (block.ln_2, block.mlp))
        ]
        self.stack = HyperStack(
            branches, self.config.n_embd, init="identity", device=original.device
        )

    def forward(self, tokens: Tensor) -> Tensor:
        """From `[B, S]` to the logits."""
        x = self.tokens(tokens) + self.positions(
            torch.arange(tokens.shape[1], device=tokens.device)
        )
        logits: Tensor = self.output(self.norm(self.stack(self.dropout(x))))
        return logits

    def save(self, folder: Path) -> None:
        folder.mkdir()
        self.config.save_pretrained(folder)
        torch.save(self.state_dict(), folder / "weights.pt")

    @classmethod
    def load(cls, folder: Path) -> "HyperGPT2":
        model = cls(GPT2LMHeadModel(GPT2Config.from_pretrained(folder)))
        model.load_state_dict(torch.load(folder / "weights.pt", "cpu"))
        return model
