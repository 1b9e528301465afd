"""Which user has which pages. No step's time depends on the number of users kept."""

from collections import Counter, OrderedDict
from collections.abc import Iterable, Sequence
from itertools import compress, repeat
from operator import itemgetter, sub

import numpy as np
from numpy.typing import NDArray

User = int | str
# A user's items, and the numbers of the pages that hold them as int32. Bytes join quickly into a
# table, and the garbage collector does not walk them.
History = tuple[int, bytes]

ENTRY_BYTES = 4
_NO_HISTORY: History = (0, b"")


def _numbered(begin: int, end: int) -> bytes:
    return np.arange(begin, end, dtype=np.int32).tobytes()


class PageAllocator:
    """A page leaves one list before it enters the next, so no interrupt can give it two owners.

    Attributes:
        histories: The least recently used first.
        dirty: The free pages that still hold their last owner's items.
    """

    def __init__(self, pages: int, page_size: int, most_per_user: int) -> None:
        self.pages, self.page_size, self.most_per_user = pages, page_size, most_per_user
        self.reset()

    def __setstate__(self, state: dict[str, object]) -> None:
        """A copy made between `reserve` and `commit` does not get the reserved pages."""
        vars(self).update(state)
        self.release()

    def __copy__(self) -> "PageAllocator":
        copy = PageAllocator.__new__(PageAllocator)
        vars(copy).update(vars(self), histories=self.histories.copy(), free=self.free.copy())
        return copy

    def reset(self, users: Iterable[tuple[User, int]] = ()) -> None:
        """Gives these users, with these lengths, the first pages in turn."""
        histories: OrderedDict[User, History] = OrderedDict()
        numbers, used = _numbered(0, self.pages), 0
        for user, length in users:
            end = used + self.pages_for(length) * ENTRY_BYTES
            histories[user], used = (length, numbers[used:end]), end
        self.histories, self.free = histories, bytearray(numbers[used:])
        self._taken = self.dirty = b""

    def pages_for(self, length: int) -> int:
        return -(-length // self.page_size)

    def histories_of(self, users: Iterable[User]) -> tuple[list[int], list[bytes]]:
        """Returns their lengths and their pages."""
        found = list(map(self.histories.get, users, repeat(_NO_HISTORY)))
        return list(map(itemgetter(0), found)), list(map(itemgetter(1), found))

    def truncate(self, user: User, length: int) -> None:
        """Shortens a history. A length of 0 drops the user."""
        pages, end = self.histories.get(user, _NO_HISTORY)[1], self.pages_for(length) * ENTRY_BYTES
        if length:
            self.histories[user] = length, pages[:end]
        else:
            self.histories.pop(user, None)
        self._free(pages[end:])

    def used_pages(self) -> NDArray[np.int32]:
        """Returns their numbers, in the users' order."""
        return np.frombuffer(bytearray().join(row for _, row in self.histories.values()), np.int32)

    def first_pages(self) -> NDArray[np.int32]:
        firsts = (row[:ENTRY_BYTES] for _, row in self.histories.values())
        return np.frombuffer(bytearray().join(firsts), np.int32)

    def reserve(
        self, users: Sequence[User], lengths: list[int], rows: list[bytes], totals: list[int]
    ) -> list[bytes]:
        """Returns each user's pages for its total. It may evict. An error changes nothing."""
        histories, size = self.histories, self.page_size
        needs = [-(-total // size) * ENTRY_BYTES for total in totals]
        self._check_fits(users, lengths, totals, needs)
        lacking = list(map(sub, needs, map(len, rows)))
        needed = sum(lacking)
        for user in compress(users, lengths):
            histories.move_to_end(user)
        evicted, available = [], len(self.free)
        while available < needed:
            evicted.append(histories.popitem(last=False)[1][1])
            available += len(evicted[-1])
        self._free(b"".join(evicted))
        taken = bytes(self.free[:needed])
        del self.free[:needed]
        self._taken, end = taken, 0
        return [row + taken[end : (end := end + n)] for row, n in zip(rows, lacking, strict=True)]

    def commit(self, users: Sequence[User], totals: list[int], rows: list[bytes]) -> None:
        self._taken = b""
        after = zip(users, zip(totals, rows, strict=True), strict=True)
        self.histories.update(compress(after, totals))

    def release(self) -> None:
        """Frees what was reserved and not committed."""
        taken, self._taken = self._taken, b""
        self._free(taken)

    def _free(self, pages: bytes) -> None:
        self.dirty += pages
        self.free += pages

    def _check_fits(
        self, users: Sequence[User], lengths: list[int], totals: list[int], needs: list[int]
    ) -> None:
        """Raises if there is no room. `needs` are in bytes of page numbers."""
        needed = sum(needs)
        if len(set(users)) < len(users):
            needed = sum(dict(zip(users, needs, strict=True)).values())
            times = Counter(users)
            for user, length, total in zip(users, lengths, totals, strict=True):
                if total > length and times[user] > 1:
                    raise ValueError(
                        "users: expected a user with new items once, "
                        f"got {user!r} {times[user]} times"
                    )
        if (pages := needed // ENTRY_BYTES) > self.pages:
            raise ValueError(
                f"new_counts: expected histories that fit the cache's {self.pages} pages together, "
                f"got ones that need {pages}"
            )
        if (most := max(needs, default=0)) > self.most_per_user * ENTRY_BYTES:
            raise ValueError(
                f"new_counts: expected at most {self.most_per_user} pages for a user "
                f"(max_pages_per_user), got {most // ENTRY_BYTES} for {users[needs.index(most)]!r}"
            )
