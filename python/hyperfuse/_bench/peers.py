"""Other implementations, each called in the way that is fastest for it."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from importlib import import_module

import torch
from torch import Tensor
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.nn.functional import scaled_dot_product_attention

from hyperfuse._samples import tensor_names

Results = Tensor | tuple[Tensor, ...]

GPU_ONLY = frozenset({"cudnn", "liger", "meta"})
# A fault in a kernel ends its process's CUDA context, and this peer has such faults.
ISOLATED = frozenset({"meta"})


@dataclass(frozen=True)
class Contender:
    run: Callable[..., Results]
    # From the case's inputs to this contender's own layouts and types. It is not timed.
    prepare: Callable[..., tuple[Tensor, ...]] = lambda *inputs: inputs
    # Its formula, if that is not the case's.
    exact: Callable[..., Results] | None = None


def compiled(function: Callable[..., Results]) -> Callable[..., Results]:
    torch.compiler.reset()  # Past a few shapes of one function, it would fall back to eager.
    return torch.compile(function, fullgraph=True, dynamic=False)


def liger(operator: str) -> tuple[Callable[..., Results], Callable[..., tuple[Tensor, ...]]]:
    """The operator and its `prepare`. Liger's `fn` and `comb` are ours transposed."""
    kernels = import_module("liger_kernel.transformers.functional")
    names = tensor_names(operator)

    def prepare(*inputs: Tensor) -> tuple[Tensor, ...]:
        # The shapes stay ours, so that the gradients can be checked, and only the memory moves.
        tensors = dict(zip(names, inputs, strict=False))
        if "fn" in tensors:
            tensors["fn"] = tensors["fn"].to(tensors["x"].dtype)
            # It takes three separate numbers, and Triton prefers each to be aligned.
            tensors["scale"] = tensors["scale"].repeat_interleave(4)[::4]
        for name in tensors.keys() & {"fn", "comb"}:
            tensors[name] = tensors[name].mT.contiguous().mT
        return *tensors.values(), *inputs[len(names) :]

    def pre(x: Tensor, fn: Tensor, scale: Tensor, base: Tensor) -> tuple[Tensor, ...]:
        gate, post, comb = kernels.liger_mhc_coeffs(x, fn.T, base, *scale, pre_eps=1e-6)
        return kernels.liger_mhc_pre(x, gate).to(x.dtype), post, comb

    def post(h: Tensor, x: Tensor, post: Tensor, comb: Tensor) -> Tensor:
        x_new: Tensor = kernels.liger_mhc_post_res(x, h, post, comb.mT).to(x.dtype)
        return x_new

    def post_pre(*inputs: Tensor) -> tuple[Tensor, ...]:
        x_new = post(*inputs[:4])
        return x_new, *pre(x_new, *inputs[4:])

    forwards: dict[str, Callable[..., Results]] = {"pre": pre, "post": post, "post_pre": post_pre}
    return forwards[operator], prepare


def _milliseconds(call: Callable[[], object]) -> float:
    """A quick look, to choose between a peer's ways of being called."""
    return float(import_module("triton.testing").do_bench(call))


def cudnn_attention(length: int) -> Contender:
    """Softmax attention of the same shape: another formula, but the same products."""
    attend = partial(scaled_dot_product_attention, is_causal=True)

    def batched(rows: Tensor) -> Tensor:
        return torch.unflatten(rows, 0, (-1, length)).transpose(1, 2)

    def run(q: Tensor, k: Tensor, v: Tensor) -> Tensor:
        with sdpa_kernel(SDPBackend.CUDNN_ATTENTION):
            return attend(q, k, v)

    def prepare(*inputs: Tensor) -> tuple[Tensor, ...]:
        views = tuple(map(batched, inputs[:3]))
        layouts = (views, tuple(view.contiguous() for view in views))
        return min(layouts, key=lambda layout: _milliseconds(partial(run, *layout)))

    def exact(*inputs: Tensor) -> Tensor:
        return torch.stack(list(map(attend, *map(batched, inputs[:3]))))

    return Contender(run, prepare, exact)


def meta_attention(max_seq_len: int, alpha: float) -> Contender:
    """Meta's Triton kernel, with whichever of its two switches make it fastest on these inputs."""
    meta = import_module("generative_recommenders.ops.triton.triton_hstu_attention")
    switches: dict[str, bool] = {}

    def run(*inputs: Tensor, **trial: bool) -> Tensor:
        out: Tensor = meta.triton_hstu_mha(max_seq_len, alpha, *inputs, **(trial or switches))
        return out

    def prepare(*inputs: Tensor) -> tuple[Tensor, ...]:
        if switches:
            return inputs
        trials = []
        for tma in (False, True):
            tuning = meta._hstu_attn_fwd.cache = {}  # It is not keyed by the switches.
            for sort in (True, False):
                trial = {"sort_by_length": sort, "enable_tma": tma}
                trials.append((_milliseconds(partial(run, *inputs, **trial)), trial, tuning))
        _, best, meta._hstu_attn_fwd.cache = min(trials, key=lambda entry: entry[0])
        switches.update(best)
        return inputs

    return Contender(run, prepare)
