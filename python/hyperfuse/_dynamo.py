"""`torch.compiler.assume_constant_result`, without its slow import of Dynamo."""

from typing import TypeVar

_Function = TypeVar("_Function")


def assume_constant_result(function: _Function) -> _Function:
    vars(function)["_dynamo_marked_constant"] = True
    return function
