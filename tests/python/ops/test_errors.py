"""A wrong argument is a ValueError that names it, what was expected and what came."""

import re

import pytest
import torch

from hyperfuse import mhc
from hyperfuse._cli.samples import Sampler
from hyperfuse._torch.library import active_backend
from records import load_records

BAD = {
    f"{name}-{row[0]}-{number}-{index}": (make, *row)
    for name, record in load_records().items()
    for number, (make, rows) in enumerate(record.bad.items())
    for index, row in enumerate(rows)
}


def good_call(name, sampler):
    return next(iter(load_records()[name].bad))(sampler)


@pytest.mark.parametrize(("make", "argument", "wrong", "expected", "got"), BAD.values(), ids=BAD)
def test_wrong_argument(sampler, make, argument, wrong, expected, got):
    assert not torch.is_tensor(wrong), "make it from the good value, which is on the right device"
    operator, arguments = make(sampler)
    arguments[argument] = wrong(arguments[argument]) if callable(wrong) else wrong
    message = f"^{argument}: expected .*{re.escape(expected)}.*, got {re.escape(got)}"
    with pytest.raises(ValueError, match=message):
        operator(**arguments)


@pytest.mark.parametrize("name", [*mhc.__all__, "attention", "time_bias", "gated_norm"])
def test_wrong_device(gpu, name):
    for make in load_records()[name].bad:
        operator, arguments = make(Sampler(gpu))
        tensors = [key for key, value in arguments.items() if torch.is_tensor(value)]
        tensors.remove("x" if "x" in tensors else tensors[0])  # It decides the device.
        for key in tensors:
            with pytest.raises(
                ValueError, match=f"{key}: expected a tensor on cuda:0, got one on cpu"
            ):
                operator(**arguments | {key: arguments[key].cpu()})


def test_wrong_norm_weight(sampler):
    operator, arguments = good_call("pre", sampler)
    with pytest.raises(ValueError, match=r"out_norm_weight: expected .*\[16\], got \[4, 16\]"):
        operator(**arguments, out_norm_weight=sampler.normal(4, 16))


def test_float64_is_refused_on_the_gpu(gpu):
    operator, arguments = good_call("pre", Sampler(gpu))
    with pytest.raises(ValueError, match=r"x: expected .* or float32, got float64"):
        operator(**arguments | {"x": arguments["x"].double()})


@pytest.mark.parametrize("backend", ["fastest", "SM90", "avx1024"])
@pytest.mark.parametrize("name", ["pre", "post", "attention"])
def test_unknown_back_end(name, backend, monkeypatch):
    operator, arguments = good_call(name, Sampler("cpu"))
    monkeypatch.setenv("HYPERFUSE_BACKEND", backend)
    with pytest.raises(ValueError, match=f"HYPERFUSE_BACKEND: expected .*reference.*got {backend}"):
        operator(**arguments)


@pytest.mark.skipif(torch.cuda.is_available(), reason="needs a machine without a GPU")
def test_unavailable_back_end(monkeypatch):
    monkeypatch.setenv("HYPERFUSE_BACKEND", "cuda")
    with pytest.raises(
        ValueError, match=r"available here \(reference(, avx2|, avx512|, neon)*\), got cuda"
    ):
        active_backend(torch.device("cpu"))


def test_a_cap_holds_for_its_own_kind_of_device(hopper, monkeypatch):
    best = active_backend(torch.device("cpu"))
    for cap, on_gpu in (("sm90", "sm90"), ("cuda", "cuda"), ("reference", "sm90"), ("", "sm90")):
        monkeypatch.setenv("HYPERFUSE_BACKEND", cap)
        assert active_backend(hopper) == on_gpu
        assert active_backend(torch.device("cpu")) == (cap if cap == "reference" else best)
