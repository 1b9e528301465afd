"""A stack of HSTU layers."""

from collections.abc import Iterable
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from hyperfuse._torch.checked import checked
from hyperfuse._torch.nested import forward_nested, is_nested
from hyperfuse._torch.private import is_compiled, is_intercepted
from hyperfuse.hstu._layer import total
from hyperfuse.hstu._targets import Targets, take_rows
from hyperfuse.nn._cache.cached_call import without_gradients
from hyperfuse.nn._cache.graph_branch import Branch, branch_if_captured
from hyperfuse.nn._cache.layer_pages import LayerPages
from hyperfuse.nn._cache.paged import PagedCache, begin_call, check_serves, end_call
from hyperfuse.nn._hstu import route
from hyperfuse.nn._hstu.inputs import inputs_of, known_options, rows_for
from hyperfuse.nn._hstu.layer import HSTULayer
from hyperfuse.nn._hstu.with_shards import shards_of


class HSTUStack(nn.Module):
    """Runs HSTU layers one after another on the same batch.

    It checks the batch once, and adds each residual within a norm or a matrix product. Small layers
    that are alike run as one operator. A layer that is hooked, wrapped or sharded, or has its own
    `forward`, is called as any module is.

    Args:
        layers: `HSTULayer`s of one `dim`.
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
        """Draws new weights for every layer."""
        for layer in self.modules():
            if isinstance(layer, HSTULayer):
                layer.reset_parameters()

    @checked
    def new_cache(
        self,
        pages: int,
        page_size: int = 32,
        *,
        dtype: torch.dtype | None = None,
        max_pages_per_user: int | None = None,
        approximate: bool = False,
        host_pages: int = 0,
    ) -> PagedCache:
        """Returns an empty cache for users who come and go.

        Args:
            pages: The number of pages that every layer gets.
            page_size: The items in a page: 16, 32, 64, 128 or 256.
            dtype: By default autocast's type if that is on, and otherwise the weights'. It may be
                `float8_e4m3fn`.
            max_pages_per_user: Also fixes the page table's width, as a CUDA graph needs.
            approximate: Lets a history grow although its later items would change the cached ones.
            host_pages: Evicted users move to this many pages of the CPU's memory, from which
                `extend` brings them back.
        """
        return PagedCache(
            self,
            pages,
            page_size,
            dtype=dtype,
            max_pages_per_user=max_pages_per_user,
            approximate=approximate,
            host_pages=host_pages,
        )

    def forward(
        self,
        x: Tensor,
        seq_offsets: Tensor | None = None,
        timestamps: Tensor | None = None,
        *,
        query_timestamps: Tensor | None = None,
        **options: Any,
    ) -> Tensor:
        """Returns the last layer's result.

        Args:
            x, seq_offsets, timestamps, query_timestamps: As in `nn.HSTULayer.forward`.
            **options: A layer's, but `cache` is a `PagedCache`. With one, also pass `page_table`
                and `cached_lengths`, from the cache's `extend`.
        """
        if (shards := shards_of(options)) is not None:
            options |= {"query_timestamps": query_timestamps, "shards": shards}
            of_all = {name: each for name, each in options.items() if name != "targets_only"}
            for number, layer in enumerate(self.layers, 1):
                own = options if number == len(self.layers) else of_all
                x = layer(x, seq_offsets, timestamps, **own)
            return x
        if is_nested(x):
            options |= {"timestamps": timestamps, "query_timestamps": query_timestamps}
            return forward_nested(partial(HSTUStack.forward, self), x, seq_offsets, **options)
        x, options, targets = known_options(x, seq_offsets, options)
        cache = options.pop("cache", None)
        table, lengths = options.pop("page_table", None), options.pop("cached_lengths", None)
        times = timestamps, query_timestamps
        if cache is None and table is None and lengths is None:
            layers: Any = self._modules["layers"]
            layers = list(layers)
            if (
                len(layers) > 1
                and not torch.compiler.is_compiling()
                and all(map(_is_only_its_step, layers))
            ):
                x, inputs = rows_for(layers[0], x), inputs_of(seq_offsets, *times, options, False)
                if (result := route.run_together(layers, x, inputs, targets)) is not None:
                    return result
            return self._run(x, seq_offsets, times, options, [None] * len(layers), targets=targets)
        if not isinstance(cache, PagedCache):
            got = "None" if cache is None else type(cache).__name__
            raise ValueError(f"cache: expected a PagedCache, from new_cache, got {got}")
        if table is None or lengths is None:
            name = "page_table" if table is None else "cached_lengths"
            raise ValueError(f"{name}: expected a tensor from the cache's extend, got None")
        check_serves(cache, self)
        sizes = options.get("num_targets"), options.get("num_contexts")
        # The checks can run beside the first layer's projection.
        if (branch := branch_if_captured(x)) and not _is_only_its_step(self.layers[0]):
            branch.join()
            branch = None
        batch: tuple[Any, Any, Any] = seq_offsets, *times
        lengths = begin_call(x, *batch, table, lengths, *sizes, cache, options, branch)
        options |= {"page_table": table, "cached_lengths": lengths}
        with without_gradients():
            result = self._run(x, seq_offsets, times, options, cache._pool.layers, branch)
        result = end_call(result, x, table, cache)
        return result if targets is None else take_rows(result, targets.rows)

    def _run(
        self,
        x: Tensor,
        seq_offsets: Tensor | None,
        times: tuple[Tensor | None, Tensor | None],
        options: dict[str, Any],
        caches: Iterable[LayerPages | None],
        branch: Branch | None = None,
        targets: Targets | None = None,
    ) -> Tensor:
        update = inputs = None
        layers: Any = self._modules["layers"]
        for number, (layer, cache) in enumerate(zip(layers, caches, strict=True), 1):
            own_targets = targets if number == len(layers) else None
            if not _is_only_its_step(layer):
                x, update = total(x, update), None
                further = options if cache is None else options | {"cache": cache}
                # Sharding and hooks keep our `forward`, and another might not know the option.
                if own_targets is not None and type(layer).forward is HSTULayer.forward:
                    further, targets = options | {"targets_only": own_targets.rows.shape[0]}, None
                x = layer(x, seq_offsets, times[0], query_timestamps=times[1], **further)
                continue
            x = rows_for(layer, x) if update is None else x
            if inputs is None:
                inputs = inputs_of(seq_offsets, *times, options, cache is not None)
            if own_targets is not None:
                return route.step_on_targets(layer, x, update, inputs, own_targets)
            x, update = route.step(layer, x, update, inputs, cache, branch)
            branch = None
        x = total(x, update)
        return x if targets is None else take_rows(x, targets.rows)


def _is_only_its_step(layer: Any) -> bool:
    has_own_call = (
        type(layer).forward is not HSTULayer.forward
        or type(layer).__call__ is not nn.Module.__call__
    )
    return not (has_own_call or is_compiled(layer) or is_intercepted(layer))
