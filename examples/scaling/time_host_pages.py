"""`host_pages`: bringing users back, beside a pinned copy and beside recomputing them."""

from functools import partial
from typing import Any

import torch

from hyperfuse.nn import PagedCache
from ranking_step import Work, milliseconds, new_stack, offsets_of, random_rows

USERS, ITEMS, PAGE_SIZE = 64, 2048, 32


@torch.no_grad()
def compare(title: str, dtype: torch.dtype | None = None, **options: Any) -> None:
    stack, pages = new_stack(**options).eval(), USERS * ITEMS // PAGE_SIZE
    x, offsets = random_rows(USERS * ITEMS), offsets_of(torch.full((USERS,), ITEMS)).cuda()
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
        "a pinned copy of as many bytes": (copy, lambda: None),
        "bringing them back to free pages": (partial(bring_back, first), partial(evict, True)),
        "swapping them with as many others": (partial(bring_back, first), partial(evict, False)),
        "recomputing them": (partial(compute, small, first), small.reset_parameters),
        "extend when nothing moves": (partial(bring_back, first), partial(bring_back, first)),
    }
    print(f"{USERS} users of {ITEMS} items, {title}, {size / 2**20:.0f} MiB:")
    for name, (work, prepare) in works.items():
        print(f"  {name}: {milliseconds([work], prepare)[0]:.2f} ms")


def report() -> None:
    compare("in bf16")
    compare("in FP8", torch.float8_e4m3fn)
    compare("with 2 key heads", kv_heads=2)
