"""Finding the host's code, and leaving work to it."""

from functools import cache
from importlib import import_module
from typing import Any

from torch import Tensor

from hyperfuse._torch.explain import note_route
from hyperfuse.integrations._hosts import falls_back

RESEARCH = "generative_recommenders.research"


@cache
def research(module: str) -> Any:
    return import_module(f"{RESEARCH}.{module}")


def is_left_to_host(what: str, like: Tensor, reason: str) -> bool:
    """Tells `explain` the reason and warns of it once, if there is one."""
    if reason:
        note_route(what, like, "host", reason)
    return falls_back("generative-recommenders", reason)
