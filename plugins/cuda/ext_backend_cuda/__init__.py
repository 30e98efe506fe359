"""The `cuda` backend: NVIDIA GPUs, through NVRTC, CuPy and cuBLAS."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from functools import partial
from types import MappingProxyType

import ext_cupy_engine
from ext.backend import Backend, DeviceInfo, Engine, hookimpl
from ext.compiler import Compiler
from ext.errors import BackendUnavailable

EXT_CONTRACT = 1


class CudaBackend(Backend):
    """Probing needs only the driver. CuPy is slow to import, so that waits for `open`."""

    name = "cuda"
    language = "cuda"
    priority = 90
    verified_on = "NVIDIA H100 and H200"
    tested_targets = MappingProxyType({"sm_90": "on hardware", "sm_75": "as PTX on sm_90", "sm_80": "as PTX on sm_90"})

    def probe(self) -> Sequence[DeviceInfo]:
        from ext_backend_cuda import driver, toolkit

        gpus, problems = driver.gpus(), []
        for gpu in gpus:
            try:
                toolkit.check(gpu.capability)
            except BackendUnavailable as error:
                problems.append(f"{gpu.name}: {error}")
        if gpus and len(problems) == len(gpus):
            raise BackendUnavailable("; ".join(dict.fromkeys(problems)))
        return [DeviceInfo(gpu.name) for gpu in gpus]  # all of them, since the indices are the driver's

    def open(self, index: int) -> Engine:
        from ext_backend_cuda import driver, toolkit

        gpu = driver.gpus()[index]
        toolkit.check(gpu.capability)

        from ext_backend_cuda.compiler import CudaCompiler
        from ext_backend_cuda.engine import CudaEngine

        return CudaEngine(index, CudaCompiler(gpu.capability, gpu.shared_bytes, gpu.multiprocessors))

    def targets(self) -> Mapping[str, Callable[[], Compiler]]:
        from ext_backend_cuda.compiler import SHARED_KIB, CudaCompiler

        return {
            f"sm_{capability}": partial(CudaCompiler, capability, kib << 10) for capability, kib in SHARED_KIB.items()
        }


@hookimpl
def ext_backends() -> list[Backend]:
    return [CudaBackend()]


@hookimpl
def ext_implement(backend: str) -> None:
    if backend == "cuda":
        ext_cupy_engine.implement(backend)
