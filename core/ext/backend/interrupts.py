"""Defers Ctrl-C during critical sections, such as updates to state that a driver shares.

Python raises `KeyboardInterrupt` only as a function starts, after a call, or as a loop repeats. So code that cannot
afford two system calls keeps its state whole instead by changing it in statements that call nothing.
"""

from __future__ import annotations

import functools
import importlib
import sys
import threading
import traceback
from collections.abc import Callable, Generator
from types import FrameType
from typing import Any, ParamSpec, TypeVar

from ext.scopes import scope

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


class HookGuard:
    """Keeps Ctrl-C out of a profiling hook.

    A hook runs before every call of a C function. An exception there would skip that call, even a lock's release. So
    Ctrl-C waits, and the hook must `deliver` it when a Python function starts. A second Ctrl-C does not wait.
    """

    def __init__(self, *hooks: Callable[..., Any]) -> None:
        self._hooks = {hook.__code__ for hook in hooks}
        self._handler: Any = None
        self.waiting = False

    def __call__(self, number: int, frame: FrameType | None) -> None:
        callers = traceback.walk_stack(frame) if frame else ()
        self.waiting = not self.waiting and any(each.f_code in self._hooks for each, _ in callers)
        if not self.waiting:
            self._handler(number, frame)

    def deliver(self) -> None:
        """Handle the Ctrl-C that is waiting."""
        self(_signal.SIGINT, None)

    @scope
    def guarding(self) -> Generator[None, None, None]:
        """A context in which this handles Ctrl-C. The hook is set and removed inside it."""
        self._handler = handler = _signal.getsignal(_signal.SIGINT)
        if not (_is_main_thread() and callable(handler)):
            yield
            return
        self._hooks.add(sys._getframe().f_code)  # `signal` runs pending handlers first, and must not fail below
        try:
            _signal.signal(_signal.SIGINT, self)
            yield
        finally:
            _restore(handler, self)
            if self.waiting:
                self.deliver()


def _restore(handler: Any, ours: Any) -> None:
    """Put a handler back in place of ours, unless the guarded code has set one of its own."""
    if (other := _signal.signal(_signal.SIGINT, handler)) not in (ours, handler, None):
        _signal.signal(_signal.SIGINT, other)


def _is_main_thread() -> bool:
    return threading.get_ident() == threading.main_thread().ident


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
        if handler.__class__ is _Holder or not (_is_main_thread() and callable(handler)):
            return function(*args, **kwargs)
        holder = _Holder(handler)
        try:
            _signal.signal(_signal.SIGINT, holder)
            return function(*args, **kwargs)
        finally:
            _restore(handler, holder)
            if holder.waiting:
                handler(_signal.SIGINT, None)

    return call
