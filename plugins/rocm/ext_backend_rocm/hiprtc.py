"""hiprtc, in a process of its own.

It crashes on an architecture that it does not know, and its LLVM can clash with the one in a Mesa driver that
this process has loaded.
"""

from __future__ import annotations

import ctypes
import functools
import os
import subprocess
import sys
from collections.abc import Sequence

from ext.errors import BackendUnavailable, CompileError
from ext_cupy_engine.rtc import RuntimeCompiler

_UNAVAILABLE = 3  # the child's exit status


@functools.cache
def version() -> str:
    """The library's version."""
    return _in_child([], "").decode()


def build(source: str, options: Sequence[str], name: str) -> bytes:
    """The code object for one translation unit."""
    return _in_child([name, *options], source)


def _in_child(arguments: Sequence[str], source: str) -> bytes:
    command = [sys.executable, "-P", "-m", __name__, *arguments]
    environment = {**os.environ, "PYTHONPATH": os.pathsep.join(sys.path)}
    done = subprocess.run(command, input=source.encode(), env=environment, capture_output=True, check=False)
    message = done.stderr.decode(errors="replace").strip()
    if done.returncode == _UNAVAILABLE:
        raise BackendUnavailable(message)
    if done.returncode < 0:
        raise CompileError(f"hiprtc crashed on {' '.join(arguments)}; this ROCm may lack the architecture\n{message}")
    if done.returncode:
        raise CompileError(message)
    return done.stdout


def _load() -> RuntimeCompiler:
    """From `ROCM_PATH`, this environment, /opt/rocm or the system's library path."""
    roots = filter(None, (os.environ.get("ROCM_PATH"), sys.prefix, "/opt/rocm"))
    folders = [*(os.path.join(root, "lib") for root in roots), ""]
    for path in (os.path.join(folder, name) for folder in folders for name in ("libhiprtc.so.7", "libhiprtc.so.6")):
        try:
            return RuntimeCompiler(ctypes.CDLL(path), "hiprtc", "Code")
        except OSError as error:
            if os.path.exists(path):
                raise BackendUnavailable(f"hiprtc cannot be loaded: {error}") from error
    raise BackendUnavailable("hiprtc was not found; install ROCm, and set ROCM_PATH if it is not in /opt/rocm")


def _main(arguments: Sequence[str]) -> int:
    # The library logs to standard output too, so the result goes out through a copy of it.
    with os.fdopen(os.dup(1), "wb") as result:
        os.dup2(2, 1)
        try:
            library = _load()
            code = library.compile(sys.stdin.read(), arguments[1:], arguments[0]) if arguments else None
        except (BackendUnavailable, CompileError) as error:
            print(error, file=sys.stderr)
            return _UNAVAILABLE if isinstance(error, BackendUnavailable) else 1
        result.write(code or str(library.version).encode())
    return 0


if __name__ == "__main__":
    sys.exit(_main(sys.argv[1:]))
