"""Compiles and loads IR, through the engine's cache and the disk cache. Both are keyed by a hash of the IR."""

from __future__ import annotations

import hashlib
import time
from typing import Any, NamedTuple

from ext import debug
from ext.backend.engine import Engine
from ext.cache import DiskCache
from ext.compiler import Compiler, Kernel, serial


class _Loaded(NamedTuple):
    program: Any


def program_for(kernel: Kernel, engine: Engine, compiler: Compiler) -> Any:
    """The program that runs `kernel` on an engine."""
    compiler.check(kernel)
    if debug.level >= debug.IR:
        debug.log(f"thread IR of {kernel.name}:\n{serial.listing(kernel)}")
    if debug.level >= debug.SOURCE:
        debug.log(f"{compiler.language} source of {kernel.name}:\n{compiler.source(kernel)}")
    if not compiler.cacheable:
        return engine.load(kernel, compiler.compile(kernel))
    key = hashlib.sha256((compiler.fingerprint + serial.digest(kernel)).encode()).hexdigest()
    loaded = engine.cache.get("programs", key, _Loaded)
    if loaded is None:
        start, disk = time.perf_counter(), DiskCache.from_environment()
        code = cached = disk.get(key)
        if code is None:
            code = compiler.compile(kernel)
            disk.put(key, code)
        loaded = _Loaded(engine.load(kernel, code))
        engine.cache.put("programs", key, loaded, len(code))
        if debug.level:
            how = "compiled" if cached is None else "loaded from the disk cache"
            debug.log(f"{kernel.name} {how} in {(time.perf_counter() - start) * 1e3:.1f} ms")
    return loaded.program
