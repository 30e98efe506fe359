"""The plugin contract. A backend imports this, `ext.compiler` and the top-level `ext`, and nothing else."""

import atexit

from ext.backend import exiting
from ext.backend.contract import CONTRACT, PRIMITIVES, Backend, DeviceInfo, hookimpl
from ext.backend.engine import Engine, Launch, Native
from ext.backend.host import HostEngine
from ext.backend.interrupts import uninterrupted
from ext.backend.layout import Layout
from ext.backend.pool import Pool, Pooled

__all__ = [
    "CONTRACT",
    "PRIMITIVES",
    "Backend",
    "DeviceInfo",
    "Engine",
    "HostEngine",
    "Launch",
    "Layout",
    "Native",
    "Pool",
    "Pooled",
    "hookimpl",
    "uninterrupted",
]

atexit.register(exiting.stop_daemons)
