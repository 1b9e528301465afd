"""`patch` on each family of models, and when it fuses steps across layers."""

import copy
import inspect
import warnings
from importlib import import_module

import pytest
import torch
from torch.profiler import ProfilerActivity, profile
from torch.testing import assert_close

import hyperfuse
from helpers import BF16, assert_same_bits, assert_within
from hyperfuse.integrations import _hosts
from hyperfuse.integrations.transformers import patch, unpatch

transformers = pytest.importorskip("transformers")
pytestmark = pytest.mark.large

LAYERS = 4
SHARED = {
    "vocab_size": 97, "hidden_size": 64, "num_hidden_layers": LAYERS, "num_attention_heads": 4,
    "moe_intermediate_size": 32, "n_routed_experts": 4, "num_experts_per_tok": 4,
    "q_lora_rank": 16, "index_n_heads": 2, "index_head_dim": 16, "hc_eps": 1e-2,
    "rms_norm_eps": 1e-2, "initializer_range": 0.1, "experts_implementation": "eager",
    "pad_token_id": 0, "bos_token_id": 1, "eos_token_id": 1,
}  # fmt: skip
LATENT = {"intermediate_size": 48, "num_key_value_heads": 4, "kv_lora_rank": 16, "v_head_dim": 16}
HY = LATENT | {"qk_nope_head_dim": 8, "qk_rope_head_dim": 8, "hc_magnitude": 1.5}
FAMILIES = {
    "deepseek_v4": ("DeepseekV4", {"head_dim": 32, "o_groups": 2, "o_lora_rank": 16}),
    "glm5_next": (
        "Glm5NextText",
        LATENT | {"qk_nope_head_dim": 16, "linear_head_dim": 16, "linear_num_heads": 4},
    ),
    "hy_v4": ("HYV4", HY),
    "hy_v4_vl": (
        "HYV4VLText",
        HY
        | {
            "rope_parameters": {
                "rope_type": "default",
                "rope_theta": 1e4,
                "mrope_section": [2, 1, 1],
            }
        },
    ),
}


def build(family, **settings):
    module = pytest.importorskip(f"transformers.models.{family}.modeling_{family}")
    prefix, sizes = FAMILIES[family]
    torch.manual_seed(0)
    config = getattr(module, f"{prefix}Config")(**SHARED | sizes | settings)
    model = getattr(module, f"{prefix}Model")(config)
    with torch.no_grad():
        for name, weight in model.named_parameters():
            if name.endswith(("base", "scale", "layernorm.weight")):
                weight += 0.3 * torch.randn_like(weight)
    return model


@pytest.fixture(params=FAMILIES)
def model(request, best_device):
    return build(request.param).to(best_device)


@pytest.fixture(autouse=True)
def _fresh_warnings(monkeypatch):
    monkeypatch.setattr(_hosts, "_warned", set())


def text_for(model):
    generator = torch.Generator().manual_seed(1)
    return torch.randint(2, 97, (2, 19), generator=generator).to(model.device)


def training_step(model, **options):
    model.train().zero_grad()
    output = model(text_for(model), use_cache=False, **options)
    last = output.last_hidden_state
    (last.float() * torch.linspace(-1, 1, 64, device=last.device)).sum().backward()
    named = model.named_parameters()
    return last.detach(), {name: each.grad for name, each in named if each.grad is not None}


def assert_same_step(found, expected):
    assert found[1].keys() == expected[1].keys()
    for ours, theirs in zip(
        (found[0], *found[1].values()), (expected[0], *expected[1].values()), strict=True
    ):
        assert_close(ours, theirs, rtol=0, atol=1e-4 * float(theirs.abs().max()) + 1e-5)


def separate_posts(work):
    with profile(activities=[ProfilerActivity.CPU]) as profiler:
        work()
    return sum(
        each.name == "hyperfuse::mhc_post" and each.cpu_parent is None for each in profiler.events()
    )


def posts_in_inference(model, **options):
    with torch.no_grad():
        return separate_posts(lambda: model(text_for(model), **options))


def test_results_and_gradients_agree(model):
    expected, names = training_step(model), list(model.state_dict())
    assert_same_step(training_step(patch(model)), expected)
    assert list(model.state_dict()) == names
    assert posts_in_inference(model) == 1
    assert posts_in_inference(unpatch(model)) == 0


def test_in_bf16_it_is_as_exact_as_the_host(model):
    narrow = copy.deepcopy(model).to(BF16)
    model.load_state_dict(narrow.state_dict())
    truth, theirs = training_step(model), training_step(narrow)
    ours = training_step(patch(copy.deepcopy(narrow)))
    assert_within(2, "result", ours[0], theirs[0], truth[0])
    for name in (name for name in truth[1] if name.endswith("fn")):
        assert_within(3, name, ours[1][name], theirs[1][name], truth[1][name])


@torch.no_grad()
def test_decoding_from_a_cache(model):
    def decode():
        text = text_for(model)
        first = model.eval()(text[:, :-1], use_cache=True)
        name = "cache" if "cache" in first else "past_key_values"
        return model(text[:, -1:], use_cache=True, **{name: first[name]}).last_hidden_state

    expected = decode()
    patch(model)
    assert_close(decode(), expected, rtol=1e-3, atol=1e-4)


def test_recorded_hidden_states_are_finished_and_later_calls_fuse_again(model):
    expected = model.eval()(text_for(model), output_hidden_states=True).hidden_states
    found = patch(model)(text_for(model), output_hidden_states=True).hidden_states
    assert_close(found, expected, rtol=1e-3, atol=1e-4)
    assert posts_in_inference(model, output_hidden_states=True) == LAYERS
    assert posts_in_inference(model) == 1
    assert_same_bits(model(text_for(model)).last_hidden_state, found[-1])


@pytest.mark.parametrize("kind", ["forward", "forward_pre"])
def test_a_hooked_layer_gets_and_gives_tensors(model, kind):
    def halve(_, *values):
        streams = values[-1] if torch.is_tensor(values[-1]) else values[-1][0]
        return streams / 2 if torch.is_tensor(values[-1]) else (streams / 2, *values[-1][1:])

    getattr(model.layers[1], f"register_{kind}_hook")(halve)
    expected = training_step(model)
    assert_same_step(training_step(patch(model)), expected)
    assert posts_in_inference(model) == 3


@pytest.mark.parametrize("use_reentrant", [False, True])
def test_checkpointed_layers_run_again(model, use_reentrant):
    expected, calls = training_step(model), []
    patch(model).gradient_checkpointing_enable({"use_reentrant": use_reentrant})
    model.layers[1].self_attn.register_forward_pre_hook(lambda *_: calls.append(1))
    assert_same_step(training_step(model), expected)
    assert len(calls) == 2


@pytest.mark.parametrize("use_reentrant", [False, True])
@torch.no_grad()
def test_checkpointed_layers_without_gradients(model, use_reentrant):
    model.train().gradient_checkpointing_enable({"use_reentrant": use_reentrant})
    expected = model(text_for(model)).last_hidden_state
    assert_close(patch(model)(text_for(model)).last_hidden_state, expected, rtol=1e-3, atol=1e-3)


def test_a_keyword_that_a_sublayer_would_not_get_is_noticed(monkeypatch):
    model = build("deepseek_v4")
    kind = type(model.layers[0])
    own = kind.forward
    monkeypatch.setattr(
        kind,
        "forward",
        lambda self, x, further=None, **kwargs: own(self, x, renamed=further, **kwargs),
    )
    with pytest.raises(ValueError, match="expected a known formula"):
        patch(model)


def test_a_layer_on_its_own_takes_its_arguments_by_position():
    model, seen = build("hy_v4").eval(), {}
    layer = model.layers[0]
    with layer.register_forward_pre_hook(
        lambda _, args, kwargs: seen.update(kwargs, x=args[0]), with_kwargs=True
    ):
        model(text_for(model), use_cache=False)
    arguments = (
        seen["x"],
        seen["attention_mask"],
        seen["position_ids"],
        None,
        False,
        seen["position_embeddings"],
    )
    expected = layer(*arguments)[0]
    assert_close(patch(layer)(*arguments)[0], expected, rtol=1e-3, atol=1e-4)


def test_the_patched_model_compiles_with_no_further_graph_break():
    model = build("glm5_next", layer_types=["linear_attention"] * 2, num_hidden_layers=2).eval()
    for layer in model.layers:
        layer.self_attn.forward = lambda hidden_states, **_: hidden_states.tanh()
    expected = model(text_for(model), use_cache=False).last_hidden_state
    compiled = torch.compile(patch(model), backend="aot_eager", fullgraph=True)
    found = compiled(text_for(model), use_cache=False).last_hidden_state
    assert_close(found, expected, rtol=1e-3, atol=1e-4)


def test_layers_compiled_one_by_one_finish_their_own_post():
    model = patch(build("hy_v4"))
    for layer in model.layers:
        layer.compile()
    with torch.compiler.set_stance("force_eager"):
        assert posts_in_inference(model) == LAYERS


def test_the_model_keeps_its_signature():
    model = build("hy_v4")
    expected = inspect.signature(model.forward)
    assert inspect.signature(patch(model).forward) == expected


def test_another_formula_is_refused_before_anything_is_patched(monkeypatch):
    model = build("glm5_next")
    norm = type(model.layers[0].attn_hc.input_norm)
    monkeypatch.setattr(norm, "forward", lambda _, x: x)
    with pytest.raises(ValueError, match=r"known formula in 'layers\.3\.ffn_hc'"):
        patch(model)
    assert posts_in_inference(model) == 0


def test_a_layer_with_another_part_is_refused():
    model = build("hy_v4")
    model.layers[2].adapter = torch.nn.Identity()
    with pytest.raises(ValueError, match=r"known formula in 'layers\.2'"):
        patch(model)


def test_an_unknown_layer_keeps_its_own_post_with_one_warning():
    class Block(torch.nn.Module):
        def __init__(self, connection):
            super().__init__()
            self.attn_hc = connection

    blocks = torch.nn.ModuleList(Block(layer.attn_hc) for layer in build("hy_v4").layers)
    x = torch.randn(1, 3, 4, 64)
    expected = blocks[0].attn_hc(x)
    with pytest.warns(UserWarning, match="`post` in Block") as caught:
        patch(blocks)
    assert len(caught) == 1
    assert [each.operator for each in hyperfuse.explain(blocks[0].attn_hc, x)] == ["mhc_pre"]
    assert_close(blocks[0].attn_hc(x), expected)


def test_too_many_streams_fall_back_with_one_warning():
    model = build("hy_v4", hc_mult=9)
    with pytest.warns(UserWarning, match="over 8 streams"):
        patch(model)
    with warnings.catch_warnings():
        warnings.simplefilter("error")
        patch(model)
    assert posts_in_inference(model) == 0


def test_an_unknown_version_is_refused(monkeypatch):
    model = build("hy_v4")
    monkeypatch.setattr(import_module("transformers"), "__version__", "6.0.0")
    with pytest.raises(ImportError, match=r"from 5\.17 and below 6, got 6\.0\.0"):
        patch(model)


@pytest.mark.parametrize(
    ("family", "prefix"), [("qwen4", "Qwen4"), ("qwen4_moe", "Qwen4Moe"), ("qwen4_exp", "Qwen4Exp")]
)
def test_qwen4_is_refused_with_the_reason(family, prefix):
    module = pytest.importorskip(f"transformers.models.{family}.modeling_{family}")
    with torch.device("meta"):
        residual = getattr(module, f"{prefix}TextGatedResidual")(
            getattr(module, f"{prefix}TextConfig")()
        )
    with pytest.raises(ValueError, match="a gate for each channel"):
        patch(residual)


def test_patch_draws_no_random_numbers():
    model = build("glm5_next")
    before = torch.get_rng_state()
    patch(model)
    assert torch.equal(torch.get_rng_state(), before)
