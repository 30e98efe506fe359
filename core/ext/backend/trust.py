"""Whether automatic choice may take a device: its driver is verified, or it has passed the trial kernels."""

from __future__ import annotations

import hashlib
import platform
import sys
from collections.abc import Callable
from typing import TYPE_CHECKING

from ext.backend.plugins import registry
from ext.cache import DiskCache
from ext.compiler.base import file_digest

if TYPE_CHECKING:
    from ext.backend.device import Device


class Trial:
    """The trial kernels, which belong to a higher layer. `ext.wiring` sets them."""

    #: Runs them, and says what gave a wrong answer.
    failure: Callable[[Device], str | None]


trial = Trial()


def objection(device: Device) -> str | None:
    """Why the device must not be chosen automatically, if there is a reason."""
    if registry.backends[device.backend].is_verified(device.index):
        return None
    if (key := _key(device)) and (verdict := DiskCache.from_environment().get(key)) is not None:
        return f"{verdict.decode()}; `ext doctor` tries again" if verdict else None
    return run_trial(device)


def run_trial(device: Device) -> str | None:
    """What gave a wrong answer, if anything did. The verdict is cached. An error, which may not recur, is not."""
    failure = trial.failure(device)
    if key := _key(device):
        DiskCache.from_environment().put(key, (failure or "").encode())
    return failure


def _key(device: Device) -> str | None:
    """A driver's version is in the device's description, in the compiler's fingerprint or in the system's version."""
    if device.engine.compiler is None:
        return None
    engine = file_digest(getattr(sys.modules.get(type(device.engine).__module__), "__file__", None) or "")
    facts = "trial", device.name, device.description, device.engine.compiler.fingerprint, engine, platform.version()
    return hashlib.sha256(repr(facts).encode()).hexdigest()
