"""Stops daemon threads at exit. A driver or compiler may crash if the process ends during one of its calls."""

from __future__ import annotations

import contextlib
import sys
import threading
import time
import traceback
from typing import Any

from ext.backend.device import Device, running

_PATIENCE_SECONDS = 10


class _Leaving(Device):
    """What a device becomes at exit. A daemon thread that uses it ends, silently."""

    def __getattribute__(self, name: str) -> Any:
        if name == "engine" and threading.current_thread().daemon:
            raise SystemExit
        return super().__getattribute__(name)


def _inside(thread: threading.Thread) -> bool:
    innermost = sys._current_frames().get(thread.ident or 0)
    frames = traceback.walk_stack(innermost) if innermost else ()
    return any(str(frame.f_globals.get("__name__")).startswith("ext.") for frame, _ in frames)


def stop_daemons() -> None:
    """Wait until no daemon thread is in the middle of a call, and then for what they have queued."""
    daemons = [thread for thread in threading.enumerate() if thread.daemon]
    deadline = time.monotonic() + _PATIENCE_SECONDS
    local: list[Device] = []
    while daemons:
        local = [device for device in running() if "://" not in device.name]
        for device in local:
            device.__class__ = _Leaving
        if not any(map(_inside, daemons)):
            break
        if time.monotonic() > deadline:
            return  # the thread may hold an engine's lock
        time.sleep(0.002)
    for device in local:
        with contextlib.suppress(Exception):
            device.engine.synchronize()
