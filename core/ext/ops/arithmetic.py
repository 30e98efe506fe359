"""The elementwise ops: arithmetic, logic and maths. Most gradients are derived from the kernel."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import numpy as np

from ext import dtypes
from ext import lang as kl
from ext.autodiff.rules import backward
from ext.dispatch.tensor import BoolTensor, DenseTensor, DispatchTensor
from ext.errors import DTypeError, InvalidArgument, KindMismatch
from ext.lang.frontend import values
from ext.lang.frontend.context import error
from ext.lang.frontend.functions import Builtin
from ext.lang.frontend.operators import operate
from ext.lang.frontend.values import Complex
from ext.ops import checks
from ext.ops.conversion import astype
from ext.ops.creation import fitted, full
from ext.ops.ufuncs import Ufunc, ufunc

_INTEGERS = (int, np.int64)  # a kernel would take these as int32


def _adopt_integers(name: str, a: Any, b: Any) -> Sequence[Any]:
    """An integer that is not a tensor takes the dtype of the result, which must be able to hold it."""
    x, number = (a, b) if a.__class__ is DispatchTensor else (b, a)
    if not isinstance(number, _INTEGERS) or number.__class__ is bool:
        return a, b
    if x.__class__ is not DispatchTensor or x.dtype.is_complex:
        return a, b
    if x.kind == "bool" or (x.kind == "int" and number.__class__ is not int):
        x = astype(x, checks.result_type(x, number), copy=False)
    held = x.dtype.dtype.type(fitted(name, number, x.dtype)) if x.kind == "int" else fitted(name, number, x.dtype)
    return (x, held) if number is b else (held, x)


def _op(
    name: str, doc: str, function: Callable[..., Any], names: str = "x", result: Any = DenseTensor, **options: Any
) -> Ufunc:
    if " " in names and result is DenseTensor:
        options.setdefault("prepare", partial(_adopt_integers, name))
    return ufunc(name, doc, function, names, result, **options)


def _masks(*operands: Any) -> bool:
    return all(values.dtype_of(each) is dtypes.bool for each in operands)


def _arithmetic(opcode: str, on_masks: str | None = None) -> Callable[..., Any]:
    """Arithmetic on bools follows NumPy: it is a logical op, or else done in int8.

    A kernel alone would follow Python.
    """

    def compute(*operands: Any) -> Any:
        if not _masks(*operands):
            return operate(opcode, *operands)
        if opcode in ("sub", "neg"):
            raise error("`-` is not defined on masks; use `~`, `^` or `a & ~b`, or convert with ext.astype")
        return (
            operate(on_masks, *operands)
            if on_masks
            else operate(opcode, *(values.cast(x, dtypes.int8) for x in operands))
        )

    return compute


def _binary(name: str, opcode: str, doc: str, on_masks: str | None = None, **options: Any) -> Ufunc:
    return _op(name, doc, _arithmetic(opcode, on_masks), "x1 x2", **options)


def _prepare_pow(x1: Any, x2: Any) -> Sequence[Any]:
    if isinstance(x2, int | np.integer) and x2 < 0 and x1.kind != "float":
        raise InvalidArgument(f"pow: an integer to the power {x2} is not an integer; write {float(x2)}")
    return _adopt_integers("pow", x1, x2)


def _logical(name: str, opcode: str) -> Ufunc:
    def combine(a: Any, b: Any) -> Any:
        return operate(opcode, values.cast(a, dtypes.bool), values.cast(b, dtypes.bool))

    return _op(name, f"The {opcode} of two tensors' truth values.", combine, "x1 x2", BoolTensor)


def _maths(function: Builtin, result: Any = DenseTensor) -> Ufunc:
    return _op(function.function.__name__, str(function.__doc__), lambda x: function(x), result=result)


def _sign(x: Any) -> Any:
    if isinstance(x, Complex):
        return kl.where(operate("eq", x, 0), 0, operate("div", x, operate("abs", x)))
    if values.dtype_of(x).category in ("uint", "bool"):
        return values.cast(operate("ne", x, 0), values.dtype_of(x))
    neither = kl.where(kl.isnan(x), kl.trunc(x), 0)  # `trunc` keeps a NaN, and has no gradient
    return kl.where(operate("lt", 0, x), 1, kl.where(operate("lt", x, 0), -1, neither))


def _logaddexp(x1: Any, x2: Any) -> Any:
    a, b = (values.bare(operate("mul", x, 1.0)) for x in (x1, x2))
    high, low = kl.where(operate("lt", b, a), a, b), kl.where(operate("lt", b, a), b, a)
    return kl.where(kl.isinf(high) & ~kl.isnan(low), high, high + kl.log1p(kl.exp(low - high)))


def _signbit(x: Any) -> Any:
    return operate("lt", kl.copysign(1.0, x), 0)


def _prepare_where(condition: Any, x1: Any, x2: Any) -> Sequence[Any]:
    if getattr(condition, "kind", "bool") != "bool":
        raise KindMismatch(f"where: condition must be a tensor of kind bool, got {condition.dtype}; compare it first")
    if x1.__class__ is not DispatchTensor and x2.__class__ is not DispatchTensor:
        dtype = checks.result_type(condition, x1, x2)
        if dtype.is_integer:
            x1 = full((), x1, dtype=dtype, device=condition.device)
    return (condition, *_adopt_integers("where", x1, x2))


def _part(position: int) -> Callable[..., Any]:
    def part(x: Any) -> Any:
        if position and not isinstance(x, Complex):
            raise DTypeError(f"imag needs a complex tensor, got {values.dtype_of(x)}")
        return x[position] if isinstance(x, Complex) else x

    return part


add = _binary("add", "add", "`x1 + x2`; for two masks, their union.", "or")
subtract = _binary("subtract", "sub", "`x1 - x2`.")
multiply = _binary("multiply", "mul", "`x1 * x2`; for two masks, their intersection.", "and")
divide = _op("divide", "`x1 / x2`; integers give float32.", partial(operate, "div"), "x1 x2", prepare=None)
floor_divide = _binary("floor_divide", "floordiv", "`x1 // x2`, rounded down. By integer zero it gives 0.")
remainder = _binary("remainder", "mod", "`x1 % x2`, with the sign of `x2`. By integer zero it gives 0.")
pow = _binary(
    "pow", "pow", "`x1 ** x2`.", prepare=_prepare_pow, literals=(-0.5, 0.5, 1.5, *range(-16, 0), *range(1, 17))
)
atan2 = _op("atan2", "The angle of the point (x2, x1).", partial(operate, "atan2"), "x1 x2", prepare=None)
hypot = _op("hypot", str(kl.hypot.__doc__), partial(operate, "hypot"), "x1 x2", prepare=None)
copysign = _op(
    "copysign", "The magnitude of `x1` with the sign of `x2`.", partial(operate, "copysign"), "x1 x2", prepare=None
)
logaddexp = _op("logaddexp", "`log(exp(x1) + exp(x2))`, with no overflow.", _logaddexp, "x1 x2", prepare=None)
reciprocal = _op("reciprocal", "`1 / x`.", lambda x: operate("div", 1.0, x))
signbit = _op("signbit", "Whether the sign bit is set, as it is in -0.0.", _signbit, result=BoolTensor)
maximum = _binary("maximum", "max", "The greater value; NaN if either is. A tie shares the gradient.", "or")
minimum = _binary("minimum", "min", "The lesser value; NaN if either is. A tie shares the gradient.", "and")
negative = _op("negative", "`-x`.", _arithmetic("neg"))
positive = _op("positive", "A copy of `x`.", lambda x: x)
square = _op("square", "`x * x`.", lambda x: _arithmetic("mul")(x, x))
sign = _op("sign", "-1, 0 or 1; NaN for NaN.", _sign)
real = _op("real", "The real part, as a copy.", _part(0))
imag = _op("imag", "The imaginary part of a complex tensor, as a copy.", _part(1))
conj = _op(
    "conj",
    "The complex conjugate.",
    lambda x: Complex(x.real, operate("neg", x.imag)) if isinstance(x, Complex) else x,
)
where = _op(
    "where",
    "`x1` where the condition holds, else `x2`.",
    lambda *args: kl.where(*args),
    "condition x1 x2",
    prepare=_prepare_where,
)

abs = _op("abs", "The absolute value.", lambda x: x if _masks(x) else kl.abs(x))
sqrt, exp, expm1 = map(_maths, (kl.sqrt, kl.exp, kl.expm1))
log, log1p, log2, log10 = map(_maths, (kl.log, kl.log1p, kl.log2, kl.log10))
sin, cos, tan, asin, acos, atan = map(_maths, (kl.sin, kl.cos, kl.tan, kl.asin, kl.acos, kl.atan))
sinh, cosh, tanh, asinh, acosh, atanh = map(_maths, (kl.sinh, kl.cosh, kl.tanh, kl.asinh, kl.acosh, kl.atanh))
floor, ceil, trunc, round = map(_maths, (kl.floor, kl.ceil, kl.trunc, kl.round))
isnan, isinf, isfinite = (_maths(function, BoolTensor) for function in (kl.isnan, kl.isinf, kl.isfinite))

logical_and, logical_or, logical_xor = (_logical(f"logical_{opcode}", opcode) for opcode in ("and", "or", "xor"))
logical_not = _op("logical_not", "Whether each element is zero.", lambda x: operate("eq", x, False), result=BoolTensor)
bitwise_and = _binary("bitwise_and", "and", "`x1 & x2`.", "and")
bitwise_or = _binary("bitwise_or", "or", "`x1 | x2`.", "or")
bitwise_xor = _binary("bitwise_xor", "xor", "`x1 ^ x2`.", "xor")
bitwise_invert = _op("bitwise_invert", "`~x`.", partial(operate, "not"))


def _shift(opcode: str) -> Callable[..., Any]:
    return lambda a, b: _arithmetic(opcode)(values.cast(a, values.common([a, b]).dtype), b)


bitwise_left_shift = _op("bitwise_left_shift", "`x1 << x2`; 0 past the width.", _shift("shl"), "x1 x2")
bitwise_right_shift = _op("bitwise_right_shift", "`x1 >> x2`; 0 or -1 past the width.", _shift("shr"), "x1 x2")


# A derived rule would save every input. These save no floats.
@backward(add)
def _add_backward(grad: DispatchTensor) -> dict[str, Any]:
    return {"x1": grad, "x2": grad}


@backward(subtract)
def _subtract_backward(grad: DispatchTensor, needs: frozenset[str]) -> dict[str, Any]:
    return {"x1": grad, "x2": -grad if "x2" in needs else None}


@backward(negative)
def _negative_backward(grad: DispatchTensor) -> dict[str, Any]:
    return {"x": -grad}


@backward(where)
def _where_backward(grad: DispatchTensor, condition: Any, needs: frozenset[str]) -> dict[str, Any]:
    return {name: where(condition, *sides) for name, sides in (("x1", (grad, 0)), ("x2", (0, grad))) if name in needs}
