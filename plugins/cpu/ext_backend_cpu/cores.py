"""How many threads the backend may keep busy."""

from __future__ import annotations

import contextlib
import math
import os
from collections.abc import Iterator
from pathlib import Path

from ext.errors import InvalidArgument

MAX_THREADS = 1024


def thread_count() -> int:
    """`EXT_NUM_THREADS`, else the cores that affinity and the cgroup's quota allow."""
    given = os.environ.get("EXT_NUM_THREADS")
    if given:
        if not (given.isdecimal() and len(given) < 9 and 1 <= int(given) <= MAX_THREADS):
            raise InvalidArgument(f"EXT_NUM_THREADS is {given!r}; set it to a number from 1 to {MAX_THREADS}")
        return int(given)
    allowed = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    return min(allowed, MAX_THREADS, *quotas(Path("/proc/self/cgroup"), Path("/sys/fs/cgroup")))


def quotas(membership: Path, root: Path) -> Iterator[int]:
    """The limit, in whole cores, of each cgroup that has one, from the process's own up to the root."""
    try:
        entries = [line.split(":", 2) for line in membership.read_text().splitlines()]
    except OSError:
        return
    for _, controllers, path in entries:
        if not controllers:
            mount, names = root, ["cpu.max"]
        elif "cpu" in controllers.split(","):
            mount, names = root / "cpu", ["cpu.cfs_quota_us", "cpu.cfs_period_us"]
        else:
            continue
        own = Path(path.lstrip("/"))
        for folder in (own, *own.parents):
            with contextlib.suppress(OSError, ValueError):  # no such file, or "max"
                quota, period = map(int, " ".join((mount / folder / n).read_text() for n in names).split())
                if quota > 0:
                    yield math.ceil(quota / period)
