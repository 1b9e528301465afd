"""Seeded random calls of every operator, in every type, layout and setting, against float64.

Each test draws calls of one kind, and asserts that they reached that kind's kernels.
DIFFERENTIAL_CASES sets how many calls it makes at least.
"""

from random import Random

import pytest
import torch

from helpers import LAYOUTS
from hyperfuse._torch.library import active_backend
from records import load_records

RANDOM = {name: each for record in load_records().values() for name, each in record.random.items()}


class Draws(Random):
    def either(self, *values):
        return self.choice(values)

    def layout(self):
        return self.choice([torch.clone, *LAYOUTS])


@pytest.mark.parametrize("name", RANDOM)
def test_random_calls(device, name, kernels, record_property):
    # The seed depends on the kind of call and the back end, and not on this function's name.
    backend, (kind, *variant) = active_backend(device), name.split("-")
    expected = RANDOM[name](device, Draws(f"test_{kind}[{'-'.join([backend, *variant])}]"))
    record_property("kernels", dict(kernels.counts))
    if backend == "sm90":
        assert kernels.names("sm90") >= set(expected.on_sm90)
    if backend == "cuda":
        assert kernels.names("cuda") >= set(expected.only_on_cuda)
    if device.type == "cpu":
        assert kernels.names(backend) >= set(expected.on_cpu)
    else:
        assert kernels.names("cuda") | kernels.names("sm90") >= set(expected.on_gpu)
