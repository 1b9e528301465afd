"""Other libraries' mHC, with our arguments."""

from collections.abc import Callable
from importlib import import_module

from torch import Tensor
from torch.nn.functional import rms_norm

from hyperfuse._cli.bench.peers import Contender, Results
from hyperfuse._cli.samples import tensor_names


def liger(operator: str) -> Contender:
    """Liger's `fn` and `comb` are ours transposed."""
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
    return Contender(forwards[operator], prepare)


def megatron(operator: str) -> Contender:
    """Makes the calls of Megatron-Core's module with `use_fused_mhc`, which rounds coefficients."""
    kernels = import_module("megatron.core.fusions.fused_mhc_kernels")
    layer = import_module("megatron.core.transformer.hyper_connection")
    names = tensor_names(operator)

    def prepare(*inputs: Tensor) -> tuple[Tensor, ...]:
        dtype = inputs[0].dtype
        tensors = (
            tensor.to(dtype) if name in ("post", "comb") else tensor
            for name, tensor in zip(names, inputs, strict=False)
        )
        return *tensors, *(grad.to(dtype) for grad in inputs[len(names) :])

    def pre(
        x: Tensor, fn: Tensor, scale: Tensor, base: Tensor, collapsed: Tensor | None = None
    ) -> tuple[Tensor, ...]:
        tokens, n, _ = x.shape
        gate, post, logits, _ = kernels.fused_proj_rms_compute_h(
            x.flatten(1), fn, *scale.split(1), base, n
        )
        comb = kernels.fused_sinkhorn(logits.view(tokens, 1, n, n), 20).squeeze(1)
        streams = (x if collapsed is None else collapsed).unsqueeze(1)
        y = kernels.fused_h_aggregate(streams, gate.to(x.dtype).unsqueeze(1)).squeeze(1)
        return y, post.to(x.dtype), comb.to(x.dtype)

    def post(h: Tensor, x: Tensor, post: Tensor, comb: Tensor) -> Tensor:
        batched = (tensor.unsqueeze(1) for tensor in (comb, x, post, h))
        x_new: Tensor = kernels.fused_h_post_bda(*batched, None).squeeze(1)
        return x_new

    def post_pre(*inputs: Tensor) -> tuple[Tensor, ...]:
        # This adds up the three gradients of x_new in one kernel.
        projected, collapsed, x_new = layer.BroadcastTensorFused.apply(
            post(*inputs[:4]), layer.native_fused_add_3
        )
        fn, scale, base = inputs[4:]
        return x_new, *pre(projected, fn, scale, base, collapsed)

    forwards: dict[str, Callable[..., Results]] = {"pre": pre, "post": post, "post_pre": post_pre}
    return Contender(forwards[operator], prepare)


def transformer_engine(operator: str) -> Contender:
    """The streams are its last axis, in memory and in `fn`'s columns. The norm is PyTorch's."""
    kernels = import_module("transformer_engine.pytorch.triton.mhc")
    names = tensor_names(operator)

    def prepare(*inputs: Tensor) -> tuple[Tensor, ...]:
        tensors = [
            each.mT.contiguous().mT if each.shape == inputs[names.index("x")].shape else each
            for each in inputs
        ]
        if "fn" in names:
            fn = tensors[names.index("fn")]
            tensors[names.index("fn")] = fn.view(len(fn), 4, -1).mT.flatten(1)
        return tuple(tensors)

    def pre(
        x: Tensor, fn: Tensor, scale: Tensor, base: Tensor, *norm: Tensor
    ) -> tuple[Tensor, ...]:
        results = kernels.mhc_generate_mix_and_aggregate(x.mT.unsqueeze(1), fn, scale, base[None])
        y, post, comb = (each.squeeze(1) for each in results)
        return rms_norm(y, y.shape[1:], norm[0], 1e-6) if norm else y, post, comb

    def post(h: Tensor, x: Tensor, post: Tensor, comb: Tensor) -> Tensor:
        h, x, post, comb = (each.unsqueeze(1) for each in (h, x.mT, post, comb))
        x_new: Tensor = kernels.mhc_fused_expand_combine(h, None, post, x, comb, 4)
        return x_new.squeeze(1).mT

    def post_pre(*inputs: Tensor) -> tuple[Tensor, ...]:
        x_new = post(*inputs[:4])
        return x_new, *pre(x_new, *inputs[4:])

    forwards: dict[str, Callable[..., Results]] = {"pre": pre, "post": post, "post_pre": post_pre}
    return Contender(forwards[operator], prepare)


def vllm(operator: str) -> Contender:
    """Wraps the TileLang functions that vLLM's DeepSeek-V4 calls for `pre` and `post_pre`."""
    kernels = import_module("vllm.model_executor.kernels.mhc.tilelang")
    function = getattr(kernels, f"mhc_{operator.replace('post', 'fused_post')}_tilelang")
    count = len(tensor_names(operator))
    settings = (1e-6, 1e-6, 1e-6, 2.0, 20)  # The three epsilons, `post_mult` and the iterations.

    def run(*inputs: Tensor) -> Results:
        weight = inputs[count] if len(inputs) > count else None
        *x_new, post, comb, y = function(*inputs[:count], *settings, norm_weight=weight)
        return *x_new, y, post.squeeze(-1), comb

    return Contender(run)
