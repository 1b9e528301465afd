"""What holds for every plug-in, whether or not its host is installed."""

import subprocess
import sys
from types import SimpleNamespace

import pytest
import torch

from hyperfuse.integrations import _hosts, vllm


def test_importing_hyperfuse_or_finding_the_vllm_plug_in_imports_no_host(monkeypatch):
    monkeypatch.delenv("HYPERFUSE_VLLM", raising=False)
    program = (
        "import sys, hyperfuse.integrations.vllm as plugin; plugin.register()\n"
        "assert not {'transformers', 'megatron', 'torchtitan', 'vllm', 'rectools'} & {*sys.modules}"
    )
    subprocess.run([sys.executable, "-c", program], check=True)


def test_the_vllm_switch_refuses_another_value(monkeypatch):
    monkeypatch.setenv("HYPERFUSE_VLLM", "yes")
    with pytest.raises(ValueError, match="HYPERFUSE_VLLM: expected 0 or 1, got 'yes'"):
        vllm.register()


@pytest.mark.parametrize(
    ("version", "is_taken"),
    [
        ("0.9", True),
        ("0.10.2rc1+cpu", True),
        ("0.11.0.dev3", False),
        ("0.8.9", False),
        ("dev", False),
    ],
)
def test_versions_compare_as_numbers(version, is_taken, monkeypatch):
    monkeypatch.setitem(sys.modules, "host", SimpleNamespace(__version__=version))
    if is_taken:
        assert _hosts.require("host", least="0.9", below="0.11") is None
    else:
        with pytest.raises(ImportError, match=f"from 0.9 and below 0.11, got {version}"):
            _hosts.require("host", least="0.9", below="0.11")


def test_another_kind_of_device_is_a_reason_to_fall_back():
    assert _hosts.why_not_mhc(torch.device("cpu"), 8, 100) == ""
    assert "mps" in _hosts.why_not_mhc(torch.device("mps"), 4)
