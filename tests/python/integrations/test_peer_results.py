"""The drop-ins against a few stored results of Meta's and NVIDIA's own PyTorch code.

peer_results.json names each source. The inputs are the `waves` below.
"""

import json
from pathlib import Path

import pytest
import torch
from torch.testing import assert_close

from hyperfuse.integrations import generative_recommenders, nvidia
from hyperfuse.nn import HSTULayer
from hyperfuse.nn._hstu.stu import STU_OPTIONS

STORED = json.loads(Path(__file__).with_name("peer_results.json").read_text(encoding="utf-8"))
OFFSETS, HEADS, SIZE = [0, 9, 15], 2, 2


def waves(number, *shape):
    count = torch.Size(shape).numel()
    return (torch.arange(count, dtype=torch.float64) * (0.7 + number)).sin().view(shape).float()


def rows(device):
    return [waves(number, OFFSETS[-1], HEADS, SIZE).to(device) for number in range(3)]


def as_tensors(options, device):
    return {
        name: torch.tensor(value, device=device) if name.startswith("num_") else value
        for name, value in options.items()
    }


def assert_stored(result, case):
    assert_close(result.flatten().cpu(), torch.tensor(case["result"]), rtol=1e-4, atol=2e-5)


def each_case(name):
    cases = STORED[name]["cases"]
    return pytest.mark.parametrize("case", cases, ids=[str(case["options"]) for case in cases])


@each_case("hstu_mha")
def test_meta_s_attention(device, case):
    offsets, options = torch.tensor(OFFSETS, device=device), as_tensors(case["options"], device)
    assert_stored(generative_recommenders.hstu_mha(9, 0.8, *rows(device), offsets, **options), case)


@each_case("STULayer")
def test_meta_s_layer(device, case):
    settings = STU_OPTIONS | {"max_seq_len": 9, "alpha": SIZE**-0.5} | case["options"]
    layer = HSTULayer(4, HEADS, SIZE, SIZE, **settings)
    shapes = case["weights"].items()
    layer.load_stu_state_dict({name: waves(i, *shape) for i, (name, shape) in enumerate(shapes)})
    x, offsets, targets = waves(9, OFFSETS[-1], 4), torch.tensor(OFFSETS), torch.tensor([3, 1])
    out = layer.to(device)(x.to(device), offsets.to(device), num_targets=targets.to(device))
    assert_stored(out, case)


@each_case("hstu_attn_varlen_func")
def test_nvidia_s_attention(device, case):
    offsets = torch.tensor(OFFSETS, dtype=torch.int32, device=device)
    options = as_tensors(case["options"], device)
    if options.pop("with_rab", False):
        options["rab"] = waves(3, 2, HEADS, 9, 9).to(device)
    batch = offsets, offsets, None, None, 9, 9
    assert_stored(nvidia.hstu_attn_varlen_func(*rows(device), *batch, alpha=0.8, **options), case)
