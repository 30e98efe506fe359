"""The `rocm` backend: AMD GPUs, through hiprtc, CuPy and hipBLAS."""

from __future__ import annotations

import os
import sys
from collections.abc import Callable, Mapping, Sequence
from functools import partial
from typing import Any

import ext_cupy_engine
from ext.backend import Backend, DeviceInfo, Engine, hookimpl
from ext.compiler import Compiler
from ext.errors import BackendUnavailable

EXT_CONTRACT = 1


def _gpus() -> list[dict[str, Any]]:
    # The kernel driver's node, or WSL's, is much quicker to look for than CuPy is to import.
    if sys.platform == "linux" and not any(map(os.path.exists, ("/dev/kfd", "/dev/dxg"))):
        raise BackendUnavailable("no AMD GPU driver was found (there is no /dev/kfd); install amdgpu and ROCm 7")
    try:
        from cupy_backends.cuda.api import runtime
    except ImportError as error:
        raise BackendUnavailable(
            f"CuPy for ROCm cannot be imported; install ROCm 7 and cupy-rocm-7-0 ({error})"
        ) from error
    if not runtime.is_hip:
        raise BackendUnavailable(
            "the installed CuPy is built for CUDA; one environment holds only one, so install cupy-rocm-7-0 instead"
        )
    return [runtime.getDeviceProperties(index) for index in range(runtime.getDeviceCount())]


class RocmBackend(Backend):
    """Its kernels compile for AMD's architectures, and have never run on one."""

    name = "rocm"
    language = "hip"
    priority = 85

    def probe(self) -> Sequence[DeviceInfo]:
        return [DeviceInfo(f"{gpu['name'].decode()} ({gpu['gcnArchName'].decode()})") for gpu in _gpus()]

    def open(self, index: int) -> Engine:
        from ext_backend_rocm.compiler import HipCompiler
        from ext_cupy_engine.engine import CupyEngine

        gpu = _gpus()[index]
        return CupyEngine(index, HipCompiler(gpu["gcnArchName"].decode(), gpu["warpSize"], gpu["multiProcessorCount"]))

    def targets(self) -> Mapping[str, Callable[[], Compiler]]:
        from ext_backend_rocm.compiler import WAVES, HipCompiler

        return {architecture: partial(HipCompiler, architecture, wave) for architecture, wave in WAVES.items()}


@hookimpl
def ext_backends() -> list[Backend]:
    return [RocmBackend()]


@hookimpl
def ext_implement(backend: str) -> None:
    if backend == "rocm":
        ext_cupy_engine.implement(backend)
