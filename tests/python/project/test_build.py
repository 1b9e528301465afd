"""What configuring says about nvcc."""

import shutil
import subprocess
import sys
from pathlib import Path

import pytest

from manual import ROOT

CMAKE = shutil.which("cmake", path=Path(sys.executable).parent) or shutil.which("cmake")
SCRIPT = ROOT / "cmake/check_nvcc.cmake"


@pytest.mark.skipif(not CMAKE or not SCRIPT.exists(), reason="needs CMake and the sources")
@pytest.mark.parametrize(("version", "is_refused"), [("12.6.85", True), ("12.8.61", False)])
def test_an_old_nvcc_is_refused_with_a_way_out(version, is_refused):
    line = [CMAKE, f"-DCMAKE_CUDA_COMPILER_VERSION={version}", "-P", SCRIPT]
    done = subprocess.run(line, capture_output=True, text=True, check=False)
    assert (done.returncode != 0) == is_refused
    assert ("12.8" in done.stderr and "-DHYPERFUSE_CUDA=OFF" in done.stderr) == is_refused
