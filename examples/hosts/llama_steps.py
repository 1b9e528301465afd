"""A Llama with and without added mHC. At width 2048 and 16 layers it is shaped as Llama 3.2 1B."""

import copy
from functools import partial
from typing import Any

import torch
import transformers

from hyperfuse.integrations.transformers import add_hyper_connections
from steps import Comparisons, Sizes, both_steps
from transformers_steps import OnEmbeddings

VOCABULARY, HEAD_SIZE = 128256, 64


def comparisons(sizes: Sizes) -> Comparisons:
    heads = sizes.width // HEAD_SIZE
    config = transformers.LlamaConfig(
        hidden_size=sizes.width,
        intermediate_size=4 * sizes.width,
        num_hidden_layers=sizes.layers,
        num_attention_heads=heads,
        num_key_value_heads=max(heads // 4, 1),
        vocab_size=VOCABULARY,
        tie_word_embeddings=True,
    )
    factory: Any = transformers.AutoModelForCausalLM
    with sizes.device:
        plain = factory.from_config(config, dtype=torch.bfloat16)
    models = {"plain": plain, "with mHC": add_hyper_connections(copy.deepcopy(plain))}
    text = torch.randint(VOCABULARY, sizes.batch, device=sizes.device)

    def train(model: Any, optimizer: torch.optim.Optimizer) -> None:
        model.train()(text, labels=text, use_cache=False).loss.backward()
        optimizer.step()
        optimizer.zero_grad()

    steps: Any = {
        name: partial(train, each, torch.optim.AdamW(each.parameters(), 1e-5, fused=True))
        for name, each in models.items()
    }
    yield "whole model, training", steps
    many, one = sizes.normal(*sizes.batch, sizes.width), sizes.normal(1, 1, sizes.width)
    decoders: Any = {name: OnEmbeddings(each.model) for name, each in models.items()}
    yield from both_steps("the layers alone", decoders, many, one)
    for model in models.values():
        for layer in model.model.layers:
            layer.compile(dynamic=False)
    yield "whole model with compiled layers, training", steps
