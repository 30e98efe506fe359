"""Bounded caches: the LRU `Store`, the lock-free `Memo` for hot paths, and the `DiskCache`."""

from ext.cache.disk import DiskCache
from ext.cache.store import Memo, Stats, Store

__all__ = ["DiskCache", "Memo", "Stats", "Store"]
