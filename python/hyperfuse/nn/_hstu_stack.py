"""A stack of HSTU layers."""

from collections.abc import Iterable
from typing import Any

from torch import Tensor, nn
from torch.fx import Proxy

from hyperfuse._arguments import checked
from hyperfuse._hooks import is_intercepted
from hyperfuse.nn._checks import without_further
from hyperfuse.nn._hstu import HSTULayer


class HSTUStack(nn.Module):
    """`HSTULayer`s of one `dim`, one after another on the same batch.

    It checks the batch once, and adds each layer's residual within the next layer's norm. A layer
    that is hooked, wrapped or sharded, or has its own `forward`, is called as any module is.
    """

    @checked
    def __init__(self, layers: Iterable[nn.Module]) -> None:
        super().__init__()
        if isinstance(layers, Tensor):
            raise ValueError("layers: expected modules, got a tensor")
        layers = list(layers)
        if not layers:
            raise ValueError("layers: expected at least one, got none")
        for layer in layers:
            if not isinstance(layer, nn.Module):
                raise ValueError(f"layers: expected modules, got {type(layer).__name__}")
        dims = [layer.dim for layer in layers if isinstance(layer, HSTULayer)]
        if len(set(dims)) > 1:
            raise ValueError(f"layers: expected one dim, got {dims}")
        self.layers = nn.ModuleList(layers)

    def reset_parameters(self) -> None:
        for layer in self.modules():
            if isinstance(layer, HSTULayer):
                layer.reset_parameters()

    def forward(
        self,
        x: Tensor,
        seq_offsets: Tensor,
        timestamps: Tensor | None = None,
        *,
        query_timestamps: Tensor | None = None,
        **options: Any,
    ) -> Tensor:
        """As a layer's, without a cache: an `HSTUCache` serves one layer."""
        if isinstance(options, Proxy):
            x, options = without_further(x, "options", options), {}
        if options.pop("cache", None) is not None:
            raise ValueError("cache: expected none, since an HSTUCache serves one layer, got one")
        update = None
        for layer in self.layers:
            if isinstance(layer, HSTULayer) and _is_only_its_step(layer):
                if update is None:
                    x, options = layer._checked_inputs(x, options)
                x, update = layer._step(
                    x, update, seq_offsets, timestamps, query_timestamps, options
                )
            else:
                x, update = x if update is None else x + update, None
                x = layer(x, seq_offsets, timestamps, query_timestamps=query_timestamps, **options)
        return x if update is None else x + update


def _is_only_its_step(layer: HSTULayer) -> bool:
    has_own_call = (
        type(layer).forward is not HSTULayer.forward
        or type(layer).__call__ is not nn.Module.__call__
    )
    return not (has_own_call or layer._compiled_call_impl is not None or is_intercepted(layer))
