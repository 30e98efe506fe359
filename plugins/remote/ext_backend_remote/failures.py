"""Exceptions as `Failure` messages, and back."""

from __future__ import annotations

import contextlib

from ext.errors import Refusal, RemoteError
from ext_backend_remote.protocol import Failure
from ext_backend_remote.values import loaded_class

_MAX_MESSAGE = 8192


def failure_of(error: BaseException, origin: str = "") -> Failure:
    """An exception's classes and message. Its traceback is not sent."""
    classes = [(cls.__module__, cls.__qualname__) for cls in type(error).__mro__ if issubclass(cls, Exception)]
    quoted = isinstance(error, KeyError) and len(error.args) == 1  # its str() is a repr
    message = str(error.args[0] if quoted else error)[:_MAX_MESSAGE].encode(errors="backslashreplace").decode()
    details = None
    if isinstance(error, Refusal):
        details = [error.reason, {name: n for name, n in error.numbers.items() if type(n) in (int, float, str)}]
    return Failure(classes, message, origin[:256], details)


def error_of(failure: Failure, place: str) -> Exception:
    """Rebuild the exception, in its own class if this process has that, else in the nearest base class."""
    error = _rebuilt(failure)
    if isinstance(error, Refusal) and failure.details:
        error.reason, error.numbers = failure.details
    if failure.origin:
        error.add_note(f"raised by {failure.origin} on {place}")
    return error


def _rebuilt(failure: Failure) -> Exception:
    for position, (module, name) in enumerate(failure.classes):
        cls = loaded_class(module, name)
        if cls is not None and issubclass(cls, Exception) and cls is not Exception:
            with contextlib.suppress(Exception):  # its constructor takes more than a message
                return cls(f"{failure.classes[0][1]}: {failure.message}" if position else failure.message)
    return RemoteError(": ".join([*(name for _, name in failure.classes[:1]), failure.message]))
