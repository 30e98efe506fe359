"""The device has the capabilities that its backend is known for, and its clock runs."""

from __future__ import annotations

import time

import ext
from ext import Device
from ext.testing import capabilities
from ext.testing.conformance.common import put, require, sample
from ext.testing.suite import Skip, case

_SECONDS_OF_WORK = 0.04  # more than two ticks of a coarse clock


@case
def no_capability_is_lost(device: Device) -> None:
    # Most cases adapt to a device, and would pass on one that had lost its subgroups or its matrix instructions.
    expected = capabilities.expected_skips(device)
    if expected is None:
        raise Skip(capabilities.UNPINNED)
    lost = sorted(capabilities.lacking(device) - expected)
    require(not lost, f"{device.backend} has lost a capability: {'; '.join(lost)}")


@case
def the_clock_counts_seconds(device: Device) -> None:
    engine, x = device.engine, put(device, sample(1 << 18))
    start, marks = time.perf_counter(), [engine.mark()]
    for _ in range(2):
        end = time.perf_counter() + _SECONDS_OF_WORK
        while True:
            ext.add(x, x)
            device.synchronize()
            if time.perf_counter() > end:
                break
        marks.append(engine.mark())
    half, whole = (engine.seconds(marks[0], mark) for mark in marks[1:])
    require(0 < half < whole, f"the clock read {half} s after some work, and {whole} s after more")
    # The events lie within the host's interval, however slow the machine is.
    waited = time.perf_counter() - start
    require(whole < 2 * waited, f"the clock counted {whole} s while the host counted {waited} s")
