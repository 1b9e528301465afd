"""DeepSeek-V4's mHC modules, with bf16 weights as FSDP2 provides them."""

from typing import Any

import torch
from torch import Tensor, nn
from torchtitan.models.deepseek_v4 import mhc as host

from hyperfuse.integrations import torchtitan as plugin
from steps import STREAMS, Comparisons, Sizes, both_steps


class Layer(nn.Module):
    """A block's two connections, with nothing between `pre` and `post`."""

    def __init__(self, kinds: Any, width: int) -> None:
        super().__init__()
        self.pres = nn.ModuleList(kinds.HcPre.Config(dim=width).build() for _ in range(2))
        self.post = kinds.HcPost.Config().build()
        for weight in self.parameters():
            nn.init.normal_(weight, std=0.02)

    def forward(self, x: Tensor) -> Tensor:
        for pre in self.pres:
            y, post, comb = pre(x)
            x = self.post(y, x, post, comb)
        return x


def comparisons(sizes: Sizes) -> Comparisons:
    def build(kinds: Any) -> nn.Sequential:
        layers = nn.Sequential(*(Layer(kinds, sizes.width) for _ in range(sizes.layers)))
        return layers.to(sizes.device, torch.bfloat16)

    compiled = build(host)
    for layer in compiled:
        layer.compile(dynamic=False)
    models: dict[str, nn.Module] = {
        "eager": build(host),
        "compile": compiled,
        "hyperfuse": build(plugin),
    }
    many, one = (sizes.normal(tokens, STREAMS, sizes.width) for tokens in (sizes.tokens, 1))
    yield from both_steps("mHC alone", models, many, one)
