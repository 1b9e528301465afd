"""fp32 attention where the user has allowed tf32, and head sizes that are not aligned."""

import pytest
import torch

import hyperfuse
from attention_helpers import sample_call
from helpers import FP32, assert_same_bits, largest, misaligned, reported, tf32
from hyperfuse import hstu
from hyperfuse._cli.samples import Sampler

RELATIVE = {"buckets": 128, "positions": 211, "query_clock": True}


def kernels_of(function):
    return {each.kernel for each in hyperfuse.explain(function)}


@pytest.mark.parametrize(
    ("heads", "size"), [(8, 8), (4, 16), (2, 25), (8, 32), (1, 50), (4, 64), (2, 128)]
)
@pytest.mark.parametrize("bias", [{}, RELATIVE], ids=["plain", "relative"])
def test_the_paper_s_sizes(gpu, heads, size, bias):
    call = sample_call(Sampler(gpu), [200, 0, 5, 64, 333, 65], heads, (size, size), FP32, **bias)
    with tf32():
        call.assert_accurate()
        assert kernels_of(call.run) == {"attention_tf32", "attention_tf32_backward"}
        assert_same_bits(call.run(), call.map(misaligned).run())
    assert "attention_tf32" not in kernels_of(call.run)


@pytest.mark.parametrize("power", [-60, 40])
def test_it_has_the_range_of_fp32(gpu, power):
    call = sample_call(Sampler(gpu), [150], 2, (32, 32), FP32)
    q, k, v = (call.arguments[name] for name in "qkv")
    scaled = call.replaced(q=q * 2.0**power, k=k * 2.0**-power, v=v * 2.0**power)
    with tf32():
        assert_same_bits(scaled.run()[0], call.run()[0] * 2.0**power)
        call.replaced(q=q * 2.0**power).assert_accurate()


def test_its_rounding_has_no_bias(gpu):
    call = sample_call(Sampler(gpu), [2000], 1, (64, 64), FP32).map(torch.abs)
    with tf32():
        for ours, truth in zip(call.run(), call.truth(), strict=True):
            assert largest((ours / truth - 1).mean()) < 2e-5


def test_a_sequence_depends_on_no_other(gpu):
    call = sample_call(Sampler(gpu), [70, 50, 90], 3, (25, 25), FP32, **RELATIVE)
    with tf32():
        expected = call.run()
        for tensor in (call.grad_out, *(call.arguments[name] for name in "qkv")):
            tensor[:70] = tensor[120:] = torch.nan
        for found, wanted in zip(call.run()[:4], expected, strict=False):
            assert_same_bits(found[70:120], wanted[70:120])


def test_padding_is_zero_and_a_bad_sequence_is_nan(gpu, reports):
    call = sample_call(Sampler(gpu), [10, 20, 30, 5], 2, (25, 25), FP32)
    offsets, targets = (torch.tensor(each, device=gpu) for each in ([10, 30, 60], [21, 1]))
    with tf32():
        for result in call.replaced(seq_offsets=offsets, num_targets=targets).run():
            assert result[10:30].isnan().all()
            assert result[30:60].isfinite().all()
            assert not torch.cat([result[:10], result[60:]]).any()


def test_bad_offsets_are_reported(gpu):
    call = sample_call(Sampler(gpu), [10, 20], 2, (8, 8), FP32)
    with tf32(), reported("seq_offsets: expected"):
        call.replaced(seq_offsets=torch.tensor([0, 40, 30], device=gpu)).run()


@pytest.mark.parametrize("is_allowed", [False, True])
@pytest.mark.parametrize("size", [8, 25, 50])
def test_heads_of_one_projection_are_not_copied(gpu, size, is_allowed):
    q, k, v = Sampler(gpu).normal(40_000, 3, 2, size).unbind(1)
    offsets = torch.arange(0, 40_001, 200, device=gpu)
    torch.cuda.reset_peak_memory_stats()
    before = torch.cuda.memory_allocated()
    with tf32(is_allowed):
        out = hstu.attention(q, k, v, offsets, 200)
    assert torch.cuda.max_memory_allocated() - before < 1.5 * out.nbytes


@pytest.mark.large
def test_a_compiled_call_follows_the_setting_and_an_exported_one_is_exact(gpu):
    class Attend(torch.nn.Module):
        def forward(self, *inputs):
            return hstu.attention(*inputs, 99)

    inputs = Sampler(gpu).attention_inputs([99], 2, 32, 32, FP32)
    compiled = torch.compile(Attend(), fullgraph=True, backend="aot_eager")
    with tf32():
        rounded, exported = Attend()(*inputs), torch.export.export(Attend(), inputs).module()
        assert_same_bits(compiled(*inputs), rounded)
    exact = Attend()(*inputs)
    assert not torch.equal(exact, rounded)
    assert_same_bits((compiled(*inputs), exported(*inputs)), (exact, exact))
