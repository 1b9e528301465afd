"""A wrong argument is a ValueError that names it, what was expected and what came."""

import re

import pytest
import torch

from attention_helpers import with_relative_bias
from helpers import BF16
from hyperfuse import hstu, mhc
from hyperfuse._ops.library import active_backend
from hyperfuse._samples import Sampler, tensor_names


def good_call(name, sampler):
    if name == "relative":
        operator, arguments = good_call("attention", sampler)
        times = dict.fromkeys(("timestamps", "query_timestamps"), sampler.timestamps(10))
        weights = dict.fromkeys(("time_weights", "position_weights"), sampler.normal(5))
        return lambda **given: operator(**with_relative_bias(given)), arguments | times | weights
    if name.startswith("time_"):
        weights = {"weights": sampler.normal(5, 2)} if name == "time_bias" else {}
        return getattr(hstu, name), weights | {"timestamps": sampler.timestamps(2, 3)}
    if name in ("attention", "cached"):
        inputs = sampler.attention_inputs([4, 6], 2, 16, 8, BF16)
        arguments = dict(zip(["q", "k", "v", "seq_offsets"], inputs, strict=True), max_seq_len=6)
        if name == "cached":
            return hstu.attention, arguments | {"q_offsets": inputs[3]}
        counts = dict.fromkeys(("num_targets", "seq_lengths"), inputs[3].diff())
        pairs = dict.fromkeys(("bias", "mask"), sampler.normal(2, 2, 6, 6))
        return hstu.attention, arguments | counts | pairs | {"scale": sampler.normal(10)}
    inputs = sampler.mhc_inputs(name, 5, 4, 16, BF16)
    return getattr(mhc, name), dict(zip(tensor_names(name), inputs, strict=True))


def sized(*shape):
    return lambda tensor: tensor.new_zeros(()).expand(shape)


# The operator, the argument, its wrong value or how to make one, and two parts of the message.
WRONG = [
    ("pre", "x", sized(16), "[..., n, d]", "[16]"),
    ("pre", "x", sized(5, 9, 16), "n from 1 to 8", "[5, 9, 16]"),
    ("pre", "x", sized(5, 0, 16), "n from 1 to 8", "[5, 0, 16]"),
    ("pre", "x", sized(5, 4, 0), "d at least 1", "[5, 4, 0]"),
    ("pre", "x", torch.Tensor.int, "bfloat16, float16", "int32"),
    ("pre", "x", torch.Tensor.bool, "bfloat16, float16", "bool"),
    ("pre", "x", torch.Tensor.byte, "bfloat16, float16", "Byte"),
    ("pre", "fn", torch.Tensor.t, "[24, 64]", "[64, 24]"),
    ("pre", "fn", torch.Tensor.double, "float32", "float64"),
    ("pre", "scale", sized(), "[3]", "[]"),
    ("pre", "base", sized(25), "[24]", "[25]"),
    ("pre", "sinkhorn_iters", 0, "1 to 100", "0"),
    ("pre", "sinkhorn_iters", 101, "1 to 100", "101"),
    ("pre", "sinkhorn_iters", 2**32 + 5, "1 to 100", "4294967301"),
    ("pre", "eps", -1.0, "at least 0", "-1"),
    ("pre", "norm_eps", float("nan"), "finite", "nan"),
    ("pre", "post_mult", 1e300, "finite", "1e+300"),
    ("post", "h", sized(4, 16), "[5, 16]", "[4, 16]"),
    ("post", "h", torch.Tensor.float, "bfloat16", "float32"),
    ("post", "post", sized(5, 4, 1), "[5, 4]", "[5, 4, 1]"),
    ("post", "comb", sized(5, 16), "[5, 4, 4]", "[5, 16]"),
    ("post", "comb", torch.Tensor.long, "float32", "int64"),
    ("pre", "out_norm_eps", -1.0, "at least 0", "-1"),
    ("post_pre", "h", sized(5, 1, 16), "[5, 16]", "[5, 1, 16]"),
    ("post_pre", "comb", sized(4, 4), "[5, 4, 4]", "[4, 4]"),
    ("post_pre", "fn", sized(24, 16), "[24, 64]", "[24, 16]"),
    ("pre_shifted", "gate", sized(4), "[5, 4]", "[4]"),
    ("post_pre_shifted", "gate", torch.Tensor.int, "float32", "int32"),
    ("head", "fn", sized(24, 64), "[4, 64]", "[24, 64]"),
    ("head", "scale", sized(3), "[1]", "[3]"),
    ("head", "eps", -1.0, "at least 0", "-1"),
    ("collapse", "gate", sized(5, 3), "[5, 4]", "[5, 3]"),
    ("sinkhorn", "logits", sized(5, 4, 3), "[..., n, n]", "[5, 4, 3]"),
    ("sinkhorn", "logits", sized(9, 9), "n from 1 to 8", "[9, 9]"),
    ("sinkhorn", "iters", 101, "1 to 100", "101"),
    ("distribute", "h", sized(), "[..., d]", "[]"),
    ("distribute", "post", sized(5, 9), "n from 1 to 8", "[5, 9]"),
    ("distribute", "post", sized(6, 4), "[5, 4]", "[6, 4]"),
    ("broadcast", "x", sized(5, 16), "[B, S, d]", "[5, 16]"),
    ("broadcast", "weights", sized(0), "N at least 1", "[0]"),
    ("attention", "q", sized(10, 32), "[total, H, Dqk]", "[10, 32]"),
    ("attention", "q", sized(10, 2, 257), "1 to 256", "[10, 2, 257]"),
    ("attention", "q", sized(2**30, 2, 16), "at most 2^30", "[1073741824, 2, 16]"),
    ("attention", "k", sized(9, 2, 16), "[10, 2, 16]", "[9, 2, 16]"),
    ("attention", "k", torch.Tensor.half, "bfloat16", "float16"),
    ("attention", "v", sized(10, 1, 8), "[10, 2, 8]", "[10, 1, 8]"),
    ("attention", "v", sized(10, 2, 0), "1 to 256", "[10, 2, 0]"),
    ("attention", "seq_offsets", sized(0), "[B + 1]", "[0]"),
    ("attention", "seq_offsets", sized(1, 3), "[B + 1]", "[1, 3]"),
    ("attention", "seq_offsets", torch.Tensor.float, "int32 or int64", "float32"),
    ("cached", "max_seq_len", 0, "at least 1", "0"),
    ("attention", "alpha", float("inf"), "finite", "inf"),
    ("attention", "scale", float("nan"), "finite", "nan"),
    ("attention", "scale", sized(9), "[10]", "[9]"),
    ("attention", "scale", torch.Tensor.half, "float32", "float16"),
    ("attention", "num_targets", sized(3), "[B] = [2]", "[3]"),
    ("attention", "num_targets", torch.Tensor.float, "int32 or int64", "float32"),
    ("attention", "seq_lengths", sized(2, 1), "[B] = [2]", "[2, 1]"),
    ("attention", "max_attn_len", -1, "at least 0", "-1"),
    ("attention", "min_full_attn_seq_len", -2, "at least 0", "-2"),
    ("attention", "contextual_seq_len", -3, "at least 0", "-3"),
    ("attention", "bias", sized(6, 6), "[2, 2, 6, 6]", "[6, 6]"),
    ("attention", "bias", sized(3, 2, 6, 6), "[2, 2, 6, 6]", "[3, 2, 6, 6]"),
    ("attention", "bias", torch.Tensor.bool, "float32", "bool"),
    ("attention", "mask", sized(2, 2, 1, 6), "[2, 2, 6, 6]", "[2, 2, 1, 6]"),
    ("attention", "mask", torch.Tensor.int, "bool", "int32"),
    ("attention", "relative_bias", (None,) * 5, "a RelativeBias", "tuple"),
    ("relative", "time_weights", sized(1026), "K from 0 to 1024", "[1026]"),
    ("relative", "time_weights", sized(129, 1), "[K + 1]", "[129, 1]"),
    ("relative", "time_weights", torch.Tensor.long, "float32", "int64"),
    ("relative", "position_weights", sized(4), "[2 P - 1]", "[4]"),
    ("relative", "position_weights", sized(2**25 + 1), "P from 1 to 2^24", "[33554433]"),
    ("relative", "timestamps", None, "a tensor", "none"),
    ("relative", "timestamps", sized(9), "[rows of k] = [10]", "[9]"),
    ("relative", "timestamps", torch.Tensor.float, "int32, int64 or float64", "float32"),
    ("relative", "query_timestamps", sized(2, 5), "[rows of q] = [10]", "[2, 5]"),
    ("relative", "bucket_divisor", 0.0, "positive", "0"),
    ("time_bias", "weights", sized(129), "[K + 1, layers]", "[129]"),
    ("time_bias", "weights", sized(1026, 2), "K from 0 to 1024", "[1026, 2]"),
    ("time_bias", "weights", sized(0, 2), "K from 0 to 1024", "[0, 2]"),
    ("time_bias", "timestamps", sized(3), "[B, S]", "[3]"),
    ("time_bias", "timestamps", sized(1, 2**24 + 1), "at most 2^24", "[1, 16777217]"),
    (
        "time_bias",
        "timestamps",
        torch.Tensor.bfloat16,
        "int32, int64, float32 or float64",
        "bfloat16",
    ),
    ("time_bias", "repeat", 0, "1 to", "0"),
    ("time_bias", "bucket_divisor", -0.301, "positive", "-0.301"),
    ("time_bias", "bucket_divisor", 1e-60, "positive in float32", "1e-60"),
    ("time_buckets", "bucket_divisor", float("nan"), "finite", "nan"),
    ("time_buckets", "num_buckets", 1025, "0 to 1024", "1025"),
    ("cached", "q_offsets", sized(2), "[B + 1] = [3]", "[2]"),
    ("cached", "k", sized(12, 3, 16), "[12, 2, 16]", "[12, 3, 16]"),
    ("cached", "k", sized(2**30, 2, 16), "at most 2^30", "[1073741824, 2, 16]"),
    ("cached", "v", sized(9, 2, 8), "[10, 2, 8]", "[9, 2, 8]"),
]


@pytest.mark.parametrize(("name", "argument", "wrong", "expected", "got"), WRONG)
def test_wrong_argument(sampler, name, argument, wrong, expected, got):
    operator, arguments = good_call(name, sampler)
    arguments[argument] = wrong(arguments[argument]) if callable(wrong) else wrong
    message = f"^{argument}: expected .*{re.escape(expected)}.*, got {re.escape(got)}"
    with pytest.raises(ValueError, match=message):
        operator(**arguments)


@pytest.mark.parametrize(
    ("name", "argument"),
    [
        ("pre", "base"),
        ("post_pre", "h"),
        ("broadcast", "weights"),
        ("cached", "q_offsets"),
        ("relative", "timestamps"),
        ("relative", "position_weights"),
        ("time_bias", "timestamps"),
        *(("attention", name) for name in ("seq_offsets", "num_targets", "scale", "bias", "mask")),
    ],
)
def test_wrong_device(gpu, name, argument):
    operator, arguments = good_call(name, Sampler(gpu))
    arguments[argument] = arguments[argument].cpu()
    with pytest.raises(
        ValueError, match=f"{argument}: expected a tensor on cuda:0, got one on cpu"
    ):
        operator(**arguments)


def test_wrong_norm_weight(sampler):
    operator, arguments = good_call("pre", sampler)
    with pytest.raises(ValueError, match=r"out_norm_weight: expected .*\[16\], got \[4, 16\]"):
        operator(**arguments, out_norm_weight=sampler.normal(4, 16))


def test_float64_is_refused_on_the_gpu(gpu):
    operator, arguments = good_call("pre", Sampler(gpu))
    with pytest.raises(ValueError, match=r"x: expected .* or float32, got float64"):
        operator(**arguments | {"x": arguments["x"].double()})


@pytest.mark.parametrize("backend", ["fastest", "SM90", "avx1024"])
@pytest.mark.parametrize("name", ["pre", "post", "attention"])
def test_unknown_back_end(name, backend, monkeypatch):
    operator, arguments = good_call(name, Sampler("cpu"))
    monkeypatch.setenv("HYPERFUSE_BACKEND", backend)
    with pytest.raises(ValueError, match=f"HYPERFUSE_BACKEND: expected .*reference.*got {backend}"):
        operator(**arguments)


@pytest.mark.skipif(torch.cuda.is_available(), reason="needs a machine without a GPU")
def test_unavailable_back_end(monkeypatch):
    monkeypatch.setenv("HYPERFUSE_BACKEND", "cuda")
    with pytest.raises(
        ValueError, match=r"available here \(reference(, avx2|, avx512|, neon)*\), got cuda"
    ):
        active_backend(torch.device("cpu"))


def test_a_cap_holds_for_its_own_kind_of_device(hopper, monkeypatch):
    best = active_backend(torch.device("cpu"))
    for cap, on_gpu in (("sm90", "sm90"), ("cuda", "cuda"), ("reference", "sm90"), ("", "sm90")):
        monkeypatch.setenv("HYPERFUSE_BACKEND", cap)
        assert active_backend(hopper) == on_gpu
        assert active_backend(torch.device("cpu")) == (cap if cap == "reference" else best)
