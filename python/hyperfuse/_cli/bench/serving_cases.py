"""New items against kept histories, in bf16."""

from collections.abc import Callable
from contextlib import ExitStack
from dataclasses import dataclass, replace
from functools import cache, partial
from itertools import count
from types import ModuleType

import torch
from torch import Tensor

from hyperfuse import _reference, hstu
from hyperfuse._cli.bench.case import Case
from hyperfuse._cli.bench.layer_cases import unfused
from hyperfuse._cli.bench.peers import Contender, Results
from hyperfuse._cli.samples import Sampler
from hyperfuse.nn import HSTULayer, HSTUStack, PagedCache

_DTYPE, _FP8 = torch.bfloat16, torch.float8_e4m3fn
_PAGE_SIZE = 32


@dataclass(frozen=True)
class Cached(Case):
    """The last `queries` of each sequence's `length` items are new."""

    head_size: int
    histories: int = 256
    length: int = 4096
    queries: int = 16
    heads: int = 4
    kv_heads: int = 4
    are_targets: bool = False

    @property
    def name(self) -> str:
        return f"hstu.attention+cache/{self._sizes}"

    @property
    def least_bytes(self) -> int:
        """Returns the bytes of `k` and `v`."""
        return 2 * self.histories * self.length * self.kv_heads * self.head_size * _DTYPE.itemsize

    def inputs(self, sampler: Sampler) -> tuple[Tensor, ...]:
        q, k, v = (
            sampler.normal(self.histories * rows, heads, self.head_size, dtype=_DTYPE)
            for rows, heads in ((self.queries, self.heads), *[(self.length, self.kv_heads)] * 2)
        )
        numbers = torch.arange(self.histories + 1, device=sampler.device)
        targets = [numbers.diff() * self.queries] * self.are_targets
        return q, k, v, numbers * self.length, numbers * self.queries, *targets

    def exact(self, *inputs: Tensor) -> Results:
        return self._contiguous(_reference, *inputs)

    def contenders(self) -> dict[str, Callable[[], Contender]]:
        return {"hyperfuse": partial(Contender, partial(self._contiguous, hstu))}

    @property
    def _sizes(self) -> str:
        return f"d{self.head_size}/{self.histories}x{self.length}/q{self.queries}"

    def _contiguous(self, module: ModuleType, *inputs: Tensor) -> Results:
        out: Tensor = module.attention(
            *inputs[:4],
            self.length,
            alpha=self.head_size**-0.5,
            q_offsets=inputs[4],
            num_targets=inputs[5] if self.are_targets else None,
        )
        return out


@dataclass(frozen=True)
class Paged(Cached):
    """From pages in random order, with the append."""

    fp8: bool = False

    @property
    def name(self) -> str:
        options = "+fp8" * self.fp8 + f"+kv{self.kv_heads}" * (self.kv_heads < self.heads)
        return f"hstu.paged_attention{options}/{self._sizes}"

    @property
    def least_bytes(self) -> int:
        return super().least_bytes // (2 if self.fp8 else 1)

    def inputs(self, sampler: Sampler) -> tuple[Tensor, ...]:
        q, k, v, *counts = super().inputs(sampler)
        if self.fp8:  # So that every contender has the same values.
            k, v = k.to(_FP8).to(_DTYPE), v.to(_FP8).to(_DTYPE)
        return q, k, v, *counts

    def contenders(self) -> dict[str, Callable[[], Contender]]:
        found: dict[str, Callable[[], Contender]] = {
            "hyperfuse": partial(Contender, self._paged, self._into_pages),
            "contiguous": super().contenders()["hyperfuse"],
        }
        if self.fp8:
            found["bf16"] = replace(self, fp8=False).contenders()["hyperfuse"]
        if self.kv_heads < self.heads:
            found["expanded"] = partial(Contender, self._paged, self._expanded)
        return found

    def _into_pages(self, *inputs: Tensor) -> tuple[Tensor, ...]:
        q, k, v, offsets, q_offsets, *targets = inputs
        order = torch.randperm(len(k) // _PAGE_SIZE, generator=torch.Generator().manual_seed(0))
        order = order.to(q.device)
        new, pages = [], []
        for rows in (k, v):
            last = rows.unflatten(0, (self.histories, -1))[:, -self.queries :]
            new.append(last.flatten(0, 1).contiguous())
            pages.append(
                rows.unflatten(0, (-1, _PAGE_SIZE))[order].to(_FP8 if self.fp8 else _DTYPE)
            )
        table = order.argsort().int().view(self.histories, -1)
        return q, *new, q_offsets, *pages, table, offsets.diff() - self.queries, *targets

    def _expanded(self, q: Tensor, k: Tensor, v: Tensor, *counts: Tensor) -> tuple[Tensor, ...]:
        k, v = (rows.repeat_interleave(self.heads // self.kv_heads, 1) for rows in (k, v))
        return self._into_pages(q, k, v, *counts)

    def _paged(self, *inputs: Tensor) -> Results:
        q, k, v, offsets, k_pages, v_pages, table, lengths, *targets = inputs
        return hstu.paged_attention(
            *(q, k, v, offsets, k_pages, v_pages, table, lengths, self.length),
            alpha=self.head_size**-0.5,
            num_targets=targets[0] if targets else None,
        )


@dataclass(frozen=True)
class CachedLayer(Case):
    """The paper's layer scores candidates on one history. The inputs are `x` and the timestamps."""

    dim: int = 512
    heads: int = 8
    length: int = 3000
    candidates: int = 100

    is_whole_model = True

    @property
    def name(self) -> str:
        return f"nn.HSTUStack+cache/d{self.dim}/1x{self.length}/q{self.candidates}"

    @property
    def flops(self) -> int:
        return self.candidates * self.dim * (10 * self.dim + 4 * self.length)

    def inputs(self, sampler: Sampler) -> tuple[Tensor, ...]:
        total = self.length + self.candidates
        return sampler.normal(total, self.dim, dtype=_DTYPE), sampler.timestamps(total)

    def exact(self, *inputs: Tensor) -> Results:
        x, times = inputs
        counts = times.new_tensor([0, len(x), self.candidates])
        with torch.no_grad():
            out = unfused(
                _reference, self._stack(x.device).double(), x, counts[:2], times, counts[2:]
            )
        return out[self.length :]

    def contenders(self) -> dict[str, Callable[[], Contender]]:
        return {
            "hyperfuse": partial(self._contender, True),
            "slots": partial(self._contender, False),
        }

    def _stack(self, device: torch.device) -> HSTUStack:
        size = self.dim // self.heads
        with torch.random.fork_rng([]):
            torch.default_generator.manual_seed(0)
            layer = HSTULayer(self.dim, self.heads, size, size, max_seq_len=4096)
        return HSTUStack([layer]).to(device, _DTYPE).eval()

    def _contender(self, is_paged: bool) -> Contender:
        stack_on = cache(self._stack)
        calls: dict[int, Callable[[], Tensor]] = {}  # By input.
        blocks = ExitStack()  # They stay open for as long as `run` lives.

        def prepare(x: Tensor, times: Tensor) -> tuple[Tensor, ...]:
            stack, n = stack_on(x.device), self.length
            history = x[:n], times.new_tensor([0, n]), times[:n]
            if is_paged:
                pages = stack.new_cache(-(-n // _PAGE_SIZE), _PAGE_SIZE)
                with pages.extend([0], [n]) as (table, lengths):
                    stack(*history, cache=pages, page_table=table, cached_lengths=lengths)
                table, lengths = blocks.enter_context(pages.extend([0], [0]))
                model = partial(stack, cache=pages, page_table=table, cached_lengths=lengths)
            else:
                layer = stack.layers[0]
                model = partial(layer, cache=layer.new_cache(1, len(x)))  # type: ignore[operator]
                model(*history)
            offsets = times.new_tensor([0, self.candidates])
            calls[id(x)] = partial(model, x[n:], offsets, times[n:], num_targets=offsets[1:])
            return (x,)

        @torch.no_grad()
        def run(x: Tensor, _blocks: ExitStack = blocks) -> Tensor:
            return calls[id(x)]()

        return Contender(run, prepare)


class Extend(Case):
    """A full cache gets 32 users back with 20 more items, and 32 new ones with 50.

    It keeps about a million users, and its peer's a thousand. The result is `cached_lengths`.
    """

    times_the_host = True

    @property
    def name(self) -> str:
        return "nn.PagedCache.extend/64 of a million/host"

    @property
    def least_bytes(self) -> int:
        return 64 * 6 * torch.int32.itemsize

    def inputs(self, sampler: Sampler) -> tuple[Tensor, ...]:
        return (torch.tensor([50.0] * 32 + [0.0] * 32, device=sampler.device),)

    def exact(self, *inputs: Tensor) -> Results:
        return inputs[0]

    def contenders(self) -> dict[str, Callable[[], Contender]]:
        return {"hyperfuse": partial(_extender, 10**6), "thousand": partial(_extender, 1000)}


def _mark_stored(pages: PagedCache) -> None:
    """Stands in for the stack's call, which is not part of this time."""
    if (block := pages._access.block) is not None:
        block.is_stored = True


def _extender(kept: int) -> Contender:
    @cache
    def full_cache(device: torch.device) -> PagedCache:
        pages = HSTUStack([HSTULayer(8, 1, 8, 8)]).to(device, _DTYPE).new_cache(4 * kept, 16)
        with pages.extend(range(kept), [50] * kept):
            _mark_stored(pages)
        return pages

    firsts, counts = count(kept - 32, 32), [20] * 32 + [50] * 32

    def run(like: Tensor) -> Tensor:
        first = next(firsts)
        pages = full_cache(like.device)
        with pages.extend(range(first, first + 64), counts) as (_, lengths):
            _mark_stored(pages)
        return lengths

    return Contender(run)
