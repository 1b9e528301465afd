"""The manual's examples run, its links lead somewhere, and it names all that is public."""

import re
import shutil
import subprocess
from importlib import import_module

import pytest

from manual import PAGES, ROOT, examples, run_example

in_a_checkout = pytest.mark.skipif(not (ROOT / "include").exists(), reason="needs the sources")


def each_example(language):
    found = [pytest.param(code, id=page) for page in PAGES for code in examples(page, language)]
    return pytest.mark.parametrize("code", found)


@each_example("python")
def test_example_runs(code):
    if "from transformers" in code:
        pytest.importorskip("transformers")
    run_example(code)


@in_a_checkout
@pytest.mark.skipif(not shutil.which("c++"), reason="needs a C++ compiler")
@each_example("cpp")
def test_cpp_example_compiles(code):
    line = ["c++", "-std=c++20", "-fsyntax-only", "-fopenmp", "-I", ROOT / "include", "-xc++", "-"]
    done = subprocess.run(line, input=code, text=True, capture_output=True, check=False)
    assert done.returncode == 0, done.stderr


@in_a_checkout
@pytest.mark.parametrize("page", PAGES.values(), ids=PAGES)
def test_links(page):
    links = re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", page.read_text(encoding="utf-8"))
    for path, anchor in links:
        target = page.parent / path if path else page
        assert target.exists(), path
        if anchor:
            headings = re.findall(r"^#+ (.*)", target.read_text(encoding="utf-8"), re.MULTILINE)
            words = (re.sub(r"[^\w -]", "", heading.lower()) for heading in headings)
            assert anchor in {each.replace(" ", "-") for each in words}


@pytest.mark.parametrize("module", ["mhc", "hstu", "compat", "nn"])
def test_every_public_name_is_described(module):
    text = "".join(page.read_text(encoding="utf-8") for page in PAGES.values())
    names = import_module(f"hyperfuse.{module}").__all__
    assert [name for name in names if not re.search(rf"`{name}[`(]", text)] == []
