"""The source tree's shape, and the one way in which its includes run."""

import re

import pytest

from manual import ROOT

SOURCE = ROOT / "src"
pytestmark = pytest.mark.skipif(not SOURCE.exists(), reason="needs the sources")

FAMILIES = ("mhc", "hstu")
# What each folder may include beside itself. `hyperfuse` is the public headers.
SHARED = {
    "ptx": set(),
    "core": {"hyperfuse"},
    "math": {"core", "ptx"},
    "simd": {"hyperfuse", "core"},
    "gpu": {"hyperfuse", "core", "ptx"},
}
# The same for a family's folders, which may all include its top-level headers and formulas/.
OF_FAMILY = {
    "": set(),
    "formulas": set(),
    "reference": set(),
    "simd": {"simd"},
    "cpu": {"simd", "{}/simd"},
    "gpu": {"gpu", "ptx"},
    "sm80": {"gpu", "ptx", "{}/gpu"},
    "sm90": {"gpu", "ptx", "{}/gpu"},
    "plan": {"{}/gpu", ""},
}


def folder_of(path):
    *folders, _ = path.split("/")
    return "/".join(folders[: 2 if folders[:1] and folders[0] in FAMILIES else 1])


def may_include(folder):
    if folder in SHARED:
        return {folder, *SHARED[folder]}
    family, _, inner = folder.partition("/")
    common = {"hyperfuse", "core", "math", family, f"{family}/formulas"}
    return {folder, *common, *(each.format(family) for each in OF_FAMILY[inner])}


def wrong_includes(path, text):
    included = re.findall(r'^#include "(.*)"', text, re.MULTILINE)
    return [each for each in included if folder_of(each) not in may_include(folder_of(path))]


def sources():
    paths = (path for path in SOURCE.glob("*/**/*") if path.is_file())
    return {path.relative_to(SOURCE).as_posix(): path.read_text(encoding="utf-8") for path in paths}


def test_includes_run_one_way():
    wrong = {path: wrong_includes(path, text) for path, text in sources().items()}
    assert len(wrong) > 100
    assert {path: found for path, found in wrong.items() if found} == {}


@pytest.mark.parametrize(
    ("path", "included"),
    [
        ("core/call.cpp", "gpu/runtime.hpp"),
        ("ptx/tma.cuh", "core/portable.hpp"),
        ("simd/isa/avx2.hpp", "hstu/formulas/buckets.hpp"),
        ("gpu/launch.cuh", "mhc/params.hpp"),
        ("mhc/sm90/pre_fwd.cu", "mhc/sm80/pre.hpp"),
        ("mhc/cpu/post.cpp", "hstu/params.hpp"),
        ("hstu/params.hpp", "gpu/exact_sums.hpp"),
    ],
)
def test_a_wrong_include_is_noticed(path, included):
    assert wrong_includes(path, f'#include "{included}"') == [included]


@pytest.mark.parametrize("family", FAMILIES)
def test_the_families_have_one_shape(family):
    assert {path.name for path in (SOURCE / family).iterdir() if path.is_dir()} == {*OF_FAMILY} - {
        ""
    }
    assert {"params.hpp", "backends.hpp"} <= {path.name for path in (SOURCE / family).iterdir()}


def test_instructions_are_written_only_in_ptx_and_isa():
    with_assembly = (
        path for path, text in sources().items() if re.search(r'\basm\b[^;]*?\(\s*"[^"]', text)
    )
    assert [path for path in with_assembly if not path.startswith(("ptx/", "simd/isa/"))] == []
