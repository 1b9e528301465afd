"""A stack of sublayers on mHC's residual streams."""

from collections.abc import Iterable
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint

from hyperfuse import mhc
from hyperfuse.nn._checks import Device, check_count
from hyperfuse.nn._connection import HyperConnection, HyperHead


class HyperStack(nn.Module):
    """Runs `sublayers`, each from `[..., dim]` to `[..., dim]`, with a fused step between them.

    A new stack is close to `x = x + sublayer(x)` for each.

    Args:
        checkpoint_every: Keeps the activations only every so many sublayers; 0 keeps all.
        streams_in, streams_out: For a stage of a pipeline, takes or returns `[..., streams, dim]`.
            In the shifted form the gate follows, as the second argument or result.
        shifted: DeepSeek-V4.1's form, in which each collapse uses the previous step's gate.
        settings: For each `HyperConnection`, such as `out_norm=True`.
    """

    def __init__(
        self,
        sublayers: Iterable[nn.Module],
        dim: int,
        streams: int = 4,
        *,
        checkpoint_every: int = 0,
        streams_in: bool = False,
        streams_out: bool = False,
        shifted: bool = False,
        device: Device = None,
        dtype: torch.dtype | None = None,
        **settings: Any,
    ) -> None:
        super().__init__()
        check_count("checkpoint_every", checkpoint_every, least=0)
        self.sublayers = nn.ModuleList(sublayers)
        if not self.sublayers:
            raise ValueError("sublayers: expected at least one, got none")
        self.dim, self.streams, self.shifted = dim, streams, shifted
        self.checkpoint_every = checkpoint_every
        self.streams_in, self.streams_out = streams_in, streams_out
        settings |= {"device": device, "dtype": dtype}
        self.connections = nn.ModuleList(
            HyperConnection(dim, streams, shifted=shifted, **settings) for _ in self.sublayers
        )
        of_head = {
            name: settings[name]
            for name in settings.keys() & {"eps", "norm_eps", "device", "dtype"}
        }
        self.head = None if shifted or streams_out else HyperHead(dim, streams, **of_head)

    def reset_parameters(self) -> None:
        """Those of the connections and the head. The sublayers' are their own business."""
        for module in (*self.connections, self.head):
            if isinstance(module, HyperConnection | HyperHead):
                module.reset_parameters()

    def forward(self, x: Tensor, *args: Any, **kwargs: Any) -> Any:
        """Every sublayer gets the further arguments. Of a tuple, its first element counts."""
        if self.shifted and self.streams_in:
            if not args:
                raise ValueError(
                    "gate: expected the previous stage's as the second argument, got none"
                )
            state, args = self._enter(x, args[0]), args[1:]
        else:
            state = self._enter(x, None)
        checkpoints = self.checkpoint_every > 0 and torch.is_grad_enabled()
        step = self.checkpoint_every if checkpoints else len(self.sublayers)
        for first in range(0, len(self.sublayers), step):
            run = partial(
                self._run, range(first, min(first + step, len(self.sublayers))), args, kwargs
            )
            state = checkpoint(run, *state, use_reentrant=False) if checkpoints else run(*state)
        return self._leave(*state)

    def _enter(self, x: Tensor, gate: Tensor | None) -> tuple[Any, ...]:
        tail = (self.streams, self.dim) if self.streams_in else (self.dim,)
        if x.shape[-len(tail) :] != tail:
            expected = ", ".join(map(str, tail))
            raise ValueError(f"x: expected shape [..., {expected}], got {list(x.shape)}")
        if not self.streams_in:
            # The first step and the first `post` both read them.
            x = x.unsqueeze(-2).expand(*x.shape[:-1], self.streams, self.dim).contiguous()
        if self.shifted and gate is None:
            gate = torch.zeros_like(x[..., 0], dtype=torch.promote_types(x.dtype, torch.float32))
            gate[..., 0] = 1
        return x, None, None, None, gate

    def _run(
        self, indices: range, args: tuple[Any, ...], kwargs: dict[str, Any], *state: Any
    ) -> tuple[Any, ...]:
        """The state is what a connection takes: `x, h, post, comb, gate`."""
        x, h, post, comb, gate = state
        for index in indices:
            results = self.connections[index](x, h, post, comb, gate)
            if h is not None:
                x, *results = results
            y, post, comb = results[:3]
            gate = results[3] if self.shifted else None
            output = self.sublayers[index](y, *args, **kwargs)
            h = (output[0] if isinstance(output, tuple) else output).to(x.dtype)
        return x, h, post, comb, gate

    def _leave(self, x: Tensor, h: Tensor, post: Tensor, comb: Tensor, gate: Tensor) -> Any:
        x = mhc.post(h, x, post, comb)
        if self.streams_out:
            return (x, gate) if self.shifted else x
        return mhc.collapse(x, gate) if self.head is None else self.head(x)
