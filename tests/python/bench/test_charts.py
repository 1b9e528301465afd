"""`bench --from` and `--figure`."""

import copy
import json
import math
from functools import reduce
from operator import getitem
from xml.etree import ElementTree

import pytest

from hyperfuse._cli.bench.run import PEERS, run_bench, show_saved
from manual import ROOT
from programs import run_program

pytest.importorskip("matplotlib")


def case(name, **times):
    rows = [
        {"contender": who, "status": "ok" if time else "crashed", "error": 0, "microseconds": time}
        for who, time in times.items()
    ]
    return {"name": name, "least_bytes": 1000, "flops": None, "measurements": rows}


# Format 1, as first released.
RECORD = {
    "format_version": 1,
    "time": "2026-01-01T00:00:00+00:00",
    "device": "a $card$ <b>",
    "backend": "sm90",
    "versions": {"torch": "2.11.0"},
    "copy_bytes_per_second": 3e12,
    "cases": [
        case("win", hyperfuse=10, eager=90, compile=40, liger=None, copy=5),
        case("loss", hyperfuse=10, copy=5),
        case("alone", hyperfuse=10, meta=None),
    ],
}


@pytest.fixture
def saved(tmp_path):
    path = tmp_path / "saved.json"
    path.write_text(json.dumps(RECORD))
    return path


def texts(path):
    found = ElementTree.parse(path).iterfind(".//{*}text")
    return [each.text.replace("\N{MULTIPLICATION SIGN}", "x").split(" (ours")[0] for each in found]


def test_each_bar_is_against_the_fastest_true_peer(saved):
    figure = saved.with_suffix(".svg")
    done = run_program("-m", "hyperfuse", "bench", "--from", saved, "--figure", figure)
    assert done.returncode == 0, done.stderr
    assert {"4.00 x torch.compile", "0.50 x copy", "a $card$ <b>, torch 2.11.0"} < {*texts(figure)}
    assert "alone" in done.stdout
    assert "alone" not in texts(figure)


def test_cases_and_peers_choose_from_a_saved_run(saved):
    figure = saved.with_suffix(".SVG")
    show_saved(["w*"], ["eager"], saved, figure)
    assert "9.00 x eager" in texts(figure)
    assert "loss" not in texts(figure)


def test_a_run_draws_its_own(tmp_path):
    run_bench(["mhc.post/d4096/t1"], ["eager"], "cpu", tmp_path / "run.json", tmp_path / "run.png")
    assert (tmp_path / "run.png").read_bytes().startswith(b"\x89PNG")


@pytest.mark.parametrize("name", ["taken.svg", "no/folder.svg", "chart.doc", "x" * 300 + ".svg"])
def test_a_bad_figure_is_refused_before_anything_runs(tmp_path, name):
    (tmp_path / "taken.svg").write_text("earlier")
    with pytest.raises(ValueError, match=f"--figure: expected .*, got .*{name}"):
        run_bench(["*"], [], "cpu", tmp_path / "run.json", tmp_path / name)
    assert [path.read_text() for path in tmp_path.iterdir()] == ["earlier"]


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_a_file_saved_again_by_an_editor(saved, encoding, capsys):
    show_saved(["*"], PEERS, saved, None)
    clean = capsys.readouterr().out
    saved.write_text(json.dumps(RECORD, indent=2), encoding=encoding, newline="\r\n")
    show_saved(["*"], PEERS, saved, None)
    assert capsys.readouterr().out == clean


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("", "line 1 column 1"),
        ("{}", "it has no 'format_version'"),
        (json.dumps(RECORD | {"format_version": 2}), "it has format 2"),
        (json.dumps(RECORD | {"cases": [{"name": "x"}]}), r"it has no 'cases\[0\]\.least_bytes'"),
        ("[]", r"its content is \[\]"),
    ],
)
def test_another_file_is_refused_with_the_cause(saved, text, cause):
    saved.write_text(text)
    with pytest.raises(ValueError, match=rf"--from: expected .*, got .*saved\.json \(.*{cause}"):
        show_saved(["*"], PEERS, saved, None)


def places_in(value, path=()):
    if isinstance(value, dict | list):
        for key in value if isinstance(value, dict) else range(len(value)):
            yield (*path, key)
            yield from places_in(value[key], (*path, key))


@pytest.mark.parametrize(
    "wrong", ["missing", None, "text", 0, -1, True, math.nan, [], {}], ids=repr
)
def test_any_wrong_value_is_harmless_or_named(saved, wrong):
    refused = 0
    for *path, key in places_in(RECORD | {"cases": RECORD["cases"][:1]}):
        record = copy.deepcopy(RECORD)
        owner = reduce(getitem, path, record)
        owner[key] = wrong
        if wrong == "missing":
            del owner[key]
        saved.write_text(json.dumps(record))
        name = [part for part in (*path, key) if isinstance(part, str)][-1]
        try:
            show_saved(["*"], PEERS, saved, None)
        except ValueError as error:
            cause = str(error).partition("saved.json (")[2]
            assert name.removesuffix("_version") in cause
            refused += 1
    assert refused >= 10


@pytest.mark.large
@pytest.mark.parametrize("flag", ["--json", "--figure", "--from"])
def test_a_file_that_cannot_be_used_gets_one_line(tmp_path, flag):
    done = run_program("-m", "hyperfuse", "bench", flag, "x" * 300 + ".svg", cwd=tmp_path)
    (line,) = done.stderr.splitlines()
    assert f"{flag}: expected" in line
    assert "File name too long" in line
    assert (done.returncode, done.stdout, [*tmp_path.iterdir()]) == (2, "", [])


def test_the_manuals_record_opens():
    for name in ("h100", "h100-cuda", "cpu"):
        assert show_saved(["*"], PEERS, ROOT / f"docs/figures/{name}.json", None)
