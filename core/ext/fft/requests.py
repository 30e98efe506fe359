"""Turns NumPy's arguments into calls of the op: the dtype, the axes, and cropping or padding to length."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from ext import dtypes, ops
from ext.cache import Memo
from ext.dispatch.tensor import DispatchTensor
from ext.errors import DTypeError, InvalidArgument, KindMismatch, ShapeError, attributed
from ext.fft.operation import transform
from ext.fft.plans import PlanCache
from ext.fft.spec import OPPOSITE, Kind
from ext.ops import checks
from ext.ops.manipulation import embed, window


class TransformFamily(NamedTuple):
    """What a function computes. The transform of a Hermitian signal is the opposite real transform, conjugated."""

    kind: Kind
    inverse: bool
    hermitian: bool = False


FAMILIES = {
    "fft": TransformFamily("c2c", False),
    "ifft": TransformFamily("c2c", True),
    "rfft": TransformFamily("r2c", False),
    "irfft": TransformFamily("c2r", True),
    "hfft": TransformFamily("c2r", True, hermitian=True),
    "ihfft": TransformFamily("r2c", False, hermitian=True),
}


class Choices(NamedTuple):
    """How an `Executor` runs its transforms. It is passed as the `cache` argument."""

    cache: PlanCache | None
    portable: bool = False


def choices_of(cache: Any) -> Choices:
    """What a `cache` argument asks for."""
    if cache is not None and not isinstance(cache, PlanCache | Choices):
        raise KindMismatch(f"fft: cache must be an ext.fft.PlanCache or None, got {type(cache).__name__}")
    return cache if isinstance(cache, Choices) else Choices(cache)


def as_tensor(subject: str, x: Any) -> DispatchTensor:
    """A dense tensor. Host data goes to the default device. Python's numbers become float64 if that device has it."""
    try:
        tensor = x if isinstance(x, DispatchTensor) else ops.asarray(x)
    except (DTypeError, InvalidArgument) as error:
        raise attributed(error, subject) from None
    if isinstance(x, list | tuple) and tensor.kind == "float" and dtypes.float64 in tensor.device.properties.dtypes:
        tensor = ops.asarray(np.asarray(x))
    if tensor.kind == "quantized":
        raise KindMismatch(f"{subject}: x is quantized; convert it with ext.quant.dequantize")
    return tensor


def as_float(subject: str, x: Any) -> DispatchTensor:
    """A tensor in single or double precision. As in NumPy, integers become double, if the device has that."""
    tensor = as_tensor(subject, x)
    double = tensor.kind != "float" and dtypes.float64 in tensor.device.properties.dtypes
    dtype = dtypes.widened(tensor.dtype) if tensor.kind == "float" else dtypes.float64 if double else dtypes.float32
    return tensor if dtype is tensor.dtype else ops.astype(tensor, dtype)


def resized(x: DispatchTensor, shape: Sequence[int]) -> DispatchTensor:
    """`x` cut, or padded with zeros, at the end of each axis."""
    if tuple(shape) == x.shape:
        return x
    kept = tuple(range(min(pair)) for pair in zip(x.shape, shape))
    cut = window(x, kept)
    return cut if cut.shape == tuple(shape) else embed(cut, tuple(shape), kept)


def _lengths(subject: str, x: DispatchTensor, s: Any, axes: Any, kind: Kind) -> list[tuple[int, int]]:
    """Each axis with the length of its transform."""
    if s is not None and not hasattr(s, "__len__"):
        raise KindMismatch(f"{subject}: s must be a sequence of integers, got {s!r}")
    given = range(-(x.ndim if s is None else len(s)), 0) if axes is None else checks.integers(subject, "axes", axes)
    found = [checks.axis_of(subject, axis, x.ndim) for axis in given]
    if s is not None and len(s) != len(found):
        raise ShapeError(f"{subject}: s={s} and axes={axes} differ in length")
    pairs = []
    for position, (axis, n) in enumerate(zip(found, [None] * len(found) if s is None else s)):
        whole = x.shape[axis]
        if n is None:
            n = 2 * (whole - 1) if kind == "c2r" and position == len(found) - 1 else whole
        else:
            (n,) = checks.integers(subject, "a length", [n])
            n = whole if n == -1 and subject[-1] in "2n" else n
        if n < 1:
            raise InvalidArgument(f"{subject}: a transform needs at least 1 point, and axis {axis} would have {n}")
        pairs.append((axis, n))
    return pairs


#: For each request that is one call of the op: its arguments, and whether the signal is Hermitian.
_direct: Memo[Any, tuple[tuple[Kind, bool, Any, tuple[int, ...], tuple[int, ...]], bool]] = Memo(1024)
_PLAIN = {int, type(None)}


def _is_plain(given: Any) -> bool:
    """Whether lengths or axes are safe to use in a cache key, in which 1.0 and True would equal 1."""
    return given is None or (given.__class__ is tuple and _PLAIN.issuperset(map(type, given)))


def run(subject: str, x: Any, s: Any, axes: Any, norm: Any, cache: Any, out: Any) -> DispatchTensor:
    """The function called `subject`, over any number of axes."""
    usual = x.__class__ is DispatchTensor and out is None and (norm is None or norm.__class__ is str)
    key = (subject, x._layout, s, axes, norm) if usual and _is_plain(s) and _is_plain(axes) else None
    if cache is None and (known := _direct.get(key)):
        arguments, conjugated = known
        found = transform(ops.conj(x) if conjugated and arguments[0] == "c2r" else x, *arguments, False, None)
        return ops.conj(found) if conjugated and arguments[0] == "r2c" else found
    (kind, inverse, hermitian), (cache, portable) = FAMILIES[subject.rstrip("2n")], choices_of(cache)
    if norm is not None and (not isinstance(norm, str) or norm not in OPPOSITE):
        raise InvalidArgument(f"{subject}: norm={norm!r} is unknown; use 'backward', 'ortho' or 'forward'")
    scaling: Any = OPPOSITE[norm or "backward"] if hermitian else norm or "backward"
    tensor = as_float(subject, x)
    if kind == "r2c" and tensor.dtype.is_complex:
        raise DTypeError(f"{subject} needs real input, got {tensor.dtype}; take ext.real, or use fft")
    pairs = _lengths(subject, tensor, s, axes, kind)
    if not pairs and kind != "c2c":
        raise checks.AxisError(f"{subject} needs at least one axis")
    # An axis may be named twice. NumPy takes the axes from last to first, but the reverse for a real inverse.
    calls: list[dict[int, int]] = []
    for axis, n in pairs if kind == "c2r" else pairs[::-1]:
        calls += [{}] * (not calls or axis in calls[-1])
        calls[-1][axis] = n
    if hermitian and kind == "c2r":
        tensor = ops.conj(tensor)
    given = tensor if tensor.dtype is getattr(x, "dtype", None) else None
    for call in calls:
        own = kind if call is calls[-1 if kind == "c2r" else 0] else "c2c"
        along, lengths = zip(*list(call.items())[:: 1 if kind == "c2r" else -1])
        extents = call | {along[-1]: lengths[-1] // 2 + 1} if own == "c2r" else call
        tensor = resized(tensor, [extents.get(axis, n) for axis, n in enumerate(tensor.shape)])
        if own != "r2c" and not tensor.dtype.is_complex:
            tensor = ops.astype(tensor, dtypes.complex_of(tensor.dtype))
        if key and tensor is given and len(calls) == 1:
            _direct.put(key, ((own, inverse, scaling, along, lengths), hermitian))
        tensor = transform(tensor, own, inverse, scaling, along, lengths, portable, cache)
    tensor = ops.conj(tensor) if hermitian and kind == "r2c" else tensor if calls else ops.asarray(tensor, copy=True)
    return tensor if out is None else _written(subject, out, tensor)


def _written(subject: str, out: Any, result: DispatchTensor) -> DispatchTensor:
    if not isinstance(out, DispatchTensor) or out.kind != "float":
        raise KindMismatch(f"{subject}: out must be a float or complex tensor")
    if out.shape != result.shape:
        raise ShapeError(f"{subject}: out has shape {out.shape}, and the result {result.shape}")
    out[...] = result
    return out
