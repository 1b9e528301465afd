"""mHC's cases."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial
from types import ModuleType

import torch
from torch import Tensor

from hyperfuse import _reference, mhc
from hyperfuse._cli.bench import mhc_peers, peers
from hyperfuse._cli.bench.case import Case
from hyperfuse._cli.bench.peers import Contender, Results, with_gradients
from hyperfuse._cli.samples import Sampler, as_tuple, tensor_names, without_comb

_TOKENS_AT_ONCE = 8192

_DTYPE_NAMES = {torch.bfloat16: "", torch.float16: "/fp16", torch.float32: "/fp32"}


def _rows_moved(operator: str, n: int) -> tuple[int, int]:
    """Returns the least rows of d values that a token moves, in the forward and the backward."""
    return {
        "pre": (n + 1, 2 * n + 1),
        "post": (2 * n + 1, 3 * n + 2),
        "post_pre": (2 * n + 2, 3 * n + 3),
        "logits": (n, 2 * n),
        "distribute": (2 * n + 1, 2 * n + 2),  # For a 16-bit `h`.
        "broadcast": (n + 1, n + 2),
    }[operator.removesuffix("_shifted")]


@dataclass(frozen=True)
class Mhc(Case):
    """`norm` fuses the output norm, and `trains` runs the forward and then the backward."""

    operator: str
    tokens: int = 8192
    width: int = 4096
    norm: bool = False
    trains: bool = False
    dtype: torch.dtype = torch.bfloat16
    streams: int = 4
    mix_streams: bool = True

    @property
    def name(self) -> str:
        options = (
            "+unmixed" * (not self.mix_streams) + "+norm" * self.norm + "+backward" * self.trains
        )
        form = f"/n{self.streams}" * (self.streams != 4) + _DTYPE_NAMES[self.dtype]
        return f"mhc.{self.operator}{options}/d{self.width}/t{self.tokens}{form}"

    @property
    def least_bytes(self) -> int:
        forward, backward = _rows_moved(self.operator, self.streams)
        return self.tokens * (forward + backward * self.trains) * self.width * self.dtype.itemsize

    def inputs(self, sampler: Sampler) -> tuple[Tensor, ...]:
        inputs = sampler.mhc_inputs(
            self.operator, self.tokens, self.streams, self.width, self.dtype, self.mix_streams
        )
        if self.norm:
            inputs += (sampler.normal(self.width, dtype=self.dtype),)
        if self.trains:
            results = list(as_tuple(self._forward(mhc)(*inputs)))
            # With noise alone the gradient of `scale` can cancel to nearly 0, and fail its check.
            if self.norm:  # It cancels a gradient along `y` too, so that one follows a stream.
                results[1] = results[0][:, 0] * inputs[-1]
            inputs += tuple(
                each + sampler.normal(*each.shape, dtype=each.dtype) for each in results
            )
        return inputs

    def exact(self, *inputs: Tensor) -> Results:
        formula = self._whole(self._forward(_reference))
        if self.tokens <= _TOKENS_AT_ONCE:
            return formula(*inputs)
        # In float64 the plain formula takes over a megabyte a token.
        pieces = [
            as_tuple(formula(*(t[rows] if len(t) == self.tokens else t for t in inputs)))
            for start in range(0, self.tokens, _TOKENS_AT_ONCE)
            for rows in [slice(start, start + _TOKENS_AT_ONCE)]
        ]
        return tuple(map(torch.cat, zip(*pieces, strict=True)))

    def contenders(self) -> dict[str, Callable[[], Contender]]:
        plain = self._forward(_reference)
        found: dict[str, Callable[[], Contender]] = {
            "hyperfuse": lambda: Contender(self._whole(self._forward(mhc))),
            "eager": lambda: Contender(self._whole(plain)),
            "compile": lambda: Contender(self._whole(peers.compiled(plain))),
        }
        if self.operator in ("post", "distribute", "broadcast"):
            found["copy"] = partial(peers.copy_into_new, self.least_bytes)
        if self.operator in ("pre", "post", "post_pre") and self.mix_streams and not self.norm:
            found["liger"] = partial(self._of_peer, mhc_peers.liger)
            found["megatron"] = partial(self._of_peer, mhc_peers.megatron)
        if self.operator in ("pre", "post", "post_pre") and self.mix_streams and self.streams == 4:
            found["te"] = self._of_transformer_engine
        is_served = self.dtype == torch.bfloat16 and self.mix_streams and not self.trains
        if self.operator in ("pre", "post_pre") and is_served:
            found["vllm"] = partial(self._of_peer, mhc_peers.vllm)
        return found

    def _of_peer(self, peer: Callable[[str], Contender]) -> Contender:
        contender = peer(self.operator)
        return replace(contender, run=self._whole(contender.run))

    def _of_transformer_engine(self) -> Contender:
        contender = self._of_peer(mhc_peers.transformer_engine)

        def in_our_order(*inputs: Tensor) -> Results:
            return tuple(
                each.view(len(each), -1, 4).mT.flatten(1)
                if each.shape[1:] == (4 * self.width,)
                else each
                for each in as_tuple(contender.run(*inputs))
            )

        return replace(contender, check=in_our_order)

    def _forward(self, module: ModuleType) -> Callable[..., Results]:
        function: Callable[..., Results] = getattr(module, self.operator)
        if not self.mix_streams:
            function = without_comb(function)
        if self.norm:
            return lambda *inputs: function(*inputs[:-1], out_norm_weight=inputs[-1])
        return function

    def _whole(self, forward: Callable[..., Results]) -> Callable[..., Results]:
        if not self.trains:
            return forward
        return with_gradients(
            forward, len(tensor_names(self.operator, self.mix_streams)) + self.norm
        )


class HostTime(Mhc):
    """What an eager call costs the host, beside PyTorch's simplest operator."""

    times_the_host = True

    @property
    def name(self) -> str:
        return f"{super().name}/host"

    def contenders(self) -> dict[str, Callable[[], Contender]]:
        return {"hyperfuse": super().contenders()["hyperfuse"], "add": peers.add}


class ChainHostTime(HostTime):
    """A training step of a chain of `post_pre`, beside a chain of as many `h * h`."""

    links = 16

    @property
    def name(self) -> str:
        return f"{super().name}/chain{self.links}"

    def exact(self, *inputs: Tensor) -> Results:
        return self._step(_reference, *self._leaves(*inputs))

    def contenders(self) -> dict[str, Callable[[], Contender]]:
        def squares(leaf: Tensor, grad: Tensor) -> Results:
            h = leaf
            for _ in range(self.links):
                h = h * h
            return torch.autograd.grad(h, leaf, grad)

        def signs(h: Tensor, *_: Tensor) -> tuple[Tensor, ...]:
            return h.sign().requires_grad_(), h  # Any other value would overflow or vanish.

        return {
            "hyperfuse": partial(Contender, partial(self._step, mhc), self._leaves),
            "mul": partial(Contender, squares, signs, lambda *inputs: squares(*signs(*inputs))),
        }

    def _leaves(self, *inputs: Tensor) -> tuple[Tensor, ...]:
        """Returns the results' gradients, the state, and each link's own weights."""
        leaves = (*inputs[:4], *inputs[4:7] * self.links)
        return *inputs[7:], *(each.detach().requires_grad_() for each in leaves)

    def _step(self, module: ModuleType, *tensors: Tensor) -> Results:
        h, x, post, comb = tensors[4:8]
        for first in range(8, len(tensors), 3):
            x, h, post, comb = module.post_pre(
                h, x, post, comb, *tensors[first : first + 3], post_mult=0.1
            )
        return torch.autograd.grad((x, h, post, comb), tensors[4:], tensors[:4])[:2]
