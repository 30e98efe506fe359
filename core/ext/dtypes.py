"""Element types, and how they promote."""

from __future__ import annotations

import builtins
from functools import cached_property
from operator import attrgetter
from typing import Any, Literal

import numpy as np

from ext.errors import DTypeError

Category = Literal["void", "bool", "int", "uint", "float", "complex"]


class DType:
    """An element type. There is one object for each, and NumPy accepts it wherever it takes a dtype.

    It equals whatever its NumPy dtype equals, such as "float32" and `np.float32`, and hashes as its name does.

    >>> isinstance(ext.float16, ext.DType), ext.float16.itemsize, ext.float16 == np.float16
    (True, 2, True)
    """

    def __init__(self, name: str, category: Category, bits: int) -> None:
        self.name = name
        self.category = category
        self.bits = bits
        self.itemsize = bits // 8
        self.is_integer = category in ("int", "uint")
        self.is_float = category == "float"
        self.is_complex = category == "complex"
        self.is_narrow_float = self.is_float and bits < 32
        self._hash = name.__hash__

    @cached_property
    def dtype(self) -> np.dtype[Any]:
        """The NumPy dtype. ml_dtypes is slow to import, so only the types that need it load it."""
        if self.is_narrow_float and self.name != "float16":
            import ml_dtypes

            found: np.dtype[Any] = np.dtype(getattr(ml_dtypes, self.name))
            return found
        return np.dtype(self.name)

    def __eq__(self, other: object) -> builtins.bool:
        if isinstance(other, DType):
            return self is other
        if isinstance(other, str) and other in BY_NAME:
            return other == self.name
        if not isinstance(other, str | type | np.dtype):
            return NotImplemented
        try:
            return np.dtype(other).name == self.name
        except (TypeError, ValueError, SyntaxError):  # NumPy parses some strings as Python
            return False

    # Every launch's key holds dtypes. This way, hashing one runs no Python code.
    __hash__ = property(attrgetter("_hash"))

    def __reduce__(self) -> tuple[Any, ...]:
        return as_dtype, (self.name,)

    def __repr__(self) -> str:
        return f"ext.{self.name}"

    def __str__(self) -> str:
        return self.name


void = DType("void", "void", 0)  # what an IR statement yields; no tensor has it
bool = DType("bool", "bool", 8)
int8, int16, int32, int64 = (DType(f"int{n}", "int", n) for n in (8, 16, 32, 64))
uint8, uint16, uint32, uint64 = (DType(f"uint{n}", "uint", n) for n in (8, 16, 32, 64))
float16, float32, float64 = (DType(f"float{n}", "float", n) for n in (16, 32, 64))
bfloat16 = DType("bfloat16", "float", 16)
float8_e4m3fn = DType("float8_e4m3fn", "float", 8)
float8_e5m2 = DType("float8_e5m2", "float", 8)
complex64 = DType("complex64", "complex", 64)
complex128 = DType("complex128", "complex", 128)

ALL = (
    *(bool, int8, int16, int32, int64, uint8, uint16, uint32, uint64),
    *(float8_e4m3fn, float8_e5m2, float16, bfloat16, float32, float64, complex64, complex128),
)
BY_NAME = {dtype.name: dtype for dtype in ALL}
_PYTHON: dict[Any, DType] = {builtins.bool: bool, int: int64, float: float32, complex: complex64}
_ORDER = {"bool": 0, "int": 1, "uint": 1, "float": 2, "complex": 3}


def as_dtype(value: Any) -> DType:
    """The dtype for a name, a NumPy dtype or a Python number type.

    >>> ext.dtypes.as_dtype("float16"), ext.dtypes.as_dtype(np.int8)
    (ext.float16, ext.int8)
    """
    if isinstance(value, DType):
        return value
    if isinstance(value, type) and value in _PYTHON:
        return _PYTHON[value]
    try:
        return BY_NAME[value if isinstance(value, str) or value is None else np.dtype(value).name]  # type: ignore[index]
    except (KeyError, TypeError, ValueError):
        raise DTypeError(f"{value!r} is not a dtype of ext; use one of {', '.join(BY_NAME)}") from None


def integer(bits: int, signed: builtins.bool) -> DType:
    """The integer dtype of this width."""
    return BY_NAME[f"int{bits}" if signed else f"uint{bits}"]


def int_range(dtype: DType) -> tuple[int, int]:
    """The least and the greatest value of an integer dtype."""
    if dtype.category == "int":
        return -(1 << dtype.bits - 1), (1 << dtype.bits - 1) - 1
    return 0, (1 << dtype.bits) - 1


def fits(value: int, dtype: DType) -> builtins.bool:
    """Whether an integer dtype holds `value`."""
    low, high = int_range(dtype)
    return low <= value <= high


def component(dtype: DType) -> DType:
    """The dtype of a complex number's real and imaginary parts. Any other dtype is returned unchanged."""
    return BY_NAME[f"float{dtype.bits // 2}"] if dtype.is_complex else dtype


def complex_of(dtype: DType) -> DType:
    """The smallest complex dtype that holds a real or complex float."""
    return complex128 if component(dtype) is float64 else complex64


def widened(dtype: DType) -> DType:
    """The dtype in which values of `dtype` are computed: float32 for floats under 32 bits.

    >>> ext.dtypes.widened(ext.bfloat16)
    ext.float32
    """
    return float32 if dtype.is_narrow_float else dtype


def promote(a: DType, b: DType) -> DType:
    """The Array API's promotion, extended across categories: the higher category's dtype wins."""
    if a is b:
        return a
    if _ORDER[a.category] < _ORDER[b.category]:
        a, b = b, a
    if a.is_complex:
        return complex128 if b in (float64, complex128) else a
    if _ORDER[a.category] > _ORDER[b.category]:
        return a
    if a.category == b.category:
        return float32 if a.bits == b.bits else max(a, b, key=lambda dtype: dtype.bits)
    signed, unsigned = (a, b) if a.category == "int" else (b, a)
    if unsigned is uint64:
        raise DTypeError(f"no integer dtype holds both {a} and {b}; cast one of them")
    return integer(max(signed.bits, 2 * unsigned.bits), signed=True)


def promote_weak(dtype: DType, number: type) -> DType:
    """The dtype of a `dtype` value combined with a Python number, which never widens its own category."""
    default = _PYTHON[number]
    if _ORDER[default.category] <= _ORDER[dtype.category]:
        return dtype
    return complex_of(dtype) if default.is_complex else default
