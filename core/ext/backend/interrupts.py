"""Holds Ctrl-C back while state that a driver shares is half changed.

Python raises `KeyboardInterrupt` only as a function starts, after a call, or as a loop repeats. So code that cannot
afford two system calls keeps its state whole instead by changing it in statements that call nothing.
"""

from __future__ import annotations

import functools
import importlib
import threading
from collections.abc import Callable
from typing import Any, ParamSpec, TypeVar

P = ParamSpec("P")
R = TypeVar("R")

_signal: Any = importlib.import_module("_signal")  # the wrappers in `signal` take ten times as long


class _Holder:
    def __init__(self, handler: Callable[..., Any]) -> None:
        self.handler = handler
        self.waiting = False

    def __call__(self, number: int, frame: Any) -> None:
        self.waiting = not self.waiting
        if not self.waiting:
            self.handler(number, frame)


def uninterrupted(function: Callable[P, R]) -> Callable[P, R]:
    """Defer Ctrl-C until the function returns. A second Ctrl-C is not deferred, so a hang can be interrupted.

    >>> @ext.backend.uninterrupted
    ... def submit(queue, command):
    ...     queue.append(command)
    ...     return len(queue)
    >>> submit([], "copy")
    1
    """

    @functools.wraps(function)
    def call(*args: P.args, **kwargs: P.kwargs) -> R:
        handler = _signal.getsignal(_signal.SIGINT)
        in_main = threading.get_ident() == threading.main_thread().ident
        if handler.__class__ is _Holder or not (in_main and callable(handler)):
            return function(*args, **kwargs)
        holder = _Holder(handler)
        try:
            _signal.signal(_signal.SIGINT, holder)
            return function(*args, **kwargs)
        finally:
            if (other := _signal.signal(_signal.SIGINT, handler)) not in (holder, handler, None):
                _signal.signal(_signal.SIGINT, other)  # the function set one of its own
            if holder.waiting:
                handler(_signal.SIGINT, None)

    return call
