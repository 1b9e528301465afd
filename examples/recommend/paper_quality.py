"""Trains the HSTU paper's MovieLens model in Meta's code, with and without our patch.

The model and the optimiser are the benchmark's. Each user's last item is held out, and ranked in
plain PyTorch among the items that the user has not seen.
"""

import argparse
import time
from dataclasses import replace
from pathlib import Path

import torch
from torch import Tensor
from torch.nn.functional import normalize, pad

from hyperfuse._cli.bench.paper_cases import ML_1M, OUTPUT_LENGTH, Training
from interactions import Histories, add_log_options, read_histories

TOP = 10


def padded(histories: Histories, skip: int, device: torch.device) -> list[Tensor]:
    """Returns lengths, ids and times, without the last `skip` items. The next item comes last."""

    def rows(sequences: list[Tensor]) -> Tensor:
        kept = (each[: len(each) - skip][-ML_1M.longest - 1 :] for each in sequences)
        width = ML_1M.longest + OUTPUT_LENGTH
        return torch.stack([pad(each, (0, width - len(each))) for each in kept]).to(device)

    ids = rows([items + 1 for items in histories.items])
    return [ids.count_nonzero(1) - 1, ids, rows(histories.times)]


@torch.no_grad()
def ranks_of(training: Training, lengths: Tensor, ids: Tensor, times: Tensor) -> Tensor:
    targets, past = ids.gather(1, lengths[:, None]), ids.scatter(1, lengths[:, None], 0)
    model = training.model.eval()
    query = model.encode(lengths, past, model.get_item_embeddings(past), {"timestamps": times})
    scores = (query @ normalize(training.table).T).scatter_(1, past, -torch.inf)
    is_beaten: Tensor = scores < scores.gather(1, targets)
    return (~is_beaten).count_nonzero(1)


def run(histories: Histories, epochs: int, seed: int, patched: bool, device: torch.device) -> str:
    training = Training(replace(ML_1M, items=histories.item_count), device, patched, seed=seed)
    rows, shuffler = padded(histories, 1, device), torch.Generator().manual_seed(seed)
    torch.manual_seed(seed)
    start = time.perf_counter()
    for _ in range(epochs):
        for users in torch.randperm(len(rows[0]), generator=shuffler).to(device).split(ML_1M.users):
            loss = training.step(*(each[users] for each in rows))
    summary = f"last loss {float(loss):.3f} after {time.perf_counter() - start:.1f} s"
    batches = zip(*(each.split(ML_1M.users) for each in padded(histories, 0, device)), strict=True)
    ranks = torch.cat([ranks_of(training, *batch) for batch in batches])
    hits = (ranks <= TOP).float()
    ndcg = (hits / torch.log2(ranks + 1)).mean()
    return f"HR@{TOP} {hits.mean():.4f}, NDCG@{TOP} {ndcg:.4f}, {summary}"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("file", type=Path, help="MovieLens's ratings, or another log")
    add_log_options(parser)
    parser.add_argument("--epochs", type=int, default=101)
    parser.add_argument("--seeds", type=int, nargs="+", default=[0, 1, 2])
    args = parser.parse_args()
    if args.epochs < 1:
        parser.error(f"--epochs: expected at least 1, got {args.epochs}")
    try:
        histories = read_histories(args.file, args.time_format, args.columns)
    except (OSError, ValueError) as error:
        parser.error(f"{args.file}: {error}")
    device = torch.device("cuda" if torch.cuda.is_available() else "cpu")
    torch.backends.cuda.matmul.allow_tf32 = True
    for seed in args.seeds:
        for name, patched in ("unpatched", False), ("patched", True):
            result = run(histories, args.epochs, seed, patched, device)
            print(f"seed {seed}, {name}: {result}", flush=True)


if __name__ == "__main__":
    main()
