"""Whether this process may use AMX: Linux must allow it, and the processor must reproduce a known product."""

from __future__ import annotations

import ctypes
import warnings
from functools import cache

import numpy as np

from ext_backend_cpu import toolchain
from ext_backend_cpu.codegen import amx
from ext_backend_cpu.codegen.text import I32, POINTER, Function, Globals, Value
from ext_backend_cpu.targets import Target

_SYS_ARCH_PRCTL, _ARCH_REQ_XCOMP_PERM, _XFEATURE_XTILEDATA = 158, 0x1023, 18


@cache
def enable(target: Target) -> bool:
    """Asked when a product first wants AMX, since the permission makes every signal frame of the process larger."""
    if not _request_permission():
        return False
    if not (right := _multiplies_correctly(target)):
        message = "AMX got a test product wrong on this processor, so the cpu backend will not use it; please report it"
        warnings.warn(message, RuntimeWarning, stacklevel=1)
    return right


def _request_permission() -> bool:
    """It holds for all threads, and for forked children. Without it, loading a tile raises SIGILL."""
    arguments = map(ctypes.c_long, (_SYS_ARCH_PRCTL, _ARCH_REQ_XCOMP_PERM, _XFEATURE_XTILEDATA))
    return bool(ctypes.CDLL(None).syscall(*arguments) == 0)


def _multiplies_correctly(target: Target) -> bool:
    """Runs the code that kernels use, through every tile register, on random bytes."""
    count, rng = len(amx.ACCUMULATORS), np.random.default_rng(0)
    a = rng.integers(256, size=(amx.ROWS, count, amx.DEPTH), dtype=np.uint8)
    b = rng.integers(-128, 128, size=(count, amx.DEPTH // 4, amx.ROWS, 4), dtype=np.int8)
    out = np.ones((count, amx.ROWS, amx.ROWS), np.int32)
    f, pointers = Function(Globals()), [Value(POINTER, name) for name in ("%out", "%a", "%b")]
    with amx.configured(f):
        for n in range(count):
            steps = (out.strides[0], a.strides[1], b.strides[0])
            own, left, right = (f.offset(each, I32, n * step // 4) for each, step in zip(pointers, steps))
            amx.dot(f, n, own, left, right, a.strides[0] // 4)
    text = "\n".join([f.text("check", pointers, "noinline"), *f.globals, "attributes #0 = {nounwind}"])
    image = toolchain.Image(toolchain.object_code(text, target))
    ctypes.CFUNCTYPE(None, *[ctypes.c_void_p] * 3)(image.address("check"))(*(each.ctypes.data for each in (out, a, b)))
    words = a.reshape(amx.ROWS, count, -1, 4).astype(np.int32)
    return np.array_equal(out, np.einsum("inwk,nwjk->nij", words, b.astype(np.int32)))
