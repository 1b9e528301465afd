"""What each of two gloo processes checks under torchrun, and prints for test_distributed.py."""

import copy
import itertools
import traceback

import pytest
import torch
from torch import distributed, nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import MixedPrecisionPolicy, fully_shard
from torch.distributed.tensor import DTensor, Replicate, Shard, distribute_tensor
from torch.distributed.tensor.debug import CommDebugMode
from torch.testing import assert_close

from helpers import BF16, FP32, STEPS, gradients, sample_grads
from hyperfuse import mhc
from hyperfuse._cli.samples import Sampler, as_tuple, tensor_names
from hyperfuse.distributed import shard
from hyperfuse.nn import HSTULayer, HSTUStack, HyperConnection, HyperStack
from paged_service import Served, Service, new_stack

D = 32
SHARES = {"even": [[20, 7], [13]], "idle": [[20, 7, 13], []]}


class Model(nn.Module):
    """Both families, with HSTU layers as the stack's sublayers."""

    def __init__(self, **options):
        super().__init__()
        layers = [HSTULayer(D, 2, 8, 8, max_seq_len=20) for _ in range(3)]
        self.stack = HyperStack(layers, D, out_norm=True, whole_blocks=True, **options)

    def forward(self, x, offsets, times):
        return self.stack(x, offsets, times).float().sin().sum()


def new_model(**options):
    torch.manual_seed(0)
    model = Model(**options)
    for name, weight in model.named_parameters():
        if name.endswith(("scale", "base")):
            nn.init.normal_(weight)
    return model


def batch_of(shares, ranks):
    sampler = Sampler("cpu")
    x, times = sampler.normal(40, D), sampler.timestamps(40)
    first = sum(map(sum, shares[: ranks[0]]))
    offsets = torch.tensor([0, *itertools.chain(*(shares[rank] for rank in ranks))]).cumsum(0)
    rows = slice(first, first + int(offsets[-1]))
    return x[rows], offsets, times[rows]


def whole(tensor):
    return tensor.full_tensor() if isinstance(tensor, DTensor) else tensor


def check_gradients(mesh, wrapper, shares, **options):
    alone, model = new_model(**options), new_model(**options)
    alone(*batch_of(SHARES[shares], [0, 1])).backward()
    shared = (
        nn.parallel.DistributedDataParallel(model) if wrapper == "ddp" else shard(model, mesh, FP32)
    )
    (2 * shared(*batch_of(SHARES[shares], [mesh.get_rank()]))).backward()
    for ours, expected in zip(model.parameters(), alone.parameters(), strict=True):
        assert_close(
            whole(ours.grad), expected.grad, rtol=1e-3, atol=1e-4 * float(expected.grad.abs().max())
        )


def check_fsdp_of_an_hstu_stack(mesh, sharded, shares):
    """`sharded` are the names of the submodules that are sharded on their own."""
    torch.manual_seed(0)
    alone = HSTUStack(
        HSTULayer(D, 2, 8, 8, max_seq_len=20, affine_norms=True, recompute=each)
        for each in (False, True)
    )
    model = copy.deepcopy(alone)
    alone(*batch_of(SHARES[shares], [0, 1])).sin().sum().backward()
    for name in (*sharded, ""):
        fully_shard(model.get_submodule(name), mesh=mesh)
    (2 * model(*batch_of(SHARES[shares], [mesh.get_rank()])).sin().sum()).backward()
    for ours, expected in zip(model.parameters(), alone.parameters(), strict=True):
        assert_close(
            whole(ours.grad), expected.grad, rtol=1e-3, atol=1e-4 * float(expected.grad.abs().max())
        )


def check_fsdp_in_bf16(mesh):
    model = new_model()
    alone = copy.deepcopy(model).to(BF16)  # This leaves the mHC weights in fp32.
    x, *others = batch_of(SHARES["idle"], [0])
    expected = alone(x.to(BF16), *others)
    expected.backward()
    loss = shard(model, mesh, BF16)(x, *others)
    loss.backward()
    assert_close(loss, expected, rtol=0, atol=0)
    for ours, plain in zip(model.parameters(), alone.parameters(), strict=True):
        assert_close(whole(ours.grad), plain.grad.float(), rtol=0, atol=0)


def check_fsdp_from_meta(mesh):
    with torch.device("meta"):
        model = Model()
    shard(model, mesh, BF16).to_empty(device="cpu")
    for module in (model.stack, *model.stack.sublayers):
        module.reset_parameters()
    assert_close(whole(model.stack.connections[1].base), HyperConnection(D).base)
    assert model(*batch_of(SHARES["even"], [mesh.get_rank()])).isfinite()


def check_collectives(mesh, has_head):
    class Plain(nn.Module):
        def __init__(self):
            super().__init__()
            self.sublayers = nn.ModuleList(nn.Linear(D, D) for _ in range(3))

        def forward(self, x):
            for sublayer in self.sublayers:
                x = x + sublayer(x)
            return x

    counts = []
    for stack in (Plain(), HyperStack(Plain().sublayers, D)):
        model = shard(nn.Sequential(stack, *[nn.Linear(D, D)] * has_head), mesh)
        with CommDebugMode() as communication:
            model(torch.randn(5, D)).sum().backward()
        counts.append(communication.get_total_counts())
    assert 0 < counts[1] <= counts[0]


def check_a_policy_that_rounds(mesh):
    policy = MixedPrecisionPolicy(param_dtype=BF16)
    with pytest.raises(ValueError, match=r"hyperfuse\.distributed\.shard"):
        fully_shard(HyperConnection(D), mesh=mesh, mp_policy=policy)(torch.randn(3, 4, D))


def check_ddp_leaves_caches_alone(mesh, comes_later):
    service = Service(new_stack())
    service.sampler = Sampler("cpu", mesh.get_rank())
    model = Served(service)
    if comes_later:
        del model.cache
    wrapped = nn.parallel.DistributedDataParallel(model)
    model.cache, layer = service.cache, service.stack.layers[0]
    model.slots = layer.new_cache(1, 9)
    with torch.no_grad():
        layer(
            *service.packed(
                [(torch.randn(1 + mesh.get_rank(), 16), torch.arange(1 + mesh.get_rank()))]
            ),
            cache=model.slots,
        )
    for _ in range(3):
        wrapped.require_forward_param_sync = True
        with torch.no_grad():
            service.check([mesh.get_rank()], [5], serve=wrapped)
    assert service.cache.lengths([mesh.get_rank()]) == [15]
    assert model.slots.lengths.tolist() == [1 + mesh.get_rank()]


def check_dtensor(mesh, name):
    operator = getattr(mhc, name)
    # DTensor gathers an axis that is shorter than the mesh, such as one token.
    for tokens, axis in ((7, 1), (1, 1), (7, 0))[: 2 if name == "broadcast" else 3]:
        plain = Sampler("cpu").mhc_inputs(name, 4 * tokens, 4, D, FP32)
        is_weight = [label in ("fn", "scale", "base", "weights") for label in tensor_names(name)]
        plain = [
            tensor
            if weight
            else tensor.reshape(4, tokens, *tensor.shape[2 if name == "broadcast" else 1 :])
            for tensor, weight in zip(plain, is_weight, strict=True)
        ]
        settings = {"out_norm_weight": torch.linspace(1, 2, D)} if name in STEPS else {}
        grads = sample_grads(name, plain, **settings)

        def spread(tensor, weight=False, axis=axis):
            return distribute_tensor(tensor, mesh, [Replicate() if weight else Shard(axis)])

        inputs, spread_grads = [*map(spread, plain, is_weight)], [*map(spread, grads)]
        spread_settings = {key: spread(value, True) for key, value in settings.items()}
        with CommDebugMode() as communication:
            results = as_tuple(operator(*inputs, **spread_settings))
            results += gradients(operator, inputs, spread_grads, **spread_settings)
        assert communication.get_total_counts() == 0 or tokens == 1
        expected = as_tuple(operator(*plain, **settings)) + gradients(
            operator, plain, grads, **settings
        )
        assert_close([*map(whole, results)], [*expected], rtol=1e-4, atol=1e-4)


def check_dtensor_with_frozen_fn_and_other_shardings(mesh):
    plain = Sampler("cpu").mhc_inputs("pre", 6, 4, D, FP32)
    for trains_fn, placement in itertools.product((False, True), (Shard(0), Shard(2))):
        x, fn, *others = (distribute_tensor(each, mesh, [Replicate()]) for each in plain)
        x = x.redistribute(mesh, [placement]).requires_grad_()
        mhc.pre(x, fn.requires_grad_(trains_fn), *others)[0].sin().sum().backward()
        leaves = [each.detach().requires_grad_() for each in plain]
        mhc.pre(*leaves)[0].sin().sum().backward()
        assert_close(whole(x.grad), leaves[0].grad)
        assert_close(whole(fn.grad), leaves[1].grad if trains_fn else None)


CHECKS = {
    "fsdp of a whole HSTUStack": (check_fsdp_of_an_hstu_stack, ([], "even"), {}),
    "fsdp of each HSTULayer": (check_fsdp_of_an_hstu_stack, (["layers.0", "layers.1"], "idle"), {}),
    "fsdp of an HSTULayer's parts": (
        check_fsdp_of_an_hstu_stack,
        (["layers.0.uvqk", "layers.0.input_norm", "layers.1.output_norm"], "even"),
        {},
    ),
    **{
        f"{wrapper}-{shares}-{label}": (check_gradients, [wrapper, shares], options)
        for wrapper in ("ddp", "fsdp")
        for shares in SHARES
        for label, options in (
            ("plain", {}),
            ("shifted-checkpointed", {"shifted": True, "checkpoint_every": 2}),
        )
    },
    "fsdp-bf16": (check_fsdp_in_bf16, [], {}),
    "fsdp-collectives": (check_collectives, [False], {}),
    "fsdp-collectives with a head": (check_collectives, [True], {}),
    "fsdp-rounding": (check_a_policy_that_rounds, [], {}),
    "ddp-caches": (check_ddp_leaves_caches_alone, [False], {}),
    "ddp-caches that come later": (check_ddp_leaves_caches_alone, [True], {}),
    "fsdp-meta": (check_fsdp_from_meta, [], {}),
    **{f"dtensor-{name}": (check_dtensor, [name], {}) for name in mhc.__all__},
    "dtensor-others": (check_dtensor_with_frozen_fn_and_other_shardings, [], {}),
}


def main():
    distributed.init_process_group("gloo")
    mesh = init_device_mesh("cpu", (2,))
    for label, (check, args, options) in CHECKS.items():
        try:
            check(mesh, *args, **options)
            print(f"passed {label} on rank {mesh.get_rank()}\n", end="", flush=True)
        except Exception:
            traceback.print_exc()
    distributed.destroy_process_group()


if __name__ == "__main__":
    main()
