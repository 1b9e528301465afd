"""`generative_recommenders.patch` against Meta's research code, where that is on the path."""

import copy
import importlib
import sys
from contextlib import nullcontext
from dataclasses import replace
from functools import partial

import pytest
import torch
from torch.testing import assert_close

import hyperfuse
from helpers import BF16, Tf32Products, assert_within, tf32
from hyperfuse._cli.bench.paper_cases import PaperModel, build_model, loss_of
from hyperfuse._cli.samples import Sampler
from hyperfuse.integrations import _hosts
from hyperfuse.integrations.generative_recommenders import _patch, patch, unpatch
from hyperfuse.integrations.generative_recommenders._host import research

pytest.importorskip("generative_recommenders.research", reason="needs Meta's code on the path")

CASE = PaperModel("small", 50, 3, 2, 70, 30, 6, 16, 300)
samplers = research("modeling.sequential.autoregressive_losses")
Loss = research("modeling.sequential.losses.sampled_softmax").SampledSoftmaxLoss


@pytest.fixture(autouse=True)
def _unpatched():
    _hosts._warned.clear()
    _patch.provide_fbgemm()
    yield
    unpatch()


def new_model(device, case=CASE, **changes):
    torch.manual_seed(0)
    model = build_model(case, **changes)
    for name, weight in model.named_parameters():
        if "_hstu" in name:
            torch.nn.init.normal_(weight, std=0.2)
    return model.to(device).eval()


def step(model, case=CASE, sampling="local", ids_from=1, has_times=True, **loss_options):
    """Returns the loss and every gradient."""
    table = model._embedding_module._item_emb
    lengths, ids, times = case.inputs(Sampler(table.weight.device))
    if sampling == "local":
        all_ids = [*range(ids_from, case.items + 1, 2)]
        sampler = samplers.LocalNegativesSampler(case.items, table, all_ids, True, 1e-6).to(
            ids.device
        )
    else:
        sampler = samplers.InBatchNegativesSampler(True, 1e-6, sampling == "distinct")
        sampler.process_batch(ids.flatten(), ids.flatten() != 0, table(ids.flatten()))
    loss = Loss(case.negatives, 0.05, model, **loss_options)
    loss.register_forward_pre_hook(lambda *_: torch.manual_seed(1) and None)
    value = loss_of(model, loss, sampler, lengths, ids, times if has_times else None)
    return value.detach(), *torch.autograd.grad(
        value, [*model.parameters()], materialize_grads=True
    )


def assert_as_exact(model, **options):
    with Tf32Products() if torch.backends.cuda.matmul.allow_tf32 else nullcontext():
        theirs = step(model, **options)
    truth = step(copy.deepcopy(model).double(), **options)
    patch()
    ours = step(model, **options)
    assert_close(
        ours[0], truth[0], rtol=4e-3 if theirs[1].dtype == BF16 else 3e-4, atol=0, check_dtype=False
    )
    for index, ways in enumerate(zip(ours[1:], theirs[1:], truth[1:], strict=True)):
        assert_within(3, f"gradient {index}", *ways)
    return hyperfuse.explain(step, model, **options)


@pytest.mark.parametrize(
    "options",
    [
        {},
        {"sampling": "distinct"},
        {"sampling": "batch"},
        {"has_times": False},
        {"activation_checkpoint": True},
    ],
    ids=str,
)
def test_a_step_draws_the_same_negatives_and_is_as_exact(best_device, options):
    operators = [each.operator for each in assert_as_exact(new_model(best_device), **options)]
    assert {"hstu_stack_backward", "retrieval_sampled_softmax_loss_backward"} <= set(operators)
    assert not {"HSTUJagged", "SampledSoftmaxLoss"} & set(operators)


@pytest.mark.parametrize(("dim", "heads"), [(50, 1), (50, 2), (64, 4), (64, 8), (256, 8)])
def test_the_published_sizes_in_tf32(gpu, dim, heads):
    case = replace(CASE, dim=dim, heads=heads, users=24)
    with tf32():
        kernels = {each.kernel for each in assert_as_exact(new_model(gpu, case), case=case)}
    assert "attention_tf32_backward" in kernels


def test_a_model_in_bfloat16(best_device):
    assert_as_exact(new_model(best_device).to(BF16))


def test_the_host_s_own_autocast(gpu):
    model = new_model(gpu)
    expected = step(model)[0]
    model._hstu._autocast_dtype = BF16
    patch()
    assert 0 < abs(step(model)[0] / expected - 1) < 1e-2


def test_dropout_acts_in_training_alone(best_device):
    model = new_model(best_device, linear_dropout_rate=1.0)
    model._hstu.train()
    assert_as_exact(model)


def hook_output(model):
    model._hstu._attention_layers[1]._o.register_forward_hook(lambda _, __, result: 2 * result)


def change_buckets(model):
    model._hstu._attention_layers[2]._rel_attn_bias._bucketization_fn = lambda gaps: (
        gaps.abs() // 999
    )


@pytest.mark.parametrize(
    ("changes", "change", "options", "reason"),
    [
        ({"concat_ua": True}, None, {}, "concat_ua"),
        ({"linear_activation": "none"}, None, {}, "linear_activation"),
        ({"normalization": "softmax_rel_bias"}, None, {}, "softmax_rel_bias"),
        ({}, hook_output, {}, "hooked"),
        ({}, change_buckets, {}, "time buckets"),
        ({}, lambda model: model._attn_mask.zero_(), {}, "not the causal one"),
        (
            {},
            lambda model: model._ndp_module.register_forward_hook(lambda *_: None),
            {},
            "dot product",
        ),
        ({}, None, {"ids_from": 0}, "padding row"),
    ],
)
def test_the_rest_runs_the_host_s_code_and_says_so(changes, change, options, reason):
    model = new_model("cpu", **changes)
    if change:
        change(model)
    expected = step(model, **options)
    patch()
    with pytest.warns(UserWarning, match=reason):
        assert_close(step(model, **options), expected, rtol=1e-3, atol=1e-4)
    routes = [each for each in hyperfuse.explain(step, model, **options) if each.kernel == "host"]
    assert [reason in each.reason for each in routes] == [True]


def test_the_layers_caches_stay_the_host_s():
    model, (lengths, ids, times) = new_model("cpu"), CASE.inputs(Sampler("cpu"))
    encode = partial(
        model.encode, lengths, ids, model.get_item_embeddings(ids), {"timestamps": times}
    )
    expected = encode(return_cache_states=True)
    patch()
    with pytest.warns(UserWarning, match="caches"):
        assert_close(encode(return_cache_states=True), expected)


def test_unpatch_restores_everything_and_the_import_patches():
    owners = research("modeling.sequential.hstu").HSTUJagged, Loss, torch.ops.fbgemm
    unpatch()
    before, weights = [dict(vars(each)) for each in owners], new_model("cpu").state_dict()
    name = "hyperfuse.integrations.generative_recommenders.patched"
    importlib.import_module(name)
    del sys.modules[name]
    patch()
    assert dict(vars(Loss)) != before[1]
    assert_close(new_model("cpu").state_dict(), weights, rtol=0, atol=0)
    unpatch()
    assert [dict(vars(each)) for each in owners] == before


def index_of(ids, embeddings):
    module = research("rails.indexing.mips_top_k").MIPSBruteForceTopK(embeddings, ids)
    return research("indexing.candidate_index").CandidateIndex(ids, embeddings), module


@pytest.mark.parametrize("has_seen", [False, True])
def test_top_k_gives_the_host_s_ids(best_sampler, has_seen):
    ids = 3 * best_sampler.uniform(1, 400).argsort() + 1
    index, module = index_of(ids, best_sampler.normal(1, 400, 50))
    query = best_sampler.normal(7, 50)
    best = index.get_top_k_outputs(query, 9, module, None)[0]
    seen = torch.cat([best[:, ::2], best[:, :2] * 0, best[:, 1:2] + 1], 1) if has_seen else None
    expected = index.get_top_k_outputs(query, 20, module, seen)
    patch()
    assert_close(index.get_top_k_outputs(query, 20, module, seen), expected)
    assert hyperfuse.explain(index.get_top_k_outputs, query, 20, module, seen)[0].kernel == "top_k"


@pytest.mark.parametrize("filters", [True, False])
def test_evaluation_gives_the_host_s_metrics(best_device, filters, capsys):
    pytest.importorskip("tensorboard")
    host, case = research("data.eval"), replace(CASE, items=3000, users=40)
    model, (lengths, ids, times) = new_model(best_device, case), case.inputs(Sampler(best_device))
    sampler = samplers.InBatchNegativesSampler(True, 1e-6, True)
    state = host.get_eval_state(
        model, [*range(2, 3001)], sampler, lambda rows, ids: index_of(ids, rows)[1], best_device
    )
    features = host.SequentialFeatures(lengths, ids, None, {"timestamps": times})
    with torch.no_grad():
        query = model.encode(lengths, ids, model.get_item_embeddings(ids), {"timestamps": times})
        in_order = state.top_k_module(query, 2999)[1]
    targets = in_order.gather(
        1, (1.225 ** torch.arange(40.0, device=best_device)).long()[:, None] - 1
    )
    targets[5], targets[6] = 1, ids[6, 0]  # One is not in the index, and one has been seen.
    ratings = torch.arange(40, device=best_device)[:, None] % 6

    def evaluate():
        capsys.readouterr()
        found = host.eval_metrics_v2_from_tensors(
            state, model, features, targets, 3, ratings, filter_invalid_ids=filters
        )
        assert capsys.readouterr().out == "missing target_id 1\n"
        return found

    expected = evaluate()
    patch()
    assert_close(evaluate(), expected)
    assert "rank" in {each.kernel for each in hyperfuse.explain(evaluate)}
