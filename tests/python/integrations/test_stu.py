"""What the two ranking hosts' patches share, tested without either."""

import sys
from types import ModuleType, SimpleNamespace

import pytest
import torch

from helpers import assert_same_bits
from hyperfuse.hstu._layer import Batch
from hyperfuse.hstu._targets import targets_of
from hyperfuse.integrations._patches import Patches, Redirect
from hyperfuse.integrations._stu import layers, operators
from hyperfuse.nn import HSTULayer, HSTUStack
from hyperfuse.nn._hstu.stu import STU_NAMES
from ranking_helpers import assert_near, with_lively_weights


def as_the_host_s(layer, **changes):
    state = layer.state_dict()
    attributes = {name: state[ours].t().contiguous() for name, ours in STU_NAMES.items()}
    settings = {"num_heads": 2, "attention_dim": 8, "hidden_dim": 12, "attn_alpha": 8**-0.5}
    settings |= dict.fromkeys(("causal", "target_aware", "recompute_normed_x"), True)
    settings |= dict.fromkeys(("max_attn_len", "contextual_seq_len"), 0) | {"use_group_norm": False}
    return SimpleNamespace(
        training=False,
        **attributes,
        **{f"_{name}": each for name, each in (settings | changes).items()},
    )


@pytest.mark.parametrize("is_semi_local", [False, True])
def test_the_host_s_layers_are_ours(sampler, is_semi_local):
    stack = HSTUStack(HSTULayer.stu(16, 2, 8, 12, max_seq_len=50) for _ in range(3))
    stack = with_lively_weights(stack).to(sampler.device)
    x, offsets = sampler.normal(14, 16), torch.tensor([0, 9, 14], device=sampler.device)
    batch = Batch(offsets, num_targets=offsets.new_tensor([2, 1]))
    changes, options = {"scaling_seqlen": 50}, {"num_targets": batch.num_targets}
    if is_semi_local:
        changes |= {"sla_k1": 2, "sla_k2": 1}
        places = torch.arange(50, device=x.device)
        query, key, history = (
            places[:, None],
            places,
            offsets.new_tensor([7, 4])[:, None, None, None],
        )
        options["mask"] = (key < history) & ((key < 1) | (key > query - 2) | (query >= history))
    theirs, expected = (
        [as_the_host_s(each, **changes) for each in stack.layers],
        stack(x, offsets, **options),
    )
    assert layers.can_fuse(theirs, x)
    results = (layers.run(theirs, x, batch, 9, each) for each in (None, targets_of(x, batch, 3)))
    assert_near(results, [expected, expected[[7, 8, 13]]])


def test_contexts_stand_before_the_skipped_rows(device):
    rows = torch.arange(9.0, device=device)[:, None]
    common = {
        "prefix_offsets": torch.tensor([0, 2, 2], device=device),
        "contextual_seq_len": 1,
        "kernel": None,
    }
    common["l2_offsets"] = torch.tensor([0, 4, 7], device=device)
    prefix, kept = operators.hstu_split_l2_embeddings(max_seq_len=6, x=rows, **common)
    assert (prefix[:, 0].tolist(), kept[:, 0].tolist()) == ([1, 2], [0, 3, 4, 5, 6, 7, 8])
    sides = {"max_prefix_len": 2, "prefix_x": prefix, "max_l2_len": 4, "l2_x": kept}
    assert_same_bits(operators.hstu_concat_l2_embeddings(**sides, **common), rows)


@pytest.fixture
def host(monkeypatch):
    def scaled(x, factor=2):
        return x * factor

    modules = [ModuleType(f"host.{name}") for name in ("ops", "model")]
    for module in modules:
        module.scaled = scaled
        monkeypatch.setitem(sys.modules, module.__name__, module)
    return modules


def test_a_patch_reaches_imported_names_and_can_be_undone(host):
    ops, model = host
    patches, original = Patches("host"), ops.scaled
    answers = {0: NotImplemented, 1: Redirect(factor=7)}
    patches.apply([(ops, "scaled", lambda x, factor: answers.get(x % 3, -factor))])
    patched = model.scaled
    assert [patched(3), patched(4), patched(5), patched(x=5, factor=9)] == [6, 28, -2, -9]
    patches.undo()
    assert ops.scaled is model.scaled is original
    assert patched(5) == 10


def test_an_unknown_argument_is_refused_before_any_change(host):
    ops, original = host[0], host[0].scaled
    with pytest.raises(ImportError, match=r"host: expected a version .*got .*\['factor'\]"):
        Patches("host").apply([(ops, "scaled", lambda x, factor: 0), (ops, "scaled", lambda x: 0)])
    assert ops.scaled is original
