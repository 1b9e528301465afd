"""The source tree's shape, and the one way in which its includes and imports run."""

import ast
import re

import pytest

from manual import ROOT

SOURCE, PACKAGE = ROOT / "src", ROOT / "python" / "hyperfuse"
pytestmark = pytest.mark.skipif(not SOURCE.exists(), reason="needs the sources")

# What each general folder may include beside itself. `hyperfuse` is the public headers. Any other
# folder is a family, which holds `common` and a folder for each operator.
GENERAL = {
    "hyperfuse": set(),
    "ptx": set(),
    "core": {"hyperfuse"},
    "math": {"core", "ptx"},
    "simd": {"hyperfuse", "core", "math"},
    "gpu": {"hyperfuse", "core", "math", "ptx"},
}
# The names in an operator's folder, and the back ends' names that each may include.
PARTS = {
    **{name: set() for name in ("arguments", "params", "formulas")},
    **{name: {name} for name in ("reference", "simd")},
    "cpu": {"cpu", "simd"},
    **{name: {name, "gpu", "ptx"} for name in ("gpu", "sm80", "sm90")},
    "plan": {"plan", "gpu", "sm80"},
}
BACK_ENDS = set().union(*PARTS.values())
USES = {
    "mhc/pre": {"mhc/post"},
    "mhc/broadcast": {"mhc/pre"},
    "mhc/logits": {"mhc/pre"},
    "hstu/admit": {"hstu/attention"},
    "hstu/layer": {"hstu/attention", "hstu/norm", "hstu/target_rows"},
    "hstu/stack": {"hstu/layer"},
}
LEVELS = [
    {"_reference"},
    {"_torch"},
    None,  # The packages of operators: any other name.
    {"nn", "compat"},
    {"integrations", "distributed"},
    {"_cli", "_migrations", "__init__", "__main__"},
]


def place_of(path):
    """Returns the general folder or the operator, and the name within it."""
    first, *rest = path.replace("/paged/", "/").split("/")
    if first in GENERAL:
        return first, first
    return f"{first}/{rest[0]}", "".join(rest[1:2]).partition(".")[0]


def may_include(path, included):
    (owner, part), (other, other_part) = place_of(path), place_of(included)
    if owner in GENERAL:
        return other in {owner, *GENERAL[owner]}
    family = owner.partition("/")[0]
    is_near = other in {owner, f"{family}/common", *GENERAL, *USES.get(owner, ())}
    return is_near and (other_part not in BACK_ENDS or other_part in PARTS.get(part, ()))


def files(folder, pattern):
    paths = (path for path in folder.glob(pattern) if path.is_file())
    return {path.relative_to(folder).as_posix(): path.read_text(encoding="utf-8") for path in paths}


def test_includes_run_one_way():
    pairs = [
        (path, included)
        for path, text in files(SOURCE, "*/**/*").items()
        for included in re.findall(r'^#include "(.*)"', text, re.MULTILINE)
    ]
    assert len(pairs) > 300
    assert [pair for pair in pairs if not may_include(*pair)] == []


@pytest.mark.parametrize(
    ("path", "included"),
    [
        ("core/call.cpp", "gpu/runtime.hpp"),
        ("ptx/tma.cuh", "core/portable.hpp"),
        ("gpu/sm90/tile.cuh", "hstu/attention/gpu/mainloop.hpp"),
        ("mhc/pre/sm90/pre_fwd.cu", "mhc/pre/sm80/pre.hpp"),
        ("mhc/post/cpu.cpp", "mhc/pre/params.hpp"),
        ("mhc/post/cpu.cpp", "hstu/common/buckets.hpp"),
        ("mhc/common/cpu.hpp", "mhc/post/params.hpp"),
        ("hstu/norm/params.hpp", "gpu/exact_sums.hpp"),
    ],
)
def test_a_wrong_include_is_noticed(path, included):
    assert not may_include(path, included)


def test_every_operator_s_folder_has_the_same_names():
    places = {place_of(path) for path in files(SOURCE, "*/**/*")}
    of_operators = {each for each in places if "/" in each[0] and not each[0].endswith("common")}
    assert {part for _, part in of_operators} == PARTS.keys()
    for owner, _ in of_operators:
        assert {(owner, "arguments"), (owner, "plan")} <= of_operators


def test_the_binding_names_no_family():
    families = {path.name for path in SOURCE.iterdir() if path.is_dir()} - GENERAL.keys()
    text = "".join(files(ROOT / "bindings", "**/*pp").values())
    assert families
    assert [name for name in families if name in text] == []


def test_instructions_are_written_only_in_ptx_and_isa():
    sources = files(SOURCE, "*/**/*").items()
    with_assembly = (path for path, text in sources if re.search(r'\basm\b[^;]*?\(\s*"[^"]', text))
    assert [path for path in with_assembly if not path.startswith(("ptx/", "simd/isa/"))] == []


def level_of(name):
    return next((i for i, names in enumerate(LEVELS) if name in (names or ())), LEVELS.index(None))


def wrong_imports(path, text):
    own = path.partition("/")[0].removesuffix(".py")
    wrong = []
    for node in ast.walk(ast.parse(text)):
        if isinstance(node, ast.ImportFrom | ast.Import):
            prefix = f"{node.module}." if isinstance(node, ast.ImportFrom) else ""
            for alias in node.names:
                top, other, *_ = (*f"{prefix}{alias.name}".split("."), "__init__")
                is_top_level = level_of(own) == level_of(other) == len(LEVELS) - 1
                is_below = other == own or level_of(other) < level_of(own) or is_top_level
                wrong += [other] * (top == "hyperfuse" and not is_below)
    return wrong


def test_imports_run_one_way():
    wrong = {path: wrong_imports(path, text) for path, text in files(PACKAGE, "**/*.py").items()}
    assert len(wrong) > 50
    assert {path: names for path, names in wrong.items() if names} == {}


@pytest.mark.parametrize(
    ("path", "line"),
    [
        ("_torch/library.py", "from hyperfuse import mhc"),
        ("mhc/_pre.py", "from hyperfuse.hstu._norm import silu"),
        ("nn/_checks.py", "import hyperfuse"),
        ("nn/_checks.py", "from hyperfuse._migrations import State"),
        ("_reference/mhc.py", "from hyperfuse._torch.checked import checked"),
    ],
)
def test_a_wrong_import_is_noticed(path, line):
    assert wrong_imports(path, line)


def test_pytorch_s_private_names_are_in_one_file():
    of_objects = "handle|schema|version|ragged_idx|compiled_call_impl|current_level|\\w*_hooks"
    private = re.compile(rf"\btorch(\.\w+)*\._[a-zA-Z]|from torch.* import _|\._({of_objects})\b")
    with_names = [path for path, text in files(PACKAGE, "**/*.py").items() if private.search(text)]
    assert with_names == ["_torch/private.py"]
