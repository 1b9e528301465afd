"""Compiles the recommender and its cache with AOTInductor, and records requests for replay.cpp."""

import argparse
from itertools import islice
from pathlib import Path

import torch
from torch import Tensor

from recommender import LONGEST
from scorer import add_arguments, load, requests

RECORDED = 1000


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    add_arguments(parser)
    parser.add_argument("folder", type=Path, help="a new one, for scorer.pt2 and requests.pt")
    args = parser.parse_args()
    if args.folder.exists() or not args.folder.parent.is_dir():
        parser.error(f"folder: expected a new one in an existing one, got {args.folder}")
    scorer, histories = load(parser, args)
    device = scorer.model.items.weight.device
    calls: list[list[Tensor]] = []  # Each is the inputs, and then Python's scores.

    def record(*given: Tensor) -> Tensor:
        inputs = [each.to(device, copy=True) for each in given]
        calls.append([*inputs, scorer(*inputs)])
        return calls[-1][-1]

    for request in islice(requests(histories), RECORDED):
        scorer.answer(request, record)

    scorer.cache.reset_parameters()  # The package takes the pages as they are.
    scorer.queries.fill_(torch.nan)
    example = calls[0][0].new_zeros(2, 4), *calls[0][1:-1]
    shapes = {0: torch.export.Dim("rows", min=1, max=LONGEST)}, None, None, None, None
    program = torch.export.export(scorer, example, dynamic_shapes=shapes)
    args.folder.mkdir()
    torch._inductor.aoti_compile_and_package(program, package_path=str(args.folder / "scorer.pt2"))
    torch.save(tuple(map(tuple, calls)), args.folder / "requests.pt")
    print(f"Saved the model and {len(calls)} requests in {args.folder}")


if __name__ == "__main__":
    main()
