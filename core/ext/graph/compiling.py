"""Compiles a program's kernels in parallel, and reports progress when that takes long."""

from __future__ import annotations

import os
import sys
import time
from collections.abc import Callable, Hashable, Sequence
from concurrent.futures import ThreadPoolExecutor, as_completed
from functools import partial
from typing import Any

from ext import debug
from ext.dispatch import watching
from ext.graph.steps import LaunchStep
from ext.lang import launching

_QUIET_SECONDS = 5.0
_MAX_THREADS = 16
_MIN_KERNELS = 3  # kernels that are worth starting threads for


def compile_all(launches: Sequence[tuple[LaunchStep, Sequence[Hashable]]]) -> None:
    """Fill the engines' caches. Vendors' compilers run outside Python's lock. Errors are left to the real planning."""
    jobs: dict[Any, Callable[[], object]] = {}
    for step, storages in launches if len(launches) >= _MIN_KERNELS else ():
        if isinstance(step.plan, launching.LatePlan):
            jobs[id(step.plan.kernel)] = partial(getattr, step.plan, "program")
        elif step.plan is None:
            device, origin = step.device, step.origin
            request, _ = launching.request_for(origin, launching.aliasing(storages) or range(len(storages)))
            key = (request, origin.blocks.schedule) if origin.blocks else request
            if not device.engine.cache.get("kernels", key, list):
                jobs[device, key] = partial(launching.plan, device, origin, storages)
    if len(jobs) < _MIN_KERNELS or debug.level or watching.current():
        return
    start = reported = time.monotonic()
    pool = ThreadPoolExecutor(min(os.cpu_count() or 1, _MAX_THREADS), "ext-compile")
    try:
        for count, _ in enumerate(as_completed(map(pool.submit, jobs.values())), 1):
            if (now := time.monotonic()) - reported > _QUIET_SECONDS and count < len(jobs):
                print(f"ext.jit: compiled {count} of {len(jobs)} kernels in {now - start:.0f} s", file=sys.stderr)
                reported = now
    finally:
        pool.shutdown(cancel_futures=True)
