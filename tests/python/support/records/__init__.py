"""One record for each operator, which the general tests in tests/python/ops loop over.

A module of this package has them in its `RECORDS`.
"""

import inspect
import os
import pkgutil
from collections.abc import Callable, Collection
from dataclasses import dataclass, field
from functools import cache
from importlib import import_module
from itertools import cycle, islice, product
from typing import NamedTuple

from helpers import BF16, FP16, FP32

CASES = int(os.environ.get("DIFFERENTIAL_CASES", 12))
DTYPES = [BF16, FP16, FP32]
D = 8  # The width in a good call.


class Kernels(NamedTuple):
    """The kernels that some random calls must have reached."""

    on_cpu: Collection[str]
    on_gpu: Collection[str]
    on_sm90: Collection[str] = ()
    only_on_cuda: Collection[str] = ()


@dataclass
class Record:
    """A function, and how to test it.

    Attributes:
        operators: The registered ones that the good call runs, with and without gradients.
        good: From a sampler to every argument by name, small and in float32.
        formula: The same results in plain PyTorch.
        bad: For each maker of a good call, rows of an argument, its wrong value or how to make one,
            and the parts of the message that say what was expected and what came.
        random: Each takes a device and `Draws`, checks calls in float64, and returns `Kernels`.
        stress: Each makes, from a sampler, a function that returns results and gradients.
        other_forms: Changes to the good call, which reach the rest of `operators`.
    """

    function: Callable
    operators: Collection[str]
    good: Callable
    formula: Callable
    bad: dict[Callable, list[tuple]]
    random: dict[str, Callable]
    stress: dict[str, Callable] = field(default_factory=dict)
    other_forms: Collection[dict] = ()


@cache
def load_records():
    modules = (import_module(f"records.{each.name}") for each in pkgutil.iter_modules(__path__))
    return {record.function.__name__: record for each in modules for record in each.RECORDS}


def in_turn(*choices):
    """Yields every combination, and again until there are CASES."""
    combinations = list(product(*choices))
    return islice(cycle(combinations), max(CASES, len(combinations)))


def sized(*shape):
    return lambda tensor: tensor.new_zeros(()).expand(shape)


def with_defaults(function, given):
    parameters = inspect.signature(function).parameters.values()
    named = (each for each in parameters if "VAR" not in each.kind.name)
    return {each.name: given.get(each.name, each.default) for each in named}
