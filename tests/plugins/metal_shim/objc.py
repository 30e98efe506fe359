"""A stand-in for PyObjC's `objc` module: autorelease pools, which `Metal` here insists on."""

from __future__ import annotations

import threading
from collections.abc import Iterator
from contextlib import contextmanager


class _Pools(threading.local):
    depth = 0


pools = _Pools()


@contextmanager
def autorelease_pool() -> Iterator[None]:
    """Run a block under a pool of this thread."""
    pools.depth += 1
    try:
        yield
    finally:
        pools.depth -= 1
