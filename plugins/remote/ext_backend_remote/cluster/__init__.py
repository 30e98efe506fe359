"""Pools of remote devices on a Ray cluster. It needs the extra: `pip install "ext-backend-remote[ray]"`."""

import importlib.util

from ext.errors import BackendUnavailable

if importlib.util.find_spec("ray") is None:
    raise BackendUnavailable("a pool of devices needs Ray; install ext-backend-remote[ray]")

from ext_backend_remote.cluster.pool import Pool

__all__ = ["Pool"]
