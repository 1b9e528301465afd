"""Small TransformerBlocks from Megatron-Core. Under torchrun, it checks sequence parallelism."""

from dataclasses import replace

import torch
from megatron.core import parallel_state
from megatron.core.models.gpt.gpt_layer_specs import get_gpt_layer_local_submodules
from megatron.core.tensor_parallel import random
from megatron.core.transformer import HyperConnectionTransformerLayer, hyper_connection
from megatron.core.transformer.identity_op import IdentityOp
from megatron.core.transformer.spec_utils import ModuleSpec
from megatron.core.transformer.transformer_block import TransformerBlock, TransformerBlockSubmodules
from megatron.core.transformer.transformer_config import TransformerConfig
from torch.testing import assert_close

from hyperfuse.integrations.megatron import HyperConnectionModule

THEIRS, OURS = hyper_connection.HyperConnectionModule, HyperConnectionModule
DEVICE = torch.device("cuda" if torch.cuda.is_available() else "cpu")
WIDTH, LENGTH = 64, 16


def start(tensor_parallel=1, **group):
    if DEVICE.type == "cpu":  # It names CUDA's device and generator outright.
        torch.cuda.current_device = lambda: "cpu"
        torch.cuda.manual_seed = torch.default_generator.manual_seed
        torch.cuda.get_rng_state = lambda *_, **__: torch.get_rng_state()
        random._get_cuda_rng_state = torch.cuda.get_rng_state
        random._set_cuda_rng_state = lambda state, *_, **__: torch.set_rng_state(state)
    torch.compiler.set_stance("force_eager")  # The same formulas, minutes sooner.
    torch.distributed.init_process_group("gloo", **group)
    parallel_state.initialize_model_parallel(tensor_parallel)


def configuration(**settings):
    return TransformerConfig(
        **{
            "num_layers": 2, "hidden_size": WIDTH, "num_attention_heads": 4, "hidden_dropout": 0.0,
            "attention_dropout": 0.0, "enable_mhc_connections": True, "mhc_init_gating_factor": 0.7,
            "use_cpu_initialization": True, "init_method_std": 0.1, "layernorm_epsilon": 1e-3,
        }
        | settings
    )  # fmt: skip


def layer_spec(connection, norm):
    submodules = replace(
        get_gpt_layer_local_submodules(),
        input_layernorm=norm,
        pre_mlp_layernorm=norm,
        self_attention_hyper_connection=connection,
        mlp_hyper_connection=connection,
    )
    return ModuleSpec(HyperConnectionTransformerLayer, submodules=submodules)


def perturbed(module):
    with torch.no_grad():
        for name, weight in module.named_parameters():
            if name.endswith("bias") or "alpha" in name or "layernorm" in name:
                weight += 0.3 * torch.randn_like(weight)
    return module.to(DEVICE)


def block(connection, norm=IdentityOp, **settings):
    """By default it has no norms, since PyTorch's refuse sequence parallelism."""
    config = configuration(**settings)
    torch.manual_seed(0)
    random.model_parallel_cuda_manual_seed(0)
    spec = TransformerBlockSubmodules([layer_spec(connection, norm)] * 2, layer_norm=IdentityOp)
    return perturbed(TransformerBlock(config, spec))


def training_step(module, length=LENGTH, width=WIDTH, dtype=torch.float32, size=1.0):
    """The result and the gradients, by name."""
    generator = torch.Generator().manual_seed(1 + torch.distributed.get_rank())
    x, grad = torch.randn(2, length, 2, width, generator=generator).to(DEVICE, dtype)
    x = (size * x).requires_grad_()
    torch.manual_seed(2)
    module.zero_grad()
    result = module(
        x, attention_mask=torch.ones(1, 1, LENGTH, LENGTH, device=DEVICE).triu(1).bool()
    )
    result = result[0] if isinstance(result, tuple) else result
    found = {"result": result.detach().clone()}
    result.backward(grad)
    return found | {"x": x.grad} | {name: each.grad for name, each in module.named_parameters()}


def assert_same_step(ours, theirs):
    assert ours.keys() == theirs.keys()
    for name, expected in theirs.items():
        atol = 1e-4 * float(expected.abs().max()) + 1e-5
        assert_close(
            ours[name], expected, rtol=0, atol=atol, msg=lambda text, n=name: f"{n}: {text}"
        )


if __name__ == "__main__":
    start(tensor_parallel=2)
    blocks = [
        block(kind, tensor_model_parallel_size=2, sequence_parallel=True) for kind in (OURS, THEIRS)
    ]
    assert_same_step(*(training_step(each, LENGTH // 2) for each in blocks))
    connection = blocks[0].layers[0].mlp_hyper_connection
    # By this mark the host adds their gradients up over the ranks.
    assert [each.sequence_parallel for each in connection.parameters()] == [True] * 5
    torch.distributed.barrier()
    torch.distributed.destroy_process_group()
