"""Records the installed package as a release: `python record.py <its checkout> <folder>`.

`make release` runs this. test_releases.py then holds every later commit to what it wrote.
"""

import copy
import json
import pickle
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

import torch
from torch import nn

import hyperfuse
import models
import public_api
from hyperfuse import hstu, mhc

DIM = 8


def tokens(*shape):
    return torch.randn(9, *shape)


def history():
    return tokens(DIM), torch.tensor([0, 6, 9]), torch.randint(10**6, (9,)).cumsum(0)


def hstu_layer(**options):
    return "HSTULayer", (DIM, 2, 4, 4), {"max_seq_len": 6} | options, history()


def modules():
    """The class, its arguments, its keywords and an input. A new module needs a row."""
    stu = ("silu_on_u_only", "uvqk_bias", "affine_norms", "group_norm", "concat_output")
    return [
        ("HyperConnection", (DIM,), {"out_norm": True}, (tokens(4, DIM),)),
        ("HyperHead", (DIM,), {}, (tokens(4, DIM),)),
        *(
            ("HyperStack", ([nn.Linear(DIM, DIM), nn.Tanh()], DIM, 2), options, (tokens(DIM),))
            for options in ({}, {"shifted": True})
        ),
        hstu_layer(),
        hstu_layer(**dict.fromkeys(stu, True), max_attn_len=3),
        (
            "HSTUStack",
            (
                [
                    hyperfuse.nn.HSTULayer(DIM, 2, 4, 4, max_seq_len=6, recompute=each)
                    for each in (False, True)
                ],
            ),
            {},
            history(),
        ),
    ]


def trained(name, args, kwargs):
    module = getattr(hyperfuse.nn, name)(*copy.deepcopy(args), **kwargs).eval()
    for weight in module.parameters():
        nn.init.normal_(weight, std=0.3)
    return module


@torch.no_grad()
def record_modules(folder):
    rows = []
    for name, args, kwargs, inputs in modules():
        module = trained(name, args, kwargs)
        rows.append(
            {
                "constructor": (name, args, kwargs),
                "state_dict": module.state_dict(),
                "pickled": module,
                "inputs": inputs,
                "results": module(*inputs),
            }
        )
    caches = "HSTUCache", "PagedCache"
    unrecorded = {*hyperfuse.nn.__all__} - {*caches, *(row[0] for row in modules())}
    assert not unrecorded, f"add {unrecorded} to modules()"
    torch.save(rows, folder / "modules.pt")


def record_cache(folder):
    layer = trained(*hstu_layer()[:3])
    cache, inputs = layer.new_cache(2, 12), history()
    layer(*history(), cache=cache)
    after = copy.deepcopy(cache)
    stored = {"layer": layer, "cache": cache, "inputs": inputs}
    results = {"results": layer(*inputs, cache=after), "lengths": after.lengths}
    torch.save(stored | results, folder / "cache.pt")


def trained_stack():
    layers = [hyperfuse.nn.HSTULayer(DIM, 2, 4, 4, max_seq_len=6) for _ in range(2)]
    return trained("HSTUStack", (layers,), {})


def record_pages(folder):
    """For each type of page: a pickle, a file, and the answer to the next request."""
    rows = []
    for name, dtype in (("fp32", torch.float32), ("fp8", torch.float8_e4m3fn)):
        stack = trained_stack()
        options = {"pages": 4, "page_size": 16, "dtype": dtype}
        model = models.WithPages(stack, stack.new_cache(**options))
        if name == "fp8":
            for layer in model.cache.layers:
                layer.k_scale.fill_(0.01)
                layer.v_scale.fill_(0.02)
        for _ in range(3):
            models.serve(model, model.cache, history())
        model.cache.save(folder / f"{name}.cache")
        after, inputs = copy.deepcopy(model), history()
        stored = {"file": f"{name}.cache", "options": options, "model": model, "inputs": inputs}
        stored["lengths"] = model.cache.lengths(models.USERS)
        rows.append(stored | {"results": models.serve(after, after.cache, inputs)})
    torch.save(rows, folder / "pages.pt")


def export(model, inputs, path):
    program = torch.export.export(model, inputs)
    for node in program.graph.nodes:
        node.meta.pop("stack_trace", None)  # It holds this machine's paths.
    torch.export.save(program, path)


def record_cached_programs(folder):
    """Exports and `torch.fx` graphs that hold a history, with the answer to the next request."""
    layer, stack = trained(*hstu_layer()[:3]), trained_stack()
    slots = models.WithSlots(layer, layer.new_cache(2, 12))
    pages = models.WithPages(stack, stack.new_cache(4, 16))
    slots(*history())
    models.serve(pages, pages.cache, history())
    rows = {}
    with pages.cache.extend(models.USERS, models.COUNTS) as paging:
        for name, model, further in (("slots", slots, ()), ("pages", pages, paging)):
            inputs = (*history(), *(each.clone() for each in further))
            export(model, inputs, folder / f"{name}.pt2")
            graph = pickle.dumps(torch.fx.symbolic_trace(model))
            results = model(*inputs[:3], *further)
            rows[name] = {"graph": graph, "inputs": inputs, "results": results}
    torch.save(rows, folder / "cached_programs.pt")


@torch.no_grad()
def record_pickles(folder):
    """Models that no row of `modules` builds."""
    layers = [hyperfuse.nn.HSTULayer(DIM, 2, 4, 4, max_seq_len=6) for _ in range(2)]
    with_residuals = trained("HyperStack", (layers, DIM, 2), {})
    pickled = with_residuals, torch.fx.symbolic_trace(EveryOperator())
    inputs = history()
    rows = [{"model": model, "inputs": inputs, "results": model(*inputs)} for model in pickled]
    torch.save(rows, folder / "pickles.pt")


class EveryOperator(nn.Module):
    def __init__(self):
        super().__init__()
        self.stack = trained("HyperStack", ([nn.Linear(DIM, DIM), nn.Tanh()], DIM, 2), {})
        self.layer = trained(*hstu_layer()[:3])

    def forward(self, x, offsets, times):
        x = self.stack(self.layer(x, offsets, times))
        streams = mhc.distribute(x, x[:, :2])
        gate = mhc.sinkhorn(streams[..., :2])[:, 0]
        copies = mhc.broadcast(mhc.collapse(streams, gate)[None], gate[0])
        return copies, hstu.time_bias(x, times[None]), hstu.time_buckets(times[None])


def record_programs(folder):
    """Exporting without gradients may pick other operators, so there is one of each."""
    model, inputs = EveryOperator(), history()
    for name, with_gradients in (("training", True), ("inference", False)):
        with torch.set_grad_enabled(with_gradients):
            export(model, inputs, folder / f"{name}.pt2")
    with torch.no_grad():
        torch.save({"inputs": inputs, "results": model(*inputs)}, folder / "programs.pt")


def record_benchmark(folder):
    def bench(*arguments):
        line = [sys.executable, "-m", "hyperfuse", "bench", *arguments]
        return subprocess.run(line, capture_output=True, text=True, check=True).stdout

    path = folder / "bench.json"
    bench("--device=cpu", "--cases", "mhc.p*/t1", "--peers", "eager", "liger", "--json", path)
    (folder / "bench.txt").write_text(bench("--from", path), encoding="utf-8")


def record_api(checkout, folder):
    headers = sorted(checkout.glob("include/hyperfuse/*.hpp"))
    api = {
        "torch": torch.__version__.partition("+")[0],
        "python": public_api.python_signatures(),
        "commands": public_api.command_line(),
        "schemas": public_api.operator_schemas(),
        "cpp": public_api.cpp_declarations(path.read_text(encoding="utf-8") for path in headers),
    }
    (folder / "api.json").write_text(json.dumps(api, separators=(",", ":")), encoding="utf-8")
    plug_ins = public_api.plug_in_signatures(checkout / "python" / "hyperfuse")
    (folder / "plug_ins.json").write_text(json.dumps(plug_ins), encoding="utf-8")
    shutil.copy(checkout / "examples/cpp/main.cpp", folder / "program.cpp")


def main(checkout, folder):
    """The folder appears only when it is whole, since the tests take any for a release."""
    if folder.exists():
        sys.exit(f"{folder} is recorded already")
    torch.manual_seed(0)
    with tempfile.TemporaryDirectory() as temporary:
        record_api(checkout, Path(temporary))
        for record in (
            record_modules,
            record_cache,
            record_pages,
            record_programs,
            record_cached_programs,
            record_pickles,
            record_benchmark,
        ):
            record(Path(temporary))
        shutil.copytree(temporary, folder)
    print(f"Recorded {folder}")


if __name__ == "__main__":
    main(*map(Path, sys.argv[1:]))
