"""`patch` on the real DeepseekV4ForCausalLM, from a small configuration."""

import copy
import gc
import pickle
import re
import warnings
import weakref
from functools import partial

import pytest
import torch
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.nn.utils import parametrize
from torch.profiler import ProfilerActivity, profile
from torch.testing import assert_close
from torch.utils._pytree import tree_leaves

from helpers import BF16, assert_same_bits
from hyperfuse._migrations import _FORWARDS
from hyperfuse.integrations.transformers import explain, patch, unpatch

transformers = pytest.importorskip("transformers")
pytestmark = pytest.mark.large
LAYERS = 4


@pytest.fixture
def model(device):
    config = transformers.DeepseekV4Config(
        vocab_size=97, hidden_size=80, moe_intermediate_size=32, num_hidden_layers=LAYERS,
        num_attention_heads=4, head_dim=32, q_lora_rank=16, o_groups=2, o_lora_rank=16,
        n_routed_experts=4, num_experts_per_tok=2, index_n_heads=2, index_head_dim=16,
        sliding_window=8, hc_sinkhorn_iters=7, hc_eps=1e-3, rms_norm_eps=1e-2,
        initializer_range=0.1, experts_implementation="eager",
    )  # fmt: skip
    torch.manual_seed(0)
    model = transformers.DeepseekV4ForCausalLM(config)
    with torch.no_grad():
        for name, weight in model.named_parameters():
            if name.endswith(("base", "scale", "layernorm.weight")):
                weight += 0.3 * torch.randn_like(weight)
    return model.to(device)


def text_for(model):
    return torch.randint(2, 97, (2, 19), generator=torch.Generator().manual_seed(1)).to(
        model.device
    )


def training_step(model):
    model.train().zero_grad()
    text = text_for(model)
    output = model(text, labels=text, use_cache=False, output_hidden_states=True)
    output.loss.backward()
    gradients = {
        name: each.grad for name, each in model.named_parameters() if each.grad is not None
    }
    return output.logits, output.loss, output.hidden_states, gradients


def assert_same_step(model, expected):
    assert_close(training_step(model), expected, rtol=1e-3, atol=1e-4)


def operators_run(model):
    with torch.no_grad(), profile(activities=[ProfilerActivity.CPU]) as profiler:
        model(text_for(model))
    return {each.key: each.count for each in profiler.key_averages() if "::mhc" in each.key}


def test_logits_loss_and_gradients_agree(model):
    expected = training_step(model)
    assert_same_step(patch(model), expected)


def test_gradient_checkpointing(model):
    expected = training_step(model)
    patch(model).gradient_checkpointing_enable()
    calls = []
    model.model.layers[1].self_attn.register_forward_pre_hook(lambda *_: calls.append(1))
    assert_same_step(model, expected)
    assert len(calls) == 2


def test_generate(model):
    settings = {"max_new_tokens": 12, "min_new_tokens": 12, "do_sample": False}
    expected = model.eval().generate(text_for(model), **settings)
    assert_same_bits(patch(model).generate(text_for(model), **settings), expected)


def test_only_the_last_post_is_on_its_own_and_unpatch_restores_all(model):
    expected = model.eval()(text_for(model)).logits
    fused = {
        "hyperfuse::mhc_pre_inference": 2 * LAYERS,
        "hyperfuse::mhc_post": 1,
        "hyperfuse::mhc_head": 1,
    }
    assert operators_run(patch(patch(model))) == fused
    assert operators_run(unpatch(model)) == {}
    assert_same_bits(model(text_for(model)).logits, expected)


def test_explain_says_what_is_fused_and_why_not(model):
    assert {each.reason for each in explain(model)} == {"the layer is not patched"}
    assert {each.reason for each in explain(patch(model))} == {""}
    model.model.layers[1].register_forward_pre_hook(lambda *_: None)
    model.model.layers[0].ffn_hc.register_forward_pre_hook(lambda *_: None)
    apart = [str(each) for each in explain(model) if each.reason]
    assert apart[:3] == [
        "model.layers.0.ffn_hc: the post runs apart, since the connection has hooks",
        "model.layers.0.ffn_hc: the norm runs apart, since the connection has hooks",
        "model.layers.1.attn_hc: the post runs apart, since a layer has hooks, as under sharding",
    ]
    with pytest.raises(ValueError, match="whose layers have mHC, got Linear"):
        explain(torch.nn.Linear(1, 1))


def test_a_saved_model_loads_unpatched_and_in_bf16(model, tmp_path):
    state = copy.deepcopy(model.state_dict())
    patch(model).save_pretrained(tmp_path)
    kind = transformers.DeepseekV4ForCausalLM
    assert_close(
        kind.from_pretrained(tmp_path).to(model.device).state_dict(), state, rtol=0, atol=0
    )

    # Only the first layers: a later one's choice of experts can flip with any rounding.
    narrow = kind.from_pretrained(tmp_path, experts_implementation="eager").to(model.device, BF16)
    truth, theirs, ours = (
        change(each).eval()(text_for(model), output_hidden_states=True).hidden_states[2].float()
        for each, change in ((model, unpatch), (narrow, unpatch), (narrow, patch))
    )
    assert (ours - truth).norm() <= 1.1 * (theirs - truth).norm()


def test_a_copy_uses_its_own_weights(model):
    expected = patch(model).eval()(text_for(model)).logits
    copies = copy.deepcopy(model), pickle.loads(pickle.dumps(model))
    torch.nn.init.zeros_(model.model.layers[0].ffn_hc.fn)
    for each in copies:
        assert_same_bits(each(text_for(model)).logits, expected)


@pytest.mark.parametrize("release_format", [1, 2])
def test_an_earlier_pickle_has_the_forwards_on_its_instances(model, release_format):
    expected = patch(copy.deepcopy(model)).eval()(text_for(model)).logits
    model.model.forward = partial(_FORWARDS["model_forward"], model.model)
    for name, module in model.eval().named_modules():
        for pattern, forward in (
            ("_hc", "connection"),
            ("hc_head", "head"),
            (r"layers\.\d", "layer"),
        ):
            if re.search(f"{pattern}$", name):
                module.forward = partial(_FORWARDS[f"{forward}_forward"], module)
    stored = pickle.dumps(model, protocol=2)
    for name, function in _FORWARDS.items():
        now = f"{function.__module__}\n{function.__name__}\n".encode()
        place = "transformers\n_" if release_format == 1 else "_transformers_forwards\n"
        assert now in stored
        stored = stored.replace(now, f"hyperfuse.integrations.{place}{name}\n".encode())
    loaded = pickle.loads(stored)
    assert_close(loaded(text_for(model)).logits, expected, rtol=1e-4, atol=1e-4)
    assert_same_bits(loaded(text_for(model)).logits, expected)
    assert operators_run(unpatch(loaded)) == operators_run(unpatch(pickle.loads(stored))) == {}


def test_a_replica_runs_its_own_weights(model):
    connection = patch(model).model.layers[0].attn_hc
    x = torch.randn(1, 3, connection.hc_mult, model.config.hidden_size, device=model.device)
    replica = connection._replicate_for_data_parallel()
    for name, weight in connection.named_parameters():
        setattr(replica, name, weight.detach() * 0)
    assert (replica(x)[0] == 1).all()
    assert (connection(x)[0] != 1).any()


def test_a_deleted_model_is_freed_at_once(model):
    twin = patch(copy.deepcopy(model))
    weight = weakref.ref(twin.model.layers[0].attn_hc.fn)
    gc.disable()
    try:
        del twin
        assert weight() is None
    finally:
        gc.enable()


def test_a_layer_that_is_used_twice(model):
    model.model.layers[-1] = model.model.layers[-2]
    expected = model.eval()(text_for(model), use_cache=False).logits
    assert_close(
        patch(model)(text_for(model), use_cache=False).logits, expected, rtol=1e-3, atol=1e-3
    )


@pytest.mark.parametrize("patches_first", [False, True])
@pytest.mark.parametrize(
    "options",
    [{"modules_to_save": ["attn_hc", "hc_head"]}, {"target_parameters": ["attn_hc.fn"]}],
    ids=str,
)
def test_adapters_on_the_connections(model, options, patches_first):
    peft = pytest.importorskip("peft")

    def adapted(model):
        torch.manual_seed(0)
        config = peft.LoraConfig(target_modules=["q_a_proj"], init_lora_weights=False, **options)
        return peft.get_peft_model(model, config)

    def step(model):
        loss = model(input_ids=text_for(model), use_cache=False).logits.sin().mean()
        trained = [each for each in model.parameters() if each.requires_grad]
        return loss, torch.autograd.grad(loss, trained, allow_unused=True)

    expected = step(adapted(copy.deepcopy(model)))
    ours = adapted(patch(model)) if patches_first else patch(adapted(model))
    assert_close(step(ours), expected, rtol=1e-3, atol=1e-4)
    assert operators_run(ours)["hyperfuse::mhc_pre_inference"] == 2 * LAYERS


def test_a_hooked_norm_is_still_called(model):
    model.model.layers[1].input_layernorm.register_forward_hook(lambda _, __, y: 2 * y)
    expected = training_step(model)
    assert_same_step(patch(model), expected)


def tensors_in(values):
    return [each.detach().clone() for each in tree_leaves(values) if torch.is_tensor(each)]


@pytest.mark.parametrize("target", ["attn_hc", "ffn_hc", "post_attention_layernorm", "any"])
@pytest.mark.parametrize("kind", ["forward", "forward_pre", "full_backward", "full_backward_pre"])
def test_hooks_see_what_they_would_without_the_patch(model, kind, target):
    layer = model.model.layers[1]
    watched = (layer.attn_hc, layer.ffn_hc, layer.input_layernorm, layer.post_attention_layernorm)
    seen = []

    def hook(module, *values):
        if module in watched:
            seen.append(tensors_in(values))

    if target == "any":
        handle = getattr(torch.nn.modules.module, f"register_module_{kind}_hook")(hook)
    else:
        options = {"with_kwargs": True} if "forward" in kind else {}
        handle = getattr(getattr(layer, target), f"register_{kind}_hook")(hook, **options)
    with handle, warnings.catch_warnings():
        warnings.simplefilter("ignore")  # About modules whose inputs need no gradient.
        training_step(model)
        expected, seen = seen, []
        training_step(patch(model))
    assert expected
    assert_close(seen, expected, rtol=1e-3, atol=1e-4)


def test_a_hook_can_change_a_connections_input_and_results(model):
    connection = model.model.layers[1].ffn_hc
    connection.register_forward_pre_hook(lambda _, args: (args[0].flip(2),))
    connection.register_forward_hook(lambda _, __, out: (out[0] / 2, out[1].mT, out[2] + 1))
    expected = training_step(model)
    assert_same_step(patch(model), expected)


def test_offloaded_weights(model):
    accelerate = pytest.importorskip("accelerate")
    text = text_for(model)
    expected = model.eval()(text).logits
    accelerate.cpu_offload(model, text.device)
    for change, is_patched in ((patch, True), (unpatch, False)):
        with torch.no_grad(), profile(activities=[ProfilerActivity.CPU]) as profiler:
            assert_close(change(model)(text).logits, expected, rtol=1e-3, atol=1e-4)
        assert any("hyperfuse" in each.key for each in profiler.key_averages()) == is_patched


def test_another_model_is_refused_by_name():
    with pytest.raises(ValueError, match=r"model: expected a DeepseekV4ForCausalLM, .*got Linear"):
        patch(torch.nn.Linear(1, 1))


def test_a_changed_layer_is_refused_before_anything_is_patched(model):
    layer = model.model.layers[-1]
    forward = layer.forward
    layer.forward = lambda *args, **kwargs: forward(*args, **kwargs)
    with pytest.raises(
        ValueError, match=r"DeepseekV4DecoderLayer's own forward in 'model\.layers\.3'"
    ):
        patch(model)
    assert operators_run(model) == {}


def test_a_parametrised_connection_can_be_patched_and_then_freed_of_that(model):
    connection = model.model.layers[0].attn_hc
    parametrize.register_parametrization(connection, "scale", torch.nn.Identity())
    expected = model.eval()(text_for(model)).logits
    assert_close(patch(model)(text_for(model)).logits, expected, rtol=1e-3, atol=1e-3)
    parametrize.remove_parametrizations(connection, "scale")
    assert operators_run(model)["hyperfuse::mhc_pre_inference"] == 2 * LAYERS
    assert operators_run(unpatch(model)) == {}


@pytest.mark.parametrize("patches_first", [False, True])
def test_sharded_and_checkpointed_layers(model, patches_first):
    def step(model):
        model.train().gradient_checkpointing_enable()
        model(text_for(model), use_cache=False).logits.sin().mean().backward()
        return model.model.layers[0].attn_hc.fn.grad

    model.cpu()
    expected = step(copy.deepcopy(model))
    torch.distributed.init_process_group(
        "gloo", store=torch.distributed.HashStore(), rank=0, world_size=1
    )
    try:
        mesh = init_device_mesh("cpu", (1,))
        for module in (*(patch(model) if patches_first else model).model.layers, model):
            fully_shard(module, mesh=mesh)
        assert_close(step(patch(model)).full_tensor(), expected, rtol=1e-3, atol=1e-5)
        assert operators_run(model)["hyperfuse::mhc_pre_inference"] == 2 * LAYERS
        assert operators_run(unpatch(model)) == {}
    finally:
        torch.distributed.destroy_process_group()
