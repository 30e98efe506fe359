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
    """The base of every error that `ext` raises.

    >>> try:
    ...     ext.ones(2) + ext.ones(3)
    ... except ext.ExtError as error:
    ...     print(type(error).__name__)
    ShapeError
    """


class SpecError(ExtError, TypeError):
    """An op, implementation, rule, struct or kernel is declared wrongly.

    >>> ext.fft.register("ndarray", "not a capability")
    Traceback (most recent call last):
    ext.errors.SpecError: ...
    """


class KindMismatch(ExtError, TypeError):
    """A value is not of the kind that its parameter declares.

    >>> ext.nn.embedding(ext.ones(2), ext.ones((4, 8)))
    Traceback (most recent call last):
    ext.errors.KindMismatch: ...
    """


class DTypeError(ExtError, TypeError):
    """A dtype is unknown, or the operation is not defined for it.

    >>> ext.zeros(2, dtype="float7")
    Traceback (most recent call last):
    ext.errors.DTypeError: ...
    """


class InvalidArgument(ExtError, ValueError):
    """An argument has the right type and a value that cannot be used.

    >>> ext.arange(0, 4, 0)
    Traceback (most recent call last):
    ext.errors.InvalidArgument: ...
    """


class FileError(ExtError, OSError, ValueError):
    """A file cannot be read or written, or is not what it should be.

    >>> ext.quant.load("missing.safetensors")
    Traceback (most recent call last):
    ext.errors.FileError: ...
    """


class ShapeError(InvalidArgument):
    """Shapes or axes do not fit together.

    >>> ext.ones((2, 3)) @ ext.ones((2, 3))
    Traceback (most recent call last):
    ext.errors.ShapeError: ...
    """


class LinAlgError(InvalidArgument, np.linalg.LinAlgError):
    """A matrix is singular, or not positive definite. SciPy and scikit-learn catch it as NumPy's error.

    >>> ext.linalg.inv(ext.zeros((2, 2)))
    Traceback (most recent call last):
    ext.errors.LinAlgError: ...
    """


class OutOfBounds(ExtError, IndexError):
    """An index lies outside its axis.

    >>> ext.ones(3)[5]
    Traceback (most recent call last):
    ext.errors.OutOfBounds: ...
    """


class AssertionFailed(ExtError, AssertionError):
    """An `assert` in a kernel failed at run time.

    >>> @kl.kernel
    ... def check(x: kl.In):
    ...     assert x[kl.global_id()] > 0
    >>> check.launch(ext.zeros(1, device="ndarray"), threads=1)
    Traceback (most recent call last):
    ext.errors.AssertionFailed: ...
    """


class DataRace(ExtError, RuntimeError):
    """The interpreter found two unordered accesses to one element, or a read of shared memory that nothing wrote.

    >>> @kl.kernel
    ... def race(out: kl.Out):
    ...     out[0] = kl.global_id()
    >>> race.launch(ext.zeros(1, device="ndarray"), threads=2)
    Traceback (most recent call last):
    ext.errors.DataRace: ...
    """


class DeviceMismatch(ExtError, ValueError):
    """The tensors of one call live on different devices.

    >>> ext.ones(2, device="ndarray") + ext.ones(2, device="meta")
    Traceback (most recent call last):
    ext.errors.DeviceMismatch: ...
    """


class TrackingMismatch(ExtError, ValueError):
    """The tensors of one call are tracked in ways that cannot be combined.

    >>> @ext.extension(autodiff=True, strict_tracking=True)
    ... class Strict:
    ...     @staticmethod
    ...     def add(a: ext.FloatTensor, b: ext.FloatTensor) -> ext.FloatTensor:
    ...         return a + b
    >>> Strict.add(ext.ones(2).track(), ext.ones(2))
    Traceback (most recent call last):
    ext.errors.TrackingMismatch: ...
    """


class Unsupported(ExtError, NotImplementedError):
    """The backend cannot run this op, dtype or feature.

    >>> @ext.op
    ... def unwritten(x: ext.FloatTensor) -> ext.FloatTensor: ...
    >>> unwritten(ext.ones(2))
    Traceback (most recent call last):
    ext.errors.Unsupported: ...
    """


class NotShareable(ExtError, BufferError):
    """Memory cannot be shared between `ext` and another library without a copy.

    >>> np.from_dlpack(ext.ones(2, device="meta"))
    Traceback (most recent call last):
    ext.errors.NotShareable: ...
    """


class NoGradient(ExtError, RuntimeError):
    """A gradient was asked for and cannot be given.

    >>> w = ext.ones(2).track()
    >>> w[0] = 5
    Traceback (most recent call last):
    ext.errors.NoGradient: ...
    """


class Overwritten(NoGradient):
    """A tensor that was saved for the backward pass has since been modified.

    >>> w = ext.ones(2).track()
    >>> loss = ext.sum(w * w)
    >>> w.detach()[0] = 5
    >>> ext.gradients(loss)
    Traceback (most recent call last):
    ext.errors.Overwritten: ...
    """


class TracingError(ExtError, RuntimeError):
    """A function under `ext.jit` did something that a replay could not repeat.

    >>> ext.jit(lambda x: x if x.sum().item() > 0 else -x)(ext.ones(2))
    Traceback (most recent call last):
    ext.errors.TracingError: ...
    """


class BackendUnavailable(ExtError, RuntimeError):
    """The backend or device is not installed, failed to load, or has been closed.

    >>> ext.device("ndarray:7")
    Traceback (most recent call last):
    ext.errors.BackendUnavailable: ...
    """


class BackendMismatch(ExtError, ValueError):
    """A compiler was asked for on a graphics API that it does not serve.

    >>> ext.device("auto", api="vulkan", compiler="msl")
    Traceback (most recent call last):
    ext.errors.BackendMismatch: ...
    """


class DeviceError(ExtError, RuntimeError):
    """The driver reported a failure.

    >>> try:
    ...     ext.device().synchronize()  # a fault in a queued kernel shows here
    ... except ext.errors.DeviceError as error:
    ...     print("the driver failed:", error)
    """


class OutOfMemory(ExtError, MemoryError):
    """The device cannot allocate this much, even after its pool was trimmed.

    >>> try:
    ...     batch = ext.zeros((1024, 64))
    ... except ext.errors.OutOfMemory:
    ...     batch = ext.zeros((256, 64))
    """


class ResourceLimit(ExtError, ValueError):
    """A launch or allocation needs more of something than the device has.

    >>> @kl.kernel
    ... def fill(out: kl.Out):
    ...     out[kl.global_id()] = 1
    >>> fill.launch(ext.zeros(4), groups=1, group=1 << 20)
    Traceback (most recent call last):
    ext.errors.ResourceLimit: ...
    """

    @classmethod
    def over(cls, subject: str, resource: str, needed: int, limit: int) -> ResourceLimit:
        """The error for `subject` needing `needed` of `resource`, where `limit` is the most allowed."""
        return cls(f"{subject}: needs {needed} {resource}, and the device allows {limit}")


class Refusal(ExtError, ValueError):
    """An operand is laid out in a way that cannot be read. `reason` is a stable code.

    >>> ext.tiles.Operand(ext.ones((2, 8)), "n, k", packing="int4")  # packed values need uint32 words
    Traceback (most recent call last):
    ext.errors.Refusal: ...
    """

    def __init__(self, message: str, reason: str = "", **numbers: Any) -> None:
        super().__init__(message)
        self.reason = reason
        self.numbers = numbers


class RemoteError(ExtError, ConnectionError):
    """A remote device cannot be reached, or broke the protocol.

    >>> try:
    ...     total = ext.ones(4).sum().item()  # on a remote device, a read waits for the server
    ... except ext.errors.RemoteError as error:
    ...     print("the server is gone:", error)
    """


class CompileError(ExtError, TypeError):
    """A kernel cannot be compiled. `trace` holds (file, line) pairs, outermost call first.

    >>> @kl.kernel
    ... def sort(x: kl.InOut):
    ...     x[0] = sorted([x[0], x[1]])[0]
    >>> sort.launch(ext.zeros(2), threads=1)
    Traceback (most recent call last):
    ext.errors.CompileError: ...
    """

    def __init__(self, message: str, trace: tuple[tuple[str, int], ...] = ()) -> None:
        super().__init__(message)
        self.message = message
        self.trace = trace

    def __str__(self) -> str:
        return self.message + show_lines(self.trace)


def attributed(error: ExtError, name: str) -> ExtError:
    """The error, with a message that names the op that the user called instead of an inner op."""
    message = re.sub(r"^\w+: ", "", str(error))
    error.args = (message if message.startswith(f"{name} ") else f"{name}: {message}",)
    return error


def show_lines(trace: tuple[tuple[str, int], ...]) -> str:
    """Source lines in the style of a traceback, with the middle of a long trace left out."""
    shown = trace if len(trace) <= 8 else trace[:4] + trace[-4:]
    return "".join(
        f'\n  File "{file}", line {line}\n    {linecache.getline(file, line).strip()}' for file, line in shown
    )
