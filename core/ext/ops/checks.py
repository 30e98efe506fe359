"""Checks on the plain arguments that many ops share: shapes, axes, dtypes."""

from __future__ import annotations

import operator
from collections.abc import Sequence
from numbers import Complex, Integral, Real
from typing import Any

import numpy as np

from ext import dtypes
from ext.backend.device import Device
from ext.dispatch.extents import Extent
from ext.dispatch.sequences import SEQUENCES, as_tensor
from ext.dispatch.tensor import DispatchTensor
from ext.dtypes import DType
from ext.errors import DTypeError, KindMismatch, ShapeError, attributed

_NUMBERS: dict[type, type] = {bool: bool, int: Integral, float: Real, complex: Complex}


class AxisError(ShapeError, IndexError):
    """An axis that the tensor does not have. NumPy's is both a ValueError and an IndexError, too."""


def integers(subject: str, what: str, given: Any) -> tuple[int, ...]:
    """An integer or a sequence of them, as a tuple."""
    try:
        items = given if isinstance(given, Sequence) else (given,)
        return tuple([each if each.__class__ is Extent else operator.index(each) for each in items])
    except TypeError:
        raise KindMismatch(f"{subject}: {what} must be an integer or a tuple of integers, got {given!r}") from None


def shape_of(subject: str, given: Any) -> tuple[int, ...]:
    """A valid shape."""
    shape = integers(subject, "shape", given)
    if shape and min(shape) < 0:
        raise ShapeError(f"{subject}: shape {shape} has a negative extent")
    return shape


def axes_of(subject: str, given: Any, ndim: int) -> tuple[int, ...]:
    """Distinct axes, counted from 0, in the order given; all of them for None."""
    axes = tuple(range(ndim)) if given is None else integers(subject, "axis", given)
    for axis in axes:
        if not -ndim <= axis < ndim:
            raise AxisError(f"{subject}: axis {axis} is outside a tensor with {ndim} axes")
    axes = tuple(axis % ndim for axis in axes)
    if len(set(axes)) < len(axes):
        raise ShapeError(f"{subject}: {given} names an axis twice")
    return axes


def axis_of(subject: str, given: Any, ndim: int) -> int:
    """One axis, counted from 0."""
    if given is None or isinstance(given, Sequence):
        raise KindMismatch(f"{subject}: axis must be one integer, got {given!r}")
    return axes_of(subject, given, ndim)[0]


def dtype_of(subject: str, given: Any) -> DType:
    """The dtype that a name, a NumPy dtype or a Python number type stands for."""
    try:
        return dtypes.as_dtype(given)
    except DTypeError as error:
        raise attributed(error, subject) from None


def tensor(subject: str, given: Any) -> DispatchTensor:
    """Check that a value is a tensor. An op's caller does that itself, so this is for plain functions."""
    if isinstance(given, SEQUENCES):
        return as_tensor(subject, given, [])
    if not isinstance(given, DispatchTensor):
        raise KindMismatch(f"{subject}: x must be a tensor, got {type(given).__name__}; convert it with ext.asarray")
    return given


def default_integer(device: Device, signed: bool = True) -> DType:
    """int64, or int32 on a device that lacks it."""
    return dtypes.integer(64 if dtypes.int64 in device.properties.dtypes else 32, signed)


class _OnlyNumbers(DTypeError, ValueError):
    """SciPy catches this case as a `ValueError`."""


def result_type(*items: Any) -> DType:
    """The dtype that tensors, dtypes and Python numbers promote to. A Python number never widens its category.

    >>> ext.result_type(ext.float16, ext.int64, 1.0)
    ext.float16
    """
    found, numbers, integer = [], [], dtypes.int64
    for item in items:
        if isinstance(item, DispatchTensor):
            found.append(item.dtype)
            integer = default_integer(item.device)
        elif kind := _python_type(item):
            numbers.append(kind)
        elif type(item) is not np.int64:
            found.append(dtypes.as_dtype(item))
    # An np.int64 counts as the default integer, unless no dtype would hold both it and another item.
    if np.int64 in map(type, items) and not any(t.category == "uint" and t.bits >= integer.bits for t in found):
        found.append(integer)
    if not found:
        raise _OnlyNumbers("result_type needs at least one tensor or dtype")
    # floats first, since two integers may have no common dtype.
    dtype, *rest = sorted(found, key=lambda each: each.is_integer)
    for other in rest:
        dtype = dtypes.promote(dtype, other)
    for number in numbers:
        dtype = integer if dtype is dtypes.bool and number is int else dtypes.promote_weak(dtype, number)
    return dtype


def _python_type(item: Any) -> type | None:
    """Which of Python's number types a value counts as. An `IntEnum` is an int, and a `Fraction` a float."""
    if type(item) in _NUMBERS:
        return type(item)
    if isinstance(item, np.generic) and not isinstance(item, float | complex):  # np.sqrt(2) must not make it float64
        return None
    return next((kind for kind, cls in _NUMBERS.items() if isinstance(item, cls)), None)


def real(subject: str, name: str, given: Any) -> float:
    """A real number that is not a tensor."""
    if not isinstance(given, Real):
        raise KindMismatch(f"{subject}: {name} must be a real number, got {given!r}")
    return float(given)


def flag(subject: str, name: str, given: Any) -> bool:
    """A bool that is not a tensor."""
    if not isinstance(given, Integral | np.bool_):
        raise KindMismatch(f"{subject}: {name} must be True or False, got {given!r}")
    return bool(given)
