"""The time bias on its own: 8 layers, 4 sequences of 750 events, `repeat=2`."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial

import torch
from torch import Tensor

from hyperfuse import _reference, hstu
from hyperfuse._cli.bench import peers
from hyperfuse._cli.bench.case import Case
from hyperfuse._cli.bench.peers import Contender, Results
from hyperfuse._cli.samples import Sampler
from hyperfuse.hstu._time_bias import time_bias_backward_op

_LAYERS = 8
_SEQUENCES = 4
_REPEAT = 2


@dataclass(frozen=True)
class TimeBias(Case):
    """The inputs are the weights, the timestamps, and a tensor like the result."""

    dtype: torch.dtype
    backward: bool = False
    order: str = "sorted"  # Or "shuffled", or "equal", which puts every pair in one bucket.
    events: int = 750

    @property
    def name(self) -> str:
        kind = {torch.float32: "fp32", torch.bfloat16: "bf16"}[self.dtype]
        return f"hstu.time_bias{'_backward' * self.backward}/{kind}/{self.order}/s{self.events}"

    @property
    def least_bytes(self) -> int:
        return _LAYERS * _SEQUENCES * (_REPEAT * self.events) ** 2 * self.dtype.itemsize

    def inputs(self, sampler: Sampler) -> tuple[Tensor, ...]:
        times = sampler.timestamps(_SEQUENCES, self.events)
        if self.order == "shuffled":
            times = times[:, sampler.uniform(self.events).argsort()]
        if self.order == "equal":
            times = torch.zeros_like(times)
        side = _REPEAT * self.events
        like_result = sampler.normal(_LAYERS, _SEQUENCES, side, side, dtype=self.dtype)
        return sampler.normal(129, _LAYERS, dtype=self.dtype), times, like_result

    def exact(self, *inputs: Tensor) -> Results:
        weights, times, grad = inputs
        if not self.backward:
            return _reference.time_bias(weights, times, repeat=_REPEAT)
        buckets = _reference.time_buckets(times.repeat_interleave(_REPEAT, 1)).flatten()
        return torch.stack([buckets.bincount(layer.flatten(), len(weights)) for layer in grad], 1)

    def contenders(self) -> dict[str, Callable[[], Contender]]:
        def ours(weights: Tensor, times: Tensor, grad: Tensor) -> Tensor:
            if not self.backward:
                return hstu.time_bias(weights, times, repeat=_REPEAT)
            # What autograd calls. Its own time on the host would hide so short a kernel.
            return time_bias_backward_op.call(
                grad_out=grad, weights=weights, timestamps=times, repeat=_REPEAT
            )["grad_weights"]

        def fill(*inputs: Tensor) -> Tensor:
            return torch.empty_like(inputs[2]).fill_(1)

        def total(*inputs: Tensor) -> Tensor:
            return inputs[2].sum()

        found: dict[str, Callable[[], Contender]] = {
            "hyperfuse": partial(Contender, ours),
            "copy": partial(peers.copy_into_new, self.least_bytes),
        }
        if self.backward:
            return found | {"sum": partial(Contender, total, exact=total)}
        return found | {
            "fill": partial(Contender, fill, exact=fill),
            "eager": partial(Contender, self.exact),
            "compile": lambda: Contender(peers.compiled(self.exact)),
        }
