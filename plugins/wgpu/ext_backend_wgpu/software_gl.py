"""Tries OpenGL in a child process, on a Linux machine with no GPU.

Some versions of Mesa put their LLVM among the process's global symbols, where it stays. A library that is loaded later
and has its own LLVM, such as Triton, then crashes. So Mesa is loaded here only if it will be of use.
"""

from __future__ import annotations

import glob
import hashlib
import json
import os
import subprocess
import sys

from ext.cache import DiskCache

_GPUS = ("/dev/dri/*", "/dev/nvidia[0-9]*", "/dev/dxg", "/dev/mali*", "/dev/kgsl*")
# What chooses the driver. Installing one rewrites the linker's cache.
_LINKER_CACHE = "/etc/ld.so.cache"
_VARIABLES = ("LD_", "EGL_", "__EGL_", "LIBGL_", "MESA_", "GALLIUM_", "DISPLAY", "WAYLAND_DISPLAY")
_CHILD = """
import json
from ext_backend_wgpu.discovery import examine

usable, flaws = examine(primary=False)
print(json.dumps(None if usable else flaws))
"""


def flaws() -> list[str] | None:
    """What is wrong with each OpenGL adapter, if none can be used. None if this process has to look for itself."""
    is_python = os.path.basename(sys.executable or "").startswith("python")  # and no program that embeds it
    if sys.platform != "linux" or not is_python or any(map(glob.glob, _GPUS)):
        return None
    try:
        settings = sorted(item for item in os.environ.items() if item[0].startswith(_VARIABLES))
        key = hashlib.sha256(f"wgpu: OpenGL at {os.path.getmtime(_LINKER_CACHE)} with {settings}".encode()).hexdigest()
        disk = DiskCache.from_environment()
        answer = (kept := disk.get(key)) or _ask()
        found: list[str] | None = json.loads(answer)
    except (OSError, ValueError, subprocess.SubprocessError):
        return None
    if kept is None:
        disk.put(key, answer)
    return found


def _ask() -> bytes:
    environment = os.environ | {"PYTHONPATH": os.pathsep.join(map(str, sys.path))}
    command = [sys.executable, "-P", "-c", _CHILD]
    done = subprocess.run(
        command, env=environment, stdin=subprocess.DEVNULL, capture_output=True, timeout=60, check=True
    )
    return done.stdout.strip().rpartition(b"\n")[2]
