"""The patch against a few stored results of Meta's research code.

Without that code the patch gets stand-ins, which have its attributes but compute nothing. With it,
the stored results are checked too, and running this file prints them.
"""

import json
import sys
from importlib.util import find_spec
from pathlib import Path
from types import ModuleType

import pytest
import torch
from torch import nn
from torch.testing import assert_close

from hyperfuse.integrations.generative_recommenders import _patch, patch, unpatch
from hyperfuse.integrations.generative_recommenders._host import PACKAGE, research

STORED = Path(__file__).with_name("research_results.json")
LENGTH, DIM, ITEMS = 5, 6, 12
# By module: the classes, and the methods that they must have.
CLASSES = {
    "modeling.sequential.hstu": {
        "HSTUJagged": ["jagged_forward"],
        "SequentialTransductionUnitJagged": [],
        "RelativeBucketedTimeAndPositionBasedBias": [],
    },
    "modeling.sequential.losses.sampled_softmax": {
        "SampledSoftmaxLoss": ["forward", "jagged_forward"]
    },
    "modeling.sequential.input_features_preprocessors": {
        "LearnablePositionalEmbeddingInputFeaturesPreprocessor": ["forward"]
    },
    "modeling.sequential.autoregressive_losses": {"LocalNegativesSampler": []},
    "modeling.similarity_module": {
        "SequentialEncoderWithLearnedSimilarityModule": ["similarity_fn"]
    },
    "rails.similarities.dot_product_similarity_fn": {"DotProductSimilarity": []},
    "rails.indexing.mips_top_k": {"MIPSBruteForceTopK": []},
    "indexing.candidate_index": {"CandidateIndex": ["get_top_k_outputs"]},
}
has_host = find_spec("generative_recommenders") is not None


@pytest.fixture
def host(monkeypatch):
    for module, classes in ({} if has_host else CLASSES).items():
        stand_in = ModuleType(module)
        for name, methods in classes.items():
            members = {each: lambda *_, **__: pytest.fail("left to the host") for each in methods}
            setattr(stand_in, name, type(name, (nn.Module,), members))
        monkeypatch.setitem(sys.modules, f"{PACKAGE}.research.{module}", stand_in)
    yield
    unpatch()
    research.cache_clear()


def make(name, **attributes):
    """Sets the attributes that the host's constructor would."""
    kind = next(getattr(research(module), name) for module in CLASSES if name in CLASSES[module])
    made = object.__new__(type(name, (kind,), {"debug_str": str}) if "Encoder" in name else kind)
    if isinstance(made, nn.Module):
        nn.Module.__init__(made)
    for key, value in attributes.items():
        setattr(made, f"_{key}", value)
    return made


def values(seed, *shape):
    return (seed + torch.arange(torch.Size(shape).numel()) ** 2 * 0.37).sin().view(shape)


def new_block(seed):
    bias = make(
        "RelativeBucketedTimeAndPositionBasedBias",
        max_seq_len=LENGTH,
        num_buckets=128,
        bucketization_fn=lambda gaps: (gaps.abs().clamp(min=1).log() / 0.301).long(),
        ts_w=nn.Parameter(values(seed, 129)),
        pos_w=nn.Parameter(values(seed + 1, 2 * LENGTH - 1)),
    )
    output = nn.Linear(4, DIM)
    output.load_state_dict({"weight": values(seed + 2, DIM, 4), "bias": values(seed + 3, DIM)})
    return make(
        "SequentialTransductionUnitJagged",
        embedding_dim=DIM, linear_dim=2, attention_dim=3, num_heads=2, dropout_ratio=0.0, eps=1e-6,
        normalization="rel_bias", linear_config="uvqk", linear_activation="silu", concat_ua=False,
        rel_attn_bias=bias, uvqk=nn.Parameter(values(seed + 4, DIM, 20)), o=output,
    )  # fmt: skip


def results():
    blocks = nn.ModuleList([new_block(0), new_block(9)])
    table = nn.Embedding.from_pretrained(values(20, ITEMS + 1, DIM), freeze=False, padding_idx=0)
    ids, lengths = torch.tensor([[3, 7, 1, 9, 4], [5, 2, 8, 0, 0]]), torch.tensor([4, 2])
    times = torch.tensor([[10, 11, 40, 900, 90000], [7, 7, 3000, 0, 0]])
    is_used = torch.arange(LENGTH) < lengths[:, None]
    encoded, _ = make("HSTUJagged", attention_layers=blocks, autocast_dtype=None).jagged_forward(
        table(ids[is_used]), torch.tensor([0, 4, 6]), times, torch.ones(LENGTH, LENGTH).tril()
    )
    model = make(
        "SequentialEncoderWithLearnedSimilarityModule", ndp_module=make("DotProductSimilarity")
    )
    all_ids = torch.arange(ITEMS, 0, -1)
    sampler = make(
        "LocalNegativesSampler",
        l2_norm=True,
        l2_norm_eps=1e-6,
        num_items=ITEMS,
        item_emb=table,
        all_item_ids=all_ids,
    )
    padded = torch.zeros(2, LENGTH, DIM).index_put([is_used], encoded)
    torch.manual_seed(0)
    loss, _ = make(
        "SampledSoftmaxLoss",
        num_to_sample=9,
        softmax_temperature=2.0,
        model=model,
        activation_checkpoint=False,
    )(lengths, padded[:, :-1], ids[:, 1:], table(ids[:, 1:]), (ids[:, 1:] != 0).float(), sampler)
    loss.backward()
    with torch.no_grad():
        search = make(
            "MIPSBruteForceTopK", item_ids=all_ids[None], item_embeddings_t=table(all_ids).T
        )
        best, scores, _ = make("CandidateIndex", ids=all_ids[None]).get_top_k_outputs(
            encoded[[3, 5]], 4, search, ids
        )
    first = blocks[0]
    return {
        "encoded": encoded[[3, 5]],
        "loss": loss,
        "table": table.weight.grad.sum(1),
        "uvqk": first._uvqk.grad[0],
        "positions": first._rel_attn_bias._pos_w.grad,
        "times": first._rel_attn_bias._ts_w.grad[[0, 11, 22, 26, 37]],
        "best": best,
        "scores": scores,
    }


def assert_stored(found):
    stored = {name: torch.tensor(each) for name, each in json.loads(STORED.read_text()).items()}
    assert_close(found, stored, rtol=1e-3, atol=1e-4)


def test_the_patch_gives_the_stored_results(host):
    patch()
    assert_stored(results())


@pytest.mark.skipif(not has_host, reason="needs Meta's code on the path")
def test_the_host_gives_the_stored_results(host):
    _patch.provide_fbgemm()
    assert_stored(results())


@pytest.mark.skipif(has_host, reason="needs Meta's code to be absent")
def test_without_the_host_it_raises_and_changes_nothing():
    with pytest.raises(ImportError, match="generative_recommenders"):
        patch()
    assert not _patch._patches._replaced


if __name__ == "__main__":
    _patch.provide_fbgemm()
    rounded = {
        name: each.double().round(decimals=6) if each.is_floating_point() else each
        for name, each in results().items()
    }
    print(
        "{",
        ",\n".join(f' "{name}": {each.tolist()}' for name, each in rounded.items()),
        "}",
        sep="\n",
    )
