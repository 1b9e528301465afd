import os
import platform
from collections import Counter

import pytest
import torch
from hypothesis import HealthCheck, settings
from torch.utils._python_dispatch import TorchDispatchMode

import hyperfuse
from hyperfuse._cli.samples import Sampler
from hyperfuse._torch.library import active_backend, default_device
from kernel_log import KernelLog

settings.register_profile(
    "seeded",
    derandomize=True,
    database=None,
    deadline=None,
    max_examples=40,
    suppress_health_check=[HealthCheck.function_scoped_fixture, HealthCheck.too_slow],
)
settings.load_profile("seeded")
pytest.register_assert_rewrite("helpers", "attention_helpers", "layer_helpers", "records")


CPU_BACKENDS = ["reference", *(["neon"] if platform.machine() == "aarch64" else ["avx2", "avx512"])]


def _select(backend, request):
    monkeypatch = request.getfixturevalue("monkeypatch")
    monkeypatch.delenv("HYPERFUSE_BACKEND", raising=False)
    if backend in CPU_BACKENDS:
        if CPU_BACKENDS.index(backend) > CPU_BACKENDS.index(active_backend(torch.device("cpu"))):
            pytest.skip(f"needs a CPU with {backend}")
    elif default_device().type != "cuda":
        pytest.skip("needs a GPU and a CUDA build")
    elif backend == "sm90" and torch.cuda.get_device_capability() != (9, 0):
        pytest.skip("needs a Hopper GPU")
    monkeypatch.setenv("HYPERFUSE_BACKEND", backend)
    monkeypatch.delenv("HYPERFUSE_CHECK", raising=False)
    if backend == "sm90":
        log = request.getfixturevalue("kernels")
        log.expects_sm90 = lambda: os.environ.get("HYPERFUSE_BACKEND") == "sm90"
    return torch.device("cpu" if backend in CPU_BACKENDS else "cuda")


@pytest.fixture(params=[*CPU_BACKENDS, "cuda", "sm90"])
def device(request):
    """Runs a test on each back end."""
    return _select(request.param, request)


@pytest.fixture(params=CPU_BACKENDS[1:])
def simd(request):
    return _select(request.param, request)


@pytest.fixture(params=["cuda", "sm90"])
def gpu(request):
    return _select(request.param, request)


@pytest.fixture(params=["cpu", "cuda"])
def best_device(request):
    """For a slow test of what lies above the kernels: each kind of device, with no cap."""
    if request.param == "cuda" and default_device().type != "cuda":
        pytest.skip("needs a GPU and a CUDA build")
    return torch.device(request.param)


@pytest.fixture
def hopper(request):
    return _select("sm90", request)


@pytest.fixture
def kernels(monkeypatch):
    """Every sm90 test has one, which fails a call that should get an sm90 kernel and does not."""
    return KernelLog(monkeypatch)


@pytest.fixture
def sampler(device):
    return Sampler(device)


@pytest.fixture
def best_sampler(best_device):
    return Sampler(best_device)


@pytest.fixture(autouse=True)
def _no_bad_value_is_left():
    yield
    hyperfuse.check()


class _Reports(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.messages = []

    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        result = function(*args, **kwargs or {})
        try:
            if function.namespace == "hyperfuse":
                hyperfuse.check()
        except ValueError as error:
            self.messages.append(str(error))
        return result


@pytest.fixture
def reports(request):
    """Takes the message of each bad value on a GPU, so that a test can look at the NaNs."""
    request.getfixturevalue("hopper" if "hopper" in request.fixturenames else "gpu")
    with _Reports() as mode:
        yield mode.messages
    assert mode.messages


def pytest_terminal_summary(terminalreporter):
    counts = Counter()
    for report in terminalreporter.getreports("passed"):
        counts.update(dict(report.user_properties).get("kernels", {}))
    if counts:
        terminalreporter.section("calls of each kernel in the differential test")
        for name, count in sorted(counts.items()):
            terminalreporter.line(f"{count:>6} {name}")
