"""The plug-in, as SGLang loads it, against SGLang's own plain-PyTorch formulas."""

import os
import subprocess
import sys
from contextlib import contextmanager
from types import SimpleNamespace

import pytest
import torch
from sglang.kernels.ops.layernorm import mhc as host
from sglang.kernels.ops.layernorm import mhc_head
from sglang.kernels.ops.layernorm.mhc import mhc_post as imported_before
from sglang.srt import plugins
from sglang.srt.distributed.device_communicators import pynccl_allocator
from torch.testing import assert_close

import hyperfuse
from helpers import BF16, FP32, assert_same_bits, assert_within
from hyperfuse._cli.samples import Sampler
from manual import run_tutorial

TOKENS, N, D = 19, 4, 256
SETTINGS = {
    "rms_eps": 0.1,
    "hc_pre_eps": 1e-3,
    "hc_sinkhorn_eps": 1e-3,
    "hc_post_mult_value": 1.5,
    "sinkhorn_repeat": 7,
}


@pytest.fixture(scope="module", autouse=True)
def _loaded(installed):
    with pytest.MonkeyPatch.context() as patcher:
        patcher.syspath_prepend(installed)
        patcher.setenv("HYPERFUSE_SGLANG", "1")
        plugins.load_plugins()


def inputs_of(dtype=FP32, tokens=TOKENS):
    """`post`'s arguments with SGLang's shapes, and the weights."""
    h, x, post, comb, *weights = Sampler("cpu").mhc_inputs("post_pre", tokens, N, D, dtype)
    return (h, x, post.unsqueeze(-1), comb), weights


def test_pre_and_post():
    previous, weights = inputs_of()
    assert_close(
        host.mhc_pre(previous[1], *weights, **SETTINGS),
        host._mhc_pre_torch(previous[1], *weights, **SETTINGS),
    )
    expected = host._mhc_post_torch(*previous)
    assert_close(imported_before(*previous), expected)
    assert_close(host.mhc_post(*previous[:2], previous[2].squeeze(-1), previous[3]), expected)


@pytest.mark.parametrize("has_norm", [False, True])
def test_in_bf16_the_fused_step_is_as_exact_as_the_host_s_formulas(has_norm):
    previous, weights = inputs_of(BF16)
    weight = Sampler("cpu", 1).normal(D, dtype=BF16)
    norm = {"norm_weight": weight, "norm_eps": 0.05} if has_norm else {}
    x_new, *ours = host.mhc_fused_post_pre(*previous, *weights, **SETTINGS, **norm)
    wide = [each.float() for each in previous]
    assert_within(2, "x_new", x_new, host._mhc_post_torch(*previous), host._mhc_post_torch(*wide))

    def formula(x):
        post, comb, y = host._mhc_pre_torch(x, *weights, **SETTINGS)
        return post, comb, torch.rms_norm(y, [D], weight.to(x.dtype), 0.05) if has_norm else y

    for ways in zip(ours, formula(x_new), formula(x_new.float()), strict=True):
        assert_within(2, "pre", *ways)


@pytest.mark.parametrize("is_outside", [False, True])
def test_the_head_and_where_the_epsilon_stands(is_outside):
    """A token has an RMS of 2, so 2.5 under the root is the same as sqrt(6.5) - 2 beside it."""
    (_, x, *_), (fn, scale, base) = inputs_of()
    x, eps = 2 * x.sign(), 6.5**0.5 - 2 if is_outside else 2.5
    expected = host._mhc_pre_torch(x, fn, scale, base, **SETTINGS | {"rms_eps": 2.5})
    ours = host.mhc_pre(
        x, fn, scale, base, **SETTINGS | {"rms_eps": eps}, eps_outside_sqrt=is_outside
    )
    assert_close(ours, expected)
    assert_close(
        mhc_head.fused_hc_head(x, fn[:N], scale[:1], base[:N], eps, 1e-3, is_outside), expected[2]
    )


def test_the_wrappers_that_models_call_reach_us(monkeypatch):
    for step in ("PRE", "POST"):
        monkeypatch.setenv(f"SGLANG_OPT_USE_TILELANG_MHC_{step}", "1")
    (_, x, *_), weights = inputs_of()

    def step():
        y, comb, post, _ = host.hc_pre(x.flatten(1), *weights, N, 0.1, 1e-3, 7)
        return host.hc_post(y, x.flatten(1), post, comb, N)

    assert [each.operator for each in hyperfuse.explain(step)] == ["mhc_pre_inference", "mhc_post"]
    ours = step()
    for name in ("PRE", "POST"):
        monkeypatch.setenv(f"SGLANG_OPT_USE_TILELANG_MHC_{name}", "0")
    assert hyperfuse.explain(step) == []
    assert_close(ours, step())


def test_an_idle_rank():
    previous, weights = inputs_of(BF16, tokens=0)
    shapes = [each.shape for each in host.mhc_fused_post_pre(*previous, *weights, **SETTINGS)]
    assert shapes == [(0, N, D), (0, N, 1), (0, N, N), (0, D)]


def test_only_y_comes_from_the_symmetric_pool(monkeypatch):
    previous, weights = inputs_of()
    expected, allocations = host.mhc_pre(previous[1], *weights, **SETTINGS), []

    @contextmanager
    def pool(_group):
        with torch.profiler.profile(profile_memory=True) as profiler:
            yield
        allocations.extend(
            each.self_cpu_memory_usage
            for each in profiler.events()
            if each.self_cpu_memory_usage > 0
        )

    monkeypatch.setattr(pynccl_allocator, "is_symmetric_memory_enabled", lambda: True)
    monkeypatch.setattr(host, "is_allocation_symmetric", lambda: True)
    monkeypatch.setattr(host, "get_parallel", lambda: SimpleNamespace(tp_group=None))
    monkeypatch.setattr(host, "use_symmetric_memory", pool)
    assert_same_bits(host.mhc_pre(previous[1], *weights, **SETTINGS), expected)
    assert allocations == [expected[2].nbytes]


def test_two_epsilons_are_left_to_the_host():
    """Its own function takes only bf16, and says so."""
    previous, weights = inputs_of()
    with pytest.warns(UserWarning, match="different epsilons"), pytest.raises(AssertionError):
        host.mhc_pre(previous[1], *weights, **SETTINGS | {"hc_pre_eps": 0.5})


@pytest.mark.parametrize(
    ("setting", "change", "message"),
    [
        ("", "", "unhooked"),
        ("yes", "", "HYPERFUSE_SGLANG: expected 0 or 1"),
        ("1", "host.mhc_post = lambda x, stride: 0", "expected the known arguments"),
        ("1", "plugins.HookRegistry._apply_target = None", "expected our hook on mhc.mhc_pre"),
    ],
    ids=["off", "setting", "signature", "registry"],
)
def test_it_is_off_until_asked_for_and_then_never_fails_quietly(
    installed, setting, change, message
):
    program = (
        "from sglang.srt import plugins; from sglang.kernels.ops.layernorm import mhc as host\n"
        f"before = host.mhc_pre; {change}\n"
        "plugins.load_plugins(); print('unhooked' if host.mhc_pre is before else 'hooked')"
    )
    path = os.pathsep.join([str(installed), os.environ["PYTHONPATH"]])
    settings = os.environ | {"PYTHONPATH": path, "HYPERFUSE_SGLANG": setting}
    done = subprocess.run(
        [sys.executable, "-c", program],
        env=settings,
        capture_output=True,
        text=True,
        timeout=600,
        check=False,
    )
    assert message in (done.stderr if setting else done.stdout)
    assert done.returncode == bool(setting)


def test_the_tutorial():
    assert "mhc_post" in run_tutorial("in_sglang.py")
