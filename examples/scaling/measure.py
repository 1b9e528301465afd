"""Measures on one device what takes a recommender past it. Each rank's share runs in turn."""

import argparse
import json
from importlib import import_module
from pathlib import Path

import torch

from hyperfuse._cli.bench.report import check_can_create

TOPICS = ("shards", "balance", "host_pages")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("topics", nargs="*", default=TOPICS, help=", ".join(TOPICS))
    parser.add_argument("--json", type=Path, help="a new file for the figures")
    args = parser.parse_args()
    if unknown := {*args.topics} - {*TOPICS}:
        parser.error(f"topics: expected some of {', '.join(TOPICS)}, got {', '.join(unknown)}")
    if not torch.cuda.is_available():
        parser.error("expected a GPU, got none")
    try:
        if args.json:
            check_can_create("--json", args.json, keep=True)
    except ValueError as error:
        parser.error(str(error))
    rows: dict[str, dict[str, float]] = {}
    record = {"device": torch.cuda.get_device_name(), "torch": torch.__version__, "rows": rows}
    print(record["device"])
    for topic in args.topics:
        torch.manual_seed(0)
        for title, figures in import_module(f"time_{topic}").measure():
            rows[f"{topic}, {title}"] = figures
            print(f"{topic}, {title}:", "; ".join(f"{k} {v:.2f}" for k, v in figures.items()))
            if args.json:  # After every row, so that an interrupted run keeps what it has.
                args.json.write_text(json.dumps(record, indent=1), encoding="utf-8")


if __name__ == "__main__":
    main()
