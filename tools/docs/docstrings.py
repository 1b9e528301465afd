"""A Griffe extension for two habits of our docstrings, which the API reference would not know."""

import re
from typing import Any

import griffe

# An entry such as "weight, bias: `[dim]`.", with its further lines.
SHARED_ENTRY = re.compile(r"^    ([*\w]+(?:, [*\w]+)+):(.*(?:\n {8}.*)*)", re.MULTILINE)
PUBLIC_NAME = re.compile(r"`((?:compat|distributed|hstu|jagged|mhc|nn|retrieval)\.[\w.]+)`")


class Docstrings(griffe.Extension):
    """Gives each argument an entry of its own, and makes a link of a name such as `mhc.pre`."""

    def on_instance(self, *, obj: griffe.Object, **_: Any) -> None:
        if obj.docstring:
            text = SHARED_ENTRY.sub(_one_for_each, obj.docstring.value)
            obj.docstring.value = PUBLIC_NAME.sub(r"[`\1`][hyperfuse.\1]", text)


def _one_for_each(entry: re.Match[str]) -> str:
    return "\n".join(f"    {name}:{entry[2]}" for name in entry[1].split(", "))
