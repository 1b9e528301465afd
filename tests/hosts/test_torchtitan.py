"""Our overrides in torchtitan's DeepSeek-V4, against its own modules."""

import json
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from torchtitan.config.override import OverrideConfig, apply_overrides
from torchtitan.config.parallelism import ParallelismConfig
from torchtitan.models.deepseek_v4 import build_model_config
from torchtitan.models.deepseek_v4 import mhc as host
from torchtitan_recipes.tests.models.deepseek_v4 import deepseek_v4_debugmodel

from helpers import BF16, FP32, assert_within
from hyperfuse.integrations import _fused_norm
from hyperfuse.integrations import torchtitan as plugin
from manual import run_tutorial

PREFIX = "hyperfuse.integrations.torchtitan"


class Block(torch.nn.Module):
    """`pre`, a sublayer, `post` and the head, from one module or the other."""

    def __init__(self, kinds, streams=4, spread=1.0):
        super().__init__()
        sizes = {"hc_mult": streams, "dim": 64, "eps": 1e-3, "norm_eps": 1e-2}
        self.pre = kinds.HcPre.Config(**sizes, sinkhorn_iters=7).build()
        self.post, self.head = kinds.HcPost.Config().build(), kinds.HcHead.Config(**sizes).build()
        torch.manual_seed(0)
        for weight in self.parameters():
            torch.nn.init.normal_(weight, std=spread if weight.dim() == 1 else 1 / 16)
            weight.data = weight.data.to(BF16).float()

    def forward(self, x):
        y, post, comb = self.pre(x)
        x_new = self.post(y.tanh(), x, post, comb)
        return x_new, self.head(x_new)


def training_step(module, dtype=FP32, streams=4):
    generator = torch.Generator().manual_seed(1)
    x, grad = torch.randn(2, 50, streams, 64, generator=generator).to(BF16).to(dtype)
    results = module.to(dtype)(x.requires_grad_())
    grads = torch.autograd.grad(results, [x, *module.parameters()], [grad, grad[:, 0]])
    return [each.detach() for each in (*results, *grads)]


def assert_same_step(ours, theirs):
    for found, expected in zip(ours, theirs, strict=True):
        torch.testing.assert_close(found, expected, rtol=0, atol=3e-5 * float(expected.abs().max()))


@pytest.mark.parametrize("spread", [1.0, 10.0])
def test_the_modules_agree_also_where_the_sinkhorn_formulas_part(spread):
    assert_same_step(*(training_step(Block(kinds, spread=spread)) for kinds in (plugin, host)))


def test_in_bf16_they_are_as_exact_as_the_host_s():
    ours, theirs = (training_step(Block(kinds), BF16) for kinds in (plugin, host))
    for index, ways in enumerate(zip(ours, theirs, training_step(Block(host)), strict=True)):
        if ways[0].dim() > 1:  # A few sums may be exact by chance.
            assert_within(2 if index < 2 else 3, f"tensor {index}", *ways)


def test_they_compile_whole():
    compiled = torch.compile(Block(plugin), fullgraph=True)
    assert_same_step(training_step(compiled), training_step(Block(host)))


def test_too_many_streams_fall_back_with_one_warning():
    with pytest.warns(UserWarning, match="over 8 streams") as caught:
        ours = training_step(Block(plugin, 9), streams=9)
    assert len(caught) == 1
    assert_same_step(ours, training_step(Block(host, 9), streams=9))


@pytest.mark.parametrize("names", [["deepseek_v4"], ["hc_pre", "hc_post", "hc_head"]], ids=str)
def test_every_module_is_replaced_and_keeps_its_names_and_settings(names):
    def build(*imports):
        config = deepseek_v4_debugmodel(128)
        config.model = build_model_config(
            "debugmodel", parallelism=ParallelismConfig(), n_mtp_layers=1
        )
        apply_overrides(OverrideConfig(imports=[*imports]), config)
        with torch.device("meta"):
            return config.model.build()

    ours, theirs = build(*(f"{PREFIX}.{name}" for name in names)), build()
    assert [*ours.state_dict()] == [*theirs.state_dict()]
    pairs = zip(ours.modules(), theirs.modules(), strict=True)
    pairs = [(a, b) for a, b in pairs if type(b) in (host.HcPre, host.HcPost, host.HcHead)]
    assert len(pairs) == 5 * 3 + 2
    fused = [new for new, _ in pairs if _fused_norm.settings_of(new)]
    assert len(fused) == (8 if names == ["deepseek_v4"] else 0)
    for new, old in pairs:
        assert type(new) is getattr(plugin, type(old).__name__)
        assert repr((new._param_init, new._sharding_config)) == repr(
            (old._param_init, old._sharding_config)
        )


@pytest.mark.parametrize(
    ("setting", "tolerance"),
    [
        pytest.param("remat", 1e-4, marks=pytest.mark.slow),
        pytest.param("tensor parallel", 1e-4, marks=pytest.mark.slow),
        ("mixed precision", 1e-2),
    ],
)
def test_the_debug_model_trains_on_two_processes_with_the_same_losses(setting, tolerance, tmp_path):
    """All are under FSDP2. The last is the recipe's own: bf16, with its compiled regions."""

    def train(*flags):
        launcher = [
            sys.executable,
            "-m",
            "torch.distributed.run",
            "--standalone",
            "--nproc-per-node=2",
        ]
        program = Path(__file__).with_name("torchtitan_trainer.py")
        subprocess.run([*launcher, program, setting, *flags], cwd=tmp_path, check=True, timeout=900)
        run = json.loads((tmp_path / "run.json").read_text())
        return torch.tensor(run["losses and norms"]), run["operators"]

    (theirs, none), (ours, operators) = train(), train("--override", f"{PREFIX}.deepseek_v4")
    assert none == []
    assert {f"hyperfuse::mhc_{name}_backward" for name in ("pre", "post", "head")} <= {*operators}
    assert theirs[-1, 0] < theirs[0, 0] - 0.1
    torch.testing.assert_close(ours, theirs, rtol=tolerance, atol=0)


def test_the_tutorial():
    assert "mhc_pre" in run_tutorial("in_torchtitan.py")
