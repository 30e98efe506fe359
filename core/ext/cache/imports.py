"""Imports on first use, one thread at a time."""

from __future__ import annotations

import importlib
from types import ModuleType

from ext.cache.forks import forkable_lock

#: Without it, two threads that import different modules of one package could each see the other's half-initialised.
first_use = forkable_lock()
# A timeout avoids deadlock: the lock's holder may be waiting for a module that this thread is importing.
_PATIENCE_SECONDS = 10


def imported(name: str) -> ModuleType:
    """Import a module, while no plugin is loading and no other lazy import is running."""
    try:
        first_use.acquire(timeout=_PATIENCE_SECONDS)
        return importlib.import_module(name)
    finally:
        try:  # noqa: SIM105  (Ctrl-C could strike in `suppress`, and leave it held)
            first_use.release()
        except RuntimeError:
            pass
