"""`add_hyper_connections`, on tiny models with random weights."""

import copy
import json
import pickle

import pytest
import torch
from torch.testing import assert_close

import hyperfuse
from helpers import BF16, FP32
from hyperfuse.integrations.transformers import (
    add_hyper_connections,
    explain,
    from_pretrained,
    unpatch,
)
from hyperfuse.nn import parameter_groups

transformers = pytest.importorskip("transformers")

SIZES = {
    "hidden_size": 32, "intermediate_size": 48, "num_hidden_layers": 3, "num_attention_heads": 4,
    "num_key_value_heads": 2, "head_dim": 8, "vocab_size": 50, "initializer_range": 0.2,
    "pad_token_id": 0, "bos_token_id": 1, "eos_token_id": None, "rms_norm_eps": 0.01,
}  # fmt: skip
OPTIONS = {
    "mistral": {"sliding_window": 4},
    "qwen3_moe": {"num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 16},
    "granite": {"residual_multiplier": 0.5},
}
ADDED = ["attn_hc", "ffn_hc", "hc_head"]
TOKENS = torch.randint(2, 50, (2, 9), generator=torch.Generator().manual_seed(0))
MASK = torch.arange(9) >= torch.tensor([[0], [3]])


def new_model(family="llama", factory="AutoModelForCausalLM", **options):
    torch.manual_seed(0)
    config = transformers.AutoConfig.for_model(family, **SIZES | OPTIONS.get(family, {}) | options)
    model = getattr(transformers, factory).from_config(config).eval()
    for name, weight in model.named_parameters():
        if "norm" in name:
            torch.nn.init.uniform_(weight, 0.5, 1.5)
    return model


def with_parted_streams(model, **options):
    for name, weight in add_hyper_connections(model, **options).named_parameters():
        if name.endswith(".scale"):
            torch.nn.init.constant_(weight, 0.7)
    return model


def logits_of(model, **options):
    device = next(model.parameters()).device
    return model(TOKENS.to(device), attention_mask=MASK.to(device), **options)[0][MASK.to(device)]


def generated(model, **options):
    return model.generate(TOKENS, attention_mask=MASK, max_new_tokens=6, do_sample=False, **options)


def gradients_of(model, **options):
    model.train().zero_grad()
    logits_of(model, **options).sin().sum().backward()
    return {name: weight.grad for name, weight in model.named_parameters()}


def operators_in(work):
    return [choice.operator for choice in hyperfuse.explain(work)]


@pytest.mark.parametrize("family", ["llama", "mistral", "qwen2", "qwen3", "qwen3_moe", "gemma"])
def test_it_starts_as_the_original(family):
    original = new_model(family)
    model = add_hyper_connections(copy.deepcopy(original))
    assert_close(logits_of(model), logits_of(original), atol=3e-4, rtol=0)
    assert torch.equal(generated(model), generated(original))
    assert {each.step for each in explain(model) if each.reason} == (
        {"norm"} if family == "gemma" else set()
    )


@pytest.mark.parametrize("streams", [1, 4, 8])
def test_in_bf16_it_is_as_exact_as_the_original(best_device, streams):
    original = new_model().to(best_device, BF16)
    model, truth = (
        add_hyper_connections(copy.deepcopy(original), streams),
        logits_of(copy.deepcopy(original).float()),
    )
    assert (logits_of(model) - truth).abs().max() <= 2 * (logits_of(original) - truth).abs().max()
    assert model.model.layers[0].attn_hc.fn.dtype == FP32


def test_only_the_last_post_runs_apart():
    model = add_hyper_connections(new_model())
    operators = operators_in(lambda: gradients_of(model))
    assert [operators.count(f"mhc_{name}_backward") for name in ("pre", "post", "head_norm")] == [
        6,
        1,
        1,
    ]
    assert len(explain(model)) == 11


def checkpointed(model, reentrant):
    model.gradient_checkpointing_enable({"use_reentrant": reentrant})


@pytest.mark.parametrize(
    ("change", "reason"),
    [
        (lambda model: checkpointed(model, False), "a layer is checkpointed"),
        (lambda model: checkpointed(model, True), "a layer is checkpointed"),
        (
            lambda model: model.model.layers[1].register_forward_hook(lambda *_: None),
            "a layer has hooks",
        ),
        (
            lambda model: model.model.layers[1].input_layernorm.register_forward_hook(
                lambda *_: None
            ),
            "the norm has hooks",
        ),
        (
            lambda model: setattr(model.config, "output_hidden_states", True),
            "hidden states are recorded",
        ),
    ],
)
def test_steps_that_run_apart_give_the_same_gradients_and_a_reason(change, reason):
    model = with_parted_streams(new_model())
    expected = gradients_of(model)
    change(model)
    assert_close(gradients_of(model), expected, atol=1e-3, rtol=1e-3)
    assert any(reason in str(each) for each in explain(model))
    apart = sum(each.step == "post" and each.reason != "" for each in explain(model))
    assert operators_in(lambda: gradients_of(model)).count("mhc_post_backward") == 1 + apart


def test_padding_and_the_cache_change_nothing():
    model = with_parted_streams(new_model())
    assert (logits_of(model) - logits_of(new_model())).abs().max() > 0.1
    assert torch.equal(generated(model), generated(model, use_cache=False))
    assert torch.equal(generated(model), generated(model, cache_implementation="static"))
    alone = model.generate(TOKENS[1:, 3:], max_new_tokens=6, do_sample=False)
    assert torch.equal(generated(model)[1:, 3:], alone)


def test_layers_that_are_compiled_one_by_one_share_their_code():
    model, graphs = with_parted_streams(new_model(num_hidden_layers=5)), []
    expected = logits_of(model)

    def backend(graph, _inputs):
        graphs.append(graph)
        return graph

    for layer in model.model.layers:
        layer.compile(fullgraph=True, dynamic=False, backend=backend)
    assert_close(logits_of(model, use_cache=False), expected)
    assert len(graphs) == 2  # The first layer's input has another shape.


def test_it_compiles_whole():
    model = with_parted_streams(new_model())
    assert_close(
        logits_of(torch.compile(model, fullgraph=True, backend="aot_eager")), logits_of(model)
    )


@pytest.mark.parametrize("autocast", [False, True])
def test_narrow_streams_in_an_fp32_model(autocast):
    model, original = add_hyper_connections(new_model(), stream_dtype=BF16), new_model()
    with torch.autocast("cpu", enabled=autocast):
        states = model(TOKENS, output_hidden_states=True).hidden_states
        assert_close(logits_of(model), logits_of(original), atol=0.3, rtol=0)
    assert [(each.dtype, each.dim()) for each in states] == [
        (FP32, 3),
        (BF16, 4),
        (BF16, 4),
        (FP32, 3),
    ]


@pytest.mark.parametrize("factory", ["AutoModelForCausalLM", "AutoModel"])
@pytest.mark.parametrize("family", ["llama", "qwen3_moe"])
@pytest.mark.parametrize("dtype", [FP32, BF16], ids=str)
def test_saving_and_loading(tmp_path, factory, family, dtype):
    new_model(family, factory, tie_word_embeddings=True).save_pretrained(tmp_path / "plain")
    model = getattr(transformers, factory).from_pretrained(tmp_path / "plain", dtype=dtype)
    with_parted_streams(model, streams=2, stream_dtype=FP32)
    for name in ("first", "second"):
        model.save_pretrained(tmp_path / name)
        loaded = from_pretrained(tmp_path / name)
        assert_close(loaded.state_dict(), model.state_dict(), rtol=0, atol=0)
        assert torch.equal(logits_of(loaded), logits_of(model))
        assert loaded.config.model_type == family
        model = loaded
    for other in (copy.deepcopy(model), pickle.loads(pickle.dumps(model))):
        assert torch.equal(logits_of(other), logits_of(model))


def test_loading_takes_transformers_options(tmp_path):
    (model := with_parted_streams(new_model())).save_pretrained(tmp_path / "model")
    narrow = from_pretrained(
        tmp_path / "model", dtype=BF16, attn_implementation="eager", use_cache=False
    )
    assert (narrow.dtype, narrow.config._attn_implementation, narrow.config.use_cache) == (
        BF16,
        "eager",
        False,
    )
    assert torch.equal(narrow.model.norm.hc_head.fn, model.model.norm.hc_head.fn)
    places = {f"model.{name}": "cpu" for name in ("embed_tokens", "norm", "rotary_emb")}
    places |= {"model.layers": "disk", "lm_head": "cpu"}
    offloaded = from_pretrained(
        tmp_path / "model", device_map=places, offload_folder=tmp_path / "disk"
    )
    assert_close(logits_of(offloaded), logits_of(model), atol=1e-4, rtol=0)


def test_an_offloaded_model_keeps_its_results(tmp_path):
    new_model().save_pretrained(tmp_path / "model")
    places = {f"model.{name}": "cpu" for name in ("embed_tokens", "norm", "rotary_emb")}
    places |= {"model.layers": "disk", "lm_head": "cpu"}
    model = transformers.AutoModelForCausalLM.from_pretrained(
        tmp_path / "model", device_map=places, offload_folder=tmp_path / "disk"
    )
    assert_close(logits_of(add_hyper_connections(model)), logits_of(new_model()), atol=3e-4, rtol=0)


def test_no_loader_drops_mhc_unnoticed(tmp_path):
    model = with_parted_streams(new_model())
    model.save_pretrained(tmp_path / "whole")
    with pytest.raises(ValueError, match="hyperfuse_mhc"):
        transformers.AutoModelForCausalLM.from_pretrained(tmp_path / "whole")
    weights = {name: each for name, each in model.state_dict().items() if "hc_head" not in name}
    model.save_pretrained(tmp_path / "part", state_dict=weights)
    with pytest.raises(ValueError, match=r"lacks model\.norm\.hc_head\.base"):
        from_pretrained(tmp_path / "part")
    new_model().save_pretrained(tmp_path / "plain")
    with pytest.raises(ValueError, match=r"after add_hyper_connections, got .* of type llama"):
        from_pretrained(tmp_path / "plain")
    expected = logits_of(model)
    assert torch.equal(logits_of(unpatch(model)), expected)


def test_a_model_that_shares_the_configuration_stays_plain(tmp_path):
    plain = new_model()
    add_hyper_connections(type(plain)(plain.config))
    plain.save_pretrained(tmp_path)
    assert "hyper" not in (tmp_path / "config.json").read_text(encoding="utf-8")


def test_the_trainer_trains_saves_and_resumes(tmp_path):
    def train(folder, **options):
        model = add_hyper_connections(new_model())
        settings = transformers.TrainingArguments(
            folder,
            max_steps=4,
            save_steps=2,
            per_device_train_batch_size=2,
            use_cpu=True,
            report_to=[],
            disable_tqdm=True,
        )
        rows = [{"input_ids": row, "labels": row, "unused": "text"} for row in TOKENS]
        optimizer = torch.optim.AdamW(parameter_groups(model, weight_decay=0.1, mhc_lr=0.01))
        transformers.Trainer(
            model, settings, train_dataset=rows, optimizers=(optimizer, None)
        ).train(**options)
        return model.eval()

    model = train(tmp_path / "whole")
    start = add_hyper_connections(new_model())
    assert not torch.equal(model.model.layers[1].attn_hc.fn, start.model.layers[1].attn_hc.fn)
    resumed = train(
        tmp_path / "resumed", resume_from_checkpoint=str(tmp_path / "whole/checkpoint-2")
    )
    assert_close(logits_of(resumed), logits_of(model), atol=1e-3, rtol=0)
    assert torch.equal(
        logits_of(from_pretrained(tmp_path / "whole/checkpoint-4")), logits_of(model)
    )


@pytest.mark.parametrize("dtype", [FP32, BF16], ids=str)
def test_lora_trains_the_connections_too(tmp_path, dtype):
    peft = pytest.importorskip("peft")
    new_model().save_pretrained(tmp_path / "plain")

    def base():
        return add_hyper_connections(
            transformers.AutoModelForCausalLM.from_pretrained(tmp_path / "plain", dtype=dtype)
        )

    model = peft.get_peft_model(
        base(), peft.LoraConfig(task_type="CAUSAL_LM", modules_to_save=ADDED)
    )
    groups = parameter_groups(model, mhc_lr=0.05)
    assert sum(len(group["params"]) for group in groups if "lr" in group) == 3 * 7
    optimizer = torch.optim.Adam(groups)
    for _ in range(3):
        gradients_of(model)
        optimizer.step()
    assert [each for each in explain(model) if each.reason] == []
    model.eval().save_pretrained(tmp_path / "adapter")
    loaded = peft.PeftModel.from_pretrained(base(), tmp_path / "adapter")
    assert torch.equal(logits_of(loaded), logits_of(model))
    assert not json.loads((tmp_path / "adapter/adapter_config.json").read_bytes())[
        "base_model_name_or_path"
    ]
    with loaded.disable_adapter():
        assert_close(
            logits_of(loaded), logits_of(base()), atol=1e-3 if dtype == FP32 else 0.3, rtol=0
        )
    merged = loaded.merge_and_unload()
    merged.save_pretrained(tmp_path / "merged")
    assert torch.equal(logits_of(from_pretrained(tmp_path / "merged")), logits_of(merged))
    with pytest.raises(ValueError, match="with adapters"):
        add_hyper_connections(peft.get_peft_model(new_model(), peft.LoraConfig()))


@pytest.mark.parametrize("family", ["gpt2", "gemma2", "granite", "olmo2", "phi3", "cohere"])
def test_another_structure_is_refused_and_left_alone(family):
    model = (
        new_model(family)
        if family != "gpt2"
        else transformers.GPT2Model(transformers.GPT2Config(n_layer=1, n_embd=12, vocab_size=9))
    )
    names = [*model.state_dict()]
    with pytest.raises(ValueError, match="model: expected a decoder from transformers"):
        add_hyper_connections(model)
    assert [*model.state_dict()] == names


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"streams": 9}, "streams: expected an integer from 1 to 8"),
        ({"streams": 4.0}, "streams: expected an integer"),
        ({"stream_dtype": "bf16"}, "stream_dtype: expected"),
        ({"model": torch.nn.Linear(1, 1)}, "got Linear"),
    ],
)
def test_wrong_arguments(arguments, message):
    with pytest.raises(ValueError, match=message):
        add_hyper_connections(**{"model": new_model()} | arguments)


def test_it_is_added_only_once():
    with pytest.raises(ValueError, match="one that has mHC"):
        add_hyper_connections(add_hyper_connections(new_model()))
