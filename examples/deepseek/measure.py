"""Times DeepSeek-V4 from transformers in bf16, with random weights, patched and not."""

import argparse
import statistics
import time
from collections.abc import Callable
from typing import Any

import torch
import transformers

from hyperfuse.integrations.transformers import patch, unpatch

PROMPT = 128
ROUNDS = 7


def build(layers: int, device: torch.device) -> Any:
    """The default layers, at d = 4096, but with 8 experts and a small vocabulary."""
    config = transformers.DeepseekV4Config(
        num_hidden_layers=layers, n_routed_experts=8, vocab_size=8192
    )
    factory: Any = transformers.AutoModelForCausalLM
    with device:
        return factory.from_config(config, dtype=torch.bfloat16)


def milliseconds(work: Callable[[], object], device: torch.device) -> float:
    synchronize = torch.get_device_module(device).synchronize
    synchronize()
    start = time.perf_counter()
    work()
    synchronize()
    return (time.perf_counter() - start) * 1e3


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--layers", type=int, default=4)
    parser.add_argument("--tokens", type=int, default=8192, help="of a training step")
    args = parser.parse_args()
    device = torch.device("cuda" if torch.cuda.is_available() else "cpu")
    torch.manual_seed(0)
    model = build(args.layers, device)
    length = min(args.tokens, 1024)
    batch = torch.randint(
        2, model.config.vocab_size, (args.tokens // length, length), device=device
    )

    def generate(count: int) -> float:
        settings = {"min_new_tokens": count, "max_new_tokens": count, "do_sample": False}
        return milliseconds(lambda: model.eval().generate(batch[:1, :PROMPT], **settings), device)

    def train() -> None:
        model.train().zero_grad()
        model(batch, labels=batch, use_cache=False).loss.backward()

    steps: dict[str, Callable[[], float]] = {
        "decoding one token": lambda: (generate(17) - generate(1)) / 16,
        f"forward and backward, {batch.numel()} tokens": lambda: milliseconds(train, device),
    }
    title = f"ms, {args.layers} layers on {device}"
    print(f"{title:<40}{'unpatched':>10}{'patched':>10}")
    for name, step in steps.items():
        rounds = []
        for _ in range(1 + ROUNDS):  # The first warms up.
            unpatch(model)
            unpatched = step()
            patch(model)
            rounds.append((unpatched, step()))
        before, after = map(statistics.median, zip(*rounds[1:], strict=True))
        print(f"{name:<40}{before:>10.2f}{after:>10.2f}")


if __name__ == "__main__":
    main()
