"""Times a host's layers at d = 4096 in bf16, with random weights, with and without hyperfuse."""

import argparse
import json
import statistics
import time
from collections.abc import Callable
from importlib import import_module
from pathlib import Path

import torch

from hyperfuse._cli.bench.report import check_can_create
from hyperfuse._cli.bench.timing import peak_bytes
from steps import Sizes, Steps

ROUNDS = 7
HOSTS = ("transformers", "llama", "megatron", "torchtitan")


def milliseconds(work: Callable[[], object], device: torch.device) -> float:
    synchronize = torch.get_device_module(device).synchronize
    synchronize()
    start = time.perf_counter()
    work()
    synchronize()
    return (time.perf_counter() - start) * 1e3


def measure(steps: Steps, device: torch.device) -> dict[str, float]:
    """The settings take turns. The first two rounds compile and warm up."""
    rounds = [[milliseconds(step, device) for step in steps.values()] for _ in range(2 + ROUNDS)]
    medians = map(statistics.median, zip(*rounds[2:], strict=True))
    figures = {f"{name}, ms": median for name, median in zip(steps, medians, strict=True)}
    if device.type == "cuda":
        figures |= {f"{name}, peak MiB": peak_bytes(step) / 2**20 for name, step in steps.items()}
    return figures


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("hosts", nargs="*", default=["transformers"], help=", ".join(HOSTS))
    parser.add_argument("--layers", type=int, default=4)
    parser.add_argument("--tokens", type=int, default=8192, help="of a training step")
    parser.add_argument("--width", type=int, default=4096)
    parser.add_argument("--json", type=Path, help="a new file for the figures")
    args = parser.parse_args()
    if unknown := {*args.hosts} - {*HOSTS}:
        parser.error(f"hosts: expected some of {', '.join(HOSTS)}, got {', '.join(unknown)}")
    try:
        if args.json:
            check_can_create("--json", args.json, keep=True)
    except ValueError as error:
        parser.error(str(error))
    device = torch.device("cuda" if torch.cuda.is_available() else "cpu")
    torch.manual_seed(0)
    torch._dynamo.config.recompile_limit = 64  # Past it, a compiled setting would run eagerly.
    rows: dict[str, dict[str, float]] = {}
    name = torch.cuda.get_device_name() if device.type == "cuda" else "CPU"
    record = {"device": name, "torch": torch.__version__, "rows": rows}
    for host in args.hosts:
        sizes = Sizes(args.layers, args.tokens, args.width, device)
        for title, steps in import_module(f"{host}_steps").comparisons(sizes):
            figures = rows[f"{host}, {title}"] = measure(steps, device)
            line = "; ".join(f"{k} {v:.3f}" for k, v in figures.items())
            print(f"{host}, {title}: {line}", flush=True)
            if args.json:  # After every row, so that an interrupted run keeps what it has.
                args.json.write_text(json.dumps(record, indent=1), encoding="utf-8")


if __name__ == "__main__":
    main()
