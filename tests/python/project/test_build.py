"""What configuring makes of nvcc and of the machine's GPUs, and the version."""

import re
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

import hyperfuse
from manual import ROOT

CMAKE = shutil.which("cmake", path=Path(sys.executable).parent) or shutil.which("cmake")
SCRIPT = ROOT / "cmake/check_nvcc.cmake"
pytestmark = pytest.mark.skipif(
    not CMAKE or not SCRIPT.exists(), reason="needs CMake and the sources"
)


@pytest.mark.parametrize(("version", "is_refused"), [("12.6.85", True), ("12.8.61", False)])
def test_an_old_nvcc_is_refused_with_a_way_out(version, is_refused):
    line = [CMAKE, f"-DCMAKE_CUDA_COMPILER_VERSION={version}", "-P", SCRIPT]
    done = subprocess.run(line, capture_output=True, text=True, check=False)
    assert (done.returncode != 0) == is_refused
    assert ("12.8" in done.stderr and "-DHYPERFUSE_CUDA=OFF" in done.stderr) == is_refused


def configure_architectures(folder, setting, gpus, *options):
    """`gpus` is what nvidia-smi prints, or None if it is not installed."""
    if gpus is not None:
        (folder / "nvidia-smi").write_text(f"#!/bin/sh\nprintf '{gpus}'\n")
        (folder / "nvidia-smi").chmod(0o755)
    script = folder / "script.cmake"
    script.write_text(f'include({ROOT}/cmake/architectures.cmake)\nmessage("${{architectures}}")')
    settings = [f"-DHYPERFUSE_CUDA_ARCHITECTURES={setting}", "-DCMAKE_CUDA_COMPILER=nvcc", *options]
    line = [CMAKE, *settings, "-P", script]
    return subprocess.run(line, env={"PATH": folder}, capture_output=True, text=True, check=False)


@pytest.mark.parametrize(
    ("setting", "gpus", "expected"),
    [
        ("native", None, ""),
        ("native", "No devices were found\n", ""),
        ("native", "7.5\n", ""),
        ("native", "9.0\n9.0\n", "90"),
        ("native", "8.9\n7.5\n12.0\n", "89;120"),
        ("all", None, "80;90;100;120"),
        ("80;90", "12.0\n", "80;90"),
    ],
)
def test_the_gpus_that_are_built_for(tmp_path, setting, gpus, expected):
    done = configure_architectures(tmp_path, setting, gpus)
    assert (done.returncode, done.stderr.strip()) == (0, expected)


@pytest.mark.parametrize(("setting", "message"), [("native", "got none"), ("75", "got 75")])
def test_cuda_without_a_gpu_to_build_for_is_refused(tmp_path, setting, message):
    done = configure_architectures(tmp_path, setting, None, "-DHYPERFUSE_CUDA=ON")
    assert done.returncode != 0
    assert message in " ".join(done.stderr.split())


def test_the_changelog_starts_with_this_version():
    headings = re.findall(r"^## (\d.*)", (ROOT / "CHANGELOG.md").read_text("utf-8"), re.MULTILINE)
    assert headings[0] == hyperfuse.__version__
