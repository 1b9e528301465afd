"""The manual's examples run, its generated parts are current, and its reference is whole."""

import json
import re
import shutil
import subprocess
from importlib import import_module

import pytest
from torch.testing import assert_close

from manual import PAGES, ROOT, examples, fragment, run_example

in_a_checkout = pytest.mark.skipif(not (ROOT / "include").exists(), reason="needs the sources")


@pytest.fixture
def docs_tool(monkeypatch):
    monkeypatch.syspath_prepend(ROOT / "tools/docs")
    return import_module


def each_example(language):
    found = [pytest.param(code, id=page) for page in PAGES for code in examples(page, language)]
    return pytest.mark.parametrize("code", found)


@each_example("python")
def test_example_runs(code):
    if "from transformers" in code:
        pytest.importorskip("transformers")
    run_example(code)


@pytest.mark.large
def test_the_packaged_example(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    names = run_example(*examples("deployment.md", "python"))
    scores = run_example(fragment("deployment.md", "aoti_"), **names)["scores"]
    assert_close(scores, names["exported"](*names["inputs"]))


def test_the_captured_example(gpu):
    names = run_example(*examples("deployment.md", "python"))
    names["model"].cache.reset_parameters()
    expected = names["model"](*names["inputs"])
    names = run_example(fragment("deployment.md", "CUDAGraph"), **names)
    assert_close(names["scores"].cpu(), expected, atol=1e-4, rtol=1e-4)
    assert names["model"].cache.lengths.tolist() == [4, 3]


@in_a_checkout
@pytest.mark.skipif(not shutil.which("c++"), reason="needs a C++ compiler")
@each_example("cpp")
def test_cpp_example_compiles(code):
    line = ["c++", "-std=c++20", "-fsyntax-only", "-fopenmp", "-I", ROOT / "include", "-xc++", "-"]
    done = subprocess.run(line, input=code, text=True, capture_output=True, check=False)
    assert done.returncode == 0, done.stderr


@in_a_checkout
@pytest.mark.parametrize(
    "page", [ROOT / "README.md", *sorted(ROOT.glob("docs/**/*.md"))], ids=lambda page: page.stem
)
def test_the_generated_parts_are_current(page, docs_tool):
    text = page.read_text(encoding="utf-8")
    assert docs_tool("fill_pages").filled(text) == text, "run `make docs`"


@in_a_checkout
def test_a_table_gives_the_speed_up_over_the_fastest_rival(docs_tool, tmp_path, monkeypatch):
    times = {"hyperfuse": 100, "copy": 50, "eager": 900, "liger": 250, "meta": None}
    rows = [{"contender": k, "microseconds": v, "status": "crashed"} for k, v in times.items()]
    case = {"name": "a/b", "least_bytes": 10**8, "flops": None, "measurements": rows}
    (tmp_path / "run.json").write_text(json.dumps({"copy_bytes_per_second": 4e12, "cases": [case]}))
    tables = docs_tool("benchmark_tables")
    monkeypatch.setattr(tables, "FIGURES", tmp_path)
    headings, _, row = tables.times("run.json", "a/*").splitlines()
    assert (
        headings
        == "| case | hyperfuse | of copy | `copy` | `eager` | `liger` | `meta` | speed-up |"
    )
    assert row == "| `a/b` | 100 | 25% | 50.0 | 900 | 250 | crashed | 2.50 |"
    with pytest.raises(ValueError, match="got 'c/"):
        tables.times("run.json", "c/*")


def public_objects(parent):
    """What the reference shows. A framework's own modules need not be installed."""
    for name, member in parent.all_members.items():
        if member.is_alias and not member.is_exported and not member.inherited:
            continue
        if member.is_module and name[0] != "_":
            yield from public_objects(member)
        elif member.is_exported or (parent.is_class and name[0] != "_" and member.is_function):
            yield member
            yield from public_objects(member) if member.is_class else ()


@in_a_checkout
def test_every_public_name_and_argument_has_a_docstring_and_a_page(docs_tool):
    griffe = pytest.importorskip("griffe")
    extensions = griffe.load_extensions(docs_tool("docstrings").Docstrings)
    package = griffe.load("hyperfuse", search_paths=[ROOT / "python"], extensions=extensions)
    pages = "".join(page.read_text(encoding="utf-8") for page in ROOT.glob("docs/reference/*.md"))
    shown = tuple(re.findall(r"^::: (\S+)", pages, re.MULTILINE))
    objects, missing = [*public_objects(package)], []
    for each in objects:
        if each.name in ("extra_repr", "train"):  # PyTorch describes these.
            continue
        if not each.docstring or not each.path.startswith(shown):
            missing.append(each.path)
            continue
        described = re.findall(r"^    \**(\w+):", each.docstring.value, re.MULTILINE)
        names = {parameter.name for parameter in getattr(each, "parameters", ())} - {
            "self",
            "cls",
            *described,
        }
        missing += [f"{each.path}: {name}" for name in names]
    assert len(objects) > 90
    assert missing == []
