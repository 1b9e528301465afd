"""Draws a record's speed-ups: a bar for each case, against the fastest peer that was timed."""

from dataclasses import dataclass
from importlib.util import find_spec
from pathlib import Path

from hyperfuse._cli.bench.report import Record, check_can_create

_FORMATS = (".svg", ".png", ".pdf")
# These do other or less work, so they stand in only where no peer does the same.
_YARDSTICKS = frozenset({"add", "causal", "copy", "fill", "mul", "parts", "sum", "unbiased"})
_PEER_NAMES = {
    "bf16": "itself, in bf16",
    "causal": "itself, causal",
    "compile": "torch.compile",
    "contiguous": "itself, no pages",
    "cudnn": "cuDNN softmax",
    "expanded": "itself, heads expanded",
    "flash": "FlashAttention 2",
    "liger": "Liger",
    "megatron": "Megatron-Core",
    "te": "TransformerEngine",
    "vllm": "vLLM",
    "meta": "Meta's Triton",
    "nvidia": "NVIDIA's kernel",
    "parts": "its products and attention",
    "scalar": "itself, one context",
    "slots": "itself, with slots",
    "thousand": "itself, 1000 users",
    "unbiased": "itself, no bias",
}
_WIN, _LOSS = "#2166ac", "#d6604d"


@dataclass(frozen=True)
class _Bar:
    case: str
    microseconds: float
    peer: str
    speed_up: float


def check_can_draw(path: Path) -> None:
    if path.suffix.lower() not in _FORMATS:
        raise ValueError(f"--figure: expected a name ending in {', '.join(_FORMATS)}, got {path}")
    check_can_create("--figure", path)
    if find_spec("matplotlib") is None:
        raise ValueError("--figure: expected matplotlib, got none; run `pip install matplotlib`")


def _bar(case: Record) -> _Bar | None:
    times = {row["contender"]: row["microseconds"] for row in case["measurements"]}
    ours = times.pop("hyperfuse", None)
    peers = [name for name, time in times.items() if time]
    if not ours or not peers:
        return None
    peer = min(peers, key=lambda name: (name in _YARDSTICKS, times[name]))
    return _Bar(case["name"], ours, _PEER_NAMES.get(peer, peer), times[peer] / ours)


def draw(record: Record, path: Path) -> None:
    from matplotlib import rc_context
    from matplotlib.figure import Figure

    bars = [bar for case in record["cases"] if (bar := _bar(case))]
    if not bars:
        raise ValueError("--figure: expected a case timed for hyperfuse and a peer, got none")
    # Text stays text, and the same record gives the same drawing.
    with rc_context({"text.parse_math": False, "svg.fonttype": "none", "svg.hashsalt": ""}):
        figure = Figure(figsize=(6, 0.5 + 0.3 * len(bars)))
        axes = figure.subplots()
        speed_ups = [bar.speed_up for bar in bars]
        colours = [_WIN if speed_up >= 1 else _LOSS for speed_up in speed_ups]
        axes.barh(range(len(bars)), [each - 1 for each in speed_ups], left=1, color=colours)
        for row, bar in enumerate(bars):
            label = f"{bar.speed_up:.2f} \N{MULTIPLICATION SIGN} {bar.peer}"
            axes.annotate(
                f"{label} (ours {bar.microseconds:,.1f} \N{MICRO SIGN}s)",
                (max(bar.speed_up, 1), row),
                xytext=(4, 0),
                textcoords="offset points",
                va="center",
            )
        axes.set_xscale("log", base=2)
        axes.xaxis.set_major_formatter("{x:g}")
        axes.set_yticks(range(len(bars)), [bar.case for bar in bars])
        axes.set_ylim(len(bars) - 0.5, -0.5)
        axes.axvline(1, color="black", linewidth=0.8)
        axes.spines[["top", "right"]].set_visible(False)
        axes.set_xlabel("speed-up over the fastest peer")
        axes.set_title(f"{record['device']}, torch {record['versions']['torch']}")
        figure.savefig(path, bbox_inches="tight")
