"""`python -m hyperfuse`, and the benchmark's handling of its contenders."""

import json
import os
import re
import sys
import weakref
from dataclasses import replace
from types import SimpleNamespace

import pytest
import torch

from hyperfuse import _reference, hstu, jagged, mhc, retrieval
from hyperfuse._cli import demo_model
from hyperfuse._cli.bench.attention_cases import (
    Attention,
    ContextsAndGroups,
    DenseBias,
    FullBias,
    KeyRanges,
    Relative,
)
from hyperfuse._cli.bench.layer_cases import Layers
from hyperfuse._cli.bench.measure import measure_case
from hyperfuse._cli.bench.mhc_cases import ChainHostTime, Mhc
from hyperfuse._cli.bench.peers import Contender
from hyperfuse._cli.bench.ranking_cases import ROW_OPERATORS, RowOperator
from hyperfuse._cli.bench.report import case_record, new_record, table
from hyperfuse._cli.bench.run import run_bench
from hyperfuse._cli.bench.serving_cases import Cached, CachedLayer, Paged
from hyperfuse._cli.bench.time_bias_cases import TimeBias
from hyperfuse._cli.bench.timing import Timer
from hyperfuse._cli.check.calls import Call
from hyperfuse._cli.check.run import run_check
from hyperfuse._cli.info import print_info
from hyperfuse._torch.library import built_backends, default_device
from programs import run_program

CPU = torch.device("cpu")
pytestmark = pytest.mark.large


def command(*arguments):
    return run_program("-m", "hyperfuse", *arguments)


def test_info():
    done = command("info")
    assert done.returncode == 0
    assert "built back ends: reference" in done.stdout


def test_check():
    done = command("check")
    assert done.returncode == 0, done.stdout + done.stderr
    for module in (mhc, hstu, jagged, retrieval):
        for name in set(module.__all__) - {"RelativeBias"}:
            assert re.search(
                rf"^{module.__name__.split('.')[1]}\.{name} .* ok, ", done.stdout, re.M
            )


def test_check_reports_wrong_results_and_gradients_and_exceptions(monkeypatch, capsys):
    def failing(x):
        raise RuntimeError("no kernel image")

    def calls(sampler, dtype):
        x = (sampler.normal(9, 8, dtype=dtype),)
        yield Call("right", hstu.silu, torch.nn.functional.silu, x)
        yield Call("off", lambda x: x * 1.03, torch.clone, x)
        yield Call("nan", lambda x: x * torch.nan, torch.clone, x, has_gradients=False)
        yield Call("backward", lambda x: 2 * x - x.detach(), torch.clone, x)
        yield Call("failing", failing, torch.clone, x)

    monkeypatch.setattr("hyperfuse._cli.check.run.all_calls", calls)
    assert not run_check("cpu")
    report = capsys.readouterr().out
    assert "3 of 15 calls are right" in report
    assert re.search(r"^backward +float16 .* WRONG gradient 0", report, re.M)
    assert "FAILED: RuntimeError: no kernel image" in report


def test_demo():
    done = command("demo")
    assert done.returncode == 0, done.stdout + done.stderr
    for work in ("mhc.pre/d4096/t16", "mhc.post/d4096/t512", "hstu.attention"):
        assert work in done.stdout
    losses = re.findall(r"loss in step \d+ +(\S+) +(\S+)", done.stdout)
    (first, _), *_, (last, last_plain) = ([*map(float, pair)] for pair in losses)
    assert last == pytest.approx(last_plain, rel=1e-2)
    assert last < first / 2


def test_the_demo_fails_if_the_two_models_part(monkeypatch, capsys):
    exact = _reference.sampled_softmax_loss
    monkeypatch.setattr(_reference, "sampled_softmax_loss", lambda *x, **y: exact(*x, **y) * 1.1)
    monkeypatch.setattr(demo_model, "_STEPS", 4)
    assert not demo_model.train_both(CPU)
    assert "FAILED" in capsys.readouterr().out


def test_bench_saves_what_it_prints(tmp_path):
    path = tmp_path / "result.json"
    name = "mhc.pre/d4096/t1"
    done = command(
        "bench", "--device=cpu", "--cases", name, "--peers", "eager", "liger", "--json", path
    )
    assert done.returncode == 0, done.stderr
    record = json.loads(path.read_text())
    assert (record["format_version"], record["versions"]["torch"]) == (1, torch.__version__)
    (case,) = record["cases"]
    ours, eager, liger = case["measurements"]
    assert f"[1/1] {name}" in done.stderr
    assert f"{ours['microseconds']:.1f}" in done.stdout
    assert (eager["status"], liger["status"]) == ("ok", "needs a GPU")


def test_bench_never_overwrites(tmp_path):
    path = tmp_path / "result.json"
    path.write_text("earlier")
    with pytest.raises(ValueError, match=r"--json: expected a new file, got .*result\.json"):
        run_bench(["*"], [], "cpu", path)
    assert path.read_text() == "earlier"


def test_bench_checks_its_file_before_timing_anything(tmp_path, monkeypatch):
    monkeypatch.delattr("hyperfuse._cli.bench.run.copy_rate")
    with pytest.raises(ValueError, match=r"--json: expected a new file, .*No such file"):
        run_bench(["*"], [], "cpu", tmp_path / "no/folder.json")


def test_a_gpu_that_only_pytorch_can_use(tmp_path, monkeypatch, capsys):
    if "cuda" not in built_backends():
        pytest.skip("needs a CUDA build")
    monkeypatch.setattr(torch.cuda, "is_available", lambda: True)
    monkeypatch.setattr(torch.cuda, "current_device", lambda: 99)
    print_info()
    assert "no GPU: PyTorch finds one, but hyperfuse needs" in capsys.readouterr().out
    assert default_device() == CPU
    assert run_bench(["mhc.post/d4096/t1"], [], None, tmp_path / "result.json")
    assert "Using the CPU. No GPU: PyTorch finds one" in capsys.readouterr().err
    with pytest.raises(ValueError, match=r"--device: expected cpu, got cuda .*a driver"):
        run_bench(["*"], [], "cuda", tmp_path / "other.json")


def test_bench_refuses_a_pattern_that_matches_nothing(tmp_path):
    with pytest.raises(ValueError, match=r"--cases: expected .*mhc\.pre/d4096/t1, .*got 'pre'"):
        run_bench(["pre"], [], "cpu", tmp_path / "result.json")
    assert not list(tmp_path.iterdir())


class Troubled(Mhc):
    def contenders(self):
        return {
            "right": lambda: Contender(mhc.post),
            "wrong": lambda: Contender(lambda h, x, post, comb: mhc.post(h, x, post, comb.mT)),
            "nan": lambda: Contender(lambda h, x, post, comb: x * torch.nan),
            "absent": lambda: __import__("no_such_peer"),
            "raises": lambda: Contender(lambda *_: 1 / 0),
            "crashes": lambda: os._exit(1),
        }


def test_only_right_results_are_timed(monkeypatch):
    monkeypatch.setattr("hyperfuse._cli.bench.measure.ISOLATED", {"crashes"})
    case = Troubled("post", 3, 64)
    right, *others = measure_case(case, CPU, list(case.contenders()))
    assert right.microseconds > 0
    assert [other.microseconds for other in others] == [None] * 5
    kinds = [other.status.partition(" (")[0] for other in others]
    assert kinds == ["wrong", "wrong", "not installed", "failed", "crashed"]


@pytest.mark.parametrize("names", [["keeps"], ["hyperfuse", "keeps"], ["keeps", "hyperfuse"]])
def test_a_peer_that_keeps_a_traceback_keeps_no_inputs_or_graphs(names, monkeypatch):
    errors, made = [], []

    def keeps():
        try:
            __import__("no_such_package")
        except ImportError as error:
            errors.append(error)
        return Contender(mhc.post)

    def watched_timer(calls, *arguments, **options):
        timer = Timer(calls, *arguments, **options)
        made.extend(map(weakref.ref, (timer, *calls[0].args)))
        return timer

    makers = {"hyperfuse": lambda: Contender(mhc.post), "keeps": keeps}
    monkeypatch.setattr("hyperfuse._cli.bench.measure.Timer", watched_timer)
    monkeypatch.setattr(Mhc, "contenders", lambda _: makers)
    assert {each.status for each in measure_case(Mhc("post", 3, 64), CPU, names)} == {"ok"}
    assert errors
    assert [reference() for reference in made] == [None] * 5 * len(names)


@pytest.mark.parametrize(
    "case",
    [
        *(Attention(8, 40, tokens=90, way=way) for way in ("backward", "both")),
        Attention(8, 40, tokens=90, window=5),
        DenseBias(8, 40, tokens=90, way="backward"),
        Cached(8, histories=3, length=40),
        Paged(8, histories=3, length=96, fp8=True),
        Paged(8, histories=3, length=96, heads=4, kv_heads=2),
        Paged(8, histories=2, length=96, are_targets=True),
        CachedLayer(dim=16, heads=2, length=40, candidates=5),
        *(kind(8, 512, equal=True, tokens=1024) for kind in (KeyRanges, ContextsAndGroups)),
        *(Relative(8, 40, sequences=3, way=way) for way in ("forward", "both")),
        TimeBias(torch.float32, order="shuffled", events=9),
        TimeBias(torch.bfloat16, backward=True, events=9),
    ],
    ids=lambda case: case.name,
)
def test_hstu_cases_agree_with_their_truth(case):
    names = ["hyperfuse", "eager", "unbiased", "fill", "sum", "causal", "scalar"]
    names += ["contiguous", "bf16", "expanded", "slots"]
    assert {each.status for each in measure_case(case, CPU, names)} == {"ok"}


@pytest.mark.parametrize("way", ["forward", "backward"])
def test_nvidias_kernel_gets_its_bias_inside_alpha(way, monkeypatch):
    def stand_in(q, k, v, q_offsets, offsets, q_length, length, *, alpha, rab, **options):
        assert options == {"window_size": (-1, 0), "has_drab": way == "backward"}
        assert (q_offsets.dtype, q_length) == (torch.int32, length)
        return hstu.attention(q, k, v, offsets, length, alpha=alpha, bias=alpha * rab)

    module = SimpleNamespace(hstu_attn_varlen_func=stand_in)
    monkeypatch.setitem(sys.modules, "hstu_attn_interface", module)
    monkeypatch.setattr("hyperfuse._cli.bench.measure.GPU_ONLY", set())
    found = measure_case(FullBias(8, 40, equal=True, tokens=80, way=way), CPU, ["nvidia"])
    assert [each.status for each in found] == ["ok"]


@pytest.mark.parametrize("norm", [False, True])
@pytest.mark.parametrize("operator", ["pre", "post_pre"])
def test_vllm_gets_its_own_order_of_arguments_and_results(operator, norm, monkeypatch):
    def stand_in(*arguments, norm_weight):
        *tensors, rms_eps, pre_eps, sinkhorn_eps, post_mult, iters = arguments
        assert pre_eps == sinkhorn_eps
        settings = {"norm_eps": rms_eps, "eps": pre_eps, "post_mult": post_mult}
        *x_new, y, post, comb = getattr(mhc, operator)(
            *tensors, **settings, sinkhorn_iters=iters, out_norm_weight=norm_weight
        )
        return *x_new, post.unsqueeze(-1), comb, y

    module = SimpleNamespace(mhc_pre_tilelang=stand_in, mhc_fused_post_pre_tilelang=stand_in)
    monkeypatch.setitem(sys.modules, "vllm.model_executor.kernels.mhc.tilelang", module)
    monkeypatch.setattr("hyperfuse._cli.bench.measure.GPU_ONLY", set())
    found = measure_case(Mhc(operator, 5, 64, norm), CPU, ["vllm"])
    assert [each.status for each in found] == ["ok"]


@pytest.mark.parametrize("kind", ["paper", "stu", "nvidia"])
@pytest.mark.parametrize("options", [{}, {"recompute": True}, {"autocast": True}], ids=str)
def test_layer_cases_agree_with_their_truth(kind, options):
    case = Layers("tiny", dim=32, heads=2, sequences=5, longest=40, kind=kind, targets=1, **options)
    found = measure_case(case, CPU, ["hyperfuse", "parts", "eager"])
    assert [each.status for each in found] == ["ok"] * 3


@pytest.mark.parametrize("trains", [False, True])
def test_cases_on_targets_agree_with_their_truth(trains):
    case = Layers(
        "tiny", 32, 2, 5, 40, "stu", targets=7, are_equal=True, trains=trains, targets_only=True
    )
    assert [each.status for each in measure_case(case, CPU, ["hyperfuse", "eager"])] == ["ok"] * 2


@pytest.mark.parametrize("name", ROW_OPERATORS)
def test_row_operators_agree_with_their_truth(name):
    found = measure_case(RowOperator(name, sequences=2), CPU, ["hyperfuse", "copy"])
    assert [each.status for each in found] == ["ok"] * 2


def test_a_chain_agrees_with_its_truth():
    found = measure_case(ChainHostTime("post_pre", 2, 64, trains=True), CPU, ["hyperfuse", "mul"])
    assert [each.status for each in found] == ["ok"] * 2


def test_a_whole_model_gets_a_wall_time_and_a_peak(hopper):
    case = Layers("tiny", dim=256, heads=4, sequences=64, longest=400, kind="stu", targets=1)
    peaks = []
    for each in (case, replace(case, recompute=True)):
        measurements = measure_case(each, hopper, ["hyperfuse"])
        record = new_record(hopper, 1e12, None) | {"cases": [case_record(each, measurements)]}
        assert re.search(r"wall \d+ us, peak \d+ MiB$", table(record))
        peaks.append(measurements[0].peak_bytes)
    assert peaks[1] < 0.6 * peaks[0]
