"""`time_bias` and `time_buckets`, and the one definition of a bucket that attention shares."""

from bisect import bisect_left
from decimal import Decimal
from functools import cache, partial

import numpy as np
import pytest
import torch
from torch.testing import assert_close

from attention_helpers import CLOCKS, check_time_bias
from helpers import BF16, FP32, assert_same_bits, by_speed, each_dtype, each_layout, gradients
from hyperfuse import _reference, hstu
from hyperfuse._cli.samples import Sampler

each_bucketing = pytest.mark.parametrize(
    ("last", "divisor"), [(128, 0.301), (1024, 0.04), (5, 2.0)]
)


def exact_bucket(gap, last, divisor):
    """The formula, with a logarithm of 28 digits."""
    exact = Decimal(float(np.int64(max(gap, 1)).astype(np.float32))).ln()
    near = np.float32(exact)
    candidates = near, np.nextafter(near, np.float32(0)), np.nextafter(near, np.float32(99))
    logarithm = min(candidates, key=lambda value: abs(Decimal(float(value)) - exact))
    return min(int(logarithm / np.float32(divisor)), last)


@cache
def gaps_at_edges(last, divisor):
    """The whole gaps on both sides of every edge, and their buckets."""
    bucket = partial(exact_bucket, last=last, divisor=divisor)
    gaps = {0, 417901, 11455709, 15479070, 2**63 - 1}
    for number in range(1, bucket(2**63 - 1) + 1):
        guess = np.exp(number * divisor)
        window = range(int(guess * 0.9999), int(guess * 1.0001) + 2)
        edge = window[bisect_left(window, number, key=bucket)]
        gaps |= {edge - 1, edge}
    return sorted(gaps), [bucket(gap) for gap in sorted(gaps)]


@each_bucketing
def test_both_sides_of_every_edge(device, last, divisor):
    gaps, expected = gaps_at_edges(last, divisor)
    times = torch.tensor([[-(2**62), gap - 2**62] for gap in gaps], device=device)
    settings = {"num_buckets": last, "bucket_divisor": divisor}
    buckets = hstu.time_buckets(times, **settings)
    assert buckets.tolist() == [[[0, bucket], [bucket, 0]] for bucket in expected]
    assert_same_bits(_reference.time_buckets(times, **settings), buckets)
    numbers = torch.arange(last + 1.0, device=device)[:, None].requires_grad_()
    bias = hstu.time_bias(numbers, times, bucket_divisor=divisor)
    assert_same_bits(bias[0].int(), buckets)
    (counts,) = torch.autograd.grad(bias.sum(), numbers)
    assert_same_bits(counts[:, 0].long(), buckets.flatten().bincount(minlength=last + 1))


@each_bucketing
@pytest.mark.parametrize("dtype", [BF16, FP32], ids=str)
@pytest.mark.parametrize("sign", [1, -1], ids=["past", "future"])
@pytest.mark.parametrize("copies", [1, 19], ids=["close", "apart"])
def test_attention_has_the_same_edges(device, last, divisor, dtype, sign, copies):
    """Odd buckets' weights shut a key out. Far enough apart, edges take the kernels' quick way."""
    gaps, buckets = (torch.tensor(values, device=device) for values in gaps_at_edges(last, divisor))
    times, order = (-sign * gaps).repeat_interleave(copies).sort()
    is_odd = buckets.repeat_interleave(copies)[order] % 2 == 1
    weights = torch.tensor([40.0, -40.0], device=device).repeat(last)[: last + 1]
    leaves = weights.requires_grad_(), torch.ones(len(times), 1, 1, device=device, dtype=dtype)
    k = torch.zeros_like(leaves[1].requires_grad_())
    bias = hstu.RelativeBias(weights, times, times.new_zeros(1), bucket_divisor=divisor)
    offsets, q_offsets = torch.tensor([[0, len(k)], [0, 1]], device=device)
    out = hstu.attention(k[:1], k, leaves[1], offsets, 1, q_offsets=q_offsets, relative_bias=bias)
    grad_weights, grad_v = torch.autograd.grad(out.sum(), leaves)
    assert_same_bits(grad_v.flatten() < 1, is_odd)
    counts = (copies * buckets.bincount(minlength=last + 1)).where(weights > 0, 0)
    assert_same_bits(grad_weights.round().long(), counts)
    assert_close(out.item(), 40.0 * counts.sum().item(), rtol=2**-8, atol=0)


@pytest.mark.parametrize(
    ("times", "dtype", "bucket"),
    [
        ([1700000000, 1700000003], torch.int32, 3),
        ([1700000000 + 10**12, 1700000003 + 10**12], torch.int64, 3),
        ([1700000000 * 10**9, 1700000000 * 10**9 + 3], torch.int64, 3),
        ([1700000000, 1700000003], torch.float64, 3),
        ([-2000000000, 2000000000], torch.int32, 73),
        ([-(2**62), 2**62], torch.int64, 128),
        ([0.25, 1.5], torch.float32, 0),
        ([0.25, 1.75], torch.float32, 1),
        ([-1e308, 1e308], torch.float64, 128),
    ],
)
def test_real_clocks_and_huge_gaps(device, times, dtype, bucket):
    buckets = hstu.time_buckets(torch.tensor([times], dtype=dtype, device=device))
    assert buckets.tolist() == [[[0, bucket], [bucket, 0]]]


@each_dtype
@pytest.mark.parametrize("clock", CLOCKS)
def test_values_and_gradient(sampler, clock, dtype):
    size = by_speed(sampler.device, 200, 200, 50)
    times = CLOCKS[clock](sampler, sampler.timestamps(3 * size)).view(3, size)
    check_time_bias(sampler.normal(129, 8, dtype=dtype), times, repeat=2)


@pytest.mark.parametrize(("layers", "repeat"), [(9, 3), (16, 1), (19, 4)])
def test_many_layers_and_repeats(sampler, layers, repeat):
    check_time_bias(sampler.normal(129, layers), sampler.timestamps(2, 21), repeat=repeat)


@each_layout
def test_any_layout(sampler, layout):
    tensors = sampler.normal(129, 3), sampler.timestamps(2, 40), sampler.normal(3, 2, 80, 80)
    check_time_bias(*map(layout, tensors), repeat=2)


def test_a_nan_gradient_reaches_only_its_own_weight(sampler):
    weights, times = sampler.normal(129, 2), sampler.timestamps(1, 40)
    grad = sampler.normal(2, 1, 40, 40)
    grad[1, 0, 30, 3] = torch.nan
    (sums,) = gradients(partial(hstu.time_bias, timestamps=times), [weights], [grad])
    assert sums.isnan().nonzero().tolist() == [[hstu.time_buckets(times)[0, 30, 3].item(), 1]]


@pytest.mark.large
def test_the_gradient_has_the_same_bits_on_every_run(gpu):
    sampler = Sampler(gpu)
    inputs = [sampler.normal(129, 8)], [sampler.normal(8, 4, 750, 750)]
    bias = partial(hstu.time_bias, timestamps=sampler.timestamps(4, 750))
    first = gradients(bias, *inputs)
    for _ in range(20):
        assert_same_bits(gradients(bias, *inputs), first)


@pytest.mark.large
def test_past_32_bit_offsets(gpu):
    sampler = Sampler(gpu)
    weights, times = sampler.normal(129, 2, dtype=BF16), sampler.timestamps(33, 4096)
    bias = hstu.time_bias(weights.requires_grad_(), times, repeat=2)
    last = hstu.time_bias(weights, times[-1:], repeat=2)
    assert_same_bits(bias[:, -1:], last)
    grad = torch.zeros_like(bias)
    grad[:, -1] = 1
    assert_close(
        *(torch.autograd.grad(*pair) for pair in ((bias, weights, grad), (last.sum(), weights)))
    )


@pytest.mark.parametrize("bad", [torch.nan, torch.inf, -torch.inf])
def test_a_timestamp_that_is_not_finite(sampler, bad, monkeypatch):
    times = torch.tensor([[0.0, 5.0], [bad, 9.0]], device=sampler.device).T
    if sampler.device.type == "cuda":
        monkeypatch.setenv("HYPERFUSE_CHECK", "1")
    with pytest.raises(ValueError, match=f"timestamps: expected finite .*, got {bad} at element 1"):
        hstu.time_bias(sampler.normal(129, 2), times)


def test_gradcheck():
    sampler = Sampler("cpu")
    bias = partial(hstu.time_bias, timestamps=sampler.timestamps(2, 4), bucket_divisor=3, repeat=2)
    assert torch.autograd.gradcheck(bias, sampler.normal(6, 2).double().requires_grad_())


@pytest.mark.large
def test_compiles_once_for_all_sizes(best_sampler):
    torch.compiler.reset()
    compiled = torch.compile(hstu.time_bias, fullgraph=True, dynamic=True)
    for size, stance in ((7, "default"), (50, "fail_on_recompile")):
        inputs = [best_sampler.normal(129, 4)], [best_sampler.normal(4, 3, size, size)]
        times = best_sampler.timestamps(3, size)
        with torch.compiler.set_stance(stance):
            assert_same_bits(
                *(gradients(f, *inputs, timestamps=times) for f in (compiled, hstu.time_bias))
            )


@pytest.mark.parametrize("value", [torch.nan, torch.inf])
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32], ids=str)
@pytest.mark.usefixtures("reports")
def test_an_unchecked_timestamp_that_is_not_finite_spoils_only_its_pairs(gpu, dtype, value):
    sampler = Sampler(gpu)
    weights, times = sampler.normal(129, 3, dtype=dtype), sampler.timestamps(2, 8).double()
    clean, buckets = hstu.time_bias(weights, times), hstu.time_buckets(times)
    times[1, 5] = value
    is_bad = ~(times[:, :, None] - times[:, None]).isfinite()
    bias = hstu.time_bias(weights.requires_grad_(), times)
    assert bias[:, is_bad].isnan().all()
    assert_same_bits(bias[:, ~is_bad], clean[:, ~is_bad])
    assert_same_bits(hstu.time_buckets(times), buckets.masked_fill(is_bad, -1))
    (gradient,) = torch.autograd.grad(bias.sum(), weights)
    assert gradient.float().sum(0).tolist() == [int((~is_bad).sum())] * 3


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32], ids=str)
def test_a_gap_past_int64_is_in_the_last_bucket(sampler, dtype):
    times = torch.tensor([-(2**63), 2**63 - 1], device=sampler.device)
    assert hstu.time_buckets(times[None]).tolist() == [[[0, 128], [128, 0]]]
    q = torch.zeros(2, 1, 64, dtype=dtype, device=sampler.device)
    bias = hstu.RelativeBias(torch.eye(129, device=q.device)[128] * 20, times)
    offsets = torch.tensor([0, 2], device=q.device)
    out = hstu.attention(q, q, q + 1, offsets, 1, causal=False, relative_bias=bias)
    assert out[:, 0, 0].tolist() == pytest.approx([20, 20], rel=1e-2)
