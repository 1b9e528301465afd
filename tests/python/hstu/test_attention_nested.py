"""Jagged nested tensors in `attention` and in the layers."""

import pytest
import torch
from torch.nested import nested_tensor_from_jagged as nest
from torch.testing import assert_close

from attention_helpers import sample_call
from helpers import BF16, FP32, assert_same_bits
from hyperfuse import hstu
from hyperfuse._cli.samples import Sampler
from hyperfuse.nn import HSTUStack
from public_calls import D, new_layer


def on_nested(q, k, v, seq_offsets, q_offsets=None, seq_lengths=None, **options):
    keys = seq_offsets, seq_lengths
    q = nest(q, *keys) if q_offsets is None else nest(q, q_offsets)
    out = hstu.attention(q, nest(k, *keys), nest(v, *keys), None, **options)
    assert out.shape[:2] == q.shape[:2]
    return out.values()


@pytest.mark.parametrize(
    "options",
    [{}, {"queries": [9, 0, 30]}, {"spare": 4}, {"kv_heads": 1, "buckets": 9, "ranges": 2}],
    ids=str,
)
def test_the_same_bits_as_packed_rows(sampler, options):
    call = sample_call(sampler, [70, 0, 33], 2, (32, 16), BF16, **options)
    assert_same_bits(call.run(on_nested), call.run())


def test_queries_with_holes(sampler):
    given = sample_call(sampler, [70, 33], 2, (32, 16), FP32, queries=[9, 5]).arguments
    q, k, v, offsets = map(given.get, ("q", "k", "v", "seq_offsets"))
    slots, used = offsets.new_tensor([0, 12, 20]), offsets.new_tensor([9, 5])
    apart = q.new_full((20, 2, 32), torch.nan)
    apart[:9], apart[12:17] = q[:9], q[9:]
    apart.requires_grad_()
    out = hstu.attention(
        nest(apart, slots, used), nest(k, offsets), nest(v, offsets), None, 70, alpha=given["alpha"]
    )
    assert_same_bits(torch.cat(out.unbind()), hstu.attention(**given))
    out.values().sum().backward()
    for rows in (out.values(), apart.grad):
        assert not torch.cat([rows[9:12], rows[17:]]).any()


def from_list(sampler, *lengths):
    parts = [sampler.normal(length, 2, 8) for length in lengths]
    return torch.nested.nested_tensor(parts, layout=torch.jagged)


def test_tensors_that_were_nested_apart(sampler):
    q, k, v = (from_list(sampler, 5, 3) for _ in range(3))
    times = nest(sampler.timestamps(8), k.offsets().clone())
    bias = hstu.RelativeBias(sampler.normal(9), times)
    out = hstu.attention(q, k, v, q.offsets(), 5, relative_bias=bias)
    rows = (each.values() for each in (q, k, v))
    bias = bias._replace(timestamps=times.values())
    assert_close(out.values(), hstu.attention(*rows, q.offsets(), 5, relative_bias=bias))


@pytest.mark.usefixtures("reports")
def test_unchecked_other_sequences_give_nan(gpu):
    q, v = from_list(Sampler(gpu), 5, 3), from_list(Sampler(gpu), 3, 5)
    assert hstu.attention(q, q, v, None, 5).values().isnan().all()


@pytest.mark.filterwarnings("ignore:The PyTorch API of nested")
@pytest.mark.parametrize(
    ("name", "change"),
    [
        ("v", lambda _: from_list(Sampler("cpu"), 3, 5)),
        ("v", lambda _: from_list(Sampler("cpu"), 8)),
        ("k", lambda q: q.values()),
        ("q", lambda q: q.transpose(1, 2)),
        ("q", lambda q: q.flatten(2)),
        ("q", lambda q: torch.nested.nested_tensor([*q.unbind()])),
        ("seq_offsets", lambda _: torch.tensor([0, 3, 8])),
        ("q_offsets", lambda q: q.offsets()),
        ("seq_lengths", lambda q: q.offsets().diff()),
    ],
)
def test_a_wrong_argument_is_named(name, change):
    q = from_list(Sampler("cpu"), 5, 3)
    given = {"q": q, "k": q, "v": q, "seq_offsets": None, "max_seq_len": 5}
    with pytest.raises(ValueError, match=f"^{name}: expected .*, got "):
        hstu.attention(**given | {name: change(q)})


@pytest.mark.parametrize("lengths", [None, [4, 3]], ids=str)
def test_layers_take_and_return_them(sampler, lengths):
    stack = HSTUStack([new_layer(), new_layer(kv_heads=1)]).to(sampler.device)
    x, times = sampler.normal(9, D), sampler.timestamps(9)
    offsets = times.new_tensor([0, 6, 9])
    lengths = lengths and times.new_tensor(lengths)
    for module in (stack, stack.layers[0]):
        out = module(nest(x, offsets, lengths), timestamps=nest(times, offsets, lengths))
        assert out.is_nested
        assert_same_bits(out.values(), module(x, offsets, times, seq_lengths=lengths))


@pytest.mark.large
def test_compiled(best_device):
    def attend(q):
        return hstu.attention(q, q, q, None, 9) + q

    torch.compiler.reset()
    compiled = torch.compile(attend, fullgraph=True, backend="aot_eager")
    for lengths in ((5, 3), (2, 9, 4)):
        q = from_list(Sampler(best_device), *lengths)
        assert_close(compiled(q).values(), attend(q).values())
