"""Where plans live: in the engine's store, or in a cache that the caller owns."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, Literal, NamedTuple

from ext.backend.device import Device
from ext.cache import Store
from ext.dispatch import memory
from ext.fft.planning import Plan


class PlanCache(Store):
    """A caller's own cache. It may outlive engines and serve several, so it holds only plans that need no device.

    >>> cache = ext.fft.PlanCache(max_entries=16)
    >>> spectrum = ext.fft.Executor(cache, portable=True).fft(ext.ones(4))
    >>> cache.stats().entries
    1
    """

    __ext_local__ = True  # it is never sent to a server

    def __init__(self, max_entries: int = 64, max_bytes: int = 1 << 28) -> None:
        super().__init__(max_entries, max_bytes)


class Plans(NamedTuple):
    """The stores in which a backend caches plans. Use your own namespace, and put every field of a plan in its key.

    >>> plans = ext.fft.Plans("caller", ext.fft.PlanCache(), ext.cache.Store())
    >>> plans.host.put("my-fft", 1024, [4, 16, 16])
    >>> plans.host.get("my-fft", 1024, list)
    [4, 16, 16]
    """

    owner: Literal["caller", "engine"]
    #: The caller's store or the engine's, for factorisations and twiddles on the host.
    host: Store
    #: Always the engine's store, for everything that is bound to the device.
    device: Store


def tables_on(device: Device, plans: Plans, make: Callable[..., Plan], *key: Any) -> Plan:
    """`make(*key)`, with its tables as tensors.

    The host store caches the plan, and the device store its device copy.
    """
    host = plans.host.get("fft", key, Plan)
    if host is None:
        host = make(*key)
        plans.host.put("fft", key, host, _nbytes(host))
    found = plans.device.get("fft.device", key, Plan)
    if found is None:
        found = host._replace(tables={name: memory.upload(table, device) for name, table in host.tables.items()})
        plans.device.put("fft.device", key, found, _nbytes(host))
    return found


def _nbytes(plan: Plan) -> int:
    return sum(table.nbytes for table in plan.tables.values()) + 8 * sum(map(len, plan.passes))
