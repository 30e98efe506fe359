"""Where plans live: in the engine's store, or in a cache that the caller owns."""

from __future__ import annotations

from typing import Literal, NamedTuple

from ext.cache import Store


class PlanCache(Store):
    """A caller's own cache. It may outlive engines and serve several, so it holds only plans that need no device."""

    __ext_local__ = True  # it never travels to a server

    def __init__(self, max_entries: int = 64, max_bytes: int = 1 << 28) -> None:
        super().__init__(max_entries, max_bytes)


class Plans(NamedTuple):
    """The stores that a backend keeps plans in. Use a namespace of your own, and every field of a plan in its key."""

    owner: Literal["caller", "engine"]
    #: The owner's, for factorisations and twiddles on the host.
    host: Store
    #: Always the engine's, for all that is bound to the device.
    device: Store
