"""What ends a call from outside: a signal, a lack of memory, or a CUDA error."""

import os
import signal
import threading

import pytest
import torch

from attention_helpers import sample_call
from helpers import BF16, FP32, assert_same_bits
from hyperfuse import hstu, mhc
from hyperfuse._cli.samples import Sampler
from hyperfuse.hstu._attention import attention_backward_op as attention_backward
from programs import run_program

pytestmark = pytest.mark.large


@pytest.fixture
def cpu(device):
    if device.type != "cpu":
        pytest.skip("a GPU call returns at once")
    before = torch.get_num_threads()
    torch.set_num_threads(2)
    yield device
    torch.set_num_threads(before)


def with_interrupt(function, handler=signal.default_int_handler):
    timer = threading.Timer(0.2, os.kill, (os.getpid(), signal.SIGINT))
    before = signal.signal(signal.SIGINT, handler)
    timer.start()
    try:
        return function()
    finally:
        timer.cancel()
        signal.signal(signal.SIGINT, before)


@pytest.mark.parametrize("way", ["forward", "backward", "backward of the bias"])
def test_ctrl_c_stops_a_call_that_would_take_hours(cpu, way):
    small = sample_call(Sampler(cpu), [200], 2, (32, 32), FP32, positions=9)
    before, length = small.run(), 2**20
    q = Sampler(cpu).normal(length, 1, 8)
    arguments = {"q": q, "k": q, "v": q, "seq_offsets": torch.tensor([0, length]), "max_seq_len": 9}
    weights = {"position_weights": torch.zeros(9), "wants_position": True} if "bias" in way else {}
    calls = {"forward": lambda: hstu.attention(**arguments)}
    call = calls.get(way, lambda: attention_backward.call(**arguments, **weights, grad_out=q))
    with pytest.raises(KeyboardInterrupt):
        with_interrupt(call)
    assert_same_bits(small.run(), before)


def test_a_programs_own_handler_lets_the_call_finish(simd):
    call, handled = sample_call(Sampler(simd), [30000], 1, (64, 64), FP32), []

    def until_handled():
        while True:
            result = hstu.attention(**call.arguments)
            if handled:
                return result

    result = with_interrupt(until_handled, lambda *_: handled.append(True))
    assert_same_bits(result, hstu.attention(**call.arguments))


_WITH_LITTLE_MEMORY = """
import resource, torch
from hyperfuse import hstu

q, offsets = torch.ones(2**23, 1, 1), torch.arange(2**23 + 1)
expected = hstu.attention(q[:9], q[:9], q[:9], offsets[:10], 1)
with open("/proc/self/statm") as sizes:
    used = int(sizes.read().split()[0]) * resource.getpagesize()
resource.setrlimit(resource.RLIMIT_AS, (used + 2**27, resource.RLIM_INFINITY))
try:
    hstu.attention(q, q, q, offsets, 1)
except torch.OutOfMemoryError as error:
    print(error)
assert hstu.attention(q[:9], q[:9], q[:9], offsets[:10], 1).equal(expected)
"""


def test_a_cpu_kernel_that_runs_out_of_memory(simd):
    done = run_program("-c", _WITH_LITTLE_MEMORY)
    assert done.returncode == 0, done.stderr
    assert "CPU out of memory. hyperfuse could not allocate its working memory" in done.stdout


_AFTER_A_CUDA_ERROR = """
import contextlib, sys, torch
from hyperfuse import mhc

x, gate = torch.ones(4096, 4, 4096, device="cuda"), torch.ones(4096, 4, device="cuda")
mhc.collapse(x[:1], gate[:1])
with contextlib.suppress(RuntimeError):
    if sys.argv[1] == "sticky":
        x[torch.tensor([10**6], device="cuda")]
    else:
        torch.cuda.set_stream(torch.cuda.Stream())
        graph = torch.cuda.CUDAGraph()
        graph.capture_begin()
    torch.cuda.synchronize()
try:
    mhc.collapse(x, gate)
except RuntimeError as error:
    print(type(error).__name__, error, flush=True)
"""


@pytest.mark.parametrize(("kind", "message"), [("sticky", "assert"), ("capture", "capture")])
def test_a_cuda_error_is_not_taken_for_a_lack_of_memory(hopper, kind, message):
    done = run_program("-c", _AFTER_A_CUDA_ERROR, kind)
    assert "RuntimeError CUDA error" in done.stdout, done.stdout + done.stderr
    assert message in done.stdout


def test_a_lack_of_memory_during_a_capture_is_still_that(hopper):
    x, gate = Sampler(hopper).mhc_inputs("collapse", 1, 4, 4096, BF16)
    with torch.cuda.graph(torch.cuda.CUDAGraph()):
        mhc.collapse(x, gate)
        with pytest.raises(torch.OutOfMemoryError):
            mhc.collapse(x.expand(2**38, -1, -1), gate.expand(2**38, -1))
