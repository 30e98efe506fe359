"""Compiles a program's kernels in parallel, and reports progress when that takes long."""

from __future__ import annotations

import os
import sys
import time
from collections.abc import Hashable, Sequence
from concurrent.futures import ThreadPoolExecutor, as_completed

from ext import debug
from ext.backend.opened import Device
from ext.dispatch import watching
from ext.lang import launching
from ext.lang.launching import Origin

_QUIET_SECONDS = 5.0
_MOST_THREADS = 8
_FEWEST = 4  # kernels that are worth starting threads for


def compile_all(launches: Sequence[tuple[Device, Origin, Sequence[Hashable]]]) -> None:
    """Fill the engines' caches. Vendors' compilers run outside Python's lock. Errors are left to the real planning."""
    distinct = {}
    for device, origin, storages in launches if len(launches) >= _FEWEST else ():
        request, _ = launching.request_for(origin, launching.aliasing(storages) or range(len(storages)))
        key = (request, origin.blocks.schedule) if origin.blocks else request
        if not device.engine.cache.get("kernels", key, list):
            distinct[device, key] = device, origin, storages
    if len(distinct) < _FEWEST or debug.level or watching.current():
        return
    start = reported = time.monotonic()
    pool = ThreadPoolExecutor(min(os.cpu_count() or 1, _MOST_THREADS), "ext-compile")
    try:
        for count, _ in enumerate(as_completed([pool.submit(launching.plan, *each) for each in distinct.values()]), 1):
            if (now := time.monotonic()) - reported > _QUIET_SECONDS and count < len(distinct):
                print(f"ext.jit: compiled {count} of {len(distinct)} kernels in {now - start:.0f} s", file=sys.stderr)
                reported = now
    finally:
        pool.shutdown(cancel_futures=True)
