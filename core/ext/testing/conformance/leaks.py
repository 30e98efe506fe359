"""Memory comes back when the last tensor that uses it goes."""

from __future__ import annotations

import gc
import tracemalloc

import numpy as np

import ext
from ext import Device
from ext.testing.capabilities import NO_MEMORY_COUNT
from ext.testing.conformance.common import put, require, sample
from ext.testing.suite import Skip, case


def _step(device: Device) -> None:
    w = put(device, sample((256, 256))).track()
    loss = ext.sum(ext.tanh(w @ w)[::2] * 2)
    ext.gradients(loss)[w].numpy()


@case
def device_memory_returns_without_the_cycle_collector(device: Device) -> None:
    _step(device)
    gc.collect()
    device.synchronize()
    before = device.engine.bytes_in_use()
    if before is None:
        raise Skip(NO_MEMORY_COUNT)
    held = put(device, np.zeros(1 << 20, np.float32))
    require((device.engine.bytes_in_use() or 0) >= before + (4 << 20), "bytes_in_use misses a live tensor")
    gc.disable()
    try:
        del held
        for _ in range(5):
            _step(device)
        device.synchronize()
        after = device.engine.bytes_in_use()
    finally:
        gc.enable()
    require(after == before, f"{before} bytes were in use before, and {after} are now")


@case
def repeated_calls_leave_host_memory_flat(device: Device) -> None:
    x = put(device, sample(64))

    def calls() -> int:
        for _ in range(1000):
            ext.negative(x)
        device.synchronize()
        gc.collect()
        return tracemalloc.get_traced_memory()[0]

    tracemalloc.start()
    try:
        before, after = calls(), calls()
    finally:
        tracemalloc.stop()
    require(after - before < 32_000, f"1000 calls kept {after - before} bytes")
