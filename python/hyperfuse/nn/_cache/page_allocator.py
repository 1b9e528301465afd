"""Which user has which pages. No step's time depends on the number of users kept."""

from collections import Counter, OrderedDict
from collections.abc import Iterable, Sequence
from itertools import compress, filterfalse, repeat
from operator import itemgetter, sub

import numpy as np
from numpy.typing import NDArray

User = int | str
# A user's items, and the numbers of the pages that hold them as int32. Bytes join quickly into a
# table, and the garbage collector does not walk them. The entries of pages that were freed behind
# a window repeat the first, which stays for its record.
History = tuple[int, bytes]
Histories = dict[User, History]
Numbers = NDArray[np.int32]

ENTRY_BYTES = 4
_NO_HISTORY: History = (0, b"")


def _numbered(begin: int, end: int) -> bytes:
    return np.arange(begin, end, dtype=np.int32).tobytes()


def freed_count(row: bytes) -> int:
    """Returns how many of a history's pages were freed behind a window."""
    if not row or not row.startswith(row[:ENTRY_BYTES], ENTRY_BYTES):
        return 0
    numbers = np.frombuffer(row, np.int32)
    return int(np.count_nonzero(numbers == numbers[0])) - 1


def _owned(row: bytes) -> bytes:
    return row[freed_count(row) * ENTRY_BYTES :]


def owned_pages(histories: Iterable[History]) -> Numbers:
    return np.frombuffer(bytearray().join(_owned(row) for _, row in histories), np.int32)


def renumbered(histories: Histories, old: Numbers, new: Numbers) -> Histories:
    """Returns the histories after each page `old[i]` has moved to `new[i]`."""
    order, end = old.argsort(), 0
    entries = np.frombuffer(b"".join(row for _, row in histories.values()), np.int32)
    rows = new[order][old[order].searchsorted(entries)].tobytes()
    return {user: (n, rows[end : (end := end + len(row))]) for user, (n, row) in histories.items()}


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

    def reset(self, users: Iterable[tuple[User, int, int]] = ()) -> None:
        """Gives these users, with their lengths and freed counts, the first pages in turn."""
        histories: OrderedDict[User, History] = OrderedDict()
        numbers, used = _numbered(0, self.pages), 0
        for user, length, freed in users:
            end = used + (self.pages_for(length) - freed) * ENTRY_BYTES
            row = numbers[used : used + ENTRY_BYTES] * freed + numbers[used:end]
            histories[user], used = (length, row), end
        self.histories, self.free = histories, bytearray(numbers[used:])
        self._taken = self.dirty = b""

    def pages_for(self, length: int) -> int:
        return -(-length // self.page_size)

    def histories_of(self, users: Iterable[User]) -> tuple[list[int], list[bytes]]:
        """Returns their lengths and their pages."""
        found = list(map(self.histories.get, users, repeat(_NO_HISTORY)))
        return list(map(itemgetter(0), found)), list(map(itemgetter(1), found))

    def truncate(self, user: User, length: int) -> None:
        """Shortens a history. It drops the user at 0, or if the window would cover freed pages."""
        pages, end = self.histories.get(user, _NO_HISTORY)[1], self.pages_for(length) * ENTRY_BYTES
        if length and not freed_count(pages):
            self.histories[user] = length, pages[:end]
            self.add_free(pages[end:])
        else:
            self.histories.pop(user, None)
            self.add_free(_owned(pages))

    def count_behind(self, length: int, window: int) -> int:
        """Returns how many pages after the first no later item can see."""
        return max((length - window) // self.page_size - 1, 0) if window else 0

    def free_behind(self, users: Iterable[User], window: int) -> None:
        for user in users:
            length, row = self.histories[user]
            first, behind = row[:ENTRY_BYTES], self.count_behind(length, window)
            if not row.startswith(first, behind * ENTRY_BYTES):
                begin, end = ((1 + count) * ENTRY_BYTES for count in (freed_count(row), behind))
                self.histories[user] = length, first * (1 + behind) + row[end:]
                self.add_free(row[begin:end])

    def used_pages(self) -> Numbers:
        """Returns their numbers, in the users' order."""
        return owned_pages(self.histories.values())

    def first_pages(self) -> Numbers:
        firsts = (row[:ENTRY_BYTES] for _, row in self.histories.values())
        return np.frombuffer(bytearray().join(firsts), np.int32)

    def make_room(
        self,
        users: Sequence[User],
        lengths: list[int],
        rows: list[bytes],
        totals: list[int],
        returning: Histories,
    ) -> tuple[list[int], Histories]:
        """Returns the bytes of page numbers that each user lacks, and who was evicted for them.

        The `returning` users need all their pages anew. An error changes nothing.
        """
        histories, size = self.histories, self.page_size
        needs = [-(-total // size) * ENTRY_BYTES for total in totals]
        self._check_fits(users, lengths, rows, totals, needs)
        lacking = list(map(sub, needs, map(len, rows)))
        needed = sum(lacking)
        kept: Iterable[User] = compress(users, lengths)
        if returning:
            needed += owned_pages(returning.values()).nbytes
            kept = filterfalse(returning.__contains__, kept)
        for user in kept:
            histories.move_to_end(user)
        return lacking, self.evict(needed)

    def evict(self, needed: int) -> Histories:
        """Drops the least recently used until this many bytes of page numbers are free."""
        evicted, rows, available = {}, [], len(self.free)
        while available < needed:
            user, history = self.histories.popitem(last=False)
            evicted[user] = history
            rows.append(_owned(history[1]))
            available += len(rows[-1])
        self.add_free(b"".join(rows))
        return evicted

    def reserve(self, rows: list[bytes], lacking: list[int]) -> list[bytes]:
        """Returns each user's pages, with free ones for those that it lacks."""
        taken, end = self.take(sum(lacking)), 0
        return [row + taken[end : (end := end + n)] for row, n in zip(rows, lacking, strict=True)]

    def take(self, needed: int) -> bytes:
        taken = bytes(self.free[:needed])
        del self.free[:needed]
        self._taken = taken
        return taken

    def take_dirty_first(self, needed: int) -> bytes:
        """For pages that will be overwritten whole. The dirty ones are the last of the free."""
        first = len(self.free) - needed
        taken = bytes(self.free[first:])
        del self.free[first:]
        self._taken, self.dirty = taken, self.dirty[: max(len(self.dirty) - needed, 0)]
        return taken

    def keep(self, histories: Histories) -> None:
        """Gives the pages that were taken to these new users."""
        self._taken = b""
        self.histories.update(histories)

    def commit(self, users: Sequence[User], totals: list[int], rows: list[bytes]) -> None:
        self._taken = b""
        after = zip(users, zip(totals, rows, strict=True), strict=True)
        self.histories.update(compress(after, totals))

    def release(self) -> None:
        """Frees what was reserved and not committed."""
        taken, self._taken = self._taken, b""
        self.add_free(taken)

    def add_free(self, pages: bytes) -> None:
        self.dirty += pages
        self.free += pages

    def _check_fits(
        self,
        users: Sequence[User],
        lengths: list[int],
        rows: list[bytes],
        totals: list[int],
        needs: list[int],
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
            pages -= sum(map(freed_count, dict(zip(users, rows, strict=True)).values()))
        if pages > self.pages:
            raise ValueError(
                f"new_counts: expected histories that fit the cache's {self.pages} pages together, "
                f"got ones that need {pages}"
            )
        if (most := max(needs, default=0)) > self.most_per_user * ENTRY_BYTES:
            raise ValueError(
                f"new_counts: expected at most {self.most_per_user} pages for a user "
                f"(max_pages_per_user), got {most // ENTRY_BYTES} for {users[needs.index(most)]!r}"
            )
