"""The kernel language's functions on numbers. Each works on scalars and on vectors."""

from __future__ import annotations

import math
from typing import Any

from ext import docstrings, dtypes
from ext.compiler import Node, build, opcodes
from ext.dtypes import DType
from ext.lang.frontend import operators, values
from ext.lang.frontend.context import current, error
from ext.lang.frontend.functions import Builtin
from ext.lang.frontend.operators import operate
from ext.lang.frontend.values import Complex


def _function(op: str, doc: str, name: str | None = None) -> Builtin:
    def unary(x: Any) -> Any:
        if isinstance(x, values.Lifted):
            return x.lift(unary, [x])
        whole = op in opcodes.ROUNDINGS and not isinstance(x, Complex) and not values.common([x]).dtype.is_float
        return x if whole else operate(op, x)

    def binary(x: Any, y: Any) -> Any:
        return operate(op, x, y)

    function = unary if opcodes.ARITHMETIC[op][0] == 1 else binary
    function.__name__ = function.__qualname__ = name or op
    function.__doc__ = docstrings.for_kernel_function(name or op, doc)
    return Builtin(function)


exp = _function("exp", "e to the power x.")
exp2 = _function("exp2", "2 to the power x.")
expm1 = _function("expm1", "exp(x) - 1, accurate near 0.")
log = _function("log", "The natural logarithm.")
log2 = _function("log2", "The logarithm to base 2.")
log10 = _function("log10", "The logarithm to base 10.")
log1p = _function("log1p", "log(1 + x), accurate near 0.")
sqrt = _function("sqrt", "The square root.")
rsqrt = _function("rsqrt", "1 / sqrt(x).")
erf = _function("erf", "The error function.")
sin = _function("sin", "The sine of radians.")
cos = _function("cos", "The cosine of radians.")
tan = _function("tan", "The tangent of radians.")
asin = _function("asin", "The inverse sine.")
acos = _function("acos", "The inverse cosine.")
atan = _function("atan", "The inverse tangent.")
atan2 = _function("atan2", "The angle of the point whose second coordinate is given first.")
sinh = _function("sinh", "The hyperbolic sine.")
cosh = _function("cosh", "The hyperbolic cosine.")
tanh = _function("tanh", "The hyperbolic tangent.")
asinh = _function("asinh", "The inverse hyperbolic sine.")
acosh = _function("acosh", "The inverse hyperbolic cosine.")
atanh = _function("atanh", "The inverse hyperbolic tangent.")
hypot = _function("hypot", "sqrt(x*x + y*y), with no overflow on the way.")
fmod = _function("fmod", "The remainder with the sign of x, as in C.")
copysign = _function("copysign", "The magnitude of x with the sign of y.")
floor = _function("floor", "Round down, keeping the dtype.")
ceil = _function("ceil", "Round up, keeping the dtype.")
trunc = _function("trunc", "Round toward zero, keeping the dtype.")
round = _function("round", "Round to nearest, ties to even, keeping the dtype.")
minimum = _function("min", "The lesser value; NaN if either is.", "minimum")
maximum = _function("max", "The greater value; NaN if either is.", "maximum")
abs = _function("abs", "The absolute value.")
pow = _function("pow", "x ** y.")
popcount = _function("popcount", "The number of bits that are set.")
clz = _function("clz", "The number of zero bits above the highest one that is set.")


@Builtin
def fma(a: Any, b: Any, c: Any) -> Any:
    """a * b + c, rounded once where the device can.

    >>> kl.elementwise(lambda x: kl.fma(x, 10.0, 1.0))(ext.asarray([2.0, 3.0])).tolist()
    [21.0, 31.0]
    """
    if (whole := values.lifted_in((a, b, c))) is not None:
        return whole.lift(fma.function, (a, b, c))
    if values.common([a, b, c]).dtype.is_float:
        return operate("fma", a, b, c)
    return operate("add", operate("mul", a, b), c)


@Builtin
def isnan(x: Any) -> Any:
    """Whether x is NaN.

    >>> kl.elementwise(lambda x: kl.isnan(x))(ext.asarray([1.0, ext.inf, ext.nan])).tolist()
    [False, False, True]
    """
    return operate("ne", x, x)


@Builtin
def isinf(x: Any) -> Any:
    """Whether x is infinite.

    >>> kl.elementwise(lambda x: kl.isinf(x))(ext.asarray([1.0, ext.inf, ext.nan])).tolist()
    [False, True, False]
    """
    if isinstance(x, Complex):
        return operate("or", isinf(x.real), isinf(x.imag))
    return operate("eq", operate("abs", x), math.inf)


@Builtin
def isfinite(x: Any) -> Any:
    """Whether x is neither infinite nor NaN.

    >>> kl.elementwise(lambda x: kl.isfinite(x))(ext.asarray([1.0, ext.inf, ext.nan])).tolist()
    [True, False, False]
    """
    if isinstance(x, Complex):
        return operate("and", isfinite(x.real), isfinite(x.imag))
    return operate("lt", operate("abs", x), math.inf)


@Builtin
def where(condition: Any, a: Any, b: Any) -> Any:
    """`a` where the condition holds and `b` elsewhere, lane by lane. Both are computed.

    >>> kl.elementwise(lambda x: kl.where(x > 0, x, 0))(ext.asarray([-2.0, 3.0])).tolist()
    [0.0, 3.0]
    """
    return operators.select(condition, a, b)


@Builtin
def cast(x: Any, dtype: DType) -> Any:
    """Convert by value. Float to integer truncates and saturates, and NaN gives 0.

    >>> kl.elementwise(lambda x: kl.cast(x, ext.int8))(ext.asarray([2.9, 300.0])).tolist()
    [2, 127]
    """
    target = dtypes.as_dtype(dtype)
    current().asked_for_float32 |= target is dtypes.float32 and isinstance(x, Node) and x.dtype.is_float
    return values.cast(x, target)


@Builtin
def bitcast(x: Any, dtype: DType) -> Any:
    """Read the bits of x as another dtype of the same size.

    >>> hex(kl.elementwise(lambda x: kl.bitcast(x, ext.uint32))(ext.asarray(1.0)).item())
    '0x3f800000'
    """
    return operators.bitcast(x, dtypes.as_dtype(dtype))


@Builtin
def widened(dtype: DType) -> DType:
    """The dtype that elements of `dtype` load as: float32 for floats under 32 bits.

    >>> @kl.kernel
    ... def add_up(x: kl.In, out: kl.Out):
    ...     total = kl.cast(0, kl.widened(x.dtype))  # float32
    ...     for k in range(x.shape[0]):
    ...         total += x[k]
    ...     out[0] = total
    >>> out = ext.zeros(1)
    >>> add_up.launch(ext.full(4, 60000, ext.float16), out, threads=1)
    >>> out.tolist()
    [240000.0]
    """
    return dtypes.widened(dtypes.as_dtype(dtype))


@Builtin
def vector(*lanes: Any, width: int | None = None) -> Any:
    """A vector of these lanes, or of one value `width` times. Its width is a power of two, up to 64.

    >>> @kl.kernel
    ... def fill(out: kl.Out):
    ...     kl.store(out, 0, kl.vector(1.0, 2.0, 3.0, 4.0) * 2)
    >>> out = ext.zeros(4)
    >>> fill.launch(out, threads=1)
    >>> out.tolist()
    [2.0, 4.0, 6.0, 8.0]
    """
    if any(isinstance(lane, Complex) for lane in lanes):
        pairs = [lane if isinstance(lane, Complex) else (lane, 0.0) for lane in lanes]
        return Complex(*(vector(*parts, width=width) for parts in zip(*pairs)))
    count = check_width(len(lanes) if width is None else width)
    if len(lanes) not in (1, count):
        raise error(f"a vector of width {count} needs 1 or {count} values, got {len(lanes)}")
    form = values.common(lanes)
    return form.wrap(build.splat(build.pack([values.convert(lane, form.dtype, 1) for lane in lanes]), count))


def check_width(width: Any) -> int:
    """A valid vector width."""
    count = values.static_int(width, "a vector's width")
    if count not in (1, 2, 4, 8, 16, 32, 64):
        raise error(f"a vector's width must be a power of two up to 64, got {count}")
    return count
