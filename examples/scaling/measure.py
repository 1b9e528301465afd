"""Measures on one device what takes a recommender past it. Each rank's share runs in turn."""

import argparse
from importlib import import_module

import torch

TOPICS = ("shards", "balance", "host_pages")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("topics", nargs="*", default=TOPICS, help=", ".join(TOPICS))
    args = parser.parse_args()
    if unknown := {*args.topics} - {*TOPICS}:
        parser.error(f"topics: expected some of {', '.join(TOPICS)}, got {', '.join(unknown)}")
    if not torch.cuda.is_available():
        parser.error("expected a GPU, got none")
    print(torch.cuda.get_device_name())
    for topic in args.topics:
        torch.manual_seed(0)
        import_module(f"time_{topic}").report()


if __name__ == "__main__":
    main()
