"""The manual's pages, and the examples in them."""

import re
from pathlib import Path

ROOT = Path(__file__).parents[3]
PAGES = {page.name: page for page in [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]}


def examples(page, language):
    text = PAGES[page].read_text(encoding="utf-8")
    return re.findall(rf"```{language}\n(.*?)```", text, re.DOTALL)


def run_example(code):
    """Returns what it defined."""
    names = {}
    exec(code, names)
    return names
