"""Sorting unsigned words, through NumPy's SIMD quicksort. It releases the GIL, so threads share a large sort.

Where the core's radix sort is the faster, it declines.
"""

from __future__ import annotations

from concurrent.futures import ThreadPoolExecutor
from typing import Any

import numpy as np
from numpy.typing import NDArray

import ext
from ext_backend_cpu.engine import CpuEngine

_WORTH_A_THREAD = 1 << 16  # words
_IN_REGISTERS = 256  # words that NumPy sorts with no partition


def register() -> None:
    """Serve the op on `cpu`."""
    ext.implements("ext.sort_words", "cpu")(_sort_words)


def _halves(words: NDArray[Any]) -> list[NDArray[Any]]:
    """Two parts that can be sorted apart."""
    if len(words) > 1:
        return np.array_split(words, 2)
    words.partition(middle := words.shape[1] // 2)
    return [words[:, :middle], words[:, middle:]]


def _sort_words(words: NDArray[Any], ignored: int, engine: CpuEngine) -> Any:
    from ext_backend_cpu import toolchain

    # Zen 4 runs AVX-512's compressing store as microcode, which makes NumPy's partitions ten times slower.
    if words.shape[1] > _IN_REGISTERS and toolchain.host().cpu == "znver4":
        return NotImplemented
    threads = min(engine.properties.compute_units, words.size // _WORTH_A_THREAD)
    if threads < 2:
        return words.sort()
    with ThreadPoolExecutor(threads - 1) as pool:

        def on_all(function: Any, parts: list[NDArray[Any]]) -> list[Any]:
            others = pool.map(function, parts[1:])
            return [function(parts[0]), *others]

        parts = np.array_split(words, min(threads, len(words)))
        while 2 * len(parts) <= threads:
            parts = [half for pair in on_all(_halves, parts) for half in pair]
        on_all(np.ndarray.sort, parts)
    return None
