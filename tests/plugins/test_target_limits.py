"""At the sizes of real models, the built-in kernels fit every listed target's limits, and its printer takes them."""

import numpy as np
import pytest
from support import target

import ext
from ext.backend import DeviceInfo
from ext.backend.plugins import registry
from ext.compiler import Properties
from ext.reference.meta import MetaEngine
from ext.reference.ndarray import ListingCompiler, NdarrayEngine

registry.load()
GPUS = ("cuda", "rocm", "vulkan", "wgpu", "opencl", "metal")
TARGETS = [f"{name}:{each}" for name in GPUS if name in registry.backends for each in registry.backend(name).targets()]


def workloads(device):
    """Each is a function of no arguments. No buffer is over 128 MiB."""

    def blank(*shape, dtype=ext.float16):
        return ext.empty(shape, dtype=dtype, device=device)

    def with_gradient(function, *args):
        out, pull_back = ext.vjp(function, *args)
        pull_back(ext.empty_like(out))

    def attention(queries, size):
        q, k = blank(1, queries, 32, size), blank(1, 4096, 8, size)
        return lambda q, k, v: ext.nn.attention(q, k, v, causal=True), q, k, k

    def linear(rows, scheme):
        return ext.nn.linear(blank(rows, 4096), ext.quant.quantize(blank(4096, 4096), scheme, block=128))

    def convolution():
        return with_gradient(lambda x, w: ext.nn.conv2d(x, w, padding=1), blank(8, 128, 56, 56), blank(128, 128, 3, 3))

    square = blank(4096, 4096, dtype=ext.float32)
    return {
        "matmul": lambda: blank(4096, 4096) @ blank(4096, 4096),
        "float32 matmul": lambda: square @ square.mT,
        "bfloat16 matmul": lambda: blank(4096, 4096, dtype=ext.bfloat16) @ blank(4096, 4096, dtype=ext.bfloat16),
        "int8 matmul": lambda: blank(4096, 4096, dtype=ext.int8) @ blank(4096, 4096, dtype=ext.int8),
        "int4 prefill": lambda: linear(512, "int4"),
        "int4 decode": lambda: linear(1, "int4"),
        "attention": lambda: with_gradient(*attention(4096, 128)),
        "attention decode": lambda: with_gradient(*attention(1, 256)),
        "convolution": convolution,
        "rows": lambda: (with_gradient(ext.nn.softmax, square), with_gradient(ext.nn.rms_norm, square)),
        "sort and scan": lambda: (
            ext.sort(square),
            ext.argsort(square.reshape(-1)),
            ext.cumulative_sum(square, axis=1),
        ),
        "fft": lambda: ext.fft.rfft(square),
    }


class Printing(MetaEngine):
    """The core checks a kernel against the limits before it has it compiled."""

    def __init__(self, compiler, compiles):
        super().__init__(compiler)
        self.printed = []
        compile, compiler.cacheable = compiler.compile, False
        compiler.compile = lambda kernel: self.printed.append((compile if compiles else compiler.source)(kernel)) or b""


def device_for(name, compiles=False):
    # Named as a backend with no library of its own, so that every op comes down to its kernel.
    return ext.Device("opencl", 0, DeviceInfo(name), Printing(target(name), compiles))


WORK = list(workloads("meta"))


# Each target takes two, by turns.
@pytest.mark.slow
@pytest.mark.parametrize(
    ("name", "work"), [(name, WORK[(k + j) % len(WORK)]) for k, name in enumerate(TARGETS) for j in (0, 5)]
)
def test_a_large_op_fits(name, work):
    device = device_for(name)
    workloads(device)[work]()
    assert device.engine.printed and all(device.engine.printed)


@pytest.mark.parametrize("kib", [16, 32])
def test_a_long_sort_fits_a_device_with_no_subgroups(kib):
    engine = NdarrayEngine(ListingCompiler(Properties(max_group_size=256, max_shared_bytes=kib << 10)))
    data = np.random.default_rng(0).integers(0, 256, 5000).astype(np.uint8)
    found = ext.argsort(ext.asarray(data, device=ext.Device("opencl", 0, DeviceInfo("no subgroups"), engine)))
    np.testing.assert_array_equal(found.numpy(), np.argsort(data, stable=True))
