"""Imports on first use, one thread at a time."""

from __future__ import annotations

import importlib
from types import ModuleType

from ext.cache.forks import forkable_lock

#: Threads that enter one package by different modules would each find the other's half made.
first_use = forkable_lock()
# The holder may be waiting for a module that this thread is in the middle of importing.
_PATIENCE_SECONDS = 10


def imported(name: str) -> ModuleType:
    """A module, imported while no plugin is loading and no other first use is under way."""
    try:
        first_use.acquire(timeout=_PATIENCE_SECONDS)
        return importlib.import_module(name)
    finally:
        try:  # noqa: SIM105  (Ctrl-C could strike in `suppress`, and leave it held)
            first_use.release()
        except RuntimeError:
            pass
