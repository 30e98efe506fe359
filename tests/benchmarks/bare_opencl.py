"""Small launches through pyopencl alone: the floor for the `opencl` backend's cost per launch."""

from __future__ import annotations

import warnings
from collections.abc import Callable

import numpy as np
import pyopencl as cl

_THREADS = 256
_SOURCE = """
kernel void advance(global const float* x, global float* out) {
  out[get_global_id(0)] = x[get_global_id(0)] + 1;
}
"""


def bare_launches() -> Callable[[int], None]:
    """A function that makes that many dependent launches on the first GPU, and then waits once."""
    devices = [device for platform in cl.get_platforms() for device in platform.get_devices()]
    context = cl.Context([min(devices, key=lambda device: bool(device.type & cl.device_type.CPU))])
    queue = cl.CommandQueue(context)
    with warnings.catch_warnings(action="ignore", category=cl.CompilerWarning):
        kernel = cl.Kernel(cl.Program(context, _SOURCE).build(), "advance")
    flags = cl.mem_flags.READ_WRITE | cl.mem_flags.COPY_HOST_PTR
    buffers = [cl.Buffer(context, flags, hostbuf=np.zeros(_THREADS, np.float32)) for _ in range(2)]

    def launches(count: int) -> None:
        x, out = buffers
        for _ in range(count):
            kernel.set_arg(0, x)
            kernel.set_arg(1, out)
            cl.enqueue_nd_range_kernel(queue, kernel, (_THREADS,), (_THREADS,))
            x, out = out, x
        queue.finish()

    return launches
