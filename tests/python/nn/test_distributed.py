"""Several processes. They start once for all the checks in two_ranks.py, or in many_ranks.py."""

import os
import sys

import pytest
import torch

import many_ranks
import two_ranks
from programs import run_program

pytestmark = pytest.mark.large


def run(module, ranks, *arguments):
    with_helpers = os.environ | {"PYTHONPATH": os.pathsep.join(sys.path)}
    return run_program(module.__file__, *arguments, ranks=ranks, env=with_helpers)


@pytest.fixture(scope="module")
def done():
    return run(two_ranks, 2)


@pytest.mark.parametrize("label", two_ranks.CHECKS)
def test_on_two_ranks(done, label):
    for rank in (0, 1):
        assert f"passed {label} on rank {rank}" in done.stdout, done.stderr


@pytest.mark.parametrize("kind", ["cpu", "cuda"])
@pytest.mark.parametrize("ranks", [2, 3, 4])
def test_on_many_ranks(ranks, kind):
    if kind == "cuda" and not torch.cuda.is_available():
        pytest.skip("needs a GPU")
    done = run(many_ranks, ranks, kind)
    assert done.returncode == 0, done.stderr
    labels = [*many_ranks.CHECKS, *(many_ranks.CPU_CHECKS if kind == "cpu" else ())]
    passed = {f"passed {label} on rank {rank}" for label in labels for rank in range(ranks)}
    assert passed <= set(done.stdout.splitlines())
