"""Functions made from source text, as `dataclasses` makes them.

They are for eager calls, where a loop over the arguments would take longer than a launch.
"""

from collections.abc import Callable
from textwrap import indent
from typing import Any


def define(name: str, parameters: str, body: str, **names: object) -> Callable[..., Any]:
    """Compiles `def name(parameters): body`, where the body may use `names`."""
    source = (
        f"def close_over({', '.join(names)}):\n"
        f"    def {name}({parameters}):\n{indent(body, ' ' * 8)}\n"
        f"    return {name}"
    )
    scope: dict[str, Any] = {}
    # `torch.compile` needs the globals to be a real module's.
    exec(compile(source, f"<hyperfuse {name}>", "exec"), globals(), scope)
    function: Callable[..., Any] = scope["close_over"](**names)
    return function
