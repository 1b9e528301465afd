"""One good call of each public function and layer, with every argument by name."""

import inspect
from functools import partial

import torch
from torch import nn

import hyperfuse
from attention_helpers import with_relative_bias
from helpers import FP32
from hyperfuse import hstu
from hyperfuse._cli.samples import Sampler
from hyperfuse.integrations import generative_recommenders, nvidia
from hyperfuse.nn import (
    HSTUCache,
    HSTULayer,
    HSTUStack,
    HyperConnection,
    HyperHead,
    HyperStack,
    PagedCache,
)
from records import D, load_records, paged_attention, with_defaults
from records.attention import attention_arguments

OTHERS = ("distributed", "integrations", "nn")  # These hold no operators.
MODULES = [
    each
    for name in hyperfuse.__all__
    if inspect.ismodule(each := getattr(hyperfuse, name)) and name not in OTHERS
]
MODULES += [generative_recommenders, nvidia]
FUNCTIONS = {
    name: getattr(module, name)
    for module in MODULES
    for name in module.__all__
    if name not in ("RelativeBias", "patch", "unpatch")
}


def function_arguments(name, device="cpu"):
    sampler = Sampler(device)
    if name == "paged_attention":
        return paged_attention.good(sampler, fp8=True)
    if name in load_records():
        return load_records()[name].good(sampler)
    x, fn, scale, base = sampler.mhc_inputs("pre", 3, 4, D, FP32)
    given = with_relative_bias(attention_arguments(sampler))
    given |= {
        "x": x, "hc_fn": fn, "hc_scale": scale, "hc_base": base, "h_post": scale, "h_out": x,
        "H_post": sampler.normal(3, 4, 2), "grad_out": sampler.normal(3, 4, 2, D),
        "grad": given["v"].cos(), "delta_q": given["q"], "causal": True,
        "attn_scale": sampler.uniform(1), "timestamps": sampler.timestamps(2, 3),
        "ts_w": sampler.normal(9, 2),
        "bucketization_divisor": 0.5, "rab_time_grad": sampler.normal(2, 1, 4, 4),
        "bucket_timestamps": torch.arange(4, device=device),
        "cu_seqlens_q": given["q_offsets"], "cu_seqlens_k": given["seq_offsets"], "seqused_q": None,
        "seqused_k": None, "max_seqlen_q": 4, "max_seqlen_k": 4, "window_size": (-1, 0),
        "qkv": torch.stack([given["k"]] * 3, 1),
        "rab": given["bias"], "has_drab": True,
    }  # fmt: skip
    if name.startswith("npu"):
        h, _, post, comb = sampler.mhc_inputs("post", 3, 4, D, FP32)
        given = {"phi": fn, "alpha": scale, "bias": base, "gamma": x[0].cos(), "out_flag": 1}
        given |= {"x": comb if "sinkhorn" in name else x, "h_res": comb, "h_out": h, "h_post": post}
    given |= {"scaling_seqlen": 4} if name.startswith("cuda") else {}
    given |= {"cu_seqlens_q": given["seq_offsets"]} if "qkv" in name else {}
    return with_defaults(FUNCTIONS[name], given)


def seeded(kind, *args, **kwargs):
    torch.manual_seed(0)
    return kind(*args, **kwargs)


def new_stack(**options):
    return seeded(HyperStack, [seeded(nn.Linear, D, D), nn.Tanh()], D, **options)


def new_layer(**options):
    return seeded(HSTULayer, D, 2, 4, 4, max_seq_len=4, **options)


def layer_calls():
    """By name: a layer and the arguments of its `forward`."""
    sampler = Sampler("cpu")
    h, x, post, comb, gate, *_ = sampler.mhc_inputs("post_pre_shifted", 8, 4, D, FP32)
    left_out = ("q", "k", "v", "q_offsets", "seq_lengths", *hstu.RelativeBias._fields)
    attention = attention_arguments(sampler)
    history = {name: value for name, value in attention.items() if name not in left_out}
    history |= {name: attention[name] for name in ("timestamps", "query_timestamps")}
    history |= {"x": h, "causal": True}
    cached = new_layer()
    return {
        "HyperConnection": (seeded(HyperConnection, D), {"x": x}),
        "shifted HyperConnection": (
            seeded(HyperConnection, D, shifted=True, out_norm=True),
            {"x": x, "h": h, "post": post, "comb": comb, "gate": gate},
        ),
        "HyperHead": (seeded(HyperHead, D), {"x": x}),
        "HyperStack": (new_stack(), {"x": h}),
        "HSTULayer": (new_layer(), history | {"cache": None}),
        "HSTUStack": (HSTUStack([new_layer(), new_layer(recompute=True)]).eval(), history),
        "cached HSTULayer": (cached, history | {"cache": cached.new_cache(2, 9)}),
    }


def other_calls():
    """By name: a constructor or a method, and its arguments."""
    sizes = {"dim": D, "heads": 2, "qk_dim": 4, "v_dim": 4, "sequences": 2, "capacity": 3}
    given = sizes | {
        "sublayers": [nn.Tanh()],
        "layers": [new_layer()],
        "device": "cpu",
        "dtype": FP32,
        "scale": 0.5,
        "stack": HSTUStack([new_layer()]),
        "pages": 2,
        "page_size": 16,
        "max_pages_per_user": 2,
        "kv_heads": 1,
    }
    calls = {
        f"{kind.__name__}()": (partial(seeded, kind), with_defaults(kind, given))
        for kind in (
            HSTUCache,
            HSTULayer,
            HSTUStack,
            HyperConnection,
            HyperHead,
            HyperStack,
            PagedCache,
        )
    }
    methods = {"new_cache": new_layer().new_cache, "paged new_cache": given["stack"].new_cache}
    return calls | {name: (each, with_defaults(each, given)) for name, each in methods.items()}
