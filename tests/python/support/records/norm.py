from functools import partial

import torch

from helpers import (
    BF16,
    FP32,
    by_speed,
)
from hyperfuse import _reference, hstu
from hyperfuse._cli.samples import Sampler
from layer_helpers import NAMES, assert_layer_call_accurate, run_both_ways, sample_layer_call
from records import DTYPES, D, Kernels, Record, in_turn, sized, with_defaults


def good(name, sampler):
    given = {key: sampler.normal(4, D) for key in ("x", "update", "u", "grad_y")}
    given |= {"weight": sampler.normal(D), "bias": sampler.normal(D), "dtype": FP32}
    given |= {"dropout": 0.25, "seed": torch.tensor([7], device=sampler.device)}
    given |= {"x": sampler.normal(4, 2, D // 2)} if name == "gated_norm" else {}
    return with_defaults(getattr(hstu, name), given)


def random_norms(device, draw):
    for name, dtype in in_turn([*NAMES, "gated_norm", "gated_norm"], DTYPES):
        options = {"weights": draw.either(None, dtype, FP32)}
        if name != "silu":
            options["eps"] = draw.either(1e-6, 0.5)
        if name == "gated_norm":
            options |= {
                "group_norm": draw.either(True, False),
                "concat": draw.either(False, True, "u", "x", "ua"),
                "gate": draw.either("silu", "sigmoid", "identity"),
                "dropout": draw.either(0.0, draw.random()),
                "weights": draw.either(None, dtype),
            }
        elif name in ("layer_norm", "add_layer_norm"):
            options["residual"] = draw.either(None, FP32)
        if name not in ("silu", "swish_layer_norm"):
            options["norm"] = draw.either("layer", "rms")
        size = draw.either(draw.randrange(8, 257, 8), draw.randint(8, 256))
        shape = draw.randint(1, by_speed(device, 3000, 300, 40)), draw.randint(1, 16), size
        inputs, settings = sample_layer_call(
            Sampler(device, draw.getrandbits(31)), name, *shape, dtype, **options
        )
        assert_layer_call_accurate(name, [*map(draw.layout(), inputs)], settings)
    kernels = [
        name + way
        for name in ("layer_norm", "swish_layer_norm", "silu", "gated_norm")
        for way in ("", "_backward")
    ]
    return Kernels(kernels, kernels)


def layer_job(name, heads, size, dtype, sampler, **settings):
    call = sample_layer_call(sampler, name, 700, heads, size, dtype, weights=FP32, **settings)
    return lambda: (*run_both_ways(name, *call), hstu.bias_gradient(call[0][0].flatten(1)))


BAD = {
    "layer_norm": [
        ("x", sized(4, 4097), "dim from 1 to 4096", "[4, 4097]"),
        ("weight", sized(9), "[dim] = [8]", "[9]"),
    ],
    "add_layer_norm": [
        ("update", sized(3, D), "[4, 8]", "[3, 8]"),
        ("eps", -1.0, "at least 0", "-1"),
    ],
    "silu": [("x", sized(4), "[total, dim]", "[4]"), ("x", torch.Tensor.int, "float32", "int32")],
    "swish_layer_norm": [
        ("bias", sized(9), "[dim] = [8]", "[9]"),
        ("x", sized(8), "[total, dim]", "[8]"),
    ],
    "gated_norm": [
        ("u", sized(4, 9), "[4, 8]", "[4, 9]"),
        ("dropout", 1.5, "0 to 1", "1.5"),
        ("gate", "relu", "'silu' or 'sigmoid'", "'relu'"),
        ("concat", "xu", "'ux' or", "'xu'"),
        ("norm", "batch", "'layer' or 'rms'", "'batch'"),
    ],
    "bias_gradient": [("grad_y", sized(4, 2, 2), "[total, dim]", "[4, 2, 2]")],
}
STRESS = {
    **{name: partial(layer_job, name, 8, 128, BF16) for name in NAMES},
    "gated_norm-odd": partial(
        layer_job, "gated_norm", 3, 50, FP32, group_norm=True, concat=True, dropout=0.2
    ),
}


def record(name):
    function, operator = getattr(hstu, name), f"hstu_{name.removeprefix('add_')}"
    operators = [operator] if name == "bias_gradient" else [operator, f"{operator}_backward"]
    bad = {lambda sampler: (function, good(name, sampler)): BAD[name]}
    random = {"the_operators_around_attention": random_norms}
    return Record(
        function, operators, partial(good, name), getattr(_reference, name), bad, random, STRESS
    )


RECORDS = [*map(record, BAD)]
