"""Tries a driver's cooperative matrices on a real matmul. AMD's own driver claims them on GPUs that have none."""

from __future__ import annotations

import hashlib
import json
import time
from collections.abc import Iterator
from contextlib import closing, contextmanager

import attrs
import numpy as np

import ext
from ext.backend import DeviceInfo
from ext.cache import DiskCache
from ext.compiler import MatrixInstruction
from ext.dispatch import watching
from ext_backend_vulkan.adapter import Adapter
from ext_backend_vulkan.compiler import SpirvCompiler
from ext_backend_vulkan.engine import VulkanEngine

_SIDE, _SOFTWARE_SIDE = 1024, 256  # a smaller matmul may not use them
_ROUNDS, _LAUNCHES = 5, 8


def worthwhile(adapter: Adapter, compiler: SpirvCompiler) -> tuple[MatrixInstruction, ...]:
    """The adapter's instructions for whose dtype `compiler` makes a matmul that is both correct and faster.

    A software driver is for tests, so it only has to be correct. No matmul would use an instruction for float32.
    """
    units, cache = [each for each in adapter.properties.matrix if each.input.bits == 16], DiskCache.from_environment()
    if not units:
        return ()
    key = hashlib.sha256(f"matmul {adapter.identity} {compiler.fingerprint}".encode()).hexdigest()
    if (entry := cache.get(key)) is None:
        try:
            with watching.only():
                passed = [dtype.name for dtype in {each.input for each in units} if _passes(adapter, compiler, dtype)]
        except MemoryError:  # it says nothing of the driver
            return ()
        cache.put(key, entry := json.dumps(passed).encode())
    return tuple(each for each in units if each.input.name in json.loads(entry))


def _passes(adapter: Adapter, compiler: SpirvCompiler, dtype: ext.DType) -> bool:
    side = _SOFTWARE_SIDE if adapter.software else _SIDE
    # Fresh values, or memory that an earlier trial left could pass for a result.
    a, b = np.random.default_rng().integers(-2, 3, (2, side, side)).astype(np.float32)

    def operands(device: ext.Device) -> list[ext.DispatchTensor]:
        return [ext.asarray(each.astype(dtype.dtype), device=device) for each in (a, b)]

    try:
        with _device(adapter, compiler) as device:
            ours = operands(device)
            if not np.array_equal(ext.matmul(*ours).numpy(), (a @ b).astype(dtype.dtype)):
                return False
            if adapter.software:
                return True
            with _device(adapter, limited(adapter, ())) as plain:
                theirs = operands(plain)
                # Alternate the two, since the clock rate rises under load. Taking the best round excludes compile time.
                rounds = [(_seconds(*ours), _seconds(*theirs)) for _ in range(_ROUNDS)]
    except MemoryError:
        raise
    except (ext.errors.CompileError, ext.errors.DeviceError):
        return False
    with_matrices, without = map(min, zip(*rounds))
    return bool(with_matrices < without)


def limited(adapter: Adapter, units: tuple[MatrixInstruction, ...]) -> SpirvCompiler:
    """The adapter's compiler, with only these instructions."""
    return SpirvCompiler(attrs.evolve(adapter.properties, matrix=units), adapter.features)


@contextmanager
def _device(adapter: Adapter, compiler: SpirvCompiler) -> Iterator[ext.Device]:
    """A logical device of the trial's own, which a fault may lose."""
    with closing(VulkanEngine(adapter)) as engine:
        engine.compiler, engine.properties = compiler, compiler.properties
        yield ext.Device("vulkan", 0, DeviceInfo(adapter.description, "vulkan", adapter.software), engine)


def _seconds(a: ext.DispatchTensor, b: ext.DispatchTensor) -> float:
    start = time.perf_counter()
    for _ in range(_LAUNCHES):
        ext.matmul(a, b)
    a.device.synchronize()
    return time.perf_counter() - start
