"""Sorting unsigned words, through NumPy's SIMD quicksort. It releases the GIL, so threads share a large sort."""

from __future__ import annotations

from concurrent.futures import ThreadPoolExecutor
from typing import Any

import numpy as np
from numpy.typing import NDArray

import ext
from ext_backend_cpu.engine import CpuEngine

_WORTH_A_THREAD = 1 << 16  # words


def register() -> None:
    """Serve the op on `cpu`."""
    ext.implements("ext.sort_words", "cpu")(_sort_words)


def _halves(words: NDArray[Any]) -> list[NDArray[Any]]:
    """Two parts that can be sorted apart."""
    if len(words) > 1:
        return np.array_split(words, 2)
    words.partition(middle := words.shape[1] // 2)
    return [words[:, :middle], words[:, middle:]]


def _sort_words(words: NDArray[Any], engine: CpuEngine) -> None:
    threads = min(engine.properties.compute_units, words.size // _WORTH_A_THREAD)
    if threads < 2:
        words.sort()
        return
    with ThreadPoolExecutor(threads - 1) as pool:

        def on_all(function: Any, parts: list[NDArray[Any]]) -> list[Any]:
            others = pool.map(function, parts[1:])
            return [function(parts[0]), *others]

        parts = np.array_split(words, min(threads, len(words)))
        while 2 * len(parts) <= threads:
            parts = [half for pair in on_all(_halves, parts) for half in pair]
        on_all(np.ndarray.sort, parts)
