"""In-memory caches, each with a bound."""

from __future__ import annotations

from collections import Counter, OrderedDict
from collections.abc import Hashable
from typing import Any, Generic, NamedTuple, TypeVar

from ext.cache.forks import forkable_lock
from ext.errors import InvalidArgument

K = TypeVar("K")
V = TypeVar("V")


class Stats(NamedTuple):
    """What a store holds, and how it has been used.

    >>> store = ext.cache.Store()
    >>> store.put("plans", 64, "a plan", nbytes=100)
    >>> store.stats()
    Stats(entries=1, bytes=100, hits=0, misses=0, evictions=0)
    """

    entries: int
    bytes: int
    hits: int
    misses: int
    evictions: int


class Store:
    """A thread-safe LRU bounded by entries and bytes. Eviction only drops the store's own reference.

    >>> store = ext.cache.Store(max_entries=1)
    >>> store.put("plans", 64, "old")
    >>> store.put("plans", 128, "new")
    >>> store.get("plans", 64, str), store.get("plans", 128, str)
    (None, 'new')
    """

    def __init__(self, max_entries: int = 4096, max_bytes: int = 1 << 30) -> None:
        if max_entries < 0 or max_bytes < 0:
            raise InvalidArgument(f"a cache's bounds cannot be negative: got {max_entries} and {max_bytes}")
        self.max_entries = max_entries
        self.max_bytes = max_bytes
        self._items: OrderedDict[tuple[str, Hashable], tuple[Any, int]] = OrderedDict()
        self._bytes = 0
        self._hits, self._misses, self._evictions = (Counter[str]() for _ in range(3))
        self._lock = forkable_lock()

    def get(self, namespace: str, key: Hashable, kind: type[V]) -> V | None:
        """The value under `key`, if there is one and it is a `kind`."""
        with self._lock:
            value, _ = self._items.get((namespace, key), (None, 0))
            if value is None or not isinstance(value, kind):
                self._misses[namespace] += 1
                return None
            self._items.move_to_end((namespace, key))
            self._hits[namespace] += 1
            return value

    def put(self, namespace: str, key: Hashable, value: object, nbytes: int = 0) -> None:
        """Store `value`. A value larger than the whole store is not kept, and evicts nothing."""
        with self._lock:
            self._drop((namespace, key))
            if nbytes > self.max_bytes:
                return
            self._items[namespace, key] = (value, nbytes)
            self._bytes += nbytes
            while len(self._items) > self.max_entries or self._bytes > self.max_bytes:
                oldest = next(iter(self._items))
                self._drop(oldest)
                self._evictions[oldest[0]] += 1

    def clear(self, namespace: str | None = None) -> None:
        """Drop every entry, or those of one namespace."""
        with self._lock:
            for key in [key for key in self._items if namespace in (None, key[0])]:
                self._drop(key)

    def stats(self, namespace: str | None = None) -> Stats:
        """The counters of the whole store, or of one namespace."""
        with self._lock:
            sizes = [nbytes for (own, _), (_, nbytes) in self._items.items() if namespace in (None, own)]
            counters = (self._hits, self._misses, self._evictions)
            return Stats(len(sizes), sum(sizes), *(c.total() if namespace is None else c[namespace] for c in counters))

    def _drop(self, key: tuple[str, Hashable]) -> None:
        if found := self._items.get(key):
            del self._items[key]  # not `pop`: Ctrl-C can arrive after a call, which would leave the count too high
            self._bytes -= found[1]


class Memo(Generic[K, V]):
    """A bounded dict for hot paths that cannot afford a lock. `get` is the dict's own, and a full memo is cleared.

    >>> memo = ext.cache.Memo(max_entries=8)
    >>> memo.put("key", 1)
    1
    >>> memo.get("key"), memo.get("other")
    (1, None)
    """

    def __init__(self, max_entries: int) -> None:
        self._items: dict[K, V] = {}
        self._max_entries = max_entries
        self.get = self._items.get
        self.clear = self._items.clear

    def put(self, key: K, value: V) -> V:
        """Keep `value`, and return it."""
        if len(self._items) >= self._max_entries:
            self._items.clear()
        self._items[key] = value
        return value
