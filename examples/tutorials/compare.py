"""What the `in_*.py` scripts do after their one line: check the result, and show what ran."""

# %% compare
from collections import Counter
from collections.abc import Callable

import torch

import hyperfuse


def compare(run: Callable[[], torch.Tensor], before: torch.Tensor) -> None:
    torch.testing.assert_close(run(), before, atol=2e-2 * float(before.abs().max()), rtol=0)
    operators = Counter(choice.operator for choice in hyperfuse.explain(run))
    assert operators, "nothing ran on hyperfuse"
    print("The result is the same, and hyperfuse ran", dict(operators))
