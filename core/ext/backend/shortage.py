"""Out-of-memory handling: release cached memory, retry, and otherwise raise `OutOfMemory`."""

from __future__ import annotations

import gc
import traceback
from collections.abc import Callable
from typing import Any

from ext.backend.device import Device, running
from ext.backend.host import HostEngine
from ext.errors import OutOfMemory


def make_room(device: Device) -> None:
    """Trim a device's pool and those of the host, whose memory every engine needs."""
    gc.collect()
    for each in {device, *(other for other in running() if isinstance(other.engine, HostEngine))}:
        each.engine.trim()


def recover(device: Device, subject: str, error: MemoryError, again: Callable[..., Any] | None, *args: Any) -> Any:
    """Release cached memory, and return `again(*args)`. Pass None for work that cannot safely be repeated."""
    if isinstance(error, OutOfMemory):  # whoever raised that has done all this
        raise error
    traceback.clear_frames(error.__traceback__)  # they hold the first attempt's temporaries
    make_room(device)
    if again:
        try:
            return again(*args)
        except MemoryError as second:
            error = second
    raise OutOfMemory(f"{subject} ran out of memory on {device}: {str(error) or 'none is left'}") from error
