"""Pools of remote devices on a Ray cluster. It needs this package's `ray` extra."""

import importlib.util

from ext.errors import BackendUnavailable

if importlib.util.find_spec("ray") is None:
    raise BackendUnavailable(
        'a pool of devices needs Ray; run `pip install . "./plugins/remote[ray]"` in a clone of ext'
    )

from ext_backend_remote.cluster.pool import Pool

__all__ = ["Pool"]
