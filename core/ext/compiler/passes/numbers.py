"""The language's rules for numbers, in terms of instructions that are only defined on safe operands."""

from __future__ import annotations

from collections.abc import Sequence

from ext import dtypes
from ext.compiler import maths, opcodes
from ext.compiler.build import (
    apply,
    assign,
    bitcast,
    break_if,
    cast,
    const,
    get,
    loop,
    reduce,
    unsigned,
    var,
    where,
)
from ext.compiler.ir import Kernel, Node, walk
from ext.compiler.passes.options import Lowering
from ext.compiler.rewrite import rewrite
from ext.dtypes import DType


def lower_maths(kernel: Kernel, options: Lowering) -> Kernel:
    """Expand the functions that the target lacks. An expansion may use other functions."""

    def lacking(node: Node) -> bool:
        if node.op in ("floordiv", "mod"):
            return node.dtype.is_float
        if node.op == "pow" and maths.power.has_shortcut(node.args[1]):
            return True
        known = node.op in opcodes.MATHS_UNARY or node.op in opcodes.MATHS_BINARY
        return known and not (node.dtype.is_float and options.has(node.op, node.dtype))

    def rule(old: Node, args: Sequence[Node]) -> Node | None:
        if not lacking(old):
            return None
        if old.op in ("floordiv", "mod"):
            return _float_divmod(*args)[old.op == "mod"]
        return maths.expand(old.op, *args) if old.dtype.is_float else _integer_power(*args)

    while any(map(lacking, walk(kernel.body))):
        kernel = rewrite(kernel, rule)
    return kernel


def lower_numbers(kernel: Kernel, options: Lowering) -> Kernel:
    """Expand floor division, shifts past the width, saturating casts, and min and max that propagate NaN."""

    def rule(old: Node, args: Sequence[Node]) -> Node | None:
        op, dtype = old.op, old.dtype
        if op in ("floordiv", "mod"):
            return _integer_divmod(*args)[op == "mod"]
        if op in ("shl", "shr"):
            return _shift(op, *args)
        if op == "cast" and args[0].dtype.is_float and dtype.is_integer:
            return _saturate(args[0], dtype)
        if op == "cast" and dtype is dtypes.bool:
            return args[0].ne(0)
        if op == "cast" and args[0].dtype is dtypes.bool:
            return where(args[0], const(1, dtype), 0)
        if op == "bitcast" and dtype.is_integer and args[0].dtype.is_integer:
            return cast(args[0], dtype)
        if op in ("neg", "abs") and dtype.is_integer:
            return 0 - args[0] if op == "neg" else where(args[0] < 0, 0 - args[0], args[0])
        if op in ("min", "max") and not options.has(op, dtype):
            a, b = args
            first = a < b if op == "min" else a > b
            return where(first | a.ne(a) if dtype.is_float else first, a, b)
        if op == "copysign" and not options.has(op, dtype):
            sign = 1 << dtype.bits - 1
            return bitcast(unsigned(args[0]) & sign - 1 | unsigned(args[1]) & sign, dtype)
        return None

    return rewrite(kernel, rule)


def _integer_divmod(a: Node, b: Node) -> tuple[Node, Node]:
    dtype = a.dtype
    if b.op == "const" and b.attr > 0 and b.attr & b.attr - 1 == 0:
        return a >> b.attr.bit_length() - 1, a & b.attr - 1
    zero = b.eq(0)
    if dtype.category == "uint":
        quotient = apply("udiv", a, where(zero, 1, b))
    else:
        # a // b is -a // -b, and for a positive divisor a negative n has n // d == ~(~n // d).
        # The numerator's sign is taken before it is negated, which can wrap.
        flip = b < 0
        negative = where(where(flip, a > 0, a < 0), const(-1, dtype), 0)
        divisor = unsigned(where(zero, 1, where(flip, 0 - b, b)))
        quotient = cast(apply("udiv", unsigned(where(flip, 0 - a, a) ^ negative), divisor), dtype) ^ negative
    return where(zero, 0, quotient), where(zero, 0, a - quotient * b)


def _float_divmod(a: Node, b: Node) -> tuple[Node, Node]:
    # The remainder is exact, so the quotient derived from it is within rounding of a whole number.
    remainder = apply("fmod", a, b)
    adjust = remainder.ne(0) & ((remainder < 0) ^ (b < 0))
    quotient = (a - remainder) / b - cast(adjust, a.dtype)
    whole = apply("floor", quotient)
    whole = where(quotient - whole > 0.5, whole + 1, whole)
    ratio = a / b
    whole = where(b.eq(0), ratio, where(quotient.eq(0), apply("copysign", 0, ratio), whole))
    return whole, where(remainder.eq(0), apply("copysign", 0, b), where(adjust, remainder + b, remainder))


def _integer_power(base: Node, exponent: Node) -> Node:
    negative = exponent < 0
    result = var(const(1, base.dtype, base.width))
    square, left = var(base), var(where(negative, exponent & 1, exponent))
    with loop():
        bits, factor = get(left), get(square)
        break_if(reduce("and", bits.eq(0)))
        assign(result, get(result) * where((bits & 1).ne(0), factor, 1))
        assign(square, factor * factor)
        assign(left, bits >> 1)
    return where(negative & abs(base).ne(1), 0, get(result))


def _shift(op: str, value: Node, count: Node) -> Node | None:
    width = value.dtype.bits
    if count.op == "const" and 0 <= count.attr < width:
        return None
    within = unsigned(count) < width
    if op == "shr" and value.dtype.category == "int":
        return value >> where(within, count, width - 1)
    return where(within, apply(op, value, count & width - 1), 0)


def _saturate(value: Node, dtype: DType) -> Node:
    low, high = dtypes.int_range(dtype)
    above, below = value >= float(high + 1), value <= float(low)
    whole = cast(where((value > float(low)) & (value < float(high + 1)), value, 0), dtype)
    return where(above, high, where(below, low, whole))
