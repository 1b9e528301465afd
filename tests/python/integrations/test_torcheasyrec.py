"""`torcheasyrec.patch` against TorchEasyRec's HSTU modules, where those can be imported."""

import copy

import pytest
import torch

from hyperfuse import jagged
from hyperfuse._cli.samples import Sampler
from hyperfuse.integrations import torcheasyrec
from ranking_helpers import assert_near, operators_of, step, with_lively_weights

transducer = pytest.importorskip("tzrec.modules.gr.hstu_transducer", reason="needs TorchEasyRec")
DIM = 32
FORMS = {
    "plain": {},
    "times": {
        "positional_encoder": {
            "num_position_buckets": 30,
            "num_time_buckets": 16,
            "use_time_encoding": True,
        }
    },
    "semi-local": {"stu": {"sla_k1": 5, "sla_k2": 3}},
    "only the first items": {"stu": {"sla_k2": 3, "target_aware": False}},
    "truncated": {
        "attn_truncation_split_layer": 1,
        "attn_truncation_tail_len": 6,
        "stu": {"sla_k1": 4},
    },
    "interleaved": {"enable_interleaving": True, "scaling_seqlen": -1},
    "full": {"return_full_embeddings": True, "stu": {"use_group_norm": True}},
}


@pytest.fixture(autouse=True)
def _unpatched(monkeypatch):
    def add(values, offsets, padded):
        return values + jagged.from_padded(padded, offsets[0], len(values)), offsets

    torcheasyrec._patches.provide_fbgemm()
    monkeypatch.setattr(
        torch.ops.fbgemm, "jagged_dense_elementwise_add_jagged_output", add, raising=False
    )
    yield
    torcheasyrec.unpatch()


def new_model(device, form):
    changes = copy.deepcopy(FORMS[form])
    sizes = {"embedding_dim": DIM, "num_heads": 2, "hidden_dim": 24, "attention_dim": 8}
    preprocessor = {
        "content_encoder": {"slice_content_encoder": {}},
        "action_encoder": {
            "simple_action_encoder": {"action_embedding_dim": 8, "action_weights": [1, 2]}
        },
        **{name: {"simple_mlp": {"hidden_dim": 16}} for name in ("content_mlp", "action_mlp")},
        "enable_interleaving": changes.pop("enable_interleaving", False),
    }
    arguments = {
        "stu": sizes | {"output_dropout_ratio": 0.0} | changes.pop("stu", {}),
        "input_preprocessor": {"contextual_interleave_preprocessor": preprocessor},
        "output_postprocessor": {"layernorm_postprocessor": {}},
        "positional_encoder": {"num_position_buckets": 30},
        "contextual_feature_dim": 4,
        "max_contextual_seq_len": 2,
        "scaling_seqlen": 100,
        "is_inference": False,
    }
    model = transducer.HSTUTransducer(DIM, DIM, attn_num_layers=3, **arguments | changes)
    return with_lively_weights(model).to(device)


def features(device, histories=(40, 3, 17), targets=(4, 1, 2)):
    sampler, items, candidates = Sampler(device), sum(histories), sum(targets)
    return {
        "contextual": sampler.normal(len(targets), 8),
        "uih.sequence": sampler.normal(items, DIM),
        "uih.sequence_length": torch.tensor(histories, device=device),
        "uih_action.sequence": (sampler.uniform(items, 1) * 4).floor(),
        "uih_timestamp.sequence": (sampler.uniform(items, 1) * 9000).floor(),
        "candidate.sequence": sampler.normal(candidates, DIM),
        "candidate.sequence_length": torch.tensor(targets, device=device),
        "candidate_timestamp.sequence": torch.full((candidates, 1), 9000.5, device=device),
    }


def as_reference(model):
    reference = copy.deepcopy(model)
    reference.set_kernel(transducer.Kernel.PYTORCH)
    return reference


@pytest.mark.parametrize("form", FORMS)
def test_results_and_gradients(best_device, form):
    model, inputs = new_model(best_device, form), features(best_device)
    reference = as_reference(model)
    expected = step(reference, reference, inputs)
    torcheasyrec.patch()
    assert_near(step(model, model, inputs), expected)
    ran = operators_of(model, inputs)
    assert ran >= {"hstu_encode_positions", "hstu_swish_layer_norm", "jagged_concat"}
    assert ("hstu_target_layer" in ran) == (form != "full")


@pytest.mark.parametrize("form", ["plain", "semi-local"])
def test_a_layer_alone_and_its_cache(best_device, form):
    layer = new_model(best_device, form)._stu_module._stu_layers[0].eval()
    offsets, targets = (
        torch.tensor([0, 20, 29], device=best_device),
        torch.tensor([2, 2], device=best_device),
    )
    x = Sampler(best_device).normal(29, DIM)

    def serve(model):
        first = model(x, offsets, 20, targets, kv_caching_lengths=offsets.diff() - 2)[0]
        return model(x, offsets, 20, targets)[0], first, model.cached_forward(x[:4], targets)

    expected = serve(as_reference(layer))
    torcheasyrec.patch()
    assert_near(serve(layer), expected)


class Candidates(torch.nn.Module):
    def __init__(self, model):
        super().__init__()
        self.model = model

    def forward(self, features: dict[str, torch.Tensor]):
        return self.model(features)[0]


@pytest.mark.parametrize("form", ["times", "semi-local", "truncated"])
@pytest.mark.parametrize("way", ["fx", "export", "script"])
@torch.no_grad()
def test_tracing_and_export(best_device, form, way):
    if way == "script" and not hasattr(torch.jit, "script"):
        pytest.skip("this torch has no TorchScript")
    model, other = (
        new_model(best_device, form).eval(),
        features(best_device, (9, 30, 2, 8), (1, 5, 2, 1)),
    )
    expected = as_reference(model)(other)[0]
    torcheasyrec.patch()
    traced = torch.fx.symbolic_trace(Candidates(model))
    assert "hyperfuse.hstu_attention" in traced.code
    if way == "script":
        traced = torch.jit.script(traced)
    elif way == "export":
        sizes = {name: {0: torch.export.Dim.AUTO} for name in other}
        traced = torch.export.export(
            traced, (features(best_device),), dynamic_shapes=(sizes,)
        ).module()
    assert_near([traced(other)], [expected])
