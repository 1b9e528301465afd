"""Other implementations, each called in the way that is fastest for it."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from importlib import import_module
from typing import Any

import torch
from torch import Tensor
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.nn.functional import scaled_dot_product_attention

from hyperfuse._cli.samples import as_tuple
from hyperfuse.integrations.generative_recommenders._host import production, with_stand_ins

Results = Tensor | tuple[Tensor, ...]

GPU_ONLY = frozenset(
    {"cudnn", "efficient", "flash", "liger", "megatron", "meta", "nvidia", "te", "vllm"}
)
# A fault in a kernel ends its process's CUDA context, and this peer has such faults.
ISOLATED = frozenset({"meta"})


@dataclass(frozen=True)
class Contender:
    run: Callable[..., Results]
    # From the case's inputs to this contender's own layouts and types. It is not timed.
    prepare: Callable[..., tuple[Tensor, ...]] = lambda *inputs: inputs
    # Its formula, if that is not the case's.
    exact: Callable[..., Results] | None = None
    # What is compared with the formula, if that is not `run`.
    check: Callable[..., Results] | None = None


def with_gradients(function: Callable[..., Results], count: int) -> Callable[..., Results]:
    """Maps `count` inputs and then the results' gradients to the floating inputs' gradients."""

    def run(*tensors: Tensor) -> Results:
        inputs = [t.detach().requires_grad_(t.is_floating_point()) for t in tensors[:count]]
        leaves = [tensor for tensor in inputs if tensor.requires_grad]
        return torch.autograd.grad(function(*inputs), leaves, tensors[count:])

    return run


def backward_alone(forward: Callable[..., Results]) -> Contender:
    """Returns a function from the inputs and the result's gradient to the inputs' gradients."""

    def prepare(*inputs: Tensor) -> tuple[Tensor, ...]:
        arguments = [
            tensor.detach().requires_grad_(tensor.is_floating_point()) for tensor in inputs[:-1]
        ]
        leaves = [tensor for tensor in arguments if tensor.requires_grad]
        return *as_tuple(forward(*arguments)), inputs[-1], *leaves

    return Contender(_gradients, prepare)


def _gradients(out: Tensor, grad: Tensor, *leaves: Tensor) -> tuple[Tensor, ...]:
    return torch.autograd.grad(out, leaves, grad, retain_graph=True)


def compiled(function: Callable[..., Results]) -> Callable[..., Results]:
    torch.compiler.reset()  # Past a few shapes of one function, it would fall back to eager.
    return torch.compile(function, fullgraph=True, dynamic=False)


def meta_module(name: str) -> Any:
    with with_stand_ins():
        return production(name)


def without_meta_tma() -> None:
    """That path takes q, k and v for contiguous, so it is wrong on a layer's slices."""
    fused = meta_module("ops.triton.triton_hstu_preprocess_and_attention")
    fused._should_enable_tma = lambda: False


def add() -> Contender:
    """PyTorch's simplest operator, on the first input."""

    def twice(x: Tensor, *_: Tensor) -> Tensor:
        return torch.add(x, x)

    return Contender(twice, exact=twice)


def copy_into_new(bytes_moved: int) -> Contender:
    """Reads half of them, and writes the rest into a new tensor."""

    def source(*inputs: Tensor) -> tuple[Tensor]:
        return (torch.ones(bytes_moved // 8, device=inputs[0].device),)

    def copy(tensor: Tensor) -> Tensor:
        return torch.empty_like(tensor).copy_(tensor)

    return Contender(copy, source, lambda *inputs: source(*inputs)[0])


def _milliseconds(call: Callable[[], object]) -> float:
    """Times a call roughly, to choose between a peer's ways of being called."""
    return float(import_module("triton.testing").do_bench(call))


def softmax_attention(
    length: int, way: str, backend: SDPBackend = SDPBackend.CUDNN_ATTENTION
) -> Contender:
    """Returns softmax attention of the same shape: another formula, but the same products."""
    attend = partial(scaled_dot_product_attention, is_causal=True)

    def batched(inputs: tuple[Tensor, ...]) -> list[Tensor]:
        rows = (tensor for tensor in inputs if tensor.is_floating_point())
        return [torch.unflatten(tensor, 0, (-1, length)).transpose(1, 2) for tensor in rows]

    def forward(q: Tensor, k: Tensor, v: Tensor) -> Tensor:
        with sdpa_kernel(backend):
            return attend(q, k, v)

    def either_way(function: Callable[..., Results]) -> Contender:
        if way == "both":
            return Contender(with_gradients(function, 3))
        return backward_alone(function) if way == "backward" else Contender(function)

    fused, plain = either_way(forward), either_way(attend)

    def prepare(*inputs: Tensor) -> tuple[Tensor, ...]:
        views = batched(inputs)
        layouts = (fused.prepare(*views), fused.prepare(*(view.contiguous() for view in views)))
        return min(layouts, key=lambda layout: _milliseconds(partial(fused.run, *layout)))

    def exact(*inputs: Tensor) -> Results:
        sequences = zip(*batched(inputs), strict=True)
        results = [as_tuple(plain.run(*plain.prepare(*sequence))) for sequence in sequences]
        return tuple(map(torch.stack, zip(*results, strict=True)))

    return Contender(fused.run, prepare, exact)


def meta_attention(max_seq_len: int, alpha: float, *, backward: bool) -> Contender:
    """Meta's Triton kernel, with whichever of its two switches make it fastest on these inputs."""
    meta = import_module("generative_recommenders.ops.triton.triton_hstu_attention")
    tuner = meta._hstu_attn_bwd if backward else meta._hstu_attn_fwd
    switches: dict[str, bool] = {}

    def forward(*inputs: Tensor, sort: bool, tma: bool) -> Results:
        out: Tensor = meta.triton_hstu_mha(
            max_seq_len, alpha, *inputs, sort_by_length=sort, enable_tma=tma
        )
        return out

    def gradients(*inputs: Tensor, sort: bool, tma: bool) -> Results:
        *rows, offsets, grad, order = inputs
        results = tuple(map(torch.empty_like, rows))
        settings = (None, max_seq_len, alpha, 0, 0, order if sort else None, tma, 0)
        meta.triton_hstu_attention_bwd(grad, *rows, *results, offsets, *settings)
        return results

    def run(*inputs: Tensor, **trial: bool) -> Results:
        return (gradients if backward else forward)(*inputs, **(trial or switches))

    def prepare(*inputs: Tensor) -> tuple[Tensor, ...]:
        if backward:  # Its forward keeps this.
            inputs += (inputs[3].diff().argsort(descending=True),)
        if switches:
            return inputs
        trials = []
        for tma in (False, True):
            tuning = tuner.cache = {}  # It is not keyed by the switches.
            for sort in (True, False):
                trial = {"sort": sort, "tma": tma}
                trials.append((_milliseconds(partial(run, *inputs, **trial)), trial, tuning))
        _, best, tuner.cache = min(trials, key=lambda entry: entry[0])
        switches.update(best)
        return inputs

    return Contender(run, prepare)


def nvidia_attention(
    length: int, alpha: float, exact: Callable[..., Results], *, backward: bool
) -> Contender:
    """NVIDIA's Hopper kernel with a dense bias. Its score is `alpha (q k + rab)`."""
    attend = import_module("hstu_attn_interface").hstu_attn_varlen_func

    def forward(q: Tensor, k: Tensor, v: Tensor, rab: Tensor, offsets: Tensor) -> Tensor:
        options = {"window_size": (-1, 0), "alpha": alpha, "rab": rab, "has_drab": backward}
        out: Tensor = attend(q, k, v, offsets, offsets, length, length, **options)
        return out

    theirs = backward_alone(forward) if backward else Contender(forward)

    def prepare(*inputs: Tensor) -> tuple[Tensor, ...]:
        q, k, v, bias, offsets, *grad = inputs
        return theirs.prepare(q, k, v, bias / alpha, offsets.int(), *grad)

    def exact_gradients(*inputs: Tensor) -> Results:
        *of_rows, of_bias = exact(*inputs)
        return *of_rows, of_bias * alpha

    return Contender(theirs.run, prepare, exact_gradients if backward else exact)
