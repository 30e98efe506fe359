"""Factorisations through NumPy's LAPACK. It takes a batch one matrix at a time without the GIL, so threads share it."""

from __future__ import annotations

import inspect
import math
from collections.abc import Callable
from typing import Any

import numpy as np

from ext.errors import LinAlgError
from ext.reference import numpy_linalg

_LARGEST = 64  # rows or columns. On larger matrices the library starts threads of its own.
_CALL_WORK, _WORTH_A_THREAD = 1 << 9, 1 << 19  # in multiplications
_BRIEF = ("_cholesky", "_det", "_slogdet")  # threads make these slower


def register() -> None:
    """Serve the primitives of `ext.linalg` on `cpu`."""
    numpy_linalg.register("cpu", _shared_out)


def _shared_out(function: Callable[..., Any]) -> Callable[..., Any]:
    if function.__name__ in _BRIEF:
        return function

    def call(*given: Any) -> Any:
        *args, engine = given
        *batch, m, n = args[0].shape
        count = math.prod(batch)
        threads = min(engine.properties.compute_units, count * (m * n * min(m, n) + _CALL_WORK) // _WORTH_A_THREAD)
        if min(threads, count) < 2 or max(m, n) > _LARGEST:
            return function(*args)
        try:
            parts = _in_threads(function, args, min(threads, count))
        except LinAlgError:  # it must name the matrix by its place in the whole batch
            return function(*args)
        if isinstance(parts[0], tuple):
            return tuple(_joined(each, batch) for each in zip(*parts))
        return _joined(parts, batch)

    signature, engine = (
        inspect.signature(function),
        inspect.Parameter("engine", inspect.Parameter.POSITIONAL_OR_KEYWORD),
    )
    call.__signature__ = signature.replace(parameters=[*signature.parameters.values(), engine])  # type: ignore[attr-defined]
    return call


def _in_threads(function: Callable[..., Any], args: list[Any], threads: int) -> list[Any]:
    from concurrent.futures import ThreadPoolExecutor

    own, *others = zip(
        *(
            np.array_split(x.reshape(-1, *x.shape[-2:]), threads) if isinstance(x, np.ndarray) else [x] * threads
            for x in args
        )
    )
    with ThreadPoolExecutor(threads - 1) as pool:
        pending = [pool.submit(function, *each) for each in others]
        return [function(*own), *(each.result() for each in pending)]


def _joined(parts: Any, batch: list[int]) -> Any:
    return np.concatenate(parts).reshape(*batch, *parts[0].shape[1:])
