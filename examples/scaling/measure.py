"""Measures on one device what takes a recommender past it. Each rank's share runs in turn."""

import argparse
import json
from importlib import import_module

import torch

TOPICS = ("shards", "balance", "host_pages")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("topics", nargs="*", default=TOPICS, help=", ".join(TOPICS))
    parser.add_argument("--json", type=argparse.FileType("x"), help="a new file for the figures")
    args = parser.parse_args()
    if unknown := {*args.topics} - {*TOPICS}:
        parser.error(f"topics: expected some of {', '.join(TOPICS)}, got {', '.join(unknown)}")
    if not torch.cuda.is_available():
        parser.error("expected a GPU, got none")
    device, rows = torch.cuda.get_device_name(), {}
    print(device)
    for topic in args.topics:
        torch.manual_seed(0)
        for title, figures in import_module(f"time_{topic}").measure():
            rows[f"{topic}, {title}"] = figures
            print(f"{topic}, {title}:", "; ".join(f"{k} {v:.2f}" for k, v in figures.items()))
    if args.json:
        with args.json:
            json.dump(
                {"device": device, "torch": torch.__version__, "rows": rows}, args.json, indent=1
            )


if __name__ == "__main__":
    main()
