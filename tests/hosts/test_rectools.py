"""Our layers in RecTools' HSTUModel, against its own."""

import copy
import os
import pickle
import re
import subprocess
import sys
from functools import partial
from pathlib import Path

import pandas as pd
import pytest
import torch
from pytorch_lightning import Trainer, seed_everything
from rectools import Columns
from rectools.dataset import Dataset
from rectools.dataset.context import get_context
from rectools.models import HSTUModel, load_model
from rectools.models.nn.transformers import hstu as host

import hyperfuse
from helpers import assert_within
from hyperfuse.integrations.rectools import LightningModule, STULayers, convert, rank
from manual import fragment, run_example, run_tutorial

DEVICE = torch.device("cuda" if torch.cuda.is_available() else "cpu")
LENGTH, WIDTH = 40, 48
LENGTHS = [40, 0, 1, 17, 33]


def layers(kind, **settings):
    sizes = {
        "n_blocks": 2,
        "n_factors": WIDTH,
        "n_heads": 2,
        "linear_hidden_dim": 20,
        "attention_dim": 12,
    }
    biases = {"relative_time_attention": True, "relative_pos_attention": True}
    module = kind(**sizes | biases | {"session_max_len": LENGTH, "dropout_rate": 0.0} | settings)
    torch.manual_seed(0)
    for weight in module.parameters():
        torch.nn.init.normal_(weight, std=0.3)
    return module


def training_step(module, dtype=torch.float32, present=None, hidden=None):
    generator = torch.Generator().manual_seed(1)
    x, grad = torch.randn(2, len(LENGTHS), LENGTH, WIDTH, generator=generator).to(dtype)
    if present is None:
        present = torch.arange(LENGTH, 0, -1) <= torch.tensor(LENGTHS)[:, None]
    hidden = torch.ones(LENGTH, LENGTH).triu(1).bool() if hidden is None else hidden
    stamps = torch.randint(10**5, (len(LENGTHS), LENGTH + 1), generator=generator).cumsum(1)
    x, grad, present, hidden, stamps = (t.to(DEVICE) for t in (x, grad, present, hidden, stamps))
    batch = {"x": present.long(), "unix_ts": 10**9 + stamps}
    x.requires_grad_()
    result = module.to(DEVICE, dtype)(x.clone(), present.unsqueeze(-1), hidden, None, batch=batch)
    return [result, *torch.autograd.grad(result, [x, *module.parameters()], grad)]


@pytest.mark.parametrize("by_position", [False, True])
@pytest.mark.parametrize("by_time", [False, True])
def test_results_and_gradients_are_as_exact_as_the_host_s(by_time, by_position):
    build = partial(layers, relative_time_attention=by_time, relative_pos_attention=by_position)
    ours, theirs = training_step(build(STULayers)), training_step(build(host.STULayers))
    truth = training_step(build(host.STULayers), torch.float64)
    for index, ways in enumerate(zip(ours, theirs, truth, strict=True)):
        assert_within(3 if index else 2, f"tensor {index}", *(each.detach() for each in ways))
    assert "hstu_stack_backward" in {
        each.operator for each in hyperfuse.explain(training_step, build(STULayers))
    }


def test_under_autocast():
    truth = training_step(layers(host.STULayers), torch.float64)[0].detach()
    with torch.autocast(DEVICE.type):
        ours, theirs = (
            training_step(layers(kind))[0].detach() for kind in (STULayers, host.STULayers)
        )
    assert_within(2, "result", ours, theirs, truth)


@pytest.mark.parametrize("mode", [True, False])
def test_dropout_acts_in_training_alone(mode):
    ours, theirs = (
        training_step(layers(kind, dropout_rate=1.0).train(mode))[0]
        for kind in (STULayers, host.STULayers)
    )
    torch.testing.assert_close(ours, theirs, rtol=1e-4, atol=1e-4)


def test_attention_s_dropout_falls_back_in_training_alone():
    ours, theirs = (layers(kind, attn_dropout_rate=1.0) for kind in (STULayers, host.STULayers))
    with pytest.warns(UserWarning, match="attn_dropout_rate"):
        torch.testing.assert_close(training_step(ours), training_step(theirs))
    assert hyperfuse.explain(training_step, ours.eval())
    results = (training_step(each.eval())[0] for each in (ours, theirs))
    torch.testing.assert_close(*results, rtol=1e-4, atol=1e-4)


def test_a_weight_of_another_class_falls_back():
    ours = layers(STULayers)
    block = ours.stu_blocks[0]
    block.uvqk_proj = type("Other", (torch.nn.Parameter,), {})(block.uvqk_proj.data)
    with pytest.warns(UserWarning, match="quantised or sharded"):
        torch.testing.assert_close(training_step(ours), training_step(layers(host.STULayers)))


@pytest.mark.parametrize(
    ("masks", "reason"),
    [
        ({"present": (torch.arange(LENGTH) % 7 > 0).expand(len(LENGTHS), -1)}, "padding after"),
        ({"hidden": torch.zeros(LENGTH, LENGTH, dtype=torch.bool)}, "not the causal one"),
    ],
)
def test_other_masks_fall_back(masks, reason):
    with pytest.warns(UserWarning, match=reason):
        ours = training_step(layers(STULayers), **masks)
    torch.testing.assert_close(ours, training_step(layers(host.STULayers), **masks))


def test_a_hooked_part_is_still_called():
    both = layers(STULayers), layers(host.STULayers)
    for module in both:
        module.stu_blocks[1].rel_attn.register_forward_hook(lambda _, __, bias: 2 * bias)
    with pytest.warns(UserWarning, match="hooked"):
        torch.testing.assert_close(*map(training_step, both))


def quiet_trainer(epochs):
    off = {"logger": False, "enable_checkpointing": False, "enable_progress_bar": False}
    return Trainer(max_epochs=epochs, accelerator="cpu", enable_model_summary=False, **off)


def fit(interactions, kind, epochs, seed=0, **settings):
    seed_everything(seed, verbose=False)
    model = HSTUModel(
        get_trainer_func=quiet_trainer,
        get_trainer_func_kwargs={"epochs": epochs},
        recommend_torch_device="cpu",
        **settings,
    )
    return convert(model, kind).fit(Dataset.construct(interactions))


def recommend(model, interactions, requests):
    users, context = requests[Columns.User].to_numpy(), get_context(requests)
    return model.recommend(users, Dataset.construct(interactions), 10, True, context=context)


def split_last(log):
    log = log.assign(**{Columns.Weight: 1.0}).sort_values(Columns.Datetime, kind="stable")
    last = log.groupby(Columns.User).tail(1)
    return log.drop(last.index), last


def random_log():
    generator = torch.Generator().manual_seed(0)
    return split_last(pd.DataFrame({
        Columns.User: 100 + torch.randint(20, (400,), generator=generator).numpy(),
        Columns.Item: 7 * torch.randint(60, (400,), generator=generator).numpy(),
        Columns.Datetime: pd.date_range("2020-01-01", periods=400, freq="h"),
    }))  # fmt: skip


@pytest.mark.parametrize("distance", ["dot", "cosine"])
@pytest.mark.parametrize("loss", ["softmax", "sampled_softmax", "BCE"])
def test_the_loss_and_its_gradients_are_the_host_s(loss, distance):
    options = {
        "similarity_module_kwargs": {"distance": distance},
        "lightning_module_kwargs": {"logits_t": 0.5},
    }
    model = fit(
        random_log()[0],
        host.STULayers,
        1,
        n_factors=16,
        session_max_len=24,
        loss=loss,
        n_negatives=30,
        **options,
    )
    batch, module = (
        next(iter(model.data_preparator.get_dataloader_train())),
        model.lightning_model.eval(),
    )
    batch["yw"] *= torch.arange(24) % 3
    module.log = lambda *_, **__: None

    def step():
        value = module.training_step(copy.deepcopy(batch), 0)
        return value, torch.autograd.grad(value, [*module.parameters()], materialize_grads=True)

    expected = step()
    assert type(convert(model).lightning_model) is LightningModule
    torch.testing.assert_close(step(), expected, rtol=1e-3, atol=1e-5)
    operators = {each.operator for each in hyperfuse.explain(step)}
    assert ("retrieval_sampled_softmax_loss" in operators) == (loss != "BCE")


@pytest.mark.parametrize("filter_viewed", [True, False])
def test_rank_is_the_place_among_the_recommendations(filter_viewed):
    past, last = random_log()
    model, dataset = (
        fit(past, STULayers, 1, n_factors=16, session_max_len=24),
        Dataset.construct(past),
    )
    last = last.iloc[3:].copy()
    last.iloc[0, last.columns.get_loc(Columns.Item)] = 1  # No such item.
    every = model.recommend(
        last[Columns.User], dataset, 60, filter_viewed, context=get_context(last)
    )
    expected = last.merge(every, "left", on=Columns.UserItem)[Columns.Rank]
    found = rank(model, dataset, last, filter_viewed=filter_viewed)
    assert found.index.equals(last.index)
    assert found.fillna(0).tolist() == expected.fillna(0).tolist()
    assert 9 < found.count() < len(last)
    with pytest.raises(ValueError, match="held_out: expected one row a user"):
        rank(model, dataset, past)


def test_a_fitted_model_converts_both_ways_and_saves(tmp_path):
    past, last = random_log()
    model = fit(past, host.STULayers, 2, n_factors=16, session_max_len=24)
    expected, weights = recommend(model, past, last), copy.deepcopy(model.torch_model.state_dict())
    for kind in (STULayers, host.STULayers):
        convert(model, kind).save(tmp_path / "model")
        for each in (model, load_model(tmp_path / "model"), pickle.loads(pickle.dumps(model))):
            assert type(each.torch_model.transformer_layers) is kind
            assert (type(each.lightning_model) is LightningModule) == (kind is STULayers)
            torch.testing.assert_close(each.torch_model.state_dict(), weights, rtol=0, atol=0)
            pd.testing.assert_frame_equal(recommend(each, past, last), expected, atol=1e-4)
    convert(model).fit_partial(Dataset.construct(past), 1, 1)
    assert type(model.torch_model.transformer_layers) is STULayers


def test_the_manual_s_example(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)  # Lightning writes its logs there.
    log, held_out = random_log()
    given = {"dataset": Dataset.construct(log), "held_out": held_out}
    names = run_example(fragment("integrations.md", "rectools"), **given)
    assert type(names["model"].torch_model.transformer_layers) is STULayers
    assert 0 < names["hit_rate"] < 1


def test_convert_refuses_what_it_does_not_know():
    with pytest.raises(ValueError, match="model: expected an HSTUModel, got int"):
        convert(1)
    other = type("Other", (host.STULayers,), {})
    with pytest.raises(ValueError, match="model: expected STULayers, got Other"):
        convert(HSTUModel(transformer_layers_type=other))
    with pytest.raises(ValueError, match="layers_type: expected"):
        convert(HSTUModel(), other)


@pytest.mark.slow
@pytest.mark.skipif("MOVIELENS_100K" not in os.environ, reason="needs MOVIELENS_100K")
def test_the_stock_model_s_quality_on_movielens():
    names = [Columns.User, Columns.Item, "rating", Columns.Datetime]
    log = pd.read_csv(os.environ["MOVIELENS_100K"], sep="\t", header=0, names=names)
    log[Columns.Datetime] = pd.to_datetime(log[Columns.Datetime], unit="s")
    past, last = split_last(log.drop(columns="rating"))

    def hit_rate(kind):
        model = fit(past, kind, 15, n_factors=64, session_max_len=50, lr=0.01)
        return len(recommend(model, past, last).merge(last, on=Columns.UserItem)) / len(last)

    theirs, ours = hit_rate(host.STULayers), hit_rate(STULayers)
    assert theirs > 0.08
    assert ours == pytest.approx(theirs, abs=0.02)


def test_the_example(tmp_path):
    rows = (f"{i % 9}\t{i * 7 % 40}\t5\t{10**9 + 60 * i}\n" for i in range(200))
    (tmp_path / "u.data").write_text("".join(rows))
    program = Path(__file__).parents[2] / "examples/recommend/with_rectools.py"
    line = [sys.executable, program, tmp_path / "u.data", "--epochs=1", "--length=16"]
    printed = subprocess.check_output(line, text=True, timeout=600)
    assert re.findall(r"(\w+): fit .* HR@10 [01]\.\d+", printed) == ["RecTools", "hyperfuse"]


def test_the_tutorial():
    assert "hstu_stack" in run_tutorial("in_rectools.py")
