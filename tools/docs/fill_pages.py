"""Rewrites the generated parts of the manual: the tutorials' code, and the benchmarks' tables.

A part runs from a comment such as `<!-- times h100.json 'mhc.pre/*' -->` to `<!-- end -->`. The
comment names one of `PARTS` and its arguments.
"""

import re
import shlex
from collections.abc import Callable
from pathlib import Path

import benchmark_tables

ROOT = Path(__file__).resolve().parents[2]
PART = re.compile(r"(<!-- ([^>]*?) -->\n).*?(<!-- end -->)", re.DOTALL)


def code(script: str, cell: str) -> str:
    """Returns the lines that follow `# %% cell` in a tutorial's script."""
    text = (ROOT / "examples/tutorials" / script).read_text(encoding="utf-8")
    cells = dict(re.findall(r"^# %% (\w+)\n(.*?)(?=^# %%|\Z)", text, re.DOTALL | re.MULTILINE))
    return f"```py\n{cells[cell].strip()}\n```"


PARTS: dict[str, Callable[..., str]] = {
    "code": code,
    "headlines": benchmark_tables.headlines,
    "machine": benchmark_tables.machine,
    "models": benchmark_tables.models,
    "rows": benchmark_tables.rows,
    "times": benchmark_tables.times,
}


def filled(text: str) -> str:
    def fill(part: re.Match[str]) -> str:
        name, *arguments = shlex.split(part[2])
        return f"{part[1]}\n{PARTS[name](*arguments)}\n\n{part[3]}"

    return PART.sub(fill, text)


if __name__ == "__main__":
    for page in (ROOT / "README.md", *ROOT.glob("docs/**/*.md")):
        text = page.read_text(encoding="utf-8")
        if (new_text := filled(text)) != text:
            page.write_text(new_text, encoding="utf-8")
