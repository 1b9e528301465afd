"""The manual's examples run, its links lead somewhere, and it names all that is public."""

import inspect
import re
import shutil
import subprocess
from importlib import import_module

import pytest
from torch.testing import assert_close

from manual import PAGES, ROOT, examples, fragment, run_example

in_a_checkout = pytest.mark.skipif(not (ROOT / "include").exists(), reason="needs the sources")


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


@pytest.mark.parametrize(
    ("module", "pages"),
    [
        ("mhc", ["mhc.md"]),
        ("hstu", ["hstu.md", "time_bias.md", "layer_operators.md", "serving.md", "ranking.md"]),
        ("jagged", ["jagged.md"]),
        ("retrieval", ["retrieval.md"]),
        ("nn", ["layers.md", "serving.md"]),
        ("compat", ["moving.md"]),
        ("distributed", ["distributed.md"]),
        ("integrations.transformers", ["integrations.md"]),
        ("integrations.generative_recommenders", ["integrations.md"]),
        ("integrations.nvidia", ["integrations.md"]),
        ("integrations.torcheasyrec", ["integrations.md"]),
    ],
)
def test_every_public_name_and_option_is_described(module, pages):
    text = "".join(PAGES[page].read_text(encoding="utf-8") for page in pages)
    words = set(re.findall(r"\w+", " ".join(re.findall(r"```.*?```|`[^`]+`", text, re.DOTALL))))
    module = import_module(f"hyperfuse.{module}")
    missing = [name for name in module.__all__ if name not in words]
    if module.__name__.count(".") == 1:  # A drop-in's arguments are those of its original.
        for name in module.__all__:
            arguments = inspect.signature(getattr(module, name)).parameters.values()
            named = (each.name for each in arguments if "VAR" not in each.kind.name)
            missing += [f"{name}: {each}" for each in named if each not in words]
    assert missing == []
