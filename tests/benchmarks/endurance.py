"""Memory over a million calls and 10,000 shapes: `python endurance.py DEVICE [FRACTION OF THE FULL SIZE]`.

Bounded caches fill during the first half of a run, so it is the second half that must be flat.
"""

import gc
import resource
import sys
import time

import numpy as np

import ext

MIB = 1 << 20


def chain(x):
    return ext.sum(x * 2 + 1)


def used(device):
    """Resident bytes on the host, and bytes in the device's live buffers."""
    device.synchronize()
    gc.collect()
    with open("/proc/self/statm") as file:
        return int(file.read().split()[1]) * resource.getpagesize(), device.engine.bytes_in_use() or 0


def row(work, device, count, step):
    step(0)
    start, marks = time.perf_counter(), [used(device)]
    for half in (range(count // 2), range(count // 2, count)):
        for n in half:
            step(n)
        marks.append(used(device))
    (_, before), (_, after) = marks[1:]
    flat = marks[2][0] - marks[1][0] < 16 * MIB and after - before < MIB
    host, own = (", ".join(f"{mark[side] / MIB:.1f}" for mark in marks) for side in (0, 1))
    seconds = time.perf_counter() - start
    print(f"| {count:,} {work} | {host} | {own} | {seconds:.0f} s | flat {'met' if flat else 'MISSED'} |", flush=True)


def main(name="auto", fraction=1):
    device, jitted = ext.device(name), ext.jit(chain)
    calls, shapes = int(1_000_000 * float(fraction)), int(10_000 * float(fraction))
    x = ext.ones(64, device=device)

    def shaped(function, rows):
        def step(n):
            given = ext.asarray(np.ones((rows + n // 100, 1 + n % 100), np.float32), device=device)
            function(given), function(given)

        return step

    print("| work | host MiB: start, half, end | device MiB | time | target |\n|---|---|---|---|---|")
    row("eager calls", device, calls, lambda n: x + x)
    row("replays", device, calls, lambda n: jitted(x))
    row("shapes, eager", device, shapes, shaped(chain, 1))
    row("shapes, `ext.jit`", device, shapes, shaped(jitted, 1))


if __name__ == "__main__":
    main(*sys.argv[1:])
