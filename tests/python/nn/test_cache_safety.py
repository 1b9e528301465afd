"""Both caches give what the present model gives on a user's whole history, or raise."""

import copy
import inspect
import io
import pickle
import random
import re
import zipfile
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, suppress
from multiprocessing.reduction import ForkingPickler

import pytest
import torch
from torch import nn
from torch.testing import assert_close

import hyperfuse
from helpers import reported
from hyperfuse.nn import HSTULayer, HSTUStack
from paged_helpers import FP8
from paged_service import DEPLOYMENTS, D, Served, Service, exported, fail, new_stack

FORWARD_LOOKING = [
    {"causal": False},
    {"contextual_seq_len": 4},
    {"max_attn_len": 3, "min_full_attn_seq_len": 5},
]


class SlotService(Service):
    """The same for users 0 to 2, with an HSTUCache for each layer."""

    def __init__(self, stack, between=lambda x: x, **options):
        super().__init__(stack)
        self.cache = nn.ModuleList(each.new_cache(3, 200, **options) for each in stack.layers)
        self.between = between

    def forward(self, x, *batch, **options):
        for layer, cache in zip(self.stack.layers, self.cache, strict=True):
            x = self.between(layer(x, *batch, cache=cache, **options))
        return x

    def request(self, users, counts, targets=None, serve=None):
        counts, targets = (dict(zip(users, x, strict=False)) for x in (counts, targets or ()))
        sizes = [counts.get(user, 0) + targets.get(user, 0) for user in range(3)]
        new = [(self.sampler.normal(n, D), self.sampler.timestamps(n)) for n in sizes]
        whole = [
            [
                torch.cat([a[:length], b])
                for a, b in zip(self.items.get(user, part), part, strict=True)
            ]
            for user, (length, part) in enumerate(
                zip(self.cache[0].lengths.tolist(), new, strict=True)
            )
        ]
        options = {"num_targets": self.integers([targets.get(user, 0) for user in range(3)])}
        out = (serve or self.forward)(*self.packed(new), **options)
        hyperfuse.check()
        self.items = dict(enumerate(whole))
        with torch.no_grad():
            parts = self.stack(*self.packed(whole), **options).split([len(x) for x, _ in whole])
        return out, torch.cat([part[len(part) - n :] for part, n in zip(parts, sizes, strict=True)])


each_cache = pytest.mark.parametrize("kind", [Service, SlotService], ids=["pages", "slots"])


def train_a_step(stack):
    optimiser = torch.optim.Adam(stack.parameters(), 0.05, fused=True)
    for weight in stack.parameters():
        weight.grad = torch.randn_like(weight)
    optimiser.step()


CHANGES = {
    "a step": train_a_step,
    "load_state_dict": lambda stack: stack.load_state_dict(new_stack(seed=1).state_dict()),
    "one value through data": lambda stack: stack.layers[0].uvqk.weight.data[3, 5:6].neg_(),
    "a setting": lambda stack: setattr(stack.layers[0].output_norm, "eps", 0.5),
}


def failing_second_layer(service):
    return service.stack.layers[1].uvqk.register_forward_hook(lambda *_: fail())


def copied(value, draw):
    def through_torch(value):
        torch.save(value, file := io.BytesIO())
        return torch.load(io.BytesIO(file.getvalue()), weights_only=False)

    return draw.choice([copy.deepcopy, through_torch])(value)


class PagedMachine:
    """Each action leaves the cache such that the next request is right."""

    def __init__(self, device, mode, folder):
        self.service = Service(new_stack(device), pages=8, max_pages_per_user=4)
        self.mode, self.folder, self.draw = mode, folder, random.Random(0)
        self.saved, self.kept, self.cached_requests = None, None, 0
        self.deploy()

    def deploy(self):
        model = Served(self.service)
        self.serve = model
        if self.mode == "compile":
            torch.compiler.reset()
            self.serve = torch.compile(model, fullgraph=True, dynamic=True, backend="aot_eager")
        elif self.mode == "export":
            self.serve = DEPLOYMENTS["export"](model, self.folder)

    def request(self, serve=None, **options):
        users = self.draw.sample(range(7), 2)
        lengths = self.service.cache.lengths(users)
        counts = [self.draw.randint(0, min(25, 64 - length)) for length in lengths]
        self.cached_requests += any(lengths)

        def remember(*inputs):
            self.kept = inputs
            return (serve or self.draw.choice([self.serve] * 9 + [Served(self.service)]))(*inputs)

        self.service.check(users, counts, [1, 2], serve=remember, **options)

    def fail_after_the_call(self):
        with pytest.raises(KeyboardInterrupt):
            self.request(then=fail)

    def catch_a_failure_inside(self):
        users = self.draw.sample(range(7), 1)
        counts = [min(3, 64 - self.service.cache.lengths(users)[0])]
        x, times = (
            self.service.sampler.normal(counts[0], D),
            self.service.sampler.timestamps(counts[0]),
        )
        batch = x, self.service.integers([0, len(x)]), times, None
        hook = failing_second_layer(self.service)
        with self.service.cache.extend(users, counts) as paging, pytest.raises(KeyboardInterrupt):
            Served(self.service)(*batch, *paging)
        hook.remove()

    def call_with_a_kept_table(self):
        if self.kept is not None and self.kept[-1].any():
            with reported("page_table: expected one from the cache's open"):
                Served(self.service)(*self.kept)

    def drop(self):
        self.service.cache.drop(self.draw.randrange(7))

    def save(self):
        self.service.cache.lengths([])
        self.service.cache.save(self.folder / "cache")
        self.saved = dict(self.service.items), copy.deepcopy(self.service.stack.state_dict())

    def load(self):
        if self.saved is None:
            return
        items, weights = self.saved
        now = self.service.stack.state_dict()
        if all(torch.equal(now[name], weights[name]) for name in now):
            self.service.cache.load(self.folder / "cache")
            self.service.items = dict(items)
            return
        with pytest.raises(ValueError, match="expected a cache of this model"):
            self.service.cache.load(self.folder / "cache")

    def train(self):
        CHANGES["a step"](self.service.stack)
        if self.mode == "export":
            self.deploy()

    def copy(self):
        service = self.service
        service.stack, service.cache = copied((service.stack, service.cache), self.draw)
        self.deploy()


@pytest.mark.parametrize(
    "mode", ["eager", *(pytest.param(x, marks=pytest.mark.large) for x in ("compile", "export"))]
)
def test_a_state_machine_of_pages(best_device, mode, tmp_path):
    machine = PagedMachine(best_device, mode, tmp_path)
    rare = 3 if mode == "eager" else 0.7
    actions = {"request": 60, "train": rare, "copy": rare}
    actions |= dict.fromkeys(("drop", "save", "load", "call_with_a_kept_table"), 4)
    actions |= dict.fromkeys(("fail_after_the_call", "catch_a_failure_inside"), 5)
    steps = 1500 if mode == "eager" else 300
    for action in machine.draw.choices(list(actions), list(actions.values()), k=steps):
        getattr(machine, action)()
        machine.service.assert_each_page_has_one_owner()
    assert machine.cached_requests > steps / 4


def test_a_state_machine_of_slots(best_device):
    service, draw = SlotService(new_stack(best_device)), random.Random(0)
    for action in draw.choices(
        ["request", "fail", "free", "train", "copy"], [12, 2, 3, 1, 1], k=300
    ):
        request = draw.sample(range(3), 2), [draw.randint(0, 3) for _ in "ab"], [1, 0]
        if action == "request":
            service.check(*request)
        elif action == "fail":
            hook = failing_second_layer(service)
            with pytest.raises(KeyboardInterrupt):
                service.request(*request)
            hook.remove()
        elif action == "free":
            for cache in service.cache:
                cache.lengths[request[0][0]] = 0
        elif action == "copy":
            service.stack, service.cache = copied((service.stack, service.cache), draw)
        elif service.cache[0].lengths.any():
            train_a_step(service.stack)
            with reported("^cache: expected items that the model's present weights"):
                service.request(*request)
            for cache in service.cache:
                cache.reset_parameters()


def test_threads_need_no_lock(best_device):
    """Each has its own users, and the pool holds few."""
    stack = new_stack(best_device).requires_grad_(False)
    cache = stack.new_cache(4, 16)

    def client(number):
        service, answers = Service(stack), 0
        service.cache = cache
        stream = torch.cuda.Stream() if best_device.type == "cuda" else None
        with torch.cuda.stream(stream):
            for _ in range(100):
                if cache.lengths([number])[0] > 25:
                    cache.drop(number)
                try:
                    service.check([number], [5], [1])
                    answers += 1
                except ValueError as error:
                    assert "Ask `lengths` again" in str(error)  # noqa: PT017
        return answers

    with ThreadPoolExecutor(4) as threads:
        assert min(threads.map(client, range(4))) > 10


def test_an_eviction_between_lengths_and_extend():
    service = Service(new_stack(), pages=2)
    service.check(["a"], [20])
    assert service.cache.lengths(["a"]) == [20]
    service.check(["b"], [20])
    message = "^users: expected 'a' to have 20 items still, got 0"
    for _ in range(2):
        with pytest.raises(ValueError, match=message), service.cache.extend(["a"], [2]):
            pass
    assert service.cache.lengths(["a"]) == [0]
    with pytest.raises(ValueError, match=message), service.cache.extend(["a"], [2], lengths=[20]):
        pass
    service.check(["a"], [22])


@pytest.mark.parametrize("is_clone", [False, True])
def test_an_old_table_inside_another_block(device, is_clone):
    service, kept = Service(new_stack(device), pages=1), []
    service.check(["a"], [5], serve=lambda *inputs: Served(service)(*kept.extend(inputs) or inputs))
    kept = [each.clone() if is_clone else each for each in kept]
    with (
        reported("^(page_table|seq_offsets): expected"),
        service.cache.extend(["b"], [5 + is_clone]),
    ):
        Served(service)(*kept)
    assert service.cache.lengths(["b"]) == [0]
    service.check(["b"], [5])


@pytest.mark.large
@pytest.mark.parametrize("deployment", ["compile", "export", "AOTInductor"])
def test_a_deployed_model_is_checked_and_saved(best_device, deployment, tmp_path, capfd):
    @contextmanager
    def refused(message):
        """An older AOTInductor prints an operator's message, and raises with one of its own."""
        with reported(f"{message}|API call failed") as caught:
            yield
        assert re.search(message, str(caught.value) + capfd.readouterr().err)

    torch.compiler.reset()
    service, kept = Service(new_stack(best_device), pages=6, max_pages_per_user=4), []
    serve = DEPLOYMENTS[deployment](Served(service), tmp_path)
    service.check([1, 2], [20, 3], [2, 3], serve=lambda *x: serve(*kept.extend(x) or x))
    with refused("page_table: expected one from the cache's open"):
        serve(*kept)
    with (
        refused("expected new_counts' (22|6) items"),
        service.cache.extend([3, 4], [22, 6]) as paging,
    ):
        serve(*kept[:4], *paging)
    assert service.cache.lengths([1, 2, 3, 4]) == [20, 3, 0, 0]
    service.cache.save(tmp_path / "cache")
    service.cache.drop(1)
    service.cache.load(tmp_path / "cache")
    for each in (serve, None, serve):
        service.check([2, 1], [4, 1], [2, 3], serve=each)


@each_cache
@pytest.mark.parametrize("change", CHANGES)
def test_a_changed_model_is_noticed(device, kind, change, tmp_path):
    service = kind(new_stack(device))
    service.check([0], [20])
    CHANGES[change](service.stack)
    if kind is Service:
        with pytest.raises(ValueError, match="present weights and settings wrote"):
            service.cache.save(tmp_path / "cache")
    if kind is SlotService or "data" in change:
        with reported("present weights and settings wrote"):
            service.request([0], [2])
    for cache in service.cache if kind is SlotService else ():
        cache.reset_parameters()
    service.check([0], [2])


@each_cache
def test_an_offloaded_weight_does_not_look_like_a_change(best_device, kind):
    accelerate = pytest.importorskip("accelerate")
    service = kind(new_stack(best_device))
    accelerate.cpu_offload(service.stack.layers[0].output, execution_device=best_device)
    for count in (20, 3, 2):
        service.check([0], [count])
    lengths = service.cache[0].lengths[:1].tolist() if kind is SlotService else None
    assert (lengths or service.cache.lengths([0])) == [25]


def test_a_layer_that_the_cache_lacks_is_not_skipped():
    service = Service(new_stack())
    service.stack.layers.append(HSTULayer(D, 2, 8, 8).eval())
    with pytest.raises(ValueError, match=r"cache: expected one of \d layers"):
        service.request([0], [5])


OTHER_SETTINGS = {
    "dim": 8, "heads": 4, "qk_dim": 4, "v_dim": 4, "kv_heads": 1, "max_seq_len": 9, "alpha": 2.0,
    "scale": 0.5, "eps": 1e-2, "causal": False, "max_attn_len": 3, "min_full_attn_seq_len": 12,
    "contextual_seq_len": 6, "time_bias": False, "position_bias": False, "num_buckets": 9,
    "bucket_divisor": 0.5, "silu_on_u_only": True, "uvqk_bias": True, "output_bias": False,
    "affine_norms": True, "group_norm": True, "concat_output": True, "target_aware": False,
    "gate": "sigmoid", "norm": "rms", "dtype": torch.float64,
}  # fmt: skip


def test_every_setting_is_part_of_a_file_s_model(tmp_path):
    def cache_of(**changes):
        layer = HSTULayer(**{"dim": D, "heads": 2, "qk_dim": 8, "v_dim": 8} | changes)
        for weight in layer.parameters():
            nn.init.ones_(weight)
        return HSTUStack([layer]).new_cache(1)

    harmless = {"dropout": 0.5, "recompute": True, "device": "cpu"}
    assert {*inspect.signature(HSTULayer).parameters} == {*OTHER_SETTINGS, *harmless}
    cache_of().save(tmp_path / "cache")
    cache_of(**harmless).load(tmp_path / "cache")
    for name, value in OTHER_SETTINGS.items():
        with pytest.raises(ValueError, match="expected a cache of this model"):
            cache_of(**{name: value}).load(tmp_path / "cache")


def test_a_call_s_own_options_are_part_of_what_it_stores(device):
    service = Service(new_stack(device))

    def with_alpha(x, offsets, times, targets, table, lengths):
        paging = {"cache": service.cache, "page_table": table, "cached_lengths": lengths}
        return service.stack(x, offsets, times, num_targets=targets, alpha=2, **paging)

    service.check([0], [5])
    with reported("stored with this call's attention options"):
        service.request([0], [5], serve=with_alpha)
    service.check([0], [5])


@each_cache
@pytest.mark.parametrize("mask", FORWARD_LOOKING, ids=str)
def test_approximation_is_asked_for(device, kind, mask):
    service = kind(new_stack(device, **mask))
    service.check([0], [10])
    with reported(r"^cache: expected one from new_cache\(approximate=True\)"):
        service.request([0], [4])
    if mask.get("causal", True):  # Otherwise the history would see the candidates.
        service.check([0], [0], [3])
    for service, is_exact in (
        (kind(new_stack(device, **mask), approximate=True), False),
        (kind(HSTUStack(new_stack(device, **mask).layers[:1])), True),
    ):
        service.check([0], [10])
        assert torch.allclose(*service.request([0], [4]), 1e-3, 1e-3) == is_exact


def test_approximation_is_found_past_other_modules():
    service = SlotService(new_stack(causal=False), between=torch.clone)
    service.check([0], [10])
    with pytest.raises(ValueError, match="approximate=True"):
        service.request([0], [4])


@pytest.mark.parametrize("is_compiled", [False, pytest.param(True, marks=pytest.mark.large)])
def test_a_retry_that_would_store_twice_raises(is_compiled):
    torch.compiler.reset()
    service = SlotService(new_stack())
    serve = torch.compile(
        service.forward, fullgraph=True, backend="aot_eager", disable=not is_compiled
    )
    service.check([0], [3], serve=serve)
    service.cache[0].lengths[0] += 2
    with reported("that the layer before now has"):
        service.request([0], [2], serve=serve)


@each_cache
def test_a_cache_is_for_inference(kind):
    service = kind(new_stack(dropout=0.2).train())
    with pytest.raises(ValueError, match="expected a layer without active dropout"):
        service.request([0], [5])
    service.stack.eval()
    head = nn.Linear(D, 1)
    with pytest.raises(NotImplementedError, match="a call with a cache has no backward"):
        head(service.request([0], [5])[0]).sum().backward()
    service.stack.requires_grad_(False)
    head(service.request([0], [5])[0]).sum().backward()


@pytest.mark.large
@pytest.mark.parametrize("deployment", ["fx", "compile", "export"])
def test_a_deployed_backward_raises(deployment, tmp_path):
    torch.compiler.reset()
    service = Service(new_stack(), max_pages_per_user=4)
    serve = DEPLOYMENTS[deployment](Served(service), tmp_path)
    with pytest.raises(NotImplementedError, match="a call with a cache has no backward"):
        service.request([1, 2], [5, 3], serve=serve)[0].sum().backward()


@each_cache
@pytest.mark.parametrize("value", [torch.nan, torch.inf])
@pytest.mark.parametrize("is_hooked", [False, True], ids=["whole", "by parts"])
def test_a_candidate_that_is_not_finite_stays_alone(device, kind, value, is_hooked):
    service = kind(new_stack(device))
    if is_hooked:
        service.stack.layers[0].input_norm.register_forward_hook(lambda *_: None)
    serve = service.forward if kind is SlotService else Served(service)

    def spoiled(x, *others, **options):
        return serve(x.index_fill(0, service.integers([2]), value), *others, **options)

    service.check([0], [5])
    out, exact = service.request([0], [1], [3], serve=spoiled)
    assert not out[2].isfinite().any()
    assert_close(out[[0, 1, 3]], exact[[0, 1, 3]], rtol=1e-3, atol=1e-3)
    service.check([0], [2], [1])


def stored_bytes(save, value):
    save(value, file := io.BytesIO())
    with zipfile.ZipFile(file) as archive:
        return b"".join(map(archive.read, archive.namelist()))


@pytest.mark.parametrize("leaves_by", ["drop", "eviction", "failure"])
def test_what_has_left_the_pages_is_stored_nowhere(leaves_by, tmp_path):
    service = Service(new_stack(), pages=2, max_pages_per_user=2)
    seen = []

    def serve(*inputs):
        seen.extend(each.numpy().tobytes() for each in inputs[2].split(1))
        return Served(service)(*inputs)

    with suppress(KeyboardInterrupt):
        service.request(["a"], [32], serve=serve, then=fail if leaves_by == "failure" else list)
    assert any(time in stored_bytes(torch.save, service.cache) for time in seen) == (
        leaves_by != "failure"
    )
    if leaves_by == "drop":
        service.cache.drop("a")
    service.check(["b"], [1])
    service.cache.save(tmp_path / "cache")
    program = stored_bytes(torch.export.save, exported(Served(service)))
    for stored in (pickle.dumps(service.cache), (tmp_path / "cache").read_bytes(), program):
        assert not any(time in stored for time in seen)


@pytest.mark.parametrize("strict", [None, False, True], ids=["pickle", "export", "strict export"])
def test_what_has_left_the_slots_is_stored_nowhere(strict):
    class Model(nn.Module):
        def __init__(self):
            super().__init__()
            self.layer = new_stack().layers[0]
            self.cache = self.layer.new_cache(1, 9)

        def forward(self, x, offsets, times):
            return self.layer(x, offsets, times, cache=self.cache)

    model, x, offsets = Model(), torch.randn(4, D), torch.tensor([0, 4])
    times = torch.arange(4) + 1234567890123
    model(x, offsets, times)
    model.cache.lengths[0] = 2
    if strict is None:
        stored = stored_bytes(torch.save, model.cache)
    else:
        program = torch.export.export(model, (x, offsets, times * 0), strict=strict)
        stored = stored_bytes(torch.export.save, program)
    assert [each.numpy().tobytes() in stored for each in times] == [True, True, False, False]


@each_cache
def test_another_process_gets_its_own_memory(kind):
    service = kind(new_stack())
    service.check([0], [5])
    service.cache.share_memory()
    sent = ForkingPickler.loads(ForkingPickler.dumps((service.stack, service.cache)))
    assert not any(buffer.is_shared() for buffer in service.cache.buffers())
    service.stack, service.cache = sent
    service.check([0], [5])


def test_a_pickle_that_was_read_during_a_change_is_empty():
    service = Service(new_stack(), pages=1)
    service.check(["a"], [5])
    state = service.cache.__getstate__()
    service.check(["b"], [5])
    late = object.__new__(type(service.cache))
    late.__setstate__(copy.deepcopy(state))
    assert late.lengths(["a", "b"]) == [0, 0]


def test_buffers_that_are_overwritten_lose_their_users():
    service, other = Service(new_stack()), Service(new_stack())
    service.check(["a"], [5])
    other.check(["b"], [9])
    for ours, theirs in zip(service.cache.buffers(), other.cache.buffers(), strict=True):
        ours.copy_(theirs)
    assert service.cache.lengths(["a"]) == [0]
    service.check(["a"], [5])
    assert service.cache.to_empty(device="cpu").lengths(["a"]) == [0]


@each_cache
def test_a_cache_from_inference_mode_works_outside_it(best_device, kind):
    stack = new_stack(best_device)
    with torch.inference_mode():
        service = kind(stack)
        service.check([0], [5])
        service.cache = copy.deepcopy(service.cache)
    service.check([0], [5])
    for cache in service.cache if kind is SlotService else [service.cache]:
        cache.reset_parameters()
    service.check([0], [5])


@pytest.mark.parametrize("size", [1e-3, 1, 1e3])
def test_fp8_needs_no_calibration(device, size):
    """Values of any size, with keys of the inverse size. The norm after attention hides neither."""
    service = Service(new_stack(device, silu_on_u_only=True, eps=1e-20), dtype=FP8)
    with torch.no_grad():
        for layer in service.stack.layers:
            v, q, k = layer.uvqk.weight[layer.heads * layer.v_dim :].split(layer._vqk_widths())
            v *= size
            q *= size
            k /= size
    service.check([0], [60])
    out, exact = service.request([0], [4], [4])
    assert 0 < (out - exact).norm() < 0.08 * exact.norm()


@pytest.mark.parametrize("after", ["eval", "load_state_dict"])
def test_fp8_scales_are_ready_for_an_export(after, tmp_path):
    service = Service(new_stack(), dtype=FP8, max_pages_per_user=4)
    model = Served(service)
    service.stack.layers[0].uvqk.weight.data *= 1000
    model.eval() if after == "eval" else model.load_state_dict(model.state_dict())
    service.check([0, 1], [5, 9], serve=DEPLOYMENTS["export"](model, tmp_path))


def test_slots_refuse_fp8():
    with pytest.raises(ValueError, match=r"^dtype: expected a floating type of 16 bits"):
        new_stack().layers[0].new_cache(1, 9, FP8)


def test_a_user_s_fp8_scales_survive_and_are_checked(device):
    service = Service(new_stack(device), dtype=FP8)
    scale = service.cache.layers[0].v_scale
    scale.fill_(16)
    service.check([0], [5])
    service.cache.reset_parameters()
    assert scale.tolist() == [16, 16]
    for value, message in (
        *((each, "positive and finite") for each in (0, -1, torch.nan, torch.inf)),
        (1e-6, "one under which no new value saturates"),
    ):
        scale.fill_(value)
        with reported(f"^v_scale: expected {message}"):
            service.request([0], [5])
        scale.fill_(0.1)
        assert service.cache.lengths([0]) == [0]


def test_sizes_are_bounded_by_the_pool_and_by_memory():
    with new_stack().new_cache(64, max_pages_per_user=10**6).extend([0], [1]) as (table, _):
        assert table.shape == (1, 64)
    with pytest.raises(torch.OutOfMemoryError):
        new_stack().new_cache(2**30)


def test_a_pool_larger_than_the_memory_is_refused_where_the_system_would_grant_it(monkeypatch):
    monkeypatch.setattr("os.sysconf", {"SC_PHYS_PAGES": 16, "SC_PAGE_SIZE": 4096}.get)
    with pytest.raises(torch.OutOfMemoryError, match="this machine has 65536"):
        new_stack().new_cache(1024)
