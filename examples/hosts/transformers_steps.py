"""DeepSeek-V4's default layers, but with few experts and a small vocabulary."""

import copy
from functools import partial
from typing import Any

import torch
import transformers
from torch import Tensor, nn

from hyperfuse.integrations.transformers import patch
from steps import EXPERTS, Comparisons, Sizes, both_steps

PROMPT, NEW_TOKENS, VOCABULARY = 128, 8, 8192


class Passing(nn.Module):
    """In place of a sublayer or its norm."""

    def __init__(self, is_attention: bool = False) -> None:
        super().__init__()
        self.is_attention = is_attention

    def forward(self, hidden_states: Tensor, **_: Any) -> Any:
        return (hidden_states, None) if self.is_attention else hidden_states


class OnEmbeddings(nn.Module):
    def __init__(self, decoder: nn.Module) -> None:
        super().__init__()
        self.decoder = decoder

    def forward(self, x: Tensor) -> Any:
        return self.decoder(inputs_embeds=x, use_cache=False).last_hidden_state


def with_compiled_layers(model: Any) -> Any:
    for module in (*model.model.layers, model.model.hc_head):
        module.compile(dynamic=False)
    return model


def comparisons(sizes: Sizes) -> Comparisons:
    config = transformers.DeepseekV4Config(
        hidden_size=sizes.width,
        num_hidden_layers=sizes.layers,
        n_routed_experts=EXPERTS,
        vocab_size=VOCABULARY,
    )
    factory: Any = transformers.AutoModelForCausalLM
    with sizes.device:
        eager = factory.from_config(config, dtype=torch.bfloat16)
    models = {"eager": eager, "hyperfuse": patch(copy.deepcopy(eager))}
    text = torch.randint(2, VOCABULARY, sizes.batch, device=sizes.device)

    def train(model: Any) -> None:
        model.train().zero_grad()
        model(text, labels=text, use_cache=False).loss.backward()

    def generate(model: Any) -> None:
        count = {"min_new_tokens": NEW_TOKENS, "max_new_tokens": NEW_TOKENS}
        model.eval().generate(text[:1, :PROMPT], **count, do_sample=False)

    compiled = {
        "compile": with_compiled_layers(copy.deepcopy(eager)),
        "both": with_compiled_layers(patch(copy.deepcopy(eager))),
    }
    yield (
        "whole model, training",
        {name: partial(train, each) for name, each in (models | compiled).items()},
    )
    # Compiled layers would be compiled again for each new length of the cache.
    yield (
        f"whole model, generating {NEW_TOKENS} tokens",
        {name: partial(generate, each) for name, each in models.items()},
    )

    for model in models.values():
        model.model.norm = Passing()
        for layer in model.model.layers:
            layer.self_attn, layer.mlp = Passing(is_attention=True), Passing()
            layer.input_layernorm, layer.post_attention_layernorm = Passing(), Passing()
    models["compile"] = with_compiled_layers(copy.deepcopy(eager))
    many, one = sizes.normal(*sizes.batch, sizes.width), sizes.normal(1, 1, sizes.width)
    yield from both_steps(
        "mHC alone", {name: OnEmbeddings(each.model) for name, each in models.items()}, many, one
    )
