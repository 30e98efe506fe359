"""The error tree: every error derives from `ExtError` and from the built-in that a user would catch."""

from __future__ import annotations

import linecache
import re
from typing import Any

import numpy as np

__all__ = [
    "AssertionFailed",
    "BackendMismatch",
    "BackendUnavailable",
    "CompileError",
    "DTypeError",
    "DataRace",
    "DeviceError",
    "DeviceMismatch",
    "ExtError",
    "FileError",
    "InvalidArgument",
    "KindMismatch",
    "LinAlgError",
    "NoGradient",
    "NotShareable",
    "OutOfBounds",
    "OutOfMemory",
    "Overwritten",
    "TracingError",
    "Refusal",
    "RemoteError",
    "ResourceLimit",
    "ShapeError",
    "SpecError",
    "TrackingMismatch",
    "Unsupported",
]


class ExtError(Exception):
    """The base of every error that `ext` raises."""


class SpecError(ExtError, TypeError):
    """An op, implementation, rule, struct or kernel is declared wrongly."""


class KindMismatch(ExtError, TypeError):
    """A value is not of the kind that its parameter declares."""


class DTypeError(ExtError, TypeError):
    """A dtype is unknown, or the operation is not defined for it."""


class InvalidArgument(ExtError, ValueError):
    """An argument has the right type and a value that cannot be used."""


class FileError(ExtError, OSError, ValueError):
    """A file cannot be read or written, or is not what it should be."""


class ShapeError(InvalidArgument):
    """Shapes or axes do not fit together."""


class LinAlgError(InvalidArgument, np.linalg.LinAlgError):
    """A matrix is singular, or not positive definite. SciPy and scikit-learn catch it as NumPy's error."""


class OutOfBounds(ExtError, IndexError):
    """An index lies outside its axis."""


class AssertionFailed(ExtError, AssertionError):
    """An `assert` in a kernel failed at run time."""


class DataRace(ExtError, RuntimeError):
    """The interpreter found two unordered accesses to one element, or a read of shared memory that nothing wrote."""


class DeviceMismatch(ExtError, ValueError):
    """The tensors of one call live on different devices."""


class TrackingMismatch(ExtError, ValueError):
    """The tensors of one call are tracked in ways that cannot be combined."""


class Unsupported(ExtError, NotImplementedError):
    """The backend cannot run this op, dtype or feature."""


class NotShareable(ExtError, BufferError):
    """Memory cannot pass between `ext` and another library as it is."""


class NoGradient(ExtError, RuntimeError):
    """A gradient was asked for and cannot be given."""


class Overwritten(NoGradient):
    """A tensor kept for the backward pass has been written to since."""


class TracingError(ExtError, RuntimeError):
    """A function under `ext.jit` did something that a replay could not repeat."""


class BackendUnavailable(ExtError, RuntimeError):
    """The backend or device is not installed, failed to load, or has been closed."""


class BackendMismatch(ExtError, ValueError):
    """A compiler was asked for on a graphics API that it does not serve."""


class DeviceError(ExtError, RuntimeError):
    """The driver reported a failure."""


class OutOfMemory(ExtError, MemoryError):
    """The device cannot allocate this much, even after its pool was trimmed."""


class ResourceLimit(ExtError, ValueError):
    """A launch or allocation needs more of something than the device has."""

    @classmethod
    def over(cls, subject: str, resource: str, needed: int, limit: int) -> ResourceLimit:
        """The error for `subject` needing `needed` of `resource`, where `limit` is the most allowed."""
        return cls(f"{subject}: needs {needed} {resource}, and the device allows {limit}")


class Refusal(ExtError, ValueError):
    """An operand is laid out in a way that cannot be read. `reason` is a stable code."""

    def __init__(self, message: str, reason: str = "", **numbers: Any) -> None:
        super().__init__(message)
        self.reason = reason
        self.numbers = numbers


class RemoteError(ExtError, ConnectionError):
    """A remote device cannot be reached, or broke the protocol."""


class CompileError(ExtError, TypeError):
    """A kernel cannot be compiled. `trace` holds (file, line) pairs, outermost call first."""

    def __init__(self, message: str, trace: tuple[tuple[str, int], ...] = ()) -> None:
        super().__init__(message)
        self.message = message
        self.trace = trace

    def __str__(self) -> str:
        return self.message + show_lines(self.trace)


def attributed(error: ExtError, name: str) -> ExtError:
    """The error, with a message that opens with the op that the user called, not with one that it is made of."""
    message = re.sub(r"^\w+: ", "", str(error))
    error.args = (message if message.startswith(f"{name} ") else f"{name}: {message}",)
    return error


def show_lines(trace: tuple[tuple[str, int], ...]) -> str:
    """Source lines in the style of a traceback, with the middle of a long trace left out."""
    shown = trace if len(trace) <= 8 else trace[:4] + trace[-4:]
    return "".join(
        f'\n  File "{file}", line {line}\n    {linecache.getline(file, line).strip()}' for file, line in shown
    )
