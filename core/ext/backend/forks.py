"""Ends the devices whose drivers a forked child cannot use."""

from __future__ import annotations

import ctypes

from ext.backend.device import running
from ext.backend.plugins import FORKED, registry


def _skip_native_exit_handlers() -> None:
    """A driver's exit handler would wait for threads that a child lacks. The last one registered runs first."""
    libc = ctypes.CDLL(None)
    if hasattr(libc, "on_exit"):
        libc.on_exit(libc._exit, None)
        libc["__cxa_atexit"](libc.fflush, None, None)


def end_drivers() -> None:
    """Call it in the child."""
    if not registry.inherit(each.backend for each in running()):
        return
    for found in running():
        if registry.is_barred(found.backend):
            # A driver's state must not be touched after a fork, so it is not freed, even at exit.
            ctypes.pythonapi.Py_IncRef(ctypes.py_object(found.engine))
            found._end(FORKED)
    _skip_native_exit_handlers()
