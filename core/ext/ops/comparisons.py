"""The comparisons. An integer is compared with a float by value, although float32 cannot hold every int32."""

from __future__ import annotations

import math
from collections.abc import Sequence
from numbers import Integral, Real
from typing import Any, Literal

import numpy as np

from ext import dtypes
from ext.compiler.ir import const
from ext.dispatch.tensor import BoolTensor, DispatchTensor
from ext.dtypes import DType
from ext.lang.frontend import values
from ext.lang.frontend.functions import Builtin
from ext.lang.frontend.operators import operate, select
from ext.lang.frontend.values import Complex
from ext.ops.ufuncs import Ufunc, ufunc

Rounding = Literal["up", "down"] | None


def _compare(opcode: str, a: Any, b: Any) -> Any:
    """Rounding an integer to a float keeps its order, but may create a tie. The integers then break the tie."""
    rounded, first, second = operate(opcode, a, b), values.dtype_of(a), values.dtype_of(b)
    (integer, whole), (number, other) = ((a, first), (b, second))[:: 1 if first.is_integer else -1]
    if not whole.is_integer or whole.bits < 32 or dtypes.component(other) is not dtypes.float32:
        return rounded
    real = number.real if isinstance(number, Complex) else number
    exact = operate(opcode, *(integer, values.cast(real, whole))[:: 1 if first is whole else -1])
    saturated = operate("le", float(dtypes.int_range(whole)[1] + 1), real)
    if_saturated = opcode == "ne" or (opcode != "eq" and first is whole)
    return select(operate("eq", a, b), select(saturated, if_saturated, exact), rounded)


@Builtin
def exactly_less(a: Any, b: Any) -> Any:
    """`a < b` in a kernel, with the semantics of `ext.less`."""
    return _compare("lt", a, b)


def stand_in(number: Any, dtype: DType, rounding: Rounding) -> Any:
    """A value of `dtype`, an infinity or NaN, which compares with every value of `dtype` exactly as `number` does.

    For a number between two integers, `x < number` rounds it up, `x <= number` rounds it down, and `x == number` does
    neither.
    """
    if number.__class__ is float and dtype.is_float and not dtype.is_narrow_float:
        return number
    if not isinstance(number, int | float | Real) or isinstance(number, bool):
        return number
    value: Any = int(number) if isinstance(number, int | Integral) else float(number)
    if abs(value) >= 1 << 1023 and isinstance(value, int):
        return math.inf if value > 0 else -math.inf
    if dtype.is_float or dtype.is_complex:
        if isinstance(number, np.generic) and not isinstance(number, float):
            return number
        # A Python number is first rounded to the dtype, so that `half(0.1) == 0.1`.
        return const(float(value), dtype).attr if dtype.bits == 16 else float(value)
    if not math.isfinite(value) or (value % 1 and rounding is None):
        return math.nan if math.isfinite(value) else value
    value = math.ceil(value) if rounding == "up" else math.floor(value)
    return value if dtypes.fits(value, dtype) else math.copysign(math.inf, value)


def _comparison(name: str, opcode: str, symbol: str, swapped: bool = False) -> Ufunc:
    roundings: dict[str, Rounding] = {"<": "up", ">=": "up", "<=": "down", ">": "down"}
    on_right, on_left = roundings.get(symbol), roundings.get(symbol.translate(str.maketrans("<>", "><")))

    def compare(a: Any, b: Any) -> Any:
        return _compare(opcode, b, a) if swapped else _compare(opcode, a, b)

    def prepare(a: Any, b: Any) -> Sequence[Any]:
        if a.__class__ is not DispatchTensor:
            return stand_in(a, b.dtype, on_left), b
        return a, b if b.__class__ is DispatchTensor else stand_in(b, a.dtype, on_right)

    return ufunc(name, f"`x1 {symbol} x2`, element by element.", compare, "x1 x2", BoolTensor, prepare)


equal = _comparison("equal", "eq", "==")
not_equal = _comparison("not_equal", "ne", "!=")
less = _comparison("less", "lt", "<")
less_equal = _comparison("less_equal", "le", "<=")
greater = _comparison("greater", "lt", ">", swapped=True)
greater_equal = _comparison("greater_equal", "le", ">=", swapped=True)
