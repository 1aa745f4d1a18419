"""An LRU cache with one memory budget for everything that can be computed again."""

import threading
from collections import OrderedDict
from collections.abc import Hashable, Iterable, Sized
from typing import Any

ENTRY_BYTES = 600
"""The estimated size of a key, a few small tuples and their slot in a dict."""

_HOLDING_BYTES = 120
_RESERVATION_BYTES = 8 << 10


class Cache:
    """A least-recently-used map, limited in bytes, that any number of compilers may share."""

    def __init__(self, budget_bytes: int) -> None:
        self.budget = budget_bytes
        self.size = 0
        self._entries: OrderedDict[Hashable, tuple[Any, int]] = OrderedDict()
        self._lock = threading.Lock()

    def get(self, key: Hashable) -> Any:
        """The value, or None. It takes no lock, because every step of every session comes here."""
        try:
            self._entries.move_to_end(key)
            return self._entries[key][0]
        except KeyError:
            return None

    def put(self, key: Hashable, value: object, size: int) -> None:
        size += ENTRY_BYTES
        evicted = []
        with self._lock:
            self.size += size - self._entries.pop(key, (None, 0))[1]
            self._entries[key] = value, size
            while self.size > self.budget:
                _, (oldest, freed) = self._entries.popitem(last=False)
                self.size -= freed
                evicted.append(oldest)
        for oldest in evicted:
            if isinstance(oldest, Memo):
                oldest.clear()


class Memo:
    """A dict of many small results, which the cache counts and evicts as one entry."""

    __slots__ = ("_cache", "_entries", "_held", "_limit", "_reserved", "_size", "get")

    def __init__(self, cache: Cache, limit_bytes: int) -> None:
        self._cache = cache
        self._limit = limit_bytes
        self._entries: dict[Hashable, Any] = {}
        self._held: dict[int, Sized] = {}
        self._size = self._reserved = 0
        self.get = self._entries.get

    def put(self, key: Hashable, value: object, size: int = 0, held: Iterable[Sized] = ()) -> None:
        """`held` lists the objects that the entry keeps alive. Each is counted once per memo."""
        if self._size > self._limit:
            self.clear()
        self._entries[key] = value
        for thing in held:
            if id(thing) not in self._held:
                self._held[id(thing)] = thing
                size += len(thing) + _HOLDING_BYTES
        self._size += size + ENTRY_BYTES
        if self._size > self._reserved:
            self._reserved = self._size + _RESERVATION_BYTES
            self._cache.put(self, self, self._reserved)

    def clear(self) -> None:
        self._size = self._reserved = 0
        self._entries.clear()
        self._held.clear()
