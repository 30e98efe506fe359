"""Finds the Metal devices, and reads what each can do. PyObjC's objects have no static types."""

from __future__ import annotations

from typing import Any

import attrs
import Metal  # type: ignore[import-not-found]
import objc  # type: ignore[import-not-found]

from ext.compiler import Properties
from ext.errors import BackendUnavailable
from ext_backend_metal.compiler import APPLE_SILICON, OTHER_MACS


def usable() -> list[Any]:
    """The devices that can run kernels, with those that save power last."""
    with objc.autorelease_pool():
        # Unlike MTLCreateSystemDefaultDevice, this needs no window server and switches no GPU on.
        devices = list(Metal.MTLCopyAllDevices() or ())
        found = [device for device in devices if _is_apple(device) or _supports(device, Metal.MTLGPUFamilyMac2)]
        if not found:
            names = ", ".join(str(device.name()) for device in devices) or "no GPU"
            raise BackendUnavailable(
                f"it needs a GPU of the Mac2 or Apple7 family, and Metal lists {names}; use cpu or wgpu"
            )
        return sorted(found, key=lambda device: bool(device.isLowPower()))


def properties_of(device: Any) -> Properties:
    """The device's limits."""
    family = APPLE_SILICON if _is_apple(device) else OTHER_MACS
    largest = min(int(device.maxThreadsPerThreadgroup().width), family.max_group_size)
    return attrs.evolve(
        family,
        group_size=min(family.group_size, largest),
        max_group_size=largest,
        max_shared_bytes=int(device.maxThreadgroupMemoryLength()),
        max_buffer_bytes=int(device.maxBufferLength()) // 256 * 256,
    )


def _is_apple(device: Any) -> bool:
    return _supports(device, Metal.MTLGPUFamilyApple7)


def _supports(device: Any, family: int) -> bool:
    return bool(device.supportsFamily_(family))
