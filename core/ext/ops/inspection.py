"""What the Array API asks about dtypes and devices."""

from __future__ import annotations

from typing import Any, NamedTuple

import numpy as np

from ext import dtypes
from ext.backend import lookup
from ext.backend.device import Device
from ext.dispatch.tensor import DispatchTensor
from ext.dtypes import DType
from ext.errors import DTypeError, InvalidArgument
from ext.ops import checks
from ext.ops.creation import Where

_KINDS = {
    "bool": ("bool",),
    "signed integer": ("int",),
    "unsigned integer": ("uint",),
    "integral": ("int", "uint"),
    "real floating": ("float",),
    "complex floating": ("complex",),
    "numeric": ("int", "uint", "float", "complex"),
}


def _dtype_of(given: Any) -> DType:
    return given.dtype if isinstance(given, DispatchTensor) else dtypes.as_dtype(given)


def isdtype(dtype: DType, kind: DType | str | tuple[DType | str, ...]) -> bool:
    """Whether a dtype is another, or of a kind such as "integral" or "real floating", or any of several of those.

    >>> ext.isdtype(ext.uint8, "integral"), ext.isdtype(ext.uint8, "real floating")
    (True, False)
    """
    if isinstance(kind, tuple):
        return any([isdtype(dtype, each) for each in kind])  # noqa: C419 - every kind is checked
    if isinstance(kind, str) and kind not in _KINDS:
        raise InvalidArgument(f"isdtype: the kind {kind!r} is unknown; use one of {', '.join(map(repr, _KINDS))}")
    own = dtypes.as_dtype(dtype)
    return own.category in _KINDS[kind] if isinstance(kind, str) else own is dtypes.as_dtype(kind)


def can_cast(from_: DType | DispatchTensor, to: DType, /) -> bool:
    """Whether promotion takes one dtype to another of its own kind: bools, integers, or floats real and complex.

    >>> ext.can_cast(ext.int8, ext.int32), ext.can_cast(ext.int32, ext.int8)
    (True, False)
    """
    source, target = _dtype_of(from_), dtypes.as_dtype(to)
    alike = any(
        isdtype(source, kind) and isdtype(target, kind)
        for kind in ("bool", "integral", ("real floating", "complex floating"))
    )
    mixed_signs = source.category != target.category and dtypes.uint64 in (source, target)
    return alike and not mixed_signs and dtypes.promote(source, target) is target


class FloatInfo(NamedTuple):
    """What `finfo` returns."""

    bits: int
    eps: float
    max: float
    min: float
    smallest_normal: float
    dtype: DType


class IntegerInfo(NamedTuple):
    """What `iinfo` returns."""

    bits: int
    max: int
    min: int
    dtype: DType


def finfo(type: DType | DispatchTensor, /) -> FloatInfo:
    """The limits of a float dtype, or of each part of a complex one.

    >>> ext.finfo(ext.float16).max
    65504.0
    """
    dtype = dtypes.component(_dtype_of(type))
    if not dtype.is_float:
        raise DTypeError(f"finfo needs a float or complex dtype, got {dtype}; use ext.iinfo")
    if dtype.dtype.type.__module__ == "numpy":
        found: Any = np.finfo(dtype.dtype)
    else:
        import ml_dtypes

        found = ml_dtypes.finfo(dtype.dtype)  # type: ignore[no-untyped-call]
    return FloatInfo(
        dtype.bits, float(found.eps), float(found.max), float(found.min), float(found.smallest_normal), dtype
    )


def iinfo(type: DType | DispatchTensor, /) -> IntegerInfo:
    """The limits of an integer dtype.

    >>> ext.iinfo(ext.int8).min
    -128
    """
    dtype = _dtype_of(type)
    if not dtype.is_integer:
        raise DTypeError(f"iinfo needs an integer dtype, got {dtype}; use ext.finfo")
    low, high = dtypes.int_range(dtype)
    return IntegerInfo(dtype.bits, high, low, dtype)


class NamespaceInfo:
    """What `__array_namespace_info__` returns."""

    def capabilities(self) -> dict[str, Any]:
        """Which optional parts of the standard are supported."""
        return {"boolean indexing": True, "data-dependent shapes": True, "max dimensions": 64}

    def default_device(self) -> Device:
        """The device of a tensor that is made with no `device=`."""
        return lookup.device()

    def default_dtypes(self, *, device: Where = None) -> dict[str, DType]:
        """The dtypes that Python's numbers and indices get."""
        integer = checks.default_integer(lookup.device(device))
        return {
            "real floating": dtypes.float32,
            "complex floating": dtypes.complex64,
            "integral": integer,
            "indexing": integer,
        }

    def devices(self) -> tuple[Device, ...]:
        """Every device that can compute."""
        return tuple(lookup.devices())

    def dtypes(self, *, device: Where = None, kind: str | tuple[str, ...] | None = None) -> dict[str, DType]:
        """The standard's dtypes that a device has, by name. It leaves out floats under 32 bits."""
        held = lookup.device(device).properties.dtypes
        standard = (each for each in dtypes.ALL if each in held and not each.is_narrow_float)
        return {each.name: each for each in standard if kind is None or isdtype(each, kind)}


def __array_namespace_info__() -> NamespaceInfo:
    """The Array API's inspection functions.

    >>> ext.__array_namespace_info__().default_dtypes()["real floating"]
    ext.float32
    """
    return NamespaceInfo()
