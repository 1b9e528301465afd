"""Records the installed package as a release: `python record.py <its checkout> <folder>`.

`make release` runs this. test_releases.py then holds every later commit to what it wrote.
"""

import copy
import json
import shutil
import subprocess
import sys
from pathlib import Path

import torch
from torch import nn

import hyperfuse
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
    unrecorded = {*hyperfuse.nn.__all__} - {"HSTUCache", *(row[0] for row in modules())}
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
            program = torch.export.export(model, inputs)
        for node in program.graph.nodes:
            node.meta.pop("stack_trace", None)  # It holds this machine's paths.
        torch.export.save(program, folder / f"{name}.pt2")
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
    shutil.copy(checkout / "examples/cpp/main.cpp", folder / "program.cpp")


def main(checkout, folder):
    folder.mkdir()
    torch.manual_seed(0)
    record_api(checkout, folder)
    for record in (record_modules, record_cache, record_programs, record_benchmark):
        record(folder)
    print(f"Recorded {folder}")


if __name__ == "__main__":
    main(*map(Path, sys.argv[1:]))
