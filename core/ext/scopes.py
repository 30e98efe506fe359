"""Contexts that restore a thread's state wherever Ctrl-C strikes.

Python can raise `KeyboardInterrupt` as an `__exit__` method starts. With `contextlib.contextmanager`, the state then
stays changed for as long as a prompt keeps the traceback, and is restored in the middle of some later work.
"""

from __future__ import annotations

import functools
import io
from collections.abc import Callable, Generator
from contextlib import AbstractContextManager
from typing import Any, ParamSpec, TypeVar

P = ParamSpec("P")
T = TypeVar("T")


class _Scope(io.IOBase):
    """The base class is here for its `__exit__`, which calls `close` without running any Python code first."""

    def __init__(self, steps: Generator[Any, None, None]) -> None:
        self._steps = steps
        self.close = steps.close  # type: ignore[method-assign]

    def __enter__(self) -> Any:
        try:
            return next(self._steps)
        except BaseException:
            self._steps.close()
            raise


def scope(function: Callable[P, Generator[T, None, None]]) -> Callable[P, AbstractContextManager[T, None]]:
    """As `contextmanager`, for a generator that cleans up in a `finally` clause. It never sees the body's exception."""

    @functools.wraps(function)
    def enter(*args: P.args, **kwargs: P.kwargs) -> AbstractContextManager[T, None]:
        return _Scope(function(*args, **kwargs))

    return enter
