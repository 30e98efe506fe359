"""Finds the NVRTC that suits a GPU and its driver, or says what to install."""

from __future__ import annotations

import ctypes
import functools
import importlib.metadata
import importlib.util
import sys
from collections.abc import Callable
from pathlib import Path

from ext.errors import BackendUnavailable
from ext_backend_cuda import driver
from ext_cupy_engine.rtc import RuntimeCompiler

_OLDEST_OF_13 = 75  # CUDA 13 dropped Maxwell, Pascal and Volta
_WHEELS = {12: "nvidia-cuda-nvrtc-cu12", 13: "nvidia-cuda-nvrtc"}
_REMEDIES = {
    12: "install CUDA 12's libraries, in an environment without ext-backend-cuda and cupy-cuda13x: "
    "`pip install . ./plugins/cupy-engine ./plugins/cuda12` in a clone of ext",
    13: "install CUDA 13's libraries: `pip install . ./plugins/cupy-engine ./plugins/cuda` in a clone of ext",
}


def check(capability: int) -> None:
    """Raise `BackendUnavailable`, with the remedy, unless the installed libraries can drive such a GPU."""
    major = _newest_major(capability)
    if major < min(_WHEELS):
        raise BackendUnavailable(f"the driver supports CUDA {major}, and 12 or 13 is needed; update it")
    if importlib.util.find_spec("cupy") is None:
        raise BackendUnavailable(f"CuPy is not installed; {_REMEDIES[major]}")
    if major == 12 and _is_installed("cupy-cuda13x") and not _is_installed("cupy-cuda12x"):
        limit = f"CUDA 13 has dropped sm_{capability}" if capability < _OLDEST_OF_13 else "the driver supports CUDA 12"
        raise BackendUnavailable(f"CuPy is built for CUDA 13, and {limit}; {_REMEDIES[major]}")
    nvrtc(capability)


@functools.cache
def nvrtc(capability: int) -> RuntimeCompiler:
    """An NVRTC that compiles for this compute capability, and whose code the driver can load."""
    major, problems = _newest_major(capability), []
    # CuPy uses whichever NVRTC is loaded, so an unsuitable one must not be tried first.
    loaders: list[Callable[[], RuntimeCompiler]] = [_default, _wheel_12] if major > 12 else [_wheel_12, _default]
    remedy = _REMEDIES[max(major, 12)]
    for load in loaders:
        try:
            found = load()
        except (ImportError, OSError, RuntimeError) as error:
            problems += [f"NVRTC cannot be loaded ({error})"] * (load is _default)
            continue
        name, known = "NVRTC {}.{}".format(*found.version), found.architectures()
        if capability not in known:
            problems.append(f"{name} compiles for sm_{min(known)} to sm_{max(known)}, and not for sm_{capability}")
            if capability < min(known) and found.version[0] <= 12:
                remedy = "use the vulkan or opencl backend"
            elif capability > min(known) and found.version[0] == major:
                remedy = f"run `pip install --upgrade {_WHEELS[major]}`"
        elif found.version[0] > (supported := driver.version() or found.version[0]):
            problems.append(f"{name} is too new for the driver, which supports CUDA {supported}")
        else:
            return found
    raise BackendUnavailable("; ".join([*dict.fromkeys(problems), remedy]))


def _newest_major(capability: int) -> int:
    return min(driver.version() or 13, 12 if capability < _OLDEST_OF_13 else 13)


def _is_installed(distribution: str) -> bool:
    return any(True for _ in importlib.metadata.distributions(name=distribution))


def _default() -> RuntimeCompiler:
    """One that is loaded already, or else the newest wheel's, a conda environment's or the CUDA toolkit's."""
    from cuda.pathfinder import load_nvidia_dynamic_lib

    return RuntimeCompiler(ctypes.CDLL(load_nvidia_dynamic_lib("nvrtc").abs_path), "nvrtc", "CUBIN")


def _wheel_12() -> RuntimeCompiler:
    """The pathfinder cannot be asked for a version. The built-ins come first, as NVRTC loads them by name."""
    names = ("lib/libnvrtc-builtins.so.12.*", "lib/libnvrtc.so.12")
    if sys.platform == "win32":
        names = ("bin/nvrtc-builtins64_12*.dll", "bin/nvrtc64_120_0.dll")
    for folder in (Path(entry, "nvidia", "cuda_nvrtc") for entry in sys.path):
        if any(folder.glob(names[-1])):
            *_, library = (ctypes.CDLL(str(path.absolute())) for name in names for path in folder.glob(name))
            return RuntimeCompiler(library, "nvrtc", "CUBIN")
    raise OSError(f"{_WHEELS[12]} is not installed")
