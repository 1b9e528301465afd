"""What worked with a release still works. CMake builds and runs each release's C++ program."""

import json
import pickle
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from torch.testing import assert_close

import hyperfuse
import models
import public_api
from hyperfuse._cli.bench.run import PEERS, show_saved

HERE = Path(__file__).parent
HEADERS = sorted(HERE.parents[1].glob("include/hyperfuse/*.hpp"))


@pytest.fixture(params=sorted(path.parent.name for path in HERE.glob("*/api.json")))
def release(request):
    return HERE / request.param


@pytest.fixture
def api(release):
    return json.loads((release / "api.json").read_text(encoding="utf-8"))


def load(path, device):
    return torch.load(path, map_location=device, weights_only=False)


def assert_same(results, expected):
    """To fp32's accuracy: another processor adds in another order."""
    assert_close(results, expected, rtol=1e-4, atol=2e-5)


def broken(old, new, keeps):
    return [name for name in old if name not in new or not keeps(name, old[name], new[name])]


def releases_with(name):
    found = sorted(path.parent.name for path in HERE.glob(f"*/{name}"))
    assert found
    return pytest.mark.parametrize("release", found, indirect=True)


def skip_if_exported_later(api):
    if torch.__version__ < api["torch"]:
        pytest.skip(f"needs torch {api['torch']}, which exported it, or later")


@pytest.mark.parametrize("commit", ["0a08ec6", "7d8a5d5"])
def test_each_release_is_recorded(commit):
    assert (HERE / commit / "api.json").exists()


def test_python_signatures(api):
    now = public_api.python_signatures()
    assert broken(api["python"], now, lambda _, *both: public_api.keeps_signature(*both)) == []


def test_commands_and_flags(api):
    now = public_api.command_line()
    assert broken(api["commands"], now, lambda _, old, new: {*old} <= {*new}) == []


def test_operator_schemas(api):
    now = public_api.operator_schemas()
    then = {name: text for name, text in api["schemas"].items() if public_api.is_exportable(name)}
    assert broken(then, now, lambda _, *both: public_api.keeps_schema(*both)) == []


@pytest.mark.skipif(not HEADERS, reason="needs the sources")
def test_cpp_declarations(api):
    now = public_api.cpp_declarations(path.read_text(encoding="utf-8") for path in HEADERS)
    assert broken(api["cpp"], now, public_api.keeps_declarations) == []


def test_state_dicts_and_pickled_modules(release, device):
    for row in load(release / "modules.pt", device):
        name, args, kwargs = row["constructor"]
        module = getattr(hyperfuse.nn, name)(*args, **kwargs).eval().to(device)
        module.load_state_dict(row["state_dict"])
        for each in (module, row["pickled"]):
            assert_same(each(*row["inputs"]), row["results"])
            assert_close(each.state_dict(), row["state_dict"], rtol=0, atol=0)


def test_a_pickled_layer_with_its_cache(release, device):
    stored = load(release / "cache.pt", device)
    assert_same(stored["layer"](*stored["inputs"], cache=stored["cache"]), stored["results"])
    assert torch.equal(stored["cache"].lengths, stored["lengths"])


@pytest.mark.parametrize("name", ["training", "inference"])
def test_exported_programs(release, api, name):
    skip_if_exported_later(api)
    stored = load(release / "programs.pt", "cpu")
    program = torch.export.load(release / f"{name}.pt2").module()
    assert_same(program(*stored["inputs"]), stored["results"])


@releases_with("pages.pt")
@pytest.mark.parametrize("source", ["pickle", "file"])
def test_pages(release, source, device):
    for row in load(release / "pages.pt", device):
        model = row["model"]
        if source == "file":
            model.cache = model.stack.new_cache(**row["options"] | {"pages": 6})
            model.cache.load(release / row["file"])
        assert model.cache.lengths(models.USERS) == row["lengths"]
        assert_same(models.serve(model, model.cache, row["inputs"]), row["results"])


@releases_with("cached_programs.pt")
@pytest.mark.parametrize("name", ["slots", "pages"])
@pytest.mark.parametrize("form", ["export", "fx"])
def test_programs_that_hold_a_cache(release, api, name, form):
    stored = load(release / "cached_programs.pt", "cpu")[name]
    skip_if_exported_later(api)
    if form == "export":
        program = torch.export.load(release / f"{name}.pt2").module()
    else:
        program = pickle.loads(stored["graph"])
    assert_same(program(*stored["inputs"]), stored["results"])


@releases_with("pickles.pt")
def test_other_pickles(release, api):
    skip_if_exported_later(api)
    for row in load(release / "pickles.pt", "cpu"):
        assert_same(row["model"](*row["inputs"]), row["results"])


def test_pickles_open_in_a_process_that_has_not_imported_hyperfuse():
    program = "import sys, torch; [torch.load(path, weights_only=False) for path in sys.argv[1:]]"
    paths = [*HERE.glob("*/cache.pt"), *HERE.glob("*/modules.pt")]
    assert subprocess.run([sys.executable, "-c", program, *paths], check=False).returncode == 0


@releases_with("plug_ins.json")
def test_the_plug_ins_that_need_their_host(release):
    then = json.loads((release / "plug_ins.json").read_text(encoding="utf-8"))
    now = public_api.plug_in_signatures(Path(hyperfuse.__file__).parent)
    assert len(then) >= 8
    assert broken(then, now, lambda _, *both: public_api.keeps_signature(*both)) == []


def test_a_benchmark_record(release, capsys):
    assert show_saved(["*"], PEERS, release / "bench.json", None)
    then = (release / "bench.txt").read_text(encoding="utf-8")
    for old, new in zip(then.splitlines(), capsys.readouterr().out.splitlines(), strict=True):
        assert {*old.split()} <= {*new.split()}


@pytest.mark.parametrize(
    ("new", "is_kept"),
    [
        (lambda x, y=1, z=0, *, mode="a", more=None: 0, True),
        (lambda x, z=0, y=1, *, mode="a": 0, False),
        (lambda x, y=2, *, mode="a": 0, False),
        (lambda x, *, y=1, mode="a": 0, False),
        (lambda x, y=1, *, mode="a", more: 0, False),
        (lambda x, y=1: 0, False),
    ],
)
def test_a_changed_signature_is_noticed(new, is_kept):
    old = public_api.parameters(lambda x, y=1, *, mode="a": 0)
    assert public_api.keeps_signature(old, public_api.parameters(new)) == is_kept


@pytest.mark.parametrize(
    ("arguments", "is_kept"),
    [("Tensor x, int n, float eps=0.1", True), ("Tensor x, int n, float eps", False),
     ("Tensor x, int count", False), ("int n, Tensor x", False)],
)  # fmt: skip
def test_a_changed_schema_is_noticed(arguments, is_kept):
    schema = "a::b({}) -> Tensor".format
    assert public_api.keeps_schema(schema("Tensor x, int n"), schema(arguments)) == is_kept


@pytest.mark.parametrize(
    ("old", "new", "expected"),
    [
        ("int n = 1; }", "int n = 1; int more = 0; }", []),
        ("int n = 1;", "int more = 0; int n = 1;", ["struct a::Args"]),
        ("n = 1", "n = 2", ["struct a::Args"]),
        ("x, y", "y, x", ["enum class a::Kind"]),
        ("run(Args)", "run(Args, int)", ["namespace a"]),
    ],
)
def test_a_changed_header_is_noticed(old, new, expected):
    text = """namespace a { enum class Kind { x, y }; constexpr int one() { return 1; }
              struct Args { Kind kind = {}; int n = 1; }; void run(Args); }"""
    both = (public_api.cpp_declarations([each]) for each in (text, text.replace(old, new)))
    assert broken(*both, public_api.keeps_declarations) == expected
