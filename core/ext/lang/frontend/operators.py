"""Python's operators, and the maths functions, on kernel values."""

from __future__ import annotations

import math
import operator
from collections.abc import Callable
from functools import partial
from typing import Any

from ext import dtypes
from ext.compiler import build, opcodes
from ext.dtypes import DType
from ext.lang.frontend import values
from ext.lang.frontend.context import MAX_UNROLL, current, error
from ext.lang.frontend.values import Complex, Form

_PYTHON: dict[str, Callable[..., Any]] = {
    **{name: getattr(operator, name) for name in ("add", "sub", "mul", "floordiv", "mod", "pow", "xor", "neg", "abs")},
    **{name: getattr(operator, name) for name in ("eq", "ne", "lt", "le")},
    "div": operator.truediv,
    "and": operator.and_,
    "or": operator.or_,
    "shl": operator.lshift,
    "shr": operator.rshift,
    "not": lambda x: not x if isinstance(x, bool) else ~x,
    "min": lambda a, b: a if a != a or a < b else b,
    "max": lambda a, b: a if a != a or a > b else b,
}
_BY_VALUE = opcodes.COMPARISONS | {"min", "max", "floordiv", "mod"}
_SYMBOLS = {"and": "&", "or": "|", "xor": "^", "shl": "<<", "shr": ">>", "not": "~"}


def operate(op: str, *operands: Any) -> Any:
    """Apply one of `opcodes.ARITHMETIC`, at compile time if the operands are known then."""
    whole = values.lifted_in(operands)
    if op == "matmul":
        return (values.Lifted() if whole is None else whole)._matmul(*operands)
    if whole is not None:
        return whole.lift(partial(operate, op), operands)
    if any(isinstance(operand, Complex) for operand in operands):
        return current().on_complex(op, *operands)
    if all(map(values.is_literal, operands)):
        folded = _fold(op, operands)
        if folded is not None:
            return folded
    elif not all(map(values.is_real, operands)):
        return _on_objects(op, operands)
    if op in ("shl", "shr"):
        return _shift(op, *operands)
    if op == "pow" and type(operands[1]) is int and 1 <= operands[1] <= 4:
        base, exponent = operands
        power = operate("mul", base, base if exponent > 1 else 1)
        return power if exponent < 3 else operate("mul", power, base if exponent == 3 else power)
    if op in opcodes.COMPARISONS and (mixed := _compare_mixed_signs(op, *operands)) is not None:
        return mixed
    if op in _BY_VALUE and current().index is dtypes.int64 and values.common(operands).dtype is dtypes.uint32:
        operands = tuple(map(values.bare, operands))  # an id may be too large for uint32
    form = _operand_form(op, values.common(operands))
    if op in ("sub", "neg", "not") and form.dtype.is_integer:
        form = form._replace(weak=False)  # it may be negative
    nodes = (values.convert(operand, form.dtype, form.width) for operand in operands)
    result = build.apply(op, *(build.cast(node, dtypes.widened(form.dtype)) for node in nodes))
    return result if op in opcodes.COMPARISONS else form.wrap(build.cast(result, form.dtype))


def _compare_mixed_signs(op: str, a: Any, b: Any) -> Any:
    """Compare uint64 with a signed integer, which have no common dtype. None for any other pair."""
    first, second = (values.common([operand]) for operand in (a, b))
    if {first.dtype.category, second.dtype.category} != {"int", "uint"} or dtypes.uint64 not in (
        first.dtype,
        second.dtype,
    ):
        return None
    signed_first = first.dtype.category == "int"
    if_negative = op == "ne" or (op != "eq" and signed_first)
    as_unsigned = operate(op, values.convert(a, dtypes.uint64), values.convert(b, dtypes.uint64))
    return select(operate("lt", a if signed_first else b, 0), if_negative, as_unsigned)


def _operand_form(op: str, form: Form) -> Form:
    categories = opcodes.ARITHMETIC[op][1]
    if form.dtype.category in categories:
        return form
    if "int" not in categories:
        return Form(current().real, form.width, weak=True)
    if form.dtype.is_float:
        raise error(f"{_SYMBOLS.get(op, op)} needs integers, got {form.dtype}; cast first, or use kl.bitcast")
    return Form(dtypes.int32, form.width)


def _fold(op: str, operands: tuple[Any, ...]) -> Any:
    """Constant-fold with Python. None where Python would raise, or where the kernel's rules differ."""
    if op in ("pow", "shl") and isinstance(operands[0], int) and operands[0].bit_length() * operands[1] > 4096:
        return None
    if op == "mul" and all(isinstance(x, int) and x.bit_length() > 2048 for x in operands):
        return None
    try:
        if op == "rsqrt":
            return 1 / math.sqrt(operands[0])
        function = _PYTHON.get(op) or (None if op in opcodes.ROUNDINGS else getattr(math, op, None))
        result = function(*operands) if function else None
    except (ArithmeticError, ValueError, TypeError):
        return None
    return None if isinstance(result, complex) else result


def _on_objects(op: str, operands: tuple[Any, ...]) -> Any:
    a, b = operands[0], operands[-1]
    if op in ("eq", "ne") and isinstance(a, tuple) and isinstance(b, tuple) and len(a) == len(b):
        same: Any = True
        for pair in zip(a, b):
            same = operate("and", same, operate("eq", *pair))
        return same if op == "eq" else operate("not", same)
    joins = op == "add" and isinstance(a, tuple) and isinstance(b, tuple) and len(a) + len(b) <= MAX_UNROLL
    count, repeated = (a, b) if isinstance(a, int) else (b, a)
    repeats = op == "mul" and isinstance(repeated, tuple) and isinstance(count, int)
    if (
        joins
        or (repeats and count * len(repeated) <= MAX_UNROLL)
        or (op in opcodes.COMPARISONS and values.is_static(operands))
    ):
        try:
            return _PYTHON[op](a, b)
        except TypeError:
            pass
    hint = "; index it first" * any(hasattr(operand, "load") for operand in operands)
    raise error(f"{_SYMBOLS.get(op, op)} is not defined on {' and '.join(map(values.describe, operands))}{hint}")


def _shift(op: str, value: Any, count: Any) -> Any:
    """The result has the left operand's dtype, whatever the count's."""
    forms = [_operand_form(op, values.common([operand])) for operand in (value, count)]
    dtype = forms[0].dtype
    if values.is_literal(value) and forms[1].dtype.bits >= dtype.bits and dtypes.fits(value, forms[1].dtype):
        dtype = forms[1].dtype
    width = values.common([Form(dtype, form.width) for form in forms]).width
    amount = values.convert(count, forms[1].dtype)
    if amount.dtype.bits > dtype.bits:
        amount = build.apply("min", build.unsigned(amount), 64)
    shifted = build.apply(op, values.convert(value, dtype, width), build.cast(amount, dtype))
    return forms[0].wrap(shifted) if dtype is forms[0].dtype else shifted


def select(condition: Any, a: Any, b: Any) -> Any:
    """Choose between two numbers, or two tuples of numbers, lane by lane."""
    if (whole := values.lifted_in((condition, a, b))) is not None:
        return whole.lift(select, (condition, a, b))
    if isinstance(a, Complex) or isinstance(b, Complex):
        a, b = (x if isinstance(x, Complex) else Complex(x, 0) for x in (a, b))
    if isinstance(a, tuple) and isinstance(b, tuple) and len(a) == len(b):
        return values.retuple(a, [select(condition, *pair) for pair in zip(a, b)])
    mask = values.cast(condition, dtypes.bool)
    form = values.common([a, b, Form(dtypes.bool, mask.width)])
    return form.wrap(build.where(mask, values.convert(a, form.dtype), values.convert(b, form.dtype)))


def bitcast(x: Any, target: DType) -> Any:
    """The bits of a number as another dtype of the same size."""
    if isinstance(x, values.Lifted):
        return x.lift(lambda each: bitcast(each, target), [x])
    if values.is_literal(x) and target.bits >= 8 and not (target.is_float and isinstance(x, float)):
        own = (
            dtypes.as_dtype(f"float{max(target.bits, 16)}")
            if isinstance(x, float)
            else dtypes.integer(min(target.bits, 64), False)
        )
        x = values.convert(x, own)
    node = values.node_of(x)
    if node.dtype.bits != target.bits or dtypes.bool in (node.dtype, target) or target.is_complex:
        hint = "; floats under 32 bits load as float32, so cast back first" * (node.dtype is dtypes.float32)
        raise error(f"cannot bit-cast {node.dtype} to {target}: both must be real numbers of one size{hint}")
    return build.bitcast(node, target)


def lane(vector: Any, position: Any) -> Any:
    """One lane of a vector, or one item of a tuple of numbers. A run-time position out of range gives 0."""
    if isinstance(vector, tuple):
        items = list(vector)
    else:
        form = values.common([vector])
        if isinstance(position, int):
            if not -form.width <= position < form.width:
                raise error(f"lane {position} is outside a vector of {form.width}")
            return form.wrap(build.lane(values.node_of(vector), position % form.width))
        items = [lane(vector, k) for k in range(form.width)]
    if not values.common([position]).dtype.is_integer:
        raise error(f"an index must be an integer, got {values.describe(position)}")
    chosen: Any = _zero_like(items[0] if items else 0)
    for k, item in enumerate(items):
        chosen = select(operate("eq", position, k), item, chosen)
    return chosen


def _zero_like(item: Any) -> Any:
    is_record = isinstance(item, tuple) and not isinstance(item, values.Lifted)
    return values.retuple(item, [_zero_like(part) for part in item]) if is_record else False
