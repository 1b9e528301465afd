"""Trains a next-item recommender, and ranks each user's held-out last item against all items."""

import argparse
import os
import time
from collections.abc import Callable
from pathlib import Path
from typing import NamedTuple

import torch
from matplotlib.figure import Figure
from torch import Tensor, distributed, nn
from tqdm import tqdm

from hyperfuse.retrieval import rank
from interactions import Histories, add_log_options, read_histories
from recommender import LONGEST, Batch, Recommender, make_batch

TOP = 10
BATCH_USERS = 32
# These are set by torchrun.
RANK, RANKS = int(os.environ.get("RANK", 0)), int(os.environ.get("WORLD_SIZE", 1))


class Quality(NamedTuple):
    hit_rate: float
    ndcg: float

    def __str__(self) -> str:
        return f"HR@{TOP} {self.hit_rate:.4f}, NDCG@{TOP} {self.ndcg:.4f}"


@torch.no_grad()
def evaluate(
    search_inputs: Callable[[Batch], tuple[Tensor, Tensor]],
    histories: Histories,
    device: torch.device,
) -> Quality:
    sums = torch.zeros(2, device=device)
    for users in torch.arange(len(histories.items))[RANK::RANKS].split(256):
        batch = make_batch(histories, users.tolist(), LONGEST, held_out=True, device=device)
        ranks = rank(*search_inputs(batch), batch.next_items[batch.offsets[1:] - 1])
        sums += torch.stack([(ranks <= TOP).sum(), ((ranks <= TOP) / torch.log2(ranks + 1)).sum()])
    if distributed.is_initialized():
        distributed.all_reduce(sums)
    return Quality(*(sums / len(histories.items)).tolist())


def most_popular(histories: Histories, device: torch.device) -> Quality:
    seen = torch.cat([items[:-1] for items in histories.items])
    counts = seen.bincount(minlength=histories.item_count).to(device, torch.float32)[:, None]
    return evaluate(
        lambda batch: (counts.new_ones(len(batch.offsets) - 1, 1), counts), histories, device
    )


def train(
    histories: Histories, epochs: int, seed: int, plain: bool, device: torch.device
) -> tuple[Recommender, list[float], list[Quality], float]:
    """The model, each epoch's loss and quality, and the seconds spent training."""
    torch.manual_seed(seed + RANK)
    shuffler = torch.Generator().manual_seed(seed)
    model = Recommender(histories.item_count, LONGEST, plain=plain).to(device)
    shared = nn.parallel.DistributedDataParallel(model) if distributed.is_initialized() else model
    optimizer = torch.optim.AdamW(model.parameters(), 3e-3, (0.9, 0.98), weight_decay=0, fused=True)
    rows = torch.tensor([min(len(items) - 2, LONGEST) for items in histories.items])
    losses, qualities, seconds = [], [], 0.0
    steps = -(-len(rows) // BATCH_USERS)
    schedule = torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, epochs * steps)
    with tqdm(total=epochs * steps, unit="batch", disable=RANK > 0) as progress:
        for _ in range(epochs):
            start, total = time.perf_counter(), torch.zeros((), device=device)
            model.train()
            for users in torch.randperm(len(rows), generator=shuffler).split(BATCH_USERS):
                mine = users[RANK::RANKS].tolist()
                loss = shared(make_batch(histories, mine, LONGEST, held_out=False, device=device))
                optimizer.zero_grad()
                (loss * RANKS / int(rows[users].sum())).backward()  # DDP averages over the ranks.
                optimizer.step()
                schedule.step()
                total += loss.detach()
                progress.update()
            if distributed.is_initialized():
                distributed.all_reduce(total)
            losses.append(float(total) / int(rows.sum()))
            seconds += time.perf_counter() - start
            qualities.append(evaluate(model.eval().search_inputs, histories, device))
            progress.set_postfix_str(f"loss {losses[-1]:.3f}, {qualities[-1]}")
    return model, losses, qualities, seconds


def draw_curve(path: Path, losses: list[float], qualities: list[Quality], popular: Quality) -> None:
    figure = Figure((9, 3.5), layout="constrained")
    left, right = figure.add_subplot(121), figure.add_subplot(122)
    epochs = range(1, len(losses) + 1)
    left.plot(epochs, losses, ".-")
    left.set(xlabel="epoch", ylabel="training loss")
    right.plot(epochs, qualities, ".-", label=[f"HR@{TOP}", f"NDCG@{TOP}"])
    right.axhline(popular.hit_rate, color="grey", linestyle="--", label=f"most popular, HR@{TOP}")
    right.set(xlabel="epoch", ylabel="on the held-out items", ylim=(0, None))
    right.legend()
    with path.open("xb") as file:
        figure.savefig(file, format="png")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "file", type=Path, help="MovieLens's ratings, or CSV with user, item and time"
    )
    add_log_options(parser)
    parser.add_argument("--epochs", type=int, default=40)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--plain", action="store_true", help="use PyTorch's operators, to compare")
    parser.add_argument(
        "--device", choices=["cpu", "cuda"], help="default: the GPU if there is one"
    )
    parser.add_argument(
        "--curve",
        type=Path,
        default=Path(time.strftime("curve-%Y%m%d-%H%M%S.png")),
        help="a new PNG file",
    )
    parser.add_argument("--save", type=Path, help="a new file for the weights, for serve.py")
    args = parser.parse_args()
    if args.epochs < 1:
        parser.error(f"--epochs: expected at least 1, got {args.epochs}")
    for flag, path in (("--curve", args.curve), ("--save", args.save)):
        if path and (path.exists() or not path.parent.is_dir()):
            parser.error(f"{flag}: expected a new file in an existing folder, got {path}")
    if args.save and args.save.resolve() == args.curve.resolve():
        parser.error(f"--save: expected another file than --curve's, got {args.save}")
    try:
        histories = read_histories(args.file, args.time_format, args.columns)
    except (OSError, ValueError) as error:
        parser.error(f"{args.file}: {error}")

    device = torch.device(args.device or ("cuda" if torch.cuda.is_available() else "cpu"))
    if device.type == "cuda":
        torch.cuda.set_device(int(os.environ.get("LOCAL_RANK", 0)))
    if distributed.is_torchelastic_launched():
        distributed.init_process_group(distributed.get_default_backend_for_device(device))
    popular = most_popular(histories, device)
    model, losses, qualities, seconds = train(histories, args.epochs, args.seed, args.plain, device)
    if RANK == 0:
        count = sum(map(len, histories.items))
        print(f"{len(histories.items)} users, {histories.item_count} items, {count} interactions")
        print(f"most popular: {popular}")
        print(f"HSTU:         {qualities[-1]}, after {seconds:.1f} s of training on {device}")
        if args.save:
            with args.save.open("xb") as file:
                torch.save(model.cpu().state_dict(), file)
            print(f"Saved {args.save}")
        draw_curve(args.curve, losses, qualities, popular)
        print(f"Saved {args.curve}")
    if distributed.is_initialized():
        # A rank can abort if it exits while gloo's threads still hold its last tensors.
        distributed.barrier()
        distributed.destroy_process_group()


if __name__ == "__main__":
    main()
