"""Where a `PagedCache`'s items are: on its device, in a loaded program, or on the host."""

import copy
import weakref
from multiprocessing.reduction import ForkingPickler
from typing import Any

import torch
from torch import Tensor, nn

from hyperfuse.hstu import _admit as _ops
from hyperfuse.nn._cache import cached_model as model
from hyperfuse.nn._cache.host_pages import HostPages
from hyperfuse.nn._cache.layer_pages import LayerPages
from hyperfuse.nn._cache.page_allocator import PageAllocator, User
from hyperfuse.nn._cache.tier import Tier
from hyperfuse.nn._checks import zeros
from hyperfuse.nn._hstu.layer import HSTULayer


def layers_of(stack: nn.Module) -> list[HSTULayer]:
    """Looks inside wrappers."""
    entries = stack._modules.get("layers")
    if not isinstance(entries, nn.ModuleList):
        raise ValueError(f"stack: expected an HSTUStack, got {type(stack).__name__}")
    layers = []
    entry: Any
    for entry in entries._modules.values():
        if type(entry) is HSTULayer:
            layers.append(entry)
            continue
        inner = [module for module in entry.modules() if isinstance(module, HSTULayer)]
        if len(inner) != 1:
            raise ValueError(f"stack: expected HSTULayers for a cache, got {type(entry).__name__}")
        layers += inner
    return layers


def seed_of(layers: list[HSTULayer]) -> int:
    settings: tuple[float, ...] = ()
    for layer in layers:
        settings += model.settings_of(layer)
    return model.hash_of(settings)


def window_of(stack: Any) -> int:
    """Returns how many of a history's last items any layer can still see, or 0 for all."""
    window = 0
    for layer in stack._modules["layers"]._modules.values():
        if type(layer).forward is not HSTULayer.forward:  # It may pass its own options.
            return 0
        settings = layer._settings
        if not settings["max_attn_len"] or settings["min_full_attn_seq_len"]:
            return 0
        # The context's items are all as near as its last.
        window = max(window, settings["max_attn_len"] + settings["contextual_seq_len"])
    return window


class Epoch:
    """Counts changes of pages' owners in a tensor, which a pickle reads as late as the pages."""

    def __init__(self, count: Tensor | None = None) -> None:
        self.count = zeros((1,), "cpu", torch.int64) if count is None else count

    def advance(self) -> None:
        self.count.numpy()[0] += 1


ForkingPickler.register(Epoch, lambda epoch: (Epoch, (epoch.count.clone(),)))


class PagePool(Tier):
    host: HostPages | None = None

    def __init__(
        self, stack: nn.Module, layers: list[LayerPages], allocator: PageAllocator
    ) -> None:
        self.stack, self.layers, self.allocator = stack, layers, allocator
        self.records = zeros((allocator.pages, 3), layers[0].k_pages.device, torch.int64)
        # The pages and scales of the loaded program that holds the items in place of `layers`.
        self._of_program: list[weakref.ref[Tensor]] = []

    def snapshot(self) -> "PagePool":
        """Returns a copy of the tables, which stays as it is while this pool changes."""
        twin = copy.copy(self)
        twin.allocator, twin.records = copy.copy(self.allocator), self.records.clone()
        return twin

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state)
        with torch.inference_mode(False):
            self.records = self.records.clone() if self.records.is_inference() else self.records

    def own_tensors(self) -> list[Tensor]:
        """Returns each layer's pages, then its scales."""
        return [each for layer in self.layers for each in (*layer.pools(), *layer.scales())]

    def tensors(self) -> list[Tensor]:
        """Returns the tensors that hold the items, which are lost if their program is gone."""
        if not self._of_program:
            return self.own_tensors()
        alive = [each for reference in self._of_program if (each := reference()) is not None]
        if len(alive) == len(self._of_program):
            return alive
        self._of_program = []
        self.empty()
        return self.own_tensors()

    def pools(self) -> list[Tensor]:
        return [each for each in self.tensors() if each.dim() > 1]

    def tiers(self) -> list[Tier]:
        """Returns them with the least recent users first. It waits for the copies between them."""
        if self.host is None:
            return [self]
        self.host.wait()
        return [self.host, self]

    def has_users(self) -> bool:
        return bool(self.allocator.histories or (self.host and self.host.allocator.histories))

    def histories_of(self, users: list[User]) -> tuple[list[int], list[bytes]]:
        """Returns their lengths, and their pages in whichever tier has them."""
        lengths, rows = self.allocator.histories_of(users)
        if self.host is None or all(lengths):
            return lengths, rows
        on_host = self.host.allocator.histories_of(users)
        return list(map(max, lengths, on_host[0])), list(map(max, rows, on_host[1]))

    def reserve(
        self, users: list[User], lengths: list[int], rows: list[bytes], totals: list[int]
    ) -> list[bytes]:
        """Returns each user's pages on the device, for its total. An error changes nothing."""
        host, allocator, returning = self.host, self.allocator, {}
        if host is not None and not (away := host.allocator.histories).keys().isdisjoint(users):
            returning = {user: away[user] for user in users if user in away}
        lacking, evicted = allocator.make_room(users, lengths, rows, totals, returning)
        if host is not None and (returning or evicted):
            host.exchange(self, returning, evicted)
            _, rows = allocator.histories_of(users)
        return allocator.reserve(rows, lacking)

    def first_tensor(self) -> Tensor:
        return self.tensors()[0] if self._of_program else self.layers[0]._buffers["k_pages"]  # type: ignore[return-value]

    def has_pages_at(self, address: int) -> bool:
        """It changes nothing, and so needs no lock. Tracing swaps the buffers for fake ones."""
        firsts = self.layers[0].k_pages, *(reference() for reference in self._of_program[:1])
        return any(type(each) is Tensor and each.data_ptr() == address for each in firsts)

    def move_home(self) -> None:
        if self._of_program:
            self.move_to(self.own_tensors())

    @torch.no_grad()
    def move_to(self, targets: list[Tensor]) -> None:
        """A loaded program has its own buffers, so the items follow whichever is called."""
        sources = self.tensors()
        if sources[0].data_ptr() == targets[0].data_ptr():
            return
        got, expected = ([(x.shape, x.dtype, x.device) for x in xs] for xs in (targets, sources))
        if got != expected:
            raise ValueError(
                "page_table: expected one from a cache like the program's own, got another's"
            )
        if self.host is not None:
            self.host.wait()
        for source, target in zip(sources, targets, strict=True):
            if source.dim() > 1 or self.has_users():
                target.data.copy_(source)
        is_home = targets[0].data_ptr() == self.layers[0].k_pages.data_ptr()
        self._of_program = [] if is_home else list(map(weakref.ref, targets))
        for source in sources:
            if source.dim() > 1:
                source.data.zero_()

    def checksum(self) -> int:
        """Computes the checksum of the stack as it is now. It synchronises."""
        tensors = model.weights_of(self.stack) + [x for x in self.tensors() if x.dim() == 1]
        return int(_ops.checksum(self.records, tensors, seed_of(layers_of(self.stack))).sum())

    def empty(self) -> None:
        for tier in self.tiers():
            tier.clear()

    def choose_scales(self) -> None:
        if self.layers[0]._buffers["k_scale"] is not None:
            for pages, layer in zip(self.layers, layers_of(self.stack), strict=True):
                pages.choose_scales(layer)
