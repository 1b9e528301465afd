"""The benchmark's record, as JSON holds it, and its table. docs/benchmarks.md has the format."""

import json
import platform
from collections.abc import Sequence
from dataclasses import asdict
from datetime import datetime, timezone
from importlib import metadata
from pathlib import Path
from typing import Any

import torch

import hyperfuse
from hyperfuse._bench.case import Case
from hyperfuse._bench.measure import Measurement
from hyperfuse._info import device_name
from hyperfuse._ops.library import active_backend

FORMAT_VERSION = 1

Record = dict[str, Any]


def _installed_version(package: str) -> str | None:
    try:
        return metadata.version(package)
    except metadata.PackageNotFoundError:
        return None


def new_record(
    device: torch.device, copy_bytes_per_second: float, mm_flops_per_second: float | None
) -> Record:
    return {
        "format_version": FORMAT_VERSION,
        "time": datetime.now(timezone.utc).isoformat(timespec="seconds"),
        "device": device_name(device),
        "backend": active_backend(device),
        "versions": {
            "hyperfuse": hyperfuse.__version__,
            "python": platform.python_version(),
            "torch": str(torch.__version__),
            "cuda": torch.version.cuda,
            "cudnn": torch.backends.cudnn.version() if device.type == "cuda" else None,
            "triton": _installed_version("triton"),
            "liger-kernel": _installed_version("liger-kernel"),
        },
        "copy_bytes_per_second": copy_bytes_per_second,
        "mm_flops_per_second": mm_flops_per_second,
        "cases": [],
    }


def case_record(case: Case, measurements: Sequence[Measurement]) -> Record:
    return {
        "name": case.name,
        "least_bytes": case.least_bytes,
        "flops": case.flops,
        "measurements": [asdict(measurement) for measurement in measurements],
    }


def read_record(path: Path) -> Record:
    try:
        record: Record = json.loads(path.read_bytes())
        if record["format_version"] != FORMAT_VERSION:
            raise ValueError(f"it has format {record['format_version']!r}")
        table(record)  # Uses every field that is needed later.
    except (OSError, ValueError, LookupError, TypeError, ArithmeticError, RecursionError) as error:
        cause = f"it has no {error}" if isinstance(error, KeyError) else error
        raise ValueError(
            f"--from: expected a benchmark's JSON of format {FORMAT_VERSION}, got {path} ({cause})"
        ) from error
    return record


def _rate(record: Record, case: Record, microseconds: float) -> str:
    if case["flops"] and record.get("mm_flops_per_second"):
        return f"{case['flops'] / (microseconds * 1e-6) / record['mm_flops_per_second']:.0%} of mm"
    if case["flops"]:
        return f"{case['flops'] / microseconds / 1e6:.3g} TFLOP/s"
    share = case["least_bytes"] / (microseconds * 1e-6) / record["copy_bytes_per_second"]
    return f"{share:.0%} of copy"


def table(record: Record) -> str:
    lines = [
        f"{record['device']}, back end {record['backend']}, torch {record['versions']['torch']}, "
        f"copy rate {record['copy_bytes_per_second'] / 1e9:.0f} GB/s",
        f"{'case':<58}{'contender':<11}{'time, us':>10}{'rate':>16}{'/ ours':>9}{'error':>9}",
    ]
    for case in record["cases"]:
        ours = case["measurements"][0]["microseconds"]
        for index, row in enumerate(case["measurements"]):
            line = f"{'' if index else case['name']:<58}{row['contender']:<11}"
            if (time := row["microseconds"]) is None:
                lines.append(line + row["status"])
                continue
            ratio = f"{time / ours:.2f}" if ours else ""
            rate = _rate(record, case, time)
            lines.append(f"{line}{time:>10.1f}{rate:>16}{ratio:>9}{row['error']:>9.1e}")
    return "\n".join(lines)
