"""What each of several gloo processes checks under torchrun, for test_distributed.py.

The argument is the device, which they share.
"""

import copy
import sys
import traceback
from datetime import timedelta
from functools import partial

import pytest
import torch
from torch import distributed, nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor import DTensor, Replicate, Shard, distribute_tensor
from torch.distributed.tensor.debug import CommDebugMode
from torch.testing import assert_close

from helpers import BF16, FP32, assert_same_bits
from hyperfuse import hstu, retrieval
from hyperfuse._cli.samples import Sampler
from hyperfuse.distributed import BalancedBatchSampler, SequenceShards, mean_over_ranks
from hyperfuse.nn import HSTULayer, HSTUStack

D, LENGTHS = 16, [150, 0, 1, 23, 40]
PER_ROW = ("q", "k", "v", "timestamps", "query_timestamps", "key_ranges", "scale")


def integers(sampler, values):
    return torch.tensor(values, device=sampler.device)


def offsets_of(sampler, lengths):
    return integers(sampler, [0, *lengths]).cumsum(0)


def summed(tensor):
    distributed.all_reduce(tensor)
    return tensor


def close(ours, expected):
    tolerance = 2e-2 if expected.dtype == BF16 else 1e-4
    largest = float(expected.detach().abs().max()) if expected.numel() else 0
    assert_close(ours, expected, rtol=tolerance, atol=tolerance * largest)


def options_of(name, sampler):
    rows, counts = sum(LENGTHS), partial(integers, sampler)
    targets, times = counts([70, 0, 1, 0, 5]), sampler.timestamps(rows)
    relative = {"time_weights": sampler.normal(129), "position_weights": sampler.normal(99)}
    return {
        "plain": {},
        "full": {"causal": False, "num_targets": targets},
        "window": {"max_attn_len": 9, "min_full_attn_seq_len": 30, "contextual_seq_len": 60},
        "groups": {
            "num_targets": targets,
            "num_contexts": counts([3, 0, 0, 9, 2]),
            "target_group_size": 4,
        },
        "padding": {"seq_lengths": counts([120, 0, 0, 23, 7]), "scale": sampler.normal(1)},
        "relative": relative | {"timestamps": times, "num_targets": targets},
        "query times": relative | {"timestamps": times.double(), "query_timestamps": times + 99},
        "ranges": {
            "key_ranges": sampler.timestamps(rows * 4).view(rows, 2, 2) % 150,
            "scale": sampler.normal(rows),
        },
        "bias": {
            "bias": sampler.normal(5, 1, 150, 150),
            "mask": sampler.normal(1, 1, 150, 150) > 0,
        },
        "shared bias": {"bias": sampler.normal(1, 1, 150, 150)},
    }[name]


def attend(offsets, q, k, v, **options):
    relative = {name: options.pop(name) for name in hstu.RelativeBias._fields if name in options}
    relative_bias = hstu.RelativeBias(**relative)
    return hstu.attention(q, k, v, offsets, 150, relative_bias=relative_bias, **options)


def check_attention(sampler, name, heads, kv_heads, lengths=LENGTHS, dtype=FP32, sizes=(8, 5)):
    rows, offsets = sum(lengths), offsets_of(sampler, lengths)
    shapes = {"q": (heads, sizes[0]), "k": (kv_heads, sizes[0]), "v": (kv_heads, sizes[1])}
    given = {key: sampler.normal(rows, *shape, dtype=dtype) for key, shape in shapes.items()}
    given |= options_of(name, sampler)
    names = ("q", "k", "v", "bias", "time_weights", "position_weights")
    leaves = {key: given[key].requires_grad_() for key in names if key in given}
    expected = attend(offsets, **given)
    grad = sampler.normal(*expected.shape, dtype=dtype)
    shards = SequenceShards(offsets.cpu())
    own = {k: shards.split(x) for k, x in given.items() if k in PER_ROW and len(x) == rows}
    out = shards.gather(attend(offsets, **given | own, shards=shards))
    close(out, expected)
    grads = (torch.autograd.grad(each, [*leaves.values()], grad) for each in (out, expected))
    for key, ours, truth in zip(leaves, *grads, strict=True):
        close(ours if key in PER_ROW else summed(ours), truth)


def new_stack(sampler, heads=2, dtype=FP32, **options):
    torch.manual_seed(0)
    size = 64 if dtype == BF16 else 8
    layers = (HSTULayer(D, heads, size, size, max_seq_len=50, **options) for _ in range(2))
    return HSTUStack(layers).to(sampler.device, dtype)


def check_stack(sampler, of_call, **options):
    stack, rows = new_stack(sampler, **options), sum(LENGTHS)
    x = sampler.normal(rows, D, dtype=options.get("dtype", FP32)).requires_grad_()
    offsets, times = offsets_of(sampler, LENGTHS), sampler.timestamps(rows)
    of_call = {k: integers(sampler, v) if type(v) is list else v for k, v in of_call.items()}
    if "seq_lengths" in of_call:
        x.data[140] = torch.nan
    shards = SequenceShards(offsets.cpu(), distributed.group.WORLD)
    torch.manual_seed(1)
    expected = x
    for layer in stack.layers:  # A stack of small layers draws its dropout's seeds at once.
        own = {k: v for k, v in of_call.items() if k != "targets_only" or layer is stack.layers[-1]}
        expected = layer(expected, offsets, times, **own)
    torch.manual_seed(1)
    own = stack(shards.split(x), offsets, shards.split(times), shards=shards, **of_call)
    out = shards.gather(own)
    close(out, expected)
    assert_same_bits(shards.split(out, targets_only="targets_only" in of_call), own)
    leaves, grad = [x, *stack.parameters()], sampler.normal(*out.shape, dtype=out.dtype)
    truths = torch.autograd.grad(expected, leaves, grad)
    for retains in (True, False):
        grads = torch.autograd.grad(out, leaves, grad, retain_graph=retains)
        for leaf, ours, truth in zip(leaves, grads, truths, strict=True):
            close(ours if leaf is x else summed(ours), truth)


def check_a_compiled_model(sampler):
    stack, offsets = new_stack(sampler, time_bias=False), offsets_of(sampler, LENGTHS)
    x, shards = sampler.normal(sum(LENGTHS), D), SequenceShards(offsets.cpu())

    def model(x):
        return shards.gather(stack(shards.split(x.sin()), offsets, shards=shards)).cos()

    close(torch.compile(model, backend="aot_eager")(x), stack(x.sin(), offsets).cos())


def check_a_rank_keeps_its_share(sampler, heads):
    stack, offsets = new_stack(sampler, heads, time_bias=False), offsets_of(sampler, [3000])
    x, shards = sampler.normal(3000, D), SequenceShards(offsets.cpu())

    def kept_bytes(*arguments, **options):
        kept = {}

        def pack(tensor):
            kept[tensor.untyped_storage().data_ptr()] = tensor.untyped_storage()
            return tensor

        with torch.autograd.graph.saved_tensors_hooks(pack, lambda tensor: tensor):
            stack(*arguments, **options)
        return sum(each.nbytes() for each in kept.values())

    whole = kept_bytes(x, offsets)
    assert (
        kept_bytes(shards.split(x), offsets, shards=shards)
        < 1.25 * whole / distributed.get_world_size()
    )


def check_second_axis(sampler, wrapper):
    """Ranks in a row share a batch, and the rows get level shares of the global one."""
    size = distributed.get_world_size()
    mesh = init_device_mesh("cpu", (size // 2, 2) if size % 2 == 0 else (size, 1))
    lengths = torch.tensor([90, 3, 20, 41, 7, 12])
    sequences = sampler.normal(int(lengths.sum()), D).split(lengths.tolist())
    alone = new_stack(sampler, time_bias=False, recompute=True)
    model = copy.deepcopy(alone)
    expected = alone(torch.cat(sequences), offsets_of(sampler, lengths.tolist())).sin().mean()
    expected.backward()
    if wrapper == "ddp":
        model = nn.parallel.DistributedDataParallel(model)
    else:
        for module in (*model.layers, model):
            fully_shard(module, mesh=init_device_mesh(sampler.device.type, (size,)))
    (own,) = BalancedBatchSampler(lengths, 6, world_size=mesh.size(0), rank=mesh.get_local_rank(0))
    offsets = offsets_of(sampler, lengths[own].tolist())
    shards = SequenceShards(offsets.cpu(), mesh.get_group(1))
    x = shards.split(torch.cat([sequences[index] for index in own]))
    loss = mean_over_ranks(model(x, offsets, shards=shards).sin())
    loss.backward()
    close(loss, expected)
    for ours, truth in zip(model.parameters(), alone.parameters(), strict=True):
        close(ours.grad.full_tensor() if isinstance(ours.grad, DTensor) else ours.grad, truth.grad)


def check_one_rank_s_bad_input_raises_on_all(sampler):
    is_odd, offsets = distributed.get_rank() == 1, offsets_of(sampler, LENGTHS)
    stack, counts = new_stack(sampler), partial(integers, sampler)
    for other in ([0, 150, 214], [0, 9, 3], [1, 214]):
        with pytest.raises(ValueError, match=r"^seq_offsets: expected"):
            SequenceShards(torch.tensor(other) if is_odd else offsets.cpu())
    shards = SequenceShards(offsets.cpu())
    x, times = shards.split(sampler.normal(214, D)), shards.split(sampler.timestamps(214))
    good = {"x": x, "seq_offsets": offsets, "timestamps": times, "shards": shards}
    good |= {"num_targets": counts([1, 0, 0, 0, 0])}
    for name, value in (
        ("x", x[1:]),
        ("x", x[:, 1:]),
        ("seq_offsets", offsets[:-1]),
        ("timestamps", times[1:]),
        ("timestamps", times.double() / 0),
        ("timestamps", None),
        ("num_targets", counts([2, 0, 0, 0, 0])),
        ("num_targets", counts([1, 1, 0, 0, 0])),
        ("num_targets", counts([1])),
        ("max_attn_len", 5),
        ("max_attn_len", -1),
        ("targets_only", 1),
        ("targets_only", 2),
        ("cache", stack.new_cache(1)),
    ):
        with pytest.raises(ValueError, match=rf"^({name}|q): expected"):
            stack(**good | ({name: value} if is_odd else {}))
    with pytest.raises(ValueError, match=r"^x: expected"):
        shards.gather(x[is_odd:] if distributed.get_world_size() > 2 else x[: 1 + 9 * is_odd])
    with pytest.raises(ValueError, match=r"^x: expected the batch's 214 rows"):
        shards.gather(shards.split(sampler.normal(214 - is_odd)))
    assert shards.gather(stack(**good)).isfinite().all()


def check_sharded_heads(sampler, kv_heads):
    size, offsets = distributed.get_world_size(), offsets_of(sampler, LENGTHS)
    mesh, heads = init_device_mesh(sampler.device.type, (size,)), 2 * size
    kv_heads = {"one": 1, "fewer": size, "all": heads}[kv_heads]
    plain = {key: sampler.normal(214, heads if key == "q" else kv_heads, 8) for key in "qkv"}
    plain |= {"position_weights": sampler.normal(9)}
    spread = {
        key: distribute_tensor(x, mesh, [Shard(1) if x.shape[1:2] > (1,) else Replicate()])
        for key, x in plain.items()
    }
    for leaf in (*plain.values(), *spread.values()):
        leaf.requires_grad_()
    with CommDebugMode() as communication:
        out = attend(offsets, **spread)
    assert (communication.get_total_counts(), out.placements) == (0, (Shard(1),))
    expected = attend(offsets, **plain)
    close(out.full_tensor(), expected)
    for each in (out.full_tensor(), expected):
        each.sin().sum().backward()
    for key, leaf in plain.items():
        close(spread[key].grad.full_tensor(), leaf.grad)
    by_rows = {key: x.redistribute(mesh, [Shard(0)]) for key, x in spread.items()}
    close(attend(offsets, **by_rows).full_tensor(), expected)


def check_top_k(sampler):
    size = distributed.get_world_size()
    shapes = [(size,), *[(2, 2)] * (size == 4)]
    for mesh in (init_device_mesh(sampler.device.type, shape) for shape in shapes):
        for items, k in ((101, 30), (5, 8), (1, 2)):
            table, query = sampler.normal(items, 4).round(), sampler.normal(6, 4).round()  # Ties.
            table[0, 0] = -torch.inf
            exclude = sampler.timestamps(18).view(6, 3) % (items + 1) - 1
            spread = distribute_tensor(table, mesh, [Shard(0)] * mesh.ndim)
            found = (retrieval.top_k(query, each, k, exclude=exclude) for each in (spread, table))
            assert_close(*found, rtol=0, atol=0)
        with pytest.raises(ValueError, match=r"^query: expected the same on every rank"):
            retrieval.top_k(query + mesh.get_local_rank(0), spread, 2)


TARGETS = {"num_targets": [70, 0, 1, 0, 5]}
MASKS = "plain, full, window, groups, padding, relative, query times, ranges, bias, shared bias"
CHECKS = {
    **{
        f"attention-{name}-{heads}": partial(
            check_attention, name=name, heads=heads[0], kv_heads=heads[1]
        )
        for name in MASKS.split(", ")
        for heads in ((1, 1), (6, 3), (12, 12))
    },
    **{
        f"attention-{lengths}": partial(
            check_attention, name="plain", heads=2, kv_heads=2, lengths=lengths
        )
        for lengths in ([], [0], [1], [2, 1])
    },
    **{
        f"attention-bf16-{heads}": partial(
            check_attention,
            name="relative",
            heads=heads,
            kv_heads=heads,
            dtype=BF16,
            sizes=(64, 64),
        )
        for heads in (1, 4)
    },
    "stack": partial(check_stack, of_call={}, dropout=0.3),
    "stack-bf16": partial(check_stack, of_call=TARGETS, dtype=BF16),
    "stack-recompute": partial(
        check_stack, of_call=TARGETS, recompute=True, dropout=0.3, kv_heads=1
    ),
    "stack-one target": partial(
        check_stack, of_call={"num_targets": [0, 0, 1, 0, 0], "targets_only": 1}
    ),
    "stack-all targets": partial(
        check_stack, of_call={"num_targets": LENGTHS, "targets_only": 214}
    ),
    "stack-targets_only": partial(
        check_stack,
        of_call=TARGETS | {"targets_only": 76, "seq_lengths": [130, 0, 1, 5, 40]},
        recompute=True,
        dropout=0.3,
        concat_output=True,
    ),
    "stack-compiled": check_a_compiled_model,
    **{f"memory-{n}": partial(check_a_rank_keeps_its_share, heads=n) for n in (1, 12)},
    "bad input": check_one_rank_s_bad_input_raises_on_all,
    "second axis-ddp": partial(check_second_axis, wrapper="ddp"),
}
# On a GPU, DTensor needs collectives that gloo lacks.
CPU_CHECKS = {
    "second axis-fsdp": partial(check_second_axis, wrapper="fsdp"),
    **{f"heads-{n}": partial(check_sharded_heads, kv_heads=n) for n in ("one", "fewer", "all")},
    "top_k": check_top_k,
}


def main(device):
    distributed.init_process_group("gloo", timeout=timedelta(seconds=120))
    for label, check in (CHECKS | (CPU_CHECKS if device == "cpu" else {})).items():
        try:
            check(Sampler(device))
            print(f"passed {label} on rank {distributed.get_rank()}\n", end="", flush=True)
        except BaseException:  # The other ranks would wait for this one.
            traceback.print_exc()
            sys.exit(f"failed {label}")
    distributed.barrier()
    distributed.destroy_process_group()


if __name__ == "__main__":
    main(sys.argv[1])
