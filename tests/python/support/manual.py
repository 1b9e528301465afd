"""The manual's pages, and the examples in them."""

import re
from pathlib import Path

from programs import run_program

ROOT = Path(__file__).parents[3]
PAGES = {page.name: page for page in [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]}


def examples(page, language):
    text = PAGES[page].read_text(encoding="utf-8")
    return re.findall(rf"```{language}\n(.*?)```", text, re.DOTALL)


def fragment(page, containing):
    """Returns a `py` block, which needs a GPU, another framework or names from before it."""
    (code,) = (each for each in examples(page, "py") if containing in each)
    return code


def run_example(code, **names):
    """Returns what it defined."""
    exec(code, names)
    return names


def run_tutorial(script):
    """Returns what it printed."""
    done = run_program(ROOT / "examples/tutorials" / script)
    assert done.returncode == 0, done.stderr
    return done.stdout
