"""The `cpu` backend: kernels vectorised through LLVM and run on all cores, and BLAS for matrix products."""

from __future__ import annotations

import importlib.util
import platform
from collections.abc import Callable, Mapping, Sequence
from functools import partial
from types import MappingProxyType

import ext
from ext.backend import Backend, DeviceInfo, Engine, hookimpl
from ext.compiler import Compiler
from ext.errors import BackendUnavailable
from ext_backend_cpu.targets import NAMED

EXT_CONTRACT = 1


def _compiler(name: str) -> Compiler:
    from ext_backend_cpu.compiler import LlvmCompiler

    return LlvmCompiler.named(name)


class CpuBackend(Backend):
    """The host's processor. LLVM is slow to load, so that waits until a device or a target is wanted."""

    name = "cpu"
    language = "llvm"
    priority = 40
    verified_on = "x86-64 Linux"
    emulated_on = "aarch64 Linux (QEMU) and x86-64 Windows (Wine)"
    tested_targets = MappingProxyType(
        {
            "haswell": "on hardware",
            "skylake-avx512": "on hardware",
            "x86-64-v2": "on hardware",
            "aarch64": "under emulation",
        }
    )
    survives_fork = True

    def probe(self) -> Sequence[DeviceInfo]:
        if importlib.util.find_spec("llvmlite") is None:
            raise BackendUnavailable("llvmlite is missing; run `pip install llvmlite`")
        return [DeviceInfo(f"{platform.machine()} processor, through LLVM")]

    def open(self, index: int) -> Engine:
        from ext_backend_cpu.engine import CpuEngine

        return CpuEngine.from_environment()

    def is_verified(self, index: int) -> bool:
        return (platform.system(), platform.machine()) == ("Linux", "x86_64")

    def targets(self) -> Mapping[str, Callable[[], Compiler]]:
        return {name: partial(_compiler, name) for name in ("native", *NAMED)}


@hookimpl
def ext_backends() -> list[Backend]:
    return [CpuBackend()]


@hookimpl
def ext_implement(backend: str) -> None:
    if backend == "cpu":
        from ext_backend_cpu import blas, fft, lapack, sorting

        blas.register()
        lapack.register()
        sorting.register()
        ext.fft.register(backend, fft.CpuFft())
