"""DDP, FSDP2 and DTensor on two processes. They start once, for all the checks in two_ranks.py."""

import os
import sys

import pytest

import two_ranks
from programs import run_program

pytestmark = pytest.mark.large


@pytest.fixture(scope="module")
def done():
    with_helpers = os.environ | {"PYTHONPATH": os.pathsep.join(sys.path)}
    return run_program(two_ranks.__file__, ranks=2, env=with_helpers)


@pytest.mark.parametrize("label", two_ranks.CHECKS)
def test_on_two_ranks(done, label):
    for rank in (0, 1):
        assert f"passed {label} on rank {rank}" in done.stdout, done.stderr
