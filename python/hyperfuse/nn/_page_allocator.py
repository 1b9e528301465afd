"""Which user has which pages. No step's time depends on the number of users kept."""

from collections import Counter, OrderedDict
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager

import numpy as np

User = int | str
# A user's items, and the numbers of the pages that hold them as int32. Bytes join quickly into a
# table, and the garbage collector does not walk them.
History = tuple[int, bytes]

ENTRY_BYTES = 4
_NO_HISTORY: History = (0, b"")


def _numbered(begin: int, end: int) -> bytes:
    return np.arange(begin, end, dtype=np.int32).tobytes()


class PageAllocator:
    def __init__(self, pages: int, page_size: int, most_per_user: int) -> None:
        self.pages, self.page_size, self.most_per_user = pages, page_size, most_per_user
        self.is_extending = False
        self.reset()

    def __setstate__(self, state: dict[str, object]) -> None:
        """A copy made during `extend` does not get that block's end."""
        vars(self).update(state)
        self._give_back()

    def reset(self, users: Iterable[tuple[User, int]] = ()) -> None:
        """These users, with these lengths, get the first pages in turn."""
        self.check_is_idle()
        self.histories: OrderedDict[User, History] = OrderedDict()  # Least recently used first.
        numbers, used = _numbered(0, self.pages), 0
        for user, length in users:
            end = used + self.pages_for(length) * ENTRY_BYTES
            self.histories[user], used = (length, numbers[used:end]), end
        self.free = bytearray(numbers[used:])
        self._taken = b""  # By the open `extend`.

    def check_is_idle(self) -> None:
        if self.is_extending:
            raise ValueError("cache: expected one outside any `extend` block, got one inside")

    def pages_for(self, length: int) -> int:
        return -(-length // self.page_size)

    def length_of(self, user: User) -> int:
        return self.histories.get(user, _NO_HISTORY)[0]

    def drop(self, user: User) -> None:
        self.check_is_idle()
        self.free += self.histories.pop(user, _NO_HISTORY)[1]

    @contextmanager
    def extend(
        self, users: Sequence[User], counts: Sequence[int]
    ) -> Iterator[tuple[list[int], list[bytes], bytes]]:
        """Yields the users' lengths so far, all their pages, and the new pages alone."""
        self.check_is_idle()
        histories, size = self.histories, self.page_size
        before = [histories.get(user, _NO_HISTORY) for user in users]
        totals = [length + count for (length, _), count in zip(before, counts, strict=True)]
        needs = [-(-total // size) * ENTRY_BYTES for total in totals]
        self._check_fits(users, counts, needs)
        needed = sum(needs) - sum([len(pages) for _, pages in before])
        self.is_extending = True
        try:
            for user, (length, _) in zip(users, before, strict=True):
                if length:
                    histories.move_to_end(user)
            while len(self.free) < needed:
                self.free += histories.popitem(last=False)[1][1]
            taken = self._taken = bytes(self.free[:needed])
            del self.free[:needed]
            rows, used = [], 0
            for (_, pages), need in zip(before, needs, strict=True):
                end = used + need - len(pages)
                rows.append(pages + taken[used:end])
                used = end
            yield [length for length, _ in before], rows, taken
            after = zip(users, totals, rows, strict=True)
            histories.update([(user, (total, pages)) for user, total, pages in after if total])
            self._taken = b""
        finally:
            self._give_back()

    def _give_back(self) -> None:
        self.free += self._taken
        self._taken, self.is_extending = b"", False

    def _check_fits(self, users: Sequence[User], counts: Sequence[int], needs: list[int]) -> None:
        """`needs` are in bytes of page numbers."""
        by_user = dict(zip(users, needs, strict=True))
        if len(by_user) < len(users):
            times = Counter(users)
            for user, count in zip(users, counts, strict=True):
                if count and times[user] > 1:
                    raise ValueError(
                        "users: expected a user with new items once, "
                        f"got {user!r} {times[user]} times"
                    )
        if (pages := sum(by_user.values()) // ENTRY_BYTES) > self.pages:
            raise ValueError(
                f"new_counts: expected histories that fit the cache's {self.pages} pages together, "
                f"got ones that need {pages}"
            )
        if (most := max(needs, default=0)) > self.most_per_user * ENTRY_BYTES:
            raise ValueError(
                f"new_counts: expected at most {self.most_per_user} pages for a user "
                f"(max_pages_per_user), got {most // ENTRY_BYTES} for {users[needs.index(most)]!r}"
            )
