from functools import partial

import pytest
import torch

from helpers import (
    BF16,
    FP16,
    FP32,
    STEPS,
    WITH_NORM,
    assert_accurate,
    assert_gradients_accurate,
    by_speed,
    gradients,
    norm_settings,
    sample_grads,
)
from hyperfuse import _reference, mhc
from hyperfuse._cli.samples import Sampler, as_tuple, tensor_names
from records import DTYPES, D, Kernels, Record, in_turn, sized, with_defaults


def good(name, sampler):
    given = dict(zip(tensor_names(name), sampler.mhc_inputs(name, 4, 4, D, FP32), strict=True))
    return with_defaults(getattr(mhc, name), given | {"out_norm_weight": sampler.normal(D)})


def formula(name, **arguments):
    tensors = [arguments.pop(key) for key in tensor_names(name)]
    return getattr(_reference, name)(*tensors, **arguments)


def in_bf16(name, sampler):
    inputs = sampler.mhc_inputs(name, 5, 4, 16, BF16)
    norm = {"out_norm_weight": sampler.normal(16)} if name == "collapse" else {}
    return getattr(mhc, name), dict(zip(tensor_names(name), inputs, strict=True)) | norm


def check_mhc(draw, device, name, tokens, n, d, dtype):
    sampler = Sampler(device, draw.getrandbits(31))
    inputs = [*map(draw.layout(), sampler.mhc_inputs(name, tokens, n, d, dtype))]
    options = {"norm_eps": draw.either(1e-6, 0.5)} if name == "logits" else {}
    if name in WITH_NORM:
        options = draw.either({}, norm_settings(sampler, d, draw.choice(DTYPES)))
    if name == "head":
        options |= {"norm_eps": 0.5, "norm_eps_inside_sqrt": draw.either(True, False)}
    if name in STEPS:
        options |= {
            "sinkhorn_iters": draw.randint(1, 100),
            "eps": draw.either(0.0, 1e-6, 1e-2),
            "norm_eps": draw.either(1e-6, 0.5),
            "post_mult": draw.either(2.0, -0.5),
        }
    assert_accurate(getattr(mhc, name), *inputs, **options)
    # The bound is PyTorch's error, which over only a few values can be small by luck.
    if tokens >= 8 and d >= 8 and n >= 2:
        assert_gradients_accurate(name, inputs, **options)


def random_mhc_of_any_shape(device, draw):
    widest = by_speed(device, 9000, 2200, 1100)
    for name, dtype in in_turn(mhc.__all__ + STEPS, DTYPES):
        tokens = draw.randint(1, by_speed(device, 700, 150, 40))
        n = draw.either(4, draw.randint(1, 8))
        d = draw.either(draw.randint(1, 300), draw.randrange(8, widest, 8))
        check_mhc(draw, device, name, tokens, n, d, dtype)
    check_mhc(draw, device, "post_pre", 21, 2, draw.randrange(8, widest, 8), BF16)
    check_mhc(draw, device, "post_pre", 21, 3, draw.randrange(9, 300, 2), BF16)
    general = ["post", "post_backward", "pre_backward", "sinkhorn", "sinkhorn_backward"]
    general += ["weighted_broadcast_reduce", "logits", "logits_backward"]
    return Kernels(
        [*general, "pre", "post_pre"],
        [*general, "pre_two_pass", "post_pre_two_pass", "post + pre_two_pass"],
    )


def random_mhc_of_a_model_s_shape(device, draw):
    if device.type == "cpu":
        pytest.skip("only a GPU has other kernels for these shapes")
    for name, dtype in in_turn([*STEPS, "head"], DTYPES):
        d = draw.randrange(72, 16384 // dtype.itemsize + 1, 8)
        check_mhc(draw, device, name, 640 * 4096 // d + draw.randint(1, 300), 4, d, dtype)
    on_sm90 = ["pre_one_pass", "post_pre_one_pass", "pre_backward_one_pass"]
    return Kernels([], ["pre_backward_fused"], on_sm90)


def mhc_job(name, tokens, d, dtype, sampler, n=4, norm=False):
    operator, inputs = getattr(mhc, name), sampler.mhc_inputs(name, tokens, n, d, dtype)
    settings = {"out_norm_weight": sampler.normal(d)} if norm or "shifted" in name else {}
    grads = sample_grads(name, inputs, **settings)
    return lambda: (
        as_tuple(operator(*inputs, **settings)) + gradients(operator, inputs, grads, **settings)
    )


BAD = {
    "pre": [
        ("x", sized(16), "[..., n, d]", "[16]"),
        ("x", sized(5, 9, 16), "n from 1 to 8", "[5, 9, 16]"),
        ("x", sized(5, 0, 16), "n from 1 to 8", "[5, 0, 16]"),
        ("x", sized(5, 4, 0), "d at least 1", "[5, 4, 0]"),
        ("x", torch.Tensor.int, "bfloat16, float16", "int32"),
        ("x", torch.Tensor.bool, "bfloat16, float16", "bool"),
        ("x", torch.Tensor.byte, "bfloat16, float16", "Byte"),
        ("fn", torch.Tensor.t, "[24, 64]", "[64, 24]"),
        ("fn", torch.Tensor.double, "float32", "float64"),
        ("scale", sized(), "[3]", "[]"),
        ("base", sized(25), "[24]", "[25]"),
        ("sinkhorn_iters", 0, "1 to 100", "0"),
        ("sinkhorn_iters", 101, "1 to 100", "101"),
        ("sinkhorn_iters", 2**32 + 5, "1 to 100", "4294967301"),
        ("eps", -1.0, "at least 0", "-1"),
        ("norm_eps", float("nan"), "finite", "nan"),
        ("post_mult", 1e300, "finite", "1e+300"),
        ("out_norm_eps", -1.0, "at least 0", "-1"),
    ],
    "post": [
        ("h", sized(4, 16), "[5, 16]", "[4, 16]"),
        ("h", torch.Tensor.float, "bfloat16", "float32"),
        ("post", sized(5, 4, 1), "[5, 4]", "[5, 4, 1]"),
        ("comb", sized(5, 16), "[5, 4, 4]", "[5, 16]"),
        ("comb", torch.Tensor.long, "float32", "int64"),
    ],
    "post_pre": [
        ("h", sized(5, 1, 16), "[5, 16]", "[5, 1, 16]"),
        ("comb", sized(4, 4), "[5, 4, 4]", "[4, 4]"),
        ("fn", sized(24, 16), "[24, 64]", "[24, 16]"),
    ],
    "pre_shifted": [
        ("gate", sized(4), "[5, 4]", "[4]"),
    ],
    "post_pre_shifted": [
        ("gate", torch.Tensor.int, "float32", "int32"),
    ],
    "head": [
        ("fn", sized(24, 64), "[4, 64]", "[24, 64]"),
        ("scale", sized(3), "[1]", "[3]"),
        ("eps", -1.0, "at least 0", "-1"),
    ],
    "logits": [
        ("fn", sized(129, 64), "M from 1 to 128", "[129, 64]"),
        ("fn", sized(0, 64), "M from 1 to 128", "[0, 64]"),
        ("fn", sized(7, 16), "[7, 64]", "[7, 16]"),
        ("norm_eps", -1.0, "at least 0", "-1"),
    ],
    "collapse": [
        ("out_norm_weight", sized(15), "[16]", "[15]"),
        ("gate", sized(5, 3), "[5, 4]", "[5, 3]"),
    ],
    "sinkhorn": [
        ("logits", sized(5, 4, 3), "[..., n, n]", "[5, 4, 3]"),
        ("logits", sized(9, 9), "n from 1 to 8", "[9, 9]"),
        ("iters", 101, "1 to 100", "101"),
    ],
    "distribute": [
        ("h", sized(), "[..., d]", "[]"),
        ("post", sized(5, 9), "n from 1 to 8", "[5, 9]"),
        ("post", sized(6, 4), "[5, 4]", "[6, 4]"),
    ],
    "broadcast": [
        ("x", sized(5, 16), "[B, S, d]", "[5, 16]"),
        ("weights", sized(0), "N at least 1", "[0]"),
    ],
}
RANDOM = {
    "mhc_of_any_shape": random_mhc_of_any_shape,
    "mhc_of_a_model_s_shape": random_mhc_of_a_model_s_shape,
}
STRESS = {
    **{name: partial(mhc_job, name, 600, 1024, BF16) for name in mhc.__all__},
    "pre-one-pass": partial(mhc_job, "pre", 650, 4096, BF16),
    "head-one-pass": partial(mhc_job, "head", 650, 4096, FP16),
    "post_pre_shifted-one-pass": partial(mhc_job, "post_pre_shifted", 2600, 1024, BF16),
    "post_pre-wide": partial(mhc_job, "post_pre", 600, 7168, BF16),
    "post_pre-wide-norm": partial(mhc_job, "post_pre", 600, 7944, FP16, norm=True),
    "head-norm": partial(mhc_job, "head", 650, 4096, BF16, norm=True),
    "collapse-norm": partial(mhc_job, "collapse", 70, 520, BF16, norm=True),
    "logits-odd": partial(mhc_job, "logits", 70, 37, FP32, n=7),
    "post_pre-fp16": partial(mhc_job, "post_pre", 650, 4096, FP16),
    "post_pre-fp32": partial(mhc_job, "post_pre_shifted", 650, 4096, FP32),
    "post_pre-two-streams": partial(mhc_job, "post_pre", 1500, 2056, BF16, n=2),
    "post_pre-eight-streams": partial(mhc_job, "post_pre", 300, 1000, FP16, n=8),
    "post_pre-odd": partial(mhc_job, "post_pre", 70, 37, FP32, n=7),
    "post_pre-decoding": partial(mhc_job, "post_pre", 3, 4096, FP16),
}


def operators_of(name):
    if name in STEPS:
        return ["mhc_pre", "mhc_pre_inference", "mhc_pre_backward"]
    forms = [name, f"{name}_norm"] if name in WITH_NORM else [name]
    return [f"mhc_{form}{way}" for form in forms for way in ("", "_backward")]


RECORDS = [
    Record(
        getattr(mhc, name),
        operators_of(name),
        partial(good, name),
        partial(formula, name),
        {partial(in_bf16, name): BAD[name]},
        RANDOM,
        STRESS,
        [{"out_norm_weight": None}] * (name in ("head", "collapse")),
    )
    for name in mhc.__all__
]
