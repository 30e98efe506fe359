"""Finds NVRTC."""

from __future__ import annotations

import ctypes
import functools

from ext.errors import BackendUnavailable
from ext_cupy_engine.rtc import RuntimeCompiler


@functools.cache
def nvrtc() -> RuntimeCompiler:
    """NVRTC, from its wheel, a conda environment or the CUDA toolkit."""
    try:
        from cuda.pathfinder import load_nvidia_dynamic_lib

        path = load_nvidia_dynamic_lib("nvrtc").abs_path
        return RuntimeCompiler(ctypes.CDLL(path), "nvrtc", "CUBIN")
    except (ImportError, OSError, RuntimeError) as error:
        raise BackendUnavailable(f"NVRTC cannot be loaded; install nvidia-cuda-nvrtc ({error})") from error
