"""Matrix products as single-threaded calls to NumPy's OpenBLAS, shared out by the backend's own threads.

OpenBLAS's threads spin for tens of milliseconds after a call, on the cores that the next kernel needs. They
also know nothing of a cgroup's quota, and do not spread a batch of small products.
"""

from __future__ import annotations

import ctypes
import math
import os
import struct
import sys
import threading
from functools import cache
from itertools import pairwise, product
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from ext.cache import Memo
from ext_backend_cpu import abi, toolchain
from ext_backend_cpu.engine import CpuEngine

#: Multiplications that are worth a thread. Below this, OpenBLAS starts none of its own either.
WORTH_A_THREAD = 1 << 18
_MAX_THREADS = 64  # OpenBLAS has working memory for only so many callers
_MAX_CALLS = 4096
_ARGUMENTS = 13
_PREFIXES = {"f": "s", "d": "d", "F": "c", "D": "z"}


class _Plan(NamedTuple):
    """The operands of `calls.ll`."""

    table: NDArray[np.uint8]
    parameters: bytes
    parts: int


class _Operand(NamedTuple):
    """A tile of a (0), b (1) or the result (2), by the element at which it starts in each matrix."""

    buffer: int
    start: int


class OpenBlas:
    """The library. `names` turns a symbol's plain name into the one that this build gave it."""

    def __init__(self, library: ctypes.CDLL, names: str) -> None:
        self._library = library
        self._names = names
        self._get_threads = library[names.format("openblas_get_num_threads")]
        self._set_threads = library[names.format("openblas_set_num_threads")]
        text = Path(__file__).with_name("calls.ll").read_text()
        text = text.replace("LIST_ITEMS", str(abi.LIST_ITEMS)).replace("ARRAY_DATA", str(abi.ARRAY_DATA))
        self._entry = toolchain.resident(text).address("ext_calls")
        self._plans: Memo[tuple[object, ...], _Plan] = Memo(128)
        self._lock = threading.Lock()
        self._callers = self._their_threads = 0
        if hasattr(os, "register_at_fork"):
            os.register_at_fork(after_in_child=self._after_fork)

    def multiply(self, a: NDArray[Any], b: NDArray[Any], out: NDArray[Any], engine: CpuEngine) -> bool:
        """Fill a contiguous `out`. False, with nothing done, if BLAS cannot take these layouts as they are."""
        if out.shape[-1] == 1:  # a column of results lies in memory as a row does
            a, b, out = b.mT, a.mT, out.mT
        threads = engine.properties.compute_units
        key = (a.shape, a.strides, b.shape, b.strides, a.dtype.char, threads)
        plan = self._plans.get(key) or self._plan(a, b, out, threads)
        if plan is None:
            return False
        self._plans.put(key, plan)
        # The setting is the whole process's, so it lasts only while some product is running.
        with self._lock:
            if not self._callers:
                self._their_threads = self._get_threads()
                self._set_threads(1)
            self._callers += 1
        try:
            engine.workers().run(self._entry, [a, b, out, plan.table], plan.parameters, plan.parts)
        finally:
            with self._lock:
                self._callers -= 1
                if not self._callers:
                    self._set_threads(self._their_threads)
        return True

    def _after_fork(self) -> None:
        self._lock, self._callers = threading.Lock(), 0

    def _plan(self, a: NDArray[Any], b: NDArray[Any], out: NDArray[Any], threads: int) -> _Plan | None:
        count, (m, k), n = math.prod(a.shape[:-2]), a.shape[-2:], b.shape[-1]
        threads = max(min(threads, _MAX_THREADS, count * m * n * k // WORTH_A_THREAD), 1)
        tiles = 1 if count >= 4 * threads else threads // math.gcd(count, threads)
        calls = [_arguments(a, b, rows, columns) for rows, columns in _tiles(m, n, tiles)]
        if count * len(calls) > _MAX_CALLS or not all(calls):
            return None

        words = np.zeros((count, len(calls), _ARGUMENTS), np.int64)
        positions = np.indices(a.shape[:-2]).reshape(a.ndim - 2, count)
        starts = [np.array(x.strides[:-2], np.int64) @ positions for x in (a, b, out)]
        constants = bytearray()
        for tile, arguments in enumerate(calls):
            for position, value in enumerate(arguments):
                if isinstance(value, _Operand):
                    word = (starts[value.buffer] + value.start * a.itemsize) * 4 + value.buffer
                else:
                    word = (words.nbytes + len(constants)) * 4 + 3
                    constants += _encoded(value, a.dtype).ljust(16, b"\0")
                words[:, tile, position] = word
        name = f"{_PREFIXES[a.dtype.char]}{'gemv' if m == 1 else 'gemm'}_"
        routine = ctypes.cast(self._library[self._names.format(name)], ctypes.c_void_p).value
        table = np.frombuffer(words.tobytes() + constants, np.uint8)
        return _Plan(table, struct.pack("Pq", routine, count * len(calls)), min(count * len(calls), threads))


def _encoded(value: object, dtype: np.dtype[Any]) -> bytes:
    """An argument in memory. In little-endian order, one integer serves builds with 32- and 64-bit sizes."""
    if isinstance(value, bytes):
        return value
    return np.array(value, dtype if isinstance(value, float) else np.int64).tobytes()


def _tiles(m: int, n: int, count: int) -> list[tuple[range, range]]:
    """At most `count` tiles of the result, as square as can be: each copies its share of both operands."""

    def cuts(extent: int, pieces: int) -> list[range]:
        edges = [extent * piece // pieces // 16 * 16 for piece in range(pieces)] + [extent]
        return [range(*pair) for pair in pairwise(edges) if pair[0] < pair[1]]

    options = (list(product(cuts(m, p), cuts(n, count // p))) for p in range(1, count + 1) if not count % p)
    return min(options, key=lambda tiles: (-len(tiles), len(tiles[-1][0]) + len(tiles[-1][1])))


def _fortran(x: NDArray[Any]) -> tuple[bytes, int] | None:
    """How Fortran reads the transpose of a matrix: its `trans` and leading dimension."""
    for trans, outer, inner in ((b"N", -2, -1), (b"T", -1, -2)):
        lead = x.strides[outer] // x.itemsize if x.shape[outer] > 1 else x.shape[inner]
        dense = x.strides[inner] == x.itemsize or x.shape[inner] == 1
        if dense and x.shape[inner] <= lead and max(lead, x.shape[outer]) < 1 << 31:
            return trans, lead
    return None


def _arguments(a: NDArray[Any], b: NDArray[Any], rows: range, columns: range) -> tuple[object, ...]:
    """The arguments for one tile; none if the layouts do not fit. Fortran sees it as `b.T @ a.T`."""
    left, right, k, n = _fortran(a), _fortran(b), a.shape[-1], b.shape[-1]
    if not (left and right):
        return ()
    x = _Operand(0, rows.start * a.strides[-2] // a.itemsize)
    y = _Operand(1, columns.start * b.strides[-1] // b.itemsize)
    z = _Operand(2, rows.start * n + columns.start)
    if a.shape[-2] > 1:
        return right[0], left[0], len(columns), len(rows), k, 1.0, y, right[1], x, left[1], 0.0, z, n
    shape = (len(columns), k) if right[0] == b"N" else (k, len(columns))
    return right[0], *shape, 1.0, y, right[1], x, 1 if left[0] == b"N" else left[1], 0.0, z, 1


def _holders() -> list[str]:
    """The files in which to look for the symbols of NumPy's BLAS."""
    if sys.platform == "win32":  # it does not look in the libraries that a file links
        import threadpoolctl

        loaded = [each["filepath"] for each in threadpoolctl.threadpool_info() if each["internal_api"] == "openblas"]
        return sorted(loaded, key=lambda path: Path(path).parent.name != "numpy.libs")[:1]  # SciPy has its own
    return [str(sys.modules["numpy._core._multiarray_umath"].__file__)]


@cache
def find() -> OpenBlas | None:
    """NumPy's BLAS, if that is an OpenBLAS with threads of its own, and the system can find its symbols."""
    try:
        libraries = [ctypes.CDLL(path) for path in _holders()]
    except (ImportError, KeyError, OSError):
        return None
    for library, names in product(libraries, ("scipy_{}64_", "scipy_{}", "{}64_", "{}")):
        threading_model = getattr(library, names.format("openblas_get_parallel"), None)
        if threading_model and hasattr(library, names.format("sgemm_")) and sys.byteorder == "little":
            return OpenBlas(library, names) if threading_model() == 1 else None
    return None
