"""The `ndarray` backend: NumPy arrays, NumPy for the built-in ops, and the interpreter for kernels."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from types import MappingProxyType
from typing import Any

import numpy as np

import ext
from ext import dtypes
from ext.backend import Backend, DeviceInfo, HostEngine, Launch, hookimpl
from ext.compiler import Compiler, Kernel, MatrixInstruction, Properties, serial

EXT_CONTRACT = 1

# It behaves as a GPU does, so that a kernel's GPU paths can be debugged on any machine.
PROPERTIES = Properties(
    subgroup_size=32,
    max_groups=(1 << 62, 1, 1),
    max_shared_bytes=1 << 18,
    intrinsics=frozenset({"report", "python"}),
    matrix=tuple(
        MatrixInstruction(m=16, n=16, k=16, input=dtype, accumulator=dtypes.float32)
        for dtype in (dtypes.float16, dtypes.bfloat16)
    ),
)


class ListingCompiler(Compiler):
    """Leaves the IR as it is."""

    language = "ir"
    extension = "ir"
    cacheable = False

    def source(self, kernel: Kernel) -> str:
        return serial.listing(kernel)

    def compile(self, kernel: Kernel) -> bytes:
        return b""

    def version(self) -> str:
        return str(serial.FORMAT_VERSION)


Listing = ListingCompiler  # plugins written for release 0.1.0 import this name


class NdarrayEngine(HostEngine):
    """Its programs are the IR itself."""

    def load(self, kernel: Kernel, code: bytes) -> Any:
        return kernel

    def launch(self, launch: Launch) -> None:
        from ext.reference.interpreter import interpret

        interpret(launch.program, self.properties, launch.buffers, launch.parameters)


class NdarrayBackend(Backend):
    """Always available, and the last choice."""

    name = "ndarray"
    language = ListingCompiler.language
    priority = 0
    verified_on = "x86-64"
    tested_targets = MappingProxyType({"ir": "on hardware"})
    survives_fork = True

    def probe(self) -> Sequence[DeviceInfo]:
        return [DeviceInfo(f"NumPy {np.__version__} and the IR interpreter", software=True)]

    def open(self, index: int) -> NdarrayEngine:
        return NdarrayEngine(ListingCompiler(PROPERTIES))

    def catch_all(self, op: Any) -> Callable[..., Any] | None:
        # The built-in elementwise ops are a ufunc or two each, which NumPy runs faster than the interpreter does.
        if op.id.rpartition(".")[0] == "ext" and op.elementwise:
            return lambda device, *args: op.default.call(*args)
        return None

    def targets(self) -> Mapping[str, Callable[[], Compiler]]:
        return {"ir": lambda: ListingCompiler(PROPERTIES)}


@hookimpl
def ext_backends() -> list[Backend]:
    return [NdarrayBackend()]


@hookimpl
def ext_implement(backend: str) -> None:
    if backend == "ndarray":
        from ext.reference import numpy_fft, numpy_linalg, numpy_ops

        numpy_ops.register(backend)
        numpy_linalg.register(backend)
        ext.fft.register(backend, numpy_fft.NumpyFft())
