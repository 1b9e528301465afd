"""What a long run meets: a busy card, other host threads, and memory running out."""

import threading
from concurrent.futures import ThreadPoolExecutor
from functools import partial

import pytest
import torch

from attention_helpers import sample_call
from helpers import BF16, FP16, FP32, assert_same_bits, gradients, sample_grads
from hyperfuse import hstu, mhc
from hyperfuse._samples import Sampler, as_tuple
from layer_helpers import NAMES, run_both_ways, sample_layer_call
from paged_helpers import PagedCall

pytestmark = pytest.mark.large


def mhc_job(name, tokens, d, dtype, sampler, n=4):
    operator, inputs = getattr(mhc, name), sampler.mhc_inputs(name, tokens, n, d, dtype)
    settings = {"out_norm_weight": sampler.normal(d)} if "shifted" in name else {}
    grads = sample_grads(name, inputs, **settings)
    return lambda: (
        as_tuple(operator(*inputs, **settings)) + gradients(operator, inputs, grads, **settings)
    )


def attention_job(size, dtype, sampler, longest=1300, **options):
    return sample_call(sampler, [longest, 0, 77, 260], 2, (size, size), dtype, **options).run


def paged_job(size, dtype, sampler, queries=(9, 0, 77, 30), fp8=False, **options):
    call = sample_call(
        sampler, [2100, 0, 77, 1260], 4, (size, size), dtype, queries=queries, **options
    )
    paged = PagedCall(call, fp8=fp8)
    return lambda: (paged.run(), *paged.pages())


def layer_job(name, heads, size, dtype, sampler, **settings):
    call = sample_layer_call(sampler, name, 700, heads, size, dtype, weights=FP32, **settings)
    return lambda: (*run_both_ways(name, *call), hstu.bias_gradient(call[0][0].flatten(1)))


def time_bias_job(sampler):
    bias = partial(hstu.time_bias, timestamps=sampler.timestamps(2, 150), repeat=2)
    weights, grad = sampler.normal(129, 3), sampler.normal(3, 2, 300, 300)
    return lambda: (bias(weights), *gradients(bias, [weights], [grad]))


# Each makes, from a sampler, a function that gives results and gradients.
JOBS = {
    **{name: partial(mhc_job, name, 600, 1024, BF16) for name in mhc.__all__},
    "pre-one-pass": partial(mhc_job, "pre", 650, 4096, BF16),
    "head-one-pass": partial(mhc_job, "head", 650, 4096, FP16),
    "post_pre_shifted-one-pass": partial(mhc_job, "post_pre_shifted", 2600, 1024, BF16),
    "post_pre-wide": partial(mhc_job, "post_pre", 600, 7168, BF16),
    "post_pre-fp16": partial(mhc_job, "post_pre", 650, 4096, FP16),
    "post_pre-fp32": partial(mhc_job, "post_pre_shifted", 650, 4096, FP32),
    "post_pre-two-streams": partial(mhc_job, "post_pre", 1500, 2056, BF16, n=2),
    "post_pre-eight-streams": partial(mhc_job, "post_pre", 300, 1000, FP16, n=8),
    "post_pre-odd": partial(mhc_job, "post_pre", 70, 37, FP32, n=7),
    "post_pre-decoding": partial(mhc_job, "post_pre", 3, 4096, FP16),
    **{f"attention-{size}": partial(attention_job, size, BF16) for size in (32, 64, 128, 256)},
    "attention-long": partial(attention_job, 64, BF16, longest=2500),
    "attention-fp32": partial(attention_job, 32, FP32),
    "attention-relative": partial(attention_job, 64, BF16, buckets=128, positions=500),
    "attention-dense": partial(attention_job, 128, FP16, bias=(1, 1, FP16), max_attn_len=300),
    "attention-dense-tma": partial(attention_job, 64, BF16, longest=520, bias=(4, 2, BF16)),
    "attention-cached": partial(attention_job, 64, BF16, longest=2100, queries=[9, 0, 1, 30]),
    "attention-odd": partial(attention_job, 25, BF16, longest=300, bias=(1, 2, FP32)),
    "attention-short-relative": partial(
        attention_job, 32, BF16, longest=200, buckets=128, positions=200
    ),
    "attention-ranges": partial(attention_job, 64, BF16, ranges=3, kv_heads=1),
    "attention-groups": partial(
        attention_job, 128, BF16, contexts=[9, 0, 1, 3], targets=[200, 0, 9, 9], target_group_size=4
    ),
    **{f"paged-{size}": partial(paged_job, size, BF16) for size in (32, 64, 128, 256)},
    "paged-fp8": partial(paged_job, 128, FP16, fp8=True, kv_heads=1, buckets=128, positions=99),
    "paged-many": partial(paged_job, 128, BF16, queries=[900, 0, 77, 100], ranges=2),
    "paged-odd": partial(paged_job, 25, FP32, buckets=9),
    "time_bias": time_bias_job,
    **{name: partial(layer_job, name, 8, 128, BF16) for name in NAMES},
    "gated_norm-odd": partial(
        layer_job, "gated_norm", 3, 50, FP32, group_norm=True, concat=True, dropout=0.2
    ),
}


def count_changes(job, first, repeats, between=lambda: None):
    changes = torch.zeros((), dtype=torch.int64, device=first[0].device)
    for _ in range(repeats):
        between()
        changes += sum((now != before).sum() for now, before in zip(job(), first, strict=True))
    return int(changes)


@pytest.mark.parametrize("name", JOBS)
def test_the_same_bits_while_another_stream_takes_the_multiprocessors(gpu, name):
    job, other = JOBS[name](Sampler(gpu)), torch.cuda.Stream(priority=-1)
    first, matrix = job(), torch.randn(3000, 3000, dtype=BF16, device=gpu)

    def disturb():
        with torch.cuda.stream(other):
            matrix @ matrix

    assert count_changes(job, first, 1000, disturb) == 0
    other.synchronize()


@pytest.mark.parametrize("multiprocessors", [8, 24])
def test_the_same_bits_on_a_part_of_the_card(hopper, multiprocessors):
    jobs = {name: make(Sampler(hopper)) for name, make in JOBS.items()}
    firsts = {name: job() for name, job in jobs.items()}
    torch.cuda.synchronize()
    part = torch.cuda.GreenContext.create(num_sms=multiprocessors, device_id=0)
    with torch.cuda.stream(part.Stream()):
        changes = {name: count_changes(job, firsts[name], 3) for name, job in jobs.items()}
    assert changes == dict.fromkeys(JOBS, 0)


def test_a_graph_on_a_part_of_the_card(hopper):
    inputs = Sampler(hopper).mhc_inputs("post_pre", 600, 4, 7168, BF16)
    expected, graph = mhc.post_pre(*inputs), torch.cuda.CUDAGraph()
    part = torch.cuda.GreenContext.create(num_sms=8, device_id=0)
    with torch.cuda.stream(part.Stream()):
        with torch.cuda.graph(graph, stream=torch.cuda.current_stream()):
            results = mhc.post_pre(*inputs)
        graph.replay()
        assert_same_bits(results, expected)


@pytest.mark.parametrize(
    "name", ["post_pre", "post_pre-decoding", "attention-relative", "attention-cached", "time_bias"]
)
def test_two_host_threads_at_once(device, name):
    on_gpu = device.type == "cuda"
    jobs = [JOBS[name](Sampler(device, seed)) for seed in (1, 2)]
    firsts, together = [job() for job in jobs], threading.Barrier(2)
    torch.get_device_module(device).synchronize()

    def repeat(job, first):
        with torch.cuda.stream(torch.cuda.Stream() if on_gpu else None):
            together.wait()
            return count_changes(job, first, 50 if on_gpu else 2)

    with ThreadPoolExecutor(2) as threads:
        assert [*threads.map(repeat, jobs, firsts)] == [0, 0]


@pytest.mark.parametrize("name", ["pre", "post", "post_pre", "collapse", "distribute"])
def test_a_failed_allocation_is_an_ordinary_exception(sampler, name):
    inputs = sampler.mhc_inputs(name, 1, 4, 4096, BF16)
    operator = getattr(mhc, name)
    before = operator(*inputs)
    # Petabytes, which no system even promises.
    vast = [each.expand(2**38, *each.shape[1:]) if len(each) == 1 else each for each in inputs]
    with pytest.raises(torch.OutOfMemoryError, match=r"out of memory\. .*shape \["):
        operator(*vast)
    assert_same_bits(operator(*inputs), before)
