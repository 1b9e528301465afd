"""Gives mHC to a trained GPT-2, fine-tunes it briefly, and saves and reloads the result."""

import argparse
from pathlib import Path
from typing import Any

import torch
from torch import Tensor
from tqdm import trange
from transformers import AutoTokenizer, GPT2Config, GPT2LMHeadModel

from hyper_gpt2 import HyperGPT2

PROMPT = "The meaning of life is"
NEW_TOKENS = 16
BATCH, LENGTH = 4, 64
# The connections are new, and the rest is trained.
CONNECTION_RATE, TRAINED_RATE = 1e-2, 5e-5


@torch.no_grad()
def greedy(model: HyperGPT2, tokens: Tensor) -> Tensor:
    for _ in range(NEW_TOKENS):
        tokens = torch.cat([tokens, model(tokens)[:, -1:].argmax(-1)], 1)
    return tokens


def loss_of(model: HyperGPT2, rows: Tensor) -> Tensor:
    return torch.nn.functional.cross_entropy(
        model(rows[:, :-1]).flatten(0, 1), rows[:, 1:].flatten()
    )


def fine_tune(model: HyperGPT2, rows: Tensor, steps: int) -> None:
    new = [weight for name, weight in model.stack.named_parameters() if "sublayers" not in name]
    trained = [weight for weight in model.parameters() if all(weight is not each for each in new)]
    optimizer = torch.optim.Adam(trained, TRAINED_RATE)
    optimizer.add_param_group({"params": new, "lr": CONNECTION_RATE})
    model.train()
    for _ in trange(steps):
        optimizer.zero_grad()
        loss_of(model, rows[torch.randint(len(rows), (BATCH,))]).backward()
        optimizer.step()
    model.eval()


def read_inputs(
    parser: argparse.ArgumentParser, args: argparse.Namespace
) -> tuple[Any, Any, Tensor]:
    """The trained model, its tokenizer, and the text as rows of tokens."""
    if args.steps < 1:
        parser.error(f"--steps: expected at least 1, got {args.steps}")
    if args.folder.exists() or not args.folder.parent.is_dir():
        parser.error(f"folder: expected a new one in an existing one, got {args.folder}")
    try:
        text = args.text.read_text(encoding="utf-8-sig")
    except (OSError, UnicodeError) as error:
        parser.error(f"text: expected a UTF-8 file, got {args.text} ({error})")
    try:
        kind = GPT2Config.get_config_dict(args.model)[0].get("model_type")
        if kind != "gpt2":
            parser.error(f"--model: expected a GPT-2, got {args.model}, of type {kind}")
        original, tokenizer = (
            GPT2LMHeadModel.from_pretrained(args.model),
            AutoTokenizer.from_pretrained(args.model),
        )
    except OSError as error:
        parser.error(f"--model: expected a folder or a name on the hub, got {args.model} ({error})")
    tokens = torch.tensor(tokenizer.encode(text, verbose=False))
    if len(tokens) < (least := 2 * BATCH * LENGTH):
        parser.error(f"text: expected at least {least} tokens, got {len(tokens)}")
    return original, tokenizer, tokens.unfold(0, LENGTH, LENGTH)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("text", type=Path, help="a UTF-8 file to fine-tune on")
    parser.add_argument("folder", type=Path, help="a new one, for the result")
    parser.add_argument(
        "--model", default="distilbert/distilgpt2", help="a name on the hub, or a folder"
    )
    parser.add_argument("--steps", type=int, default=30)
    args = parser.parse_args()
    original, tokenizer, rows = read_inputs(parser, args)
    torch.manual_seed(0)
    device = "cuda" if torch.cuda.is_available() else "cpu"
    original, rows = original.to(device).eval(), rows.to(device)
    held_out, rows = rows[:BATCH], rows[BATCH:]
    prompt = torch.tensor([tokenizer.encode(PROMPT)], device=device)

    model = HyperGPT2(original).eval()
    with torch.no_grad():
        logits = original(held_out).logits
        change = (model(held_out) - logits).abs().max() / logits.abs().max()
        before = loss_of(model, held_out)
    print(f"largest change of a logit, as a share of the largest: {change:.1e}")
    lengths = {"min_new_tokens": NEW_TOKENS, "max_new_tokens": NEW_TOKENS}
    text = original.generate(
        prompt,
        attention_mask=torch.ones_like(prompt),
        do_sample=False,
        eos_token_id=None,
        **lengths,
    )
    print("original:  ", repr(tokenizer.decode(text[0])))
    print("with mHC:  ", repr(tokenizer.decode(greedy(model, prompt)[0])))

    fine_tune(model, rows, args.steps)
    model.save(args.folder)
    tokenizer.save_pretrained(args.folder)
    reloaded = HyperGPT2.load(args.folder).to(device).eval()
    with torch.no_grad():
        print(f"held-out loss: {before:.3f} before, {loss_of(model, held_out):.3f} after")
        print("same logits after reloading:", torch.equal(reloaded(held_out), model(held_out)))
    print("fine-tuned:", repr(tokenizer.decode(greedy(reloaded, prompt)[0])))


if __name__ == "__main__":
    main()
