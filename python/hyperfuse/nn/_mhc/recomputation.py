"""Refuses to recompute sublayers that keep a cache, which a second run would add to again."""

from collections.abc import Callable, Iterable, Iterator
from types import ModuleType
from typing import Any

from torch import Tensor, nn

from hyperfuse._torch.private import version_of


def _contents(value: Any, seen: set[int]) -> Iterator[Any]:
    """Finds the tensors that can be reached from it, each with its version."""
    if id(value) in seen or isinstance(value, type | ModuleType):
        return
    seen.add(id(value))
    if isinstance(value, Tensor):
        yield value, version_of(value)
        return
    members: Iterable[Any]
    if isinstance(value, nn.Module):
        members = value.buffers()
    elif isinstance(value, dict):
        members = value.values()
    else:
        is_listed = isinstance(value, list | tuple)
        members = value if is_listed else getattr(value, "__dict__", {}).values()
    for member in members:
        yield from _contents(member, seen)


def _caches_of(sublayers: Iterable[nn.Module]) -> list[Any]:
    """A bare tensor that has no gradient is more likely a table, such as of rotary angles."""
    return [
        value
        for sublayer in sublayers
        for module in sublayer.modules()
        for name, value in vars(module).items()
        if "cache" in name and (not isinstance(value, Tensor) or value.requires_grad)
    ]


def run_unless_caching(run: Callable[[], Any], sublayers: list[nn.Module], arguments: Any) -> Any:
    """Raises if `run` changes a tensor in the sublayers' further `arguments` or their caches."""
    before = list(_contents((arguments, _caches_of(sublayers)), set()))
    result = run()
    after = list(_contents((arguments, _caches_of(sublayers)), set()))
    if [(id(x), version) for x, version in before] != [(id(x), version) for x, version in after]:
        raise ValueError(
            "checkpoint_every: expected 0 for sublayers that add to a cache or to their arguments, "
            "which recomputing would do twice, got more. Pass no cache, or use torch.no_grad()"
        )
    return result
