"""What a long run meets: a busy card, other host threads, and memory running out."""

import threading
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch

from helpers import BF16, assert_same_bits
from hyperfuse import mhc
from hyperfuse._cli.samples import Sampler
from records import load_records

pytestmark = pytest.mark.large


JOBS = {name: job for record in load_records().values() for name, job in record.stress.items()}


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


@pytest.mark.parametrize("multiprocessors", [8, 24])
@pytest.mark.parametrize("has_norm", [False, True])
def test_the_early_collapse_on_a_part_of_the_card(hopper, has_norm, multiprocessors, monkeypatch):
    """Some blocks then give up waiting for the others, and the second pass takes their tokens."""
    sampler = Sampler(hopper)
    inputs = sampler.mhc_inputs("post_pre", 3001, 4, 4096, BF16)
    settings = {"out_norm_weight": sampler.normal(4096)} if has_norm else {}
    expected = mhc.post_pre(*inputs, **settings)
    monkeypatch.setenv("HYPERFUSE_BACKEND", "cuda")
    torch.cuda.synchronize()
    part = torch.cuda.GreenContext.create(num_sms=multiprocessors, device_id=0)
    with torch.cuda.stream(part.Stream()):
        assert_same_bits(mhc.post_pre(*inputs, **settings), expected)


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
