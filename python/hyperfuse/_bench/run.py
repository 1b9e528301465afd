"""The `bench` command."""

import json
import sys
import time
from collections.abc import Sequence
from fnmatch import fnmatchcase
from pathlib import Path

import torch

from hyperfuse._bench import report
from hyperfuse._bench.case import Case
from hyperfuse._bench.cases import suite
from hyperfuse._bench.measure import measure_case
from hyperfuse._bench.timing import copy_rate, mm_rate
from hyperfuse._library import default_device

PEERS = ("eager", "compile", "cudnn", "liger", "meta", "add", "fill", "sum", "unbiased", "copy")


def _select(cases: Sequence[Case], patterns: Sequence[str]) -> list[Case]:
    for pattern in patterns:
        if not any(fnmatchcase(case.name, pattern) for case in cases):
            names = ", ".join(case.name for case in cases)
            raise ValueError(f"--cases: expected a pattern for some of {names}, got {pattern!r}")
    return [case for case in cases if any(fnmatchcase(case.name, p) for p in patterns)]


def run_bench(
    patterns: Sequence[str], peers: Sequence[str], device_kind: str | None, path: Path | None
) -> bool:
    """Returns whether all of our own results were right."""
    device = torch.device(device_kind) if device_kind else default_device()
    if device.type == "cuda" and default_device().type != "cuda":
        raise ValueError("--device: expected cpu, since `info` shows no usable GPU, got cuda")
    cases = _select(suite(device), patterns)
    record = report.new_record(
        device, copy_rate(device), mm_rate() if device.type == "cpu" else None
    )
    path = path or Path(time.strftime("bench-%Y%m%d-%H%M%S.json"))
    try:
        path.touch(exist_ok=False)
    except OSError as error:
        raise ValueError(f"--json: expected a new file, got {path} ({error.strerror})") from error

    for number, case in enumerate(cases, 1):
        print(f"[{number}/{len(cases)}] {case.name}", file=sys.stderr, flush=True)
        measurements = measure_case(case, device, ["hyperfuse", *dict.fromkeys(peers)])
        record["cases"].append(report.case_record(case, measurements))
        # After every case, so that an interrupted run keeps what it has.
        path.write_text(json.dumps(record, indent=1), encoding="utf-8")
    print(report.table(record))
    print(f"Saved {path}")
    return all(case["measurements"][0]["status"] == "ok" for case in record["cases"])
