"""Operators under `torch.jit.trace`.

The tracer refuses an operator that has an optional result, and takes every size for a constant.
It can call a TorchScript function that has neither fault, so each call gets one.
"""

from collections.abc import Callable
from functools import lru_cache
from typing import Any

import torch
from torch import Tensor

from hyperfuse._torch.private import UNWRAP_OPTIONAL, script_function_from_graph


def call_traced(
    name: str,
    arguments: dict[str, Any],
    tensor_names: tuple[str, ...],
    result_names: tuple[str, ...],
    shapes: Callable[..., dict[str, Any]],
) -> dict[str, Any]:
    """`arguments` are all of the operator's, in their order."""
    inputs = {key: each for key, each in arguments.items() if isinstance(each, Tensor)}
    sizes = {key: int(each) for key, each in inputs.items() if key not in tensor_names}
    passed = (
        f"int({key})" if key in sizes else key if key in inputs else repr(each)
        for key, each in arguments.items()
    )
    expected = shapes(**arguments | sizes)
    present = {key: i for i, key in enumerate(result_names) if expected.get(key) is not None}
    results = (f"{UNWRAP_OPTIONAL}(r[{i}])" for i in present.values())
    function = _compile(
        f"def call({', '.join(inputs)}):\n"
        f"    r = torch.ops.hyperfuse.{name}({', '.join(passed)})\n"
        f"    return ({', '.join(results) if len(result_names) > 1 else 'r'},)\n"
    )
    return dict.fromkeys(result_names) | dict(zip(present, function(*inputs.values()), strict=True))


@lru_cache(256)
def _compile(source: str) -> Any:
    jit: Any = torch.jit  # Later versions of torch have no TorchScript.
    # A saved trace finds only the functions under `__torch__`.
    return script_function_from_graph(
        "__torch__.hyperfuse.call", jit.CompilationUnit(source).call.graph
    )
