"""`host_pages`: bringing users back, beside a pinned copy and beside recomputing them."""

from functools import partial
from typing import Any

import torch

from hyperfuse.jagged import lengths_to_offsets
from hyperfuse.nn import PagedCache
from ranking_step import Figures, Rows, Work, milliseconds, new_stack, random_rows

USERS, ITEMS, PAGE_SIZE = 64, 2048, 32


@torch.no_grad()
def compare(dtype: torch.dtype | None = None, **options: Any) -> Figures:
    stack, pages = new_stack(**options).eval(), USERS * ITEMS // PAGE_SIZE
    x, offsets = random_rows(USERS * ITEMS), lengths_to_offsets(torch.full((USERS,), ITEMS)).cuda()
    first, second = range(USERS), range(USERS, 2 * USERS)
    cache, small = (
        stack.new_cache(pages, PAGE_SIZE, dtype=dtype, host_pages=n) for n in (pages, 0)
    )

    def compute(cache: PagedCache, users: range) -> None:
        with cache.extend(users, [ITEMS] * USERS) as (table, lengths):
            stack(x, offsets, cache=cache, page_table=table, cached_lengths=lengths)

    def bring_back(users: range) -> None:
        with cache.extend(users, [0] * USERS, lengths=[ITEMS] * USERS):
            pass

    def evict(leaves_room: bool) -> None:
        cache.reset_parameters()
        compute(cache, first)
        compute(cache, second)
        for user in second if leaves_room else ():
            cache.drop(user)

    size = sum(each.nbytes for each in cache.buffers())
    pinned = torch.empty(size, dtype=torch.uint8, pin_memory=True)
    copy = partial(torch.empty_like(pinned, device="cuda").copy_, pinned, non_blocking=True)
    works: dict[str, tuple[Work, Work]] = {
        "pinned copy": (copy, lambda: None),
        "bringing back": (partial(bring_back, first), partial(evict, True)),
        "swapping": (partial(bring_back, first), partial(evict, False)),
        "recomputing": (partial(compute, small, first), small.reset_parameters),
        "moving nothing": (partial(bring_back, first), partial(bring_back, first)),
    }
    times = {f"{name}, ms": milliseconds([work], setup)[0] for name, (work, setup) in works.items()}
    return {"pages, MiB": size / 2**20} | times


def measure() -> Rows:
    yield "bf16", compare()
    yield "FP8 pages", compare(torch.float8_e4m3fn)
    yield "2 key heads", compare(kv_heads=2)
