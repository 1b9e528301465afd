"""The lengths that a cache has told its callers, who then send only the rest of each history."""

import threading
from collections.abc import Iterator, Sequence

from hyperfuse.nn._cache.page_allocator import User

_MOST = 2**16  # The least number of users that are remembered.


class _Recent:
    def __init__(self) -> None:
        self.new: dict[User, int] = {}
        self.old: dict[User, int] = {}

    def add(self, lengths: dict[User, int]) -> None:
        if len(self.new) > _MOST:
            self.old, self.new = self.new, {}
        self.new.update(lengths)


class _OfThread(_Recent, threading.local):
    pass


class ToldLengths:
    """A thread goes by what it was told itself, or else by what any thread was told last."""

    def __init__(self) -> None:
        self._own, self._shared = _OfThread(), _Recent()

    def add(self, users: Sequence[User], lengths: Sequence[int]) -> None:
        told = dict(zip(users, lengths, strict=True))
        self._own.add(told)
        self._shared.add(told)

    def get(self, users: Sequence[User], otherwise: list[int]) -> list[int]:
        for told in self._oldest_first():
            otherwise = list(map(told.get, users, otherwise))
        return otherwise

    def forget(self, users: Sequence[User] | None = None) -> None:
        """Other threads keep what they were told."""
        for told in self._oldest_first():
            if users is None:
                told.clear()
            for user in users or ():
                told.pop(user, None)

    def _oldest_first(self) -> Iterator[dict[User, int]]:
        own, shared = self._own, self._shared
        return filter(None, (shared.old, shared.new, own.old, own.new))
