"""Trains a small language model twice from one seed: with hyperfuse, and in plain PyTorch."""

import argparse
import os
import time
from pathlib import Path

import torch
from torch import Tensor, distributed, nn
from tqdm import trange

from language_model import LanguageModel

LENGTH = 128
BATCH = 8  # For each process.
# These are set by torchrun.
RANK, RANKS = int(os.environ.get("RANK", 0)), int(os.environ.get("WORLD_SIZE", 1))


def train(text: Tensor, args: argparse.Namespace, plain: bool) -> tuple[Tensor, float]:
    """Each step's loss, and the seconds that all but the first took."""
    torch.manual_seed(0)
    model: nn.Module = LanguageModel(args.dim, args.layers, LENGTH, plain=plain).to(text.device)
    optimizer = torch.optim.AdamW(model.parameters(), 1e-3, fused=True)
    if distributed.is_initialized():
        model = nn.parallel.DistributedDataParallel(model)
    windows = text.unfold(0, LENGTH + 1, 1)
    losses, ends = [], []
    for _ in trange(args.steps, desc="PyTorch" if plain else "hyperfuse", disable=RANK > 0):
        loss = model(windows[torch.randint(len(windows), (RANKS, BATCH))[RANK]].long())
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        loss = loss.detach() / RANKS
        if distributed.is_initialized():
            distributed.all_reduce(loss)
        losses.append(float(loss))
        ends.append(time.perf_counter())
    return torch.tensor(losses), ends[-1] - ends[0]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "--text",
        type=Path,
        default=Path(__file__).parents[2] / "LICENSE",
        help="default: the licence",
    )
    parser.add_argument("--steps", type=int, default=200)
    parser.add_argument("--dim", type=int, default=128, help="a multiple of 4")
    parser.add_argument("--layers", type=int, default=2)
    parser.add_argument(
        "--device", choices=["cpu", "cuda"], help="default: the GPU if there is one"
    )
    args = parser.parse_args()
    for name, multiple in (("steps", 1), ("layers", 1), ("dim", 4)):
        if (value := getattr(args, name)) < 1 or value % multiple != 0:
            parser.error(f"--{name}: expected a positive multiple of {multiple}, got {value}")
    if not args.text.is_file() or args.text.stat().st_size <= LENGTH:
        parser.error(f"--text: expected a file of more than {LENGTH} bytes, got {args.text}")

    device = torch.device(args.device or ("cuda" if torch.cuda.is_available() else "cpu"))
    if device.type == "cuda":
        torch.cuda.set_device(int(os.environ.get("LOCAL_RANK", 0)))
    if distributed.is_torchelastic_launched():
        distributed.init_process_group(distributed.get_default_backend_for_device(device))
    text = torch.frombuffer(bytearray(args.text.read_bytes()), dtype=torch.uint8).to(device)
    (ours, our_seconds), (plain, plain_seconds) = (
        train(text, args, each) for each in (False, True)
    )
    if RANK == 0:
        print(f"{'step':>7}{'hyperfuse':>11}{'PyTorch':>11}")
        for step in torch.linspace(0, args.steps - 1, 11).long().unique().tolist():
            print(f"{step + 1:>7}{ours[step]:>11.4f}{plain[step]:>11.4f}")
        print(f"{'seconds':>7}{our_seconds:>11.2f}{plain_seconds:>11.2f}")
        print(f"The losses differ by at most {(ours - plain).abs().max():.1e}.")
    if distributed.is_initialized():
        # A rank can abort if it exits while gloo's threads still hold its last tensors.
        distributed.barrier()
        distributed.destroy_process_group()


if __name__ == "__main__":
    main()
