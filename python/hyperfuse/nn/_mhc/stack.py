"""A stack of sublayers on mHC's residual streams."""

from collections.abc import Iterable, Mapping
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.fx import Proxy
from torch.utils.checkpoint import checkpoint

from hyperfuse import mhc
from hyperfuse._torch.autocast import autocast_dtype
from hyperfuse._torch.checked import checked
from hyperfuse.nn._checks import Device, check_count, refuse_while_traced, without_further
from hyperfuse.nn._hstu.layer import HSTULayer
from hyperfuse.nn._hstu.stack import HSTUStack
from hyperfuse.nn._mhc.connection import HyperConnection, HyperHead
from hyperfuse.nn._mhc.recomputation import run_unless_caching

_WHOLE_BLOCKS = (
    HSTULayer,
    HSTUStack,
    nn.TransformerEncoderLayer,
    nn.TransformerDecoderLayer,
    nn.TransformerEncoder,
    nn.TransformerDecoder,
)


class HyperStack(nn.Module):
    """Runs sublayers on mHC's streams, with one fused step between each two.

    A new stack is close to `x = x + sublayer(x)` for each; with `init="identity"` it is that.

    Args:
        sublayers: Modules from `[..., dim]` to `[..., dim]`, such as a block's attention or MLP.
        dim, streams, device, dtype: As in `nn.HyperConnection`.
        checkpoint_every: Keeps the activations once in this many sublayers; 0 keeps all. It refuses
            sublayers that add to a cache.
        streams_in: For a stage of a pipeline, takes `[..., streams, dim]`. In the shifted form the
            gate is the second argument.
        streams_out: Likewise returns the streams, and in the shifted form the gate after them.
        shifted: DeepSeek-V4.1's form, in which each collapse uses the previous step's gate. Such a
            stack has no `head`.
        whole_blocks: Whether the sublayers add their own input, which the stack then removes. It
            must be given for an `HSTULayer` or one of PyTorch's transformer layers.
        stream_dtype: The streams' type, by default the input's. The sublayers and the caller still
            get the input's type, except that under autocast `y` may stay in autocast's.
        **settings: For each `nn.HyperConnection`, such as `out_norm=True`.
    """

    @checked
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
        whole_blocks: bool | None = None,
        stream_dtype: torch.dtype | None = None,
        device: Device = None,
        dtype: torch.dtype | None = None,
        **settings: Any,
    ) -> None:
        super().__init__()
        check_count("checkpoint_every", checkpoint_every, least=0)
        self.stream_dtype = checked_stream_dtype(stream_dtype)
        modules: list[Any] = [sublayers] if isinstance(sublayers, Tensor) else [*sublayers]
        for each in modules:
            if not isinstance(each, nn.Module):
                raise ValueError(f"sublayers: expected modules, got a {type(each).__name__}")
            if whole_blocks is None and _is_whole_block(each):
                raise ValueError(
                    f"whole_blocks: expected True, since a {type(each).__name__} adds its own "
                    "input (or False, to add it twice), got None"
                )
        self.whole_blocks = bool(whole_blocks)
        self.sublayers = nn.ModuleList(modules)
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
            for name in settings.keys() & {"eps", "norm_eps", "init", "device", "dtype"}
        }
        self.head = None if shifted or streams_out else HyperHead(dim, streams, **of_head)

    def reset_parameters(self) -> None:
        """Resets the connections and the head, and leaves the sublayers alone."""
        for module in (*self.connections, self.head):
            if isinstance(module, HyperConnection | HyperHead):
                module.reset_parameters()

    def forward(self, x: Tensor, *args: Any, **kwargs: Any) -> Any:
        """Returns `[..., dim]`. If a sublayer returns a tuple, its first element counts.

        Args:
            x: `[..., dim]`, which is copied into every stream.
            *args: For every sublayer.
            **kwargs: For every sublayer. The keyword `sublayer_kwargs` is a list with a dictionary
                for each sublayer alone.
        """
        gate = None
        if self.shifted and self.streams_in:
            gate, args = _first_gate(args[:1]), args[1:]
        if isinstance(args, Proxy):
            x = without_further(without_further(x, "args", args), "kwargs", kwargs)
            args, kwargs = (), {}
        # In the signature, `torch.fx` would move it before `*args`.
        own_keywords = kwargs.pop("sublayer_kwargs", None)
        keywords = _keywords_of_each(len(self.sublayers), kwargs, own_keywords)
        dtype = None if self.stream_dtype is None else x.dtype
        x = x if dtype is None else x.to(self.stream_dtype)
        x, gate = _enter(x, gate, self.dim, self.streams, self.streams_in, self.shifted)
        state: tuple[Any, ...] = x, None, None, None, gate if self.shifted else None
        if self.checkpoint_every > 0 and self.training:
            refuse_while_traced("checkpoint_every", x)
        checkpoints = (
            self.checkpoint_every > 0 and torch.is_grad_enabled() and isinstance(x, Tensor)
        )
        step = self.checkpoint_every if checkpoints else len(self.sublayers)
        for first in range(0, len(self.sublayers), step):
            indices = range(first, min(first + step, len(self.sublayers)))
            run = partial(self._run, indices, args, keywords, dtype)
            if not checkpoints:
                state = run(*state)
            elif torch.compiler.is_compiling():
                state = checkpoint(run, *state, use_reentrant=False)
            else:
                run_once = partial(checkpoint, run, *state, use_reentrant=False)
                sublayers = [self.sublayers[index] for index in indices]
                state = run_unless_caching(run_once, sublayers, (args, keywords))
        result = self._leave(*state)
        return result if dtype is None or self.streams_out else result.to(dtype)

    def _run(
        self,
        indices: range,
        args: tuple[Any, ...],
        keywords: list[dict[str, Any]],
        dtype: torch.dtype | None,
        *state: Any,
    ) -> tuple[Any, ...]:
        """Runs sublayers on a connection's arguments: `x, h, post, comb, gate`."""
        x, h, post, comb, gate = state
        for index in indices:
            results = self.connections[index](x, h, post, comb, gate)
            if h is not None:
                x, results = results[0], results[1:]
            y, post, comb = results[:3]
            gate = results[3] if self.shifted else None
            y = y if dtype is None else sublayer_input(y, dtype)
            output = self.sublayers[index](y, *args, **keywords[index])
            h = _block_result(output, y, x) if self.whole_blocks else _sublayer_result(output, x)
        return x, h, post, comb, gate

    def _leave(self, x: Tensor, h: Tensor, post: Tensor, comb: Tensor, gate: Tensor) -> Any:
        x = mhc.post(h, x, post, comb)
        if self.streams_out:
            return (x, gate) if self.shifted else x
        return mhc.collapse(x, gate) if self.head is None else self.head(x)


def checked_stream_dtype(dtype: torch.dtype | None) -> torch.dtype | None:
    if dtype not in (None, torch.bfloat16, torch.float16, torch.float32):
        raise ValueError(
            f"stream_dtype: expected bfloat16, float16, float32 or None, got {dtype!r}"
        )
    return dtype


@checked
def sublayer_input(y: Tensor, dtype: torch.dtype) -> Tensor:
    """Gives `y` the model's type, unless autocast would only take that back."""
    return y if y.dtype in (dtype, autocast_dtype(y)) else y.to(dtype)


def _keywords_of_each(count: int, shared: dict[str, Any], own: Any) -> list[dict[str, Any]]:
    if own is None:
        return [shared] * count
    is_listed = isinstance(own, list | tuple)
    if not is_listed or len(own) != count or not all(isinstance(each, Mapping) for each in own):
        got = [type(each).__name__ for each in own] if is_listed else type(own).__name__
        raise ValueError(f"sublayer_kwargs: expected a list of {count} dictionaries, got {got}")
    return [{**shared, **each} for each in own]


def _is_whole_block(module: nn.Module) -> bool:
    """Looks inside PyTorch's own wrappers, which add and remove nothing."""
    if isinstance(module, _WHOLE_BLOCKS):
        return True
    inner = list(module.children())
    return (
        type(module).__module__.startswith("torch.")
        and bool(inner)
        and all(map(_is_whole_block, inner))
    )


@checked
def _first_gate(args: tuple[Any, ...]) -> Any:
    if not args or args[0] is None:
        raise ValueError("gate: expected the previous stage's as the second argument, got none")
    return args[0]


@checked
def _enter(
    x: Tensor, gate: Tensor | None, dim: int, streams: int, streams_in: bool, shifted: bool
) -> tuple[Tensor, Tensor | None]:
    """Returns the first streams and gate."""
    tail = (streams, dim) if streams_in else (dim,)
    if x.shape[-len(tail) :] != tail:
        expected = ", ".join(map(str, tail))
        raise ValueError(f"x: expected shape [..., {expected}], got {list(x.shape)}")
    if not streams_in:
        # The first step and the first `post` both read them.
        x = x.unsqueeze(-2).expand(*x.shape[:-1], streams, dim).contiguous()
    if shifted and gate is None:
        gate = torch.zeros_like(x[..., 0], dtype=torch.promote_types(x.dtype, torch.float32))
        gate[..., 0] = 1
    return x, gate


@checked
def _sublayer_result(output: Any, x: Tensor) -> Tensor:
    h: Tensor = output[0] if isinstance(output, tuple) else output
    return h.to(x.dtype)


@checked
def _block_result(output: Any, y: Tensor, x: Tensor) -> Tensor:
    """Removes the block's input, before any rounding to the streams' type."""
    h: Tensor = output[0] if isinstance(output, tuple) else output
    return (h - y).to(x.dtype)
