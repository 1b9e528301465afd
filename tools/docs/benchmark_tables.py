"""Markdown tables from the JSON files in docs/figures, with one number in each cell."""

import json
from fnmatch import fnmatchcase
from pathlib import Path
from typing import Any

FIGURES = Path(__file__).resolve().parents[2] / "docs/figures"

Row = dict[str, str | float | None]  # By the column's heading.

# The peers that do a case's own work, or its matrix products. The others are yardsticks.
RIVALS = {
    *("compile", "cudnn", "eager", "efficient", "faiss", "flash", "liger", "megatron", "meta"),
    *("nvidia", "te", "unpatched", "vllm"),
}

PATCH, STACK = "generative_recommenders.patch", "nn.HSTUStack+backward"
# The README's rows: a title, and then a case of h100.json and its peer.
HSTU_HEADLINES = (
    ("The HSTU paper's ML-1M model", f"{PATCH}/ml1m", "unpatched"),
    ("The paper's ML-20M model", f"{PATCH}/ml20m", "unpatched"),
    ("The paper's Amazon Books model", f"{PATCH}/books", "unpatched"),
    ("The paper's ML-3B model", f"{PATCH}/ml3b", "unpatched"),
    ("Meta's ranking model, against its Triton kernels", f"{PATCH}/transducer/h8/training", "meta"),
    ("The same, in inference", f"{PATCH}/transducer/h4/inference", "meta"),
    ("`HSTUStack`, against Meta's `STUStack`", f"{STACK}+recompute/ranking", "meta"),
)
# A title, and then a row of h100-transformers.json, our setting and theirs.
V4 = "transformers, whole model"
MHC_HEADLINES = (
    ("4 layers of DeepSeek-V4 in transformers", f"{V4}, training", "hyperfuse", "eager"),
    ("The same, both under `torch.compile`", f"{V4}, training", "both", "compile"),
    ("The same, generating 8 tokens", f"{V4}, generating 8 tokens", "hyperfuse", "eager"),
)


def _read(name: str) -> Any:
    return json.loads((FIGURES / name).read_bytes())


def _cell(value: str | float | None) -> str:
    if value is None or isinstance(value, str):
        return value or ""
    return (
        f"{value:.0f}" if value >= 99.95 else f"{value:.1f}" if value >= 9.995 else f"{value:.2f}"
    )


def _table(rows: list[Row]) -> str:
    """Leaves out empty columns. Our own figures come first, and the speed-up last."""
    used = dict.fromkeys(name for row in rows for name, value in row.items() if value is not None)
    headings = sorted(used, key=lambda name: (name == "speed-up", name.startswith("`")))
    rule = ["---", *["---:"] * (len(headings) - 1)]
    cells = ([_cell(row.get(name)) for name in headings] for row in rows)
    return "\n".join(f"| {' | '.join(line)} |" for line in (headings, rule, *cells))


def _select(named: dict[str, Any], patterns: tuple[str, ...]) -> dict[str, Any]:
    found: dict[str, Any] = {}
    for pattern in patterns:
        if not (names := [name for name in named if fnmatchcase(name, pattern)]):
            raise ValueError(f"pattern: expected one that matches a case, got {pattern!r}")
        found |= {name: named[name] for name in names}
    return found


def _cases(record: Any, patterns: tuple[str, ...]) -> dict[str, Any]:
    return _select({case["name"]: case for case in record["cases"]}, patterns)


def _rates(record: Any, case: Any) -> Row:
    seconds = case["measurements"][0]["microseconds"] * 1e-6
    if "/host" in case["name"]:  # These time the CPU's share of a call.
        return {}
    if case["flops"] and record["mm_flops_per_second"]:
        return {"of `torch.mm`": f"{case['flops'] / seconds / record['mm_flops_per_second']:.0%}"}
    if case["flops"]:
        return {"TFLOP/s": case["flops"] / seconds / 1e12}
    if case["least_bytes"]:
        return {"of copy": f"{case['least_bytes'] / seconds / record['copy_bytes_per_second']:.0%}"}
    return {}


def machine(file: str) -> str:
    record = _read(file)
    return (
        f"{record['device']}, with the `{record['backend']}` back end and torch "
        f"{record['versions']['torch']}. The copy rate is "
        f"{record['copy_bytes_per_second'] / 1e9:.0f} GB/s."
    )


def times(file: str, *patterns: str) -> str:
    """Each case's microseconds, its rate, and its speed-up over the fastest rival."""
    record, table = _read(file), []
    for name, case in _cases(record, patterns).items():
        ours, *peers = case["measurements"]
        row: Row = {"case": f"`{name}`", "hyperfuse": ours["microseconds"], **_rates(record, case)}
        for peer in peers:
            row[f"`{peer['contender']}`"] = peer["microseconds"] or peer["status"]
        rivals = [peer["microseconds"] for peer in peers if peer["contender"] in RIVALS]
        if fastest := min(filter(None, rivals), default=None):
            row["speed-up"] = fastest / ours["microseconds"]
        table.append(row)
    return _table(table)


def models(file: str, figure: str, *patterns: str) -> str:
    """Each whole model's `wall` time in milliseconds, or its `peak` memory in MiB."""
    key, unit = {"wall": ("wall_microseconds", 1e3), "peak": ("peak_bytes", 2**20)}[figure]
    table = []
    for name, case in _cases(_read(file), patterns).items():
        ours, *peers = case["measurements"]
        row: Row = {"case": f"`{name}`", "hyperfuse": ours[key] / unit}
        table.append(row | {f"`{p['contender']}`": p[key] and p[key] / unit for p in peers})
    return _table(table)


def rows(file: str, columns: str, *patterns: str) -> str:
    """The rows of an example's file, with the columns whose headings match `columns`."""
    table: list[Row] = []
    for name, figures in _select(_read(file)["rows"], patterns).items():
        table.append({"work": name} | {k: v for k, v in figures.items() if fnmatchcase(k, columns)})
    return _table(table)


def headlines() -> str:
    def row(title: str, theirs: tuple[float, float], ours: tuple[float, float]) -> Row:
        return {
            "model": title,
            "before, ms": theirs[0],
            "hyperfuse, ms": ours[0],
            "before, peak MiB": theirs[1],
            "hyperfuse, peak MiB": ours[1],
            "speed-up": theirs[0] / ours[0],
        }

    table, record = [], _read("h100.json")
    for title, name, peer in HSTU_HEADLINES:
        (case,) = _cases(record, (name,)).values()
        by_contender = {each["contender"]: each for each in case["measurements"]}
        sides = by_contender[peer], by_contender["hyperfuse"]
        table.append(
            row(title, *((s["wall_microseconds"] / 1e3, s["peak_bytes"] / 2**20) for s in sides))
        )
    for title, name, ours, theirs in MHC_HEADLINES:
        found = _read("h100-transformers.json")["rows"][name]
        table.append(
            row(title, *((found[f"{s}, ms"], found[f"{s}, peak MiB"]) for s in (theirs, ours)))
        )
    return _table(table)
