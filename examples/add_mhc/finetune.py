"""Fine-tunes a small language model with and without mHC, and plots both losses."""

import argparse
import copy
from pathlib import Path
from typing import Any

import torch
from matplotlib.figure import Figure
from torch import Tensor
from tqdm import tqdm
from transformers import AutoModelForCausalLM, AutoTokenizer

from hyperfuse.integrations.transformers import add_hyper_connections, from_pretrained
from hyperfuse.nn import parameter_groups

PROMPTS = ["The meaning of life is", "Once upon a time, in a village by the sea,"]
NEW_TOKENS = 12
BATCH, LENGTH = 4, 64
EVALUATIONS = 10
# The connections are new, and the rest is trained.
CONNECTION_RATE, TRAINED_RATE = 3e-3, 1e-4

Losses = dict[int, float]  # On the held-out text, by the number of steps.


def continuations(model: Any, tokenizer: Any) -> list[str]:
    prompts = tokenizer(PROMPTS, padding=True, padding_side="left", return_tensors="pt")
    tokens = model.generate(
        **prompts.to(model.device),
        do_sample=False,
        max_new_tokens=NEW_TOKENS,
        pad_token_id=tokenizer.pad_token_id,
    )
    return list(tokenizer.batch_decode(tokens, skip_special_tokens=True))


@torch.no_grad()
def loss_of(model: Any, rows: Tensor) -> float:
    return float(model.eval()(rows, labels=rows).loss)


def fine_tune(model: Any, batches: Tensor, held_out: Tensor, name: str) -> Losses:
    groups = parameter_groups(model, weight_decay=0.01, mhc_lr=CONNECTION_RATE)
    optimizer = torch.optim.AdamW(groups, TRAINED_RATE, fused=True)
    losses = {0: loss_of(model, held_out)}
    for step, rows in enumerate(tqdm(batches, name), 1):
        model.train()(rows, labels=rows, use_cache=False).loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        if step % -(-len(batches) // EVALUATIONS) == 0 or step == len(batches):
            losses[step] = loss_of(model, held_out)
    return losses


def plot(curves: dict[str, Losses], path: Path) -> None:
    figure = Figure(figsize=(6, 3.2), layout="constrained")
    axes = figure.subplots()
    for name, losses in curves.items():
        axes.plot(list(losses), list(losses.values()), marker=".", label=name)
    axes.set(xlabel="training steps", ylabel="held-out loss, nats a token")
    axes.legend()
    figure.savefig(path)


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
        model = AutoModelForCausalLM.from_pretrained(args.model, dtype=torch.float32)
        tokenizer: Any = AutoTokenizer.from_pretrained(args.model)
    except (OSError, ValueError) as error:
        parser.error(f"--model: expected a folder or a name on the hub, got {args.model} ({error})")
    tokenizer.pad_token = tokenizer.pad_token or tokenizer.eos_token
    tokens = torch.tensor(tokenizer.encode(text, verbose=False))
    if len(tokens) < (least := 2 * BATCH * LENGTH):
        parser.error(f"text: expected at least {least} tokens, got {len(tokens)}")
    return model, tokenizer, tokens.unfold(0, LENGTH, LENGTH)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("text", type=Path, help="a UTF-8 file to fine-tune on")
    parser.add_argument("folder", type=Path, help="a new one, for the model and the plot")
    parser.add_argument(
        "--model", default="HuggingFaceTB/SmolLM2-135M", help="a name on the hub, or a folder"
    )
    parser.add_argument("--steps", type=int, default=60)
    args = parser.parse_args()
    plain, tokenizer, rows = read_inputs(parser, args)
    torch.manual_seed(0)
    device = "cuda" if torch.cuda.is_available() else "cpu"
    plain, rows = plain.to(device), rows[torch.randperm(len(rows))].to(device)
    count = min(max(len(rows) // 10, BATCH), 4 * BATCH)
    held_out, rows = rows[:count], rows[count:]
    batches = rows[torch.arange(args.steps * BATCH).view(-1, BATCH) % len(rows)]

    try:
        model = add_hyper_connections(copy.deepcopy(plain))
    except ValueError as error:
        parser.error(f"--{error}")
    with torch.no_grad():
        logits = plain(held_out[:BATCH]).logits
        change = (model(held_out[:BATCH]).logits - logits).abs().max() / logits.abs().max()
    print(f"largest change of a logit, as a share of the largest: {change:.1e}")
    print("original:  ", continuations(plain, tokenizer))
    print("with mHC:  ", continuations(model, tokenizer))

    models = {"plain residuals": plain, "mHC": model}
    curves = {name: fine_tune(each, batches, held_out, name) for name, each in models.items()}
    for name, losses in curves.items():
        print(f"held-out loss, {name}: {losses[0]:.3f} before, {losses[args.steps]:.3f} after")
    model.save_pretrained(args.folder)
    tokenizer.save_pretrained(args.folder)
    plot(curves, args.folder / "losses.svg")
    reloaded = from_pretrained(args.folder).to(device)
    print(f"held-out loss, reloaded: {loss_of(reloaded, held_out):.3f}")
    print("fine-tuned:", continuations(reloaded, AutoTokenizer.from_pretrained(args.folder)))


if __name__ == "__main__":
    main()
