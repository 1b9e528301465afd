"""The benchmark's record, as JSON holds it, and its table. docs/benchmarks.md has the format."""

import json
import math
import platform
from collections.abc import Sequence
from dataclasses import asdict
from datetime import datetime, timezone
from importlib import metadata
from pathlib import Path
from types import NoneType
from typing import Any

import torch

import hyperfuse
from hyperfuse._cli.bench.case import Case
from hyperfuse._cli.bench.measure import Measurement
from hyperfuse._cli.info import device_name
from hyperfuse._torch.library import active_backend

FORMAT_VERSION = 1

Record = dict[str, Any]

# What the table and the chart read of a record. A list stands for one or more of its element.
_NUMBER, _NUMBER_OR_NULL = (int, float), (int, float, NoneType)
_MEASUREMENT = {
    "contender": (str,),
    "status": (str,),
    "error": _NUMBER_OR_NULL,
    "microseconds": _NUMBER_OR_NULL,
}
# Only whole models have these, and records of earlier releases lack the keys.
_WHOLE_MODEL = {"wall_microseconds": _NUMBER_OR_NULL, "peak_bytes": _NUMBER_OR_NULL}
_CASE = {
    "name": (str,),
    "least_bytes": _NUMBER_OR_NULL,
    "flops": _NUMBER_OR_NULL,
    "measurements": [_MEASUREMENT],
}
_RECORD = {
    "device": (str,),
    "backend": (str,),
    "versions": {"torch": (str,)},
    "copy_bytes_per_second": _NUMBER,
    "mm_flops_per_second": _NUMBER_OR_NULL,
    "cases": [_CASE],
}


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
            "transformer-engine": _installed_version("transformer-engine"),
            "megatron-core": _installed_version("megatron-core"),
            "vllm": _installed_version("vllm"),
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


def check_can_create(flag: str, path: Path, keep: bool = False) -> None:
    """Tries to create the file, since only that shows that its name and folder are good."""
    try:
        path.touch(exist_ok=False)
    except OSError as error:
        raise ValueError(f"{flag}: expected a new file, got {path} ({error.strerror})") from error
    if not keep:
        path.unlink()


def _check_layout(value: Any, layout: Any, place: str) -> None:
    kinds = layout if isinstance(layout, tuple) else (type(layout),)
    is_bad_number = type(value) in _NUMBER and not 0 <= value < math.inf
    if type(value) not in kinds or value == [] or is_bad_number:
        raise ValueError(f"{place} is {json.dumps(value):.40}")
    if isinstance(layout, list):
        for index, element in enumerate(value):
            _check_layout(element, layout[0], f"{place}[{index}]")
    elif isinstance(layout, dict):
        for key, inner in layout.items():
            inner_place = f"{place}.{key}".lstrip(".")
            if key not in value:
                raise ValueError(f"it has no {inner_place!r}")
            _check_layout(value[key], inner, inner_place)


def _check_rates(record: Record) -> None:
    """Checks the numbers from which rates are computed."""
    _check_above_zero(record["copy_bytes_per_second"], "copy_bytes_per_second")
    for index, case in enumerate(record["cases"]):
        for number, row in enumerate(case["measurements"]):
            place = f"cases[{index}].measurements[{number}]"
            _check_layout(dict.fromkeys(_WHOLE_MODEL) | row, _WHOLE_MODEL, place)
            if row["microseconds"] is not None or row["status"] == "ok":
                _check_above_zero(row["microseconds"], f"{place}.microseconds")
                _check_layout(row["error"], _NUMBER, f"{place}.error")


def _check_above_zero(value: float | None, place: str) -> None:
    if not value:
        raise ValueError(f"{place} is {json.dumps(value)}")


def read_record(path: Path) -> Record:
    try:
        record: Record = json.loads(path.read_bytes())
        _check_layout(record, {}, "its content")
        _check_layout(record, {"format_version": (int,)}, "")
        if record["format_version"] != FORMAT_VERSION:
            raise ValueError(f"it has format {record['format_version']!r}")
        _check_layout({"mm_flops_per_second": None} | record, _RECORD, "")
        _check_rates(record)
        table(record)  # A number may still be too large or too small to divide.
    except (OSError, ValueError, ArithmeticError, RecursionError) as error:
        raise ValueError(
            f"--from: expected a benchmark's JSON of format {FORMAT_VERSION}, got {path} ({error})"
        ) from error
    return record


def _rate(record: Record, case: Record, microseconds: float) -> str:
    if case["flops"] and record.get("mm_flops_per_second"):
        return f"{case['flops'] / (microseconds * 1e-6) / record['mm_flops_per_second']:.0%} of mm"
    if case["flops"]:
        return f"{case['flops'] / microseconds / 1e6:.3g} TFLOP/s"
    if not case["least_bytes"]:
        return ""
    share = case["least_bytes"] / (microseconds * 1e-6) / record["copy_bytes_per_second"]
    return f"{share:.0%} of copy"


def _whole_model(row: Record) -> str:
    wall, peak = map(row.get, _WHOLE_MODEL)
    return (
        "" if wall is None or peak is None else f"  wall {wall:.0f} us, peak {peak / 2**20:.0f} MiB"
    )


def table(record: Record) -> str:
    width = max((len(case["name"]) for case in record["cases"]), default=4) + 2
    lines = [
        f"{record['device']}, back end {record['backend']}, torch {record['versions']['torch']}, "
        f"copy rate {record['copy_bytes_per_second'] / 1e9:.0f} GB/s",
        f"{'case':<{width}}{'contender':<11}{'time, us':>10}{'rate':>16}{'/ ours':>9}{'error':>9}",
    ]
    for case in record["cases"]:
        ours = case["measurements"][0]["microseconds"]
        for index, row in enumerate(case["measurements"]):
            line = f"{'' if index else case['name']:<{width}}{row['contender']:<11}"
            if (time := row["microseconds"]) is None:
                lines.append(line + row["status"])
                continue
            ratio = f"{time / ours:.2f}" if ours else ""
            rate = _rate(record, case, time)
            lines.append(
                f"{line}{time:>10.1f}{rate:>16}{ratio:>9}{row['error']:>9.1e}{_whole_model(row)}"
            )
    return "\n".join(lines)
