"""The `bench` command."""

import json
import sys
import time
from collections.abc import Sequence
from fnmatch import fnmatchcase
from pathlib import Path

import torch

from hyperfuse._cli.bench import chart, report
from hyperfuse._cli.bench.cases import suite
from hyperfuse._cli.bench.measure import measure_case
from hyperfuse._cli.bench.timing import copy_rate, mm_rate
from hyperfuse._cli.info import chosen_device
from hyperfuse._torch.library import why_no_gpu

_CASES = [case for kind in ("cuda", "cpu") for case in suite(torch.device(kind))]
PEERS = tuple(sorted({name for case in _CASES for name in case.contenders()} - {"hyperfuse"}))


def _select(names: Sequence[str], patterns: Sequence[str]) -> set[str]:
    for pattern in patterns:
        if not any(fnmatchcase(name, pattern) for name in names):
            known = ", ".join(names)
            raise ValueError(f"--cases: expected a pattern for some of {known}, got {pattern!r}")
    return {name for name in names if any(fnmatchcase(name, pattern) for pattern in patterns)}


def _show(record: report.Record, chart_path: Path | None) -> bool:
    print(report.table(record))
    if chart_path:
        chart.draw(record, chart_path)
        print(f"Drew {chart_path}")
    # A case in another project's code cannot run without that.
    ours = (case["measurements"][0]["status"] for case in record["cases"])
    return all(status == "ok" or status.startswith("not installed") for status in ours)


def show_saved(
    patterns: Sequence[str], peers: Sequence[str], path: Path, chart_path: Path | None
) -> bool:
    """Shows an earlier run's file as `run_bench` would."""
    if chart_path:
        chart.check_can_draw(chart_path)
    record = report.read_record(path)
    wanted = _select([case["name"] for case in record["cases"]], patterns)
    record["cases"] = [case for case in record["cases"] if case["name"] in wanted]
    for case in record["cases"]:
        ours, *others = case["measurements"]
        case["measurements"] = [ours, *(row for row in others if row["contender"] in peers)]
    return _show(record, chart_path)


def run_bench(
    patterns: Sequence[str],
    peers: Sequence[str],
    device_kind: str | None,
    path: Path | None,
    chart_path: Path | None = None,
) -> bool:
    """Returns whether all of our own results were right."""
    device = chosen_device(device_kind)
    if chart_path:
        chart.check_can_draw(chart_path)
        if path and path.resolve() == chart_path.resolve():
            raise ValueError(f"--figure: expected another file than --json's, got {chart_path}")
        if not peers:
            raise ValueError("--figure: expected a peer to compare with, got none in --peers")
    wanted = _select([case.name for case in suite(device)], patterns)
    cases = [case for case in suite(device) if case.name in wanted]
    path = path or Path(time.strftime("bench-%Y%m%d-%H%M%S.json"))
    report.check_can_create("--json", path, keep=True)

    if not device_kind and (reason := why_no_gpu()):
        print(f"Using the CPU. No GPU: {reason}", file=sys.stderr)
    record = report.new_record(
        device, copy_rate(device), mm_rate() if device.type == "cpu" else None
    )
    for number, case in enumerate(cases, 1):
        print(f"[{number}/{len(cases)}] {case.name}", file=sys.stderr, flush=True)
        measurements = measure_case(case, device, ["hyperfuse", *dict.fromkeys(peers)])
        record["cases"].append(report.case_record(case, measurements))
        # After every case, so that an interrupted run keeps what it has.
        path.write_text(json.dumps(record, indent=1), encoding="utf-8")
    print(f"Saved {path}")
    return _show(record, chart_path)
