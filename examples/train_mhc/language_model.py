"""A small transformer over bytes, on mHC's residual streams."""

from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.functional import cross_entropy, rms_norm, scaled_dot_product_attention

from hyperfuse.nn import HyperStack

BYTES = 256


class Attention(nn.Module):
    def __init__(self, dim: int, heads: int = 4) -> None:
        super().__init__()
        self.heads = heads
        self.qkv, self.output = nn.Linear(dim, 3 * dim), nn.Linear(dim, dim)

    def forward(self, y: Tensor) -> Tensor:
        q, k, v = self.qkv(y).unflatten(-1, (3, self.heads, -1)).permute(2, 0, 3, 1, 4)
        attended = scaled_dot_product_attention(q, k, v, is_causal=True)
        h: Tensor = self.output(attended.transpose(1, 2).flatten(2))
        return h


def run_plainly(stack: Any, x: Tensor) -> Tensor:
    """What `stack(x)` computes, on PyTorch's own operators."""
    n = stack.streams
    x = x.unsqueeze(-2).expand(*x.shape[:-1], n, -1)

    def project(module: Any) -> Tensor:
        mixes: Tensor = rms_norm(x.flatten(-2), [n * stack.dim], eps=module.norm_eps) @ module.fn.T
        return mixes

    def collapse(module: Any, mixes: Tensor) -> Tensor:
        gate: Tensor = (
            torch.sigmoid(mixes[..., :n] * module.scale[0] + module.base[:n]) + module.eps
        )
        return (gate.unsqueeze(-1) * x).sum(-2)

    for step, sublayer in zip(stack.connections, stack.sublayers, strict=True):
        mixes = project(step)
        post = step.post_mult * torch.sigmoid(
            mixes[..., n : 2 * n] * step.scale[1] + step.base[n : 2 * n]
        )
        logits = mixes[..., 2 * n :] * step.scale[2] + step.base[2 * n :]
        comb = logits.unflatten(-1, (n, n)).softmax(-1) + step.eps
        for axis in ([-1, -2] * step.sinkhorn_iters)[1:]:
            comb = comb / (comb.sum(axis, keepdim=True) + step.eps)
        y = rms_norm(collapse(step, mixes), [stack.dim], step.out_norm_weight, step.out_norm_eps)
        x = post.unsqueeze(-1) * sublayer(y).unsqueeze(-2) + comb.mT @ x
    return collapse(stack.head, project(stack.head))


class LanguageModel(nn.Module):
    def __init__(self, dim: int, layers: int, length: int, *, plain: bool = False) -> None:
        super().__init__()
        self.plain = plain
        self.embedding = nn.Embedding(BYTES, dim)
        self.positions = nn.Parameter(torch.randn(length, dim))
        sublayers: list[nn.Module] = []
        for _ in range(layers):
            mlp = nn.Sequential(nn.Linear(dim, 4 * dim), nn.GELU(), nn.Linear(4 * dim, dim))
            sublayers += [Attention(dim), mlp]
        self.stack = HyperStack(sublayers, dim, out_norm=True)
        self.output = nn.Sequential(nn.RMSNorm(dim), nn.Linear(dim, BYTES))

    def forward(self, text: Tensor) -> Tensor:
        """The mean loss of predicting each byte of `[batch, length + 1]` from those before it."""
        x = self.embedding(text[:, :-1]) + self.positions
        x = run_plainly(self.stack, x) if self.plain else self.stack(x)
        return cross_entropy(self.output(x).flatten(0, 1), text[:, 1:].flatten())
