"""Trains a ranker on ratings, reports its AUC, exports it, and serves it from a cache."""

import argparse
import random
import time
from pathlib import Path

import pandas as pd
import torch
from torch import Tensor
from torch.nn.functional import binary_cross_entropy_with_logits
from tqdm import tqdm

from interactions import Histories, add_log_options, read_histories
from ranker import LIKED, LONGEST, Ranker, Window, make_request

CANDIDATES = 10
BATCH_USERS = 32
PAGE_SIZE = 32
TOLERANCE = 1e-3  # Of a logit.


def held_out(histories: Histories) -> list[Window]:
    """Each user's last ratings, but never more than half."""
    counts = enumerate(map(len, histories.items))
    return [Window.around(user, range(n - min(CANDIDATES, n // 2), n)) for user, n in counts]


def batches(windows: list[Window]) -> list[list[Window]]:
    return [windows[first : first + BATCH_USERS] for first in range(0, len(windows), BATCH_USERS)]


def auc(scores: Tensor, is_liked: Tensor) -> float:
    """The chance that a liked item scores above another. A tie counts half."""
    ranks = torch.tensor(pd.Series(scores.cpu().numpy()).rank().to_numpy())[is_liked.cpu()]
    liked, others = len(ranks), len(scores) - len(ranks)
    return float((ranks.mean() - (liked + 1) / 2) / others)


def item_popularity(histories: Histories) -> Tensor:
    """The share of each item's ratings that are likes, smoothed, and without the held-out ones."""
    seen = [
        Window(each.user, range(0), range(each.candidates.start)) for each in held_out(histories)
    ]
    request, is_liked = make_request(histories, seen, torch.device("cpu"))
    items, size = request.candidates, histories.item_count
    return (items.bincount(is_liked.double(), size) + 1) / (items.bincount(minlength=size) + 2)


def train(histories: Histories, epochs: int, seed: int, device: torch.device) -> Ranker:
    torch.manual_seed(seed)
    draw, model = random.Random(seed), Ranker(len(histories.items), histories.item_count).to(device)
    optimizer = torch.optim.AdamW(model.parameters(), 3e-3, weight_decay=0.1, fused=True)
    windows = [
        Window.around(user, range(max(end - CANDIDATES, 0), end))
        for user, _, last, _ in held_out(histories)
        for end in range(last.start, 0, -CANDIDATES)
    ]
    steps = epochs * len(batches(windows))
    schedule = torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, steps)
    with tqdm(total=steps, unit="batch") as progress:
        for _ in range(epochs):
            draw.shuffle(windows)
            for batch in batches(windows):
                request, is_liked = make_request(histories, batch, device)
                optimizer.zero_grad()
                binary_cross_entropy_with_logits(model(request), is_liked.float()).backward()
                optimizer.step()
                schedule.step()
                progress.update()
    return model.eval()


def export(model: Ranker, histories: Histories) -> torch.export.ExportedProgram:
    """One program serves any number of users, items and candidates."""
    windows = (held_out(histories) * 3)[:3]
    request = tuple(make_request(histories, windows, model.positions.device)[0])
    sizes = tuple({0: torch.export.Dim.DYNAMIC} for _ in request)
    return torch.export.export(model, (request,), dynamic_shapes=(sizes,))


def serve(model: Ranker, histories: Histories, windows: list[Window]) -> Tensor:
    """Each user comes twice: with half the history, then with the rest and the candidates."""
    cache = model.stack.new_cache(BATCH_USERS * (LONGEST // PAGE_SIZE + 2), PAGE_SIZE)
    users = [each.user for each in windows]
    halves = [
        each._replace(history=each.history[: len(each.history) // 2], candidates=range(0))
        for each in windows
    ]
    for visits in (halves, windows):
        new = [
            # The context is a sequence's first row.
            each._replace(history=each.history[max(kept - 1, 0) :], has_context=not kept)
            for each, kept in zip(visits, cache.lengths(users), strict=True)
        ]
        request = make_request(histories, new, model.positions.device)[0]
        counts = [each.has_context + len(each.history) for each in new]
        with cache.extend(users, counts) as (table, lengths):
            scores: Tensor = model(request, cache=cache, page_table=table, cached_lengths=lengths)
    return scores


@torch.no_grad()
def report(model: Ranker, program: torch.export.ExportedProgram, histories: Histories) -> bool:
    """Returns whether the exported program and the cache give the model's scores."""
    exported, popularity, results = program.module(), item_popularity(histories), []
    for windows in batches(held_out(histories)):
        request, is_liked = make_request(histories, windows, model.positions.device)
        ways = model(request), exported(tuple(request)), serve(model, histories, windows)
        results.append([*ways, popularity[request.candidates.cpu()], is_liked])
    scores, *others, popular, is_liked = map(torch.cat, zip(*results, strict=True))
    print(
        f"{len(scores)} held-out ratings, of which {int(is_liked.sum())} have {LIKED} stars or more"
    )
    print(f"items' popularity: AUC {auc(popular, is_liked):.4f}")
    print(f"HSTU:              AUC {auc(scores, is_liked):.4f}")
    errors = [float((each - scores).abs().max()) for each in others]
    print("largest difference of a logit: exported {:.1e}, from the cache {:.1e}".format(*errors))
    return all(error <= TOLERANCE for error in errors)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("file", type=Path, help="MovieLens's ratings, or another log with stars")
    add_log_options(parser, "USER,ITEM,TIME,RATING")
    parser.add_argument("--epochs", type=int, default=4)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument(
        "--device", choices=["cpu", "cuda"], help="default: the GPU if there is one"
    )
    parser.add_argument("--export", type=Path, help="a new .pt2 file for the exported program")
    args = parser.parse_args()
    if args.epochs < 1:
        parser.error(f"--epochs: expected at least 1, got {args.epochs}")
    if args.export and (args.export.exists() or not args.export.parent.is_dir()):
        parser.error(f"--export: expected a new file in an existing folder, got {args.export}")
    try:
        histories = read_histories(args.file, args.time_format, args.columns, with_ratings=True)
    except (OSError, ValueError) as error:
        parser.error(f"{args.file}: {error}")
    if len(make_request(histories, held_out(histories), torch.device("cpu"))[1].unique()) < 2:
        parser.error(
            f"{args.file}: expected last ratings under {LIKED} stars and others, got one kind"
        )

    device = torch.device(args.device or ("cuda" if torch.cuda.is_available() else "cpu"))
    start = time.perf_counter()
    model = train(histories, args.epochs, args.seed, device)
    print(f"trained for {time.perf_counter() - start:.1f} s on {device}")
    program = export(model, histories)
    if not report(model, program, histories):
        raise SystemExit(f"expected differences of at most {TOLERANCE}")
    if args.export:
        with args.export.open("xb") as file:
            torch.export.save(program, file)
        print(f"Saved {args.export}")


if __name__ == "__main__":
    main()
