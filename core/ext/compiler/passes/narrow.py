"""Values under 32 bits become 32-bit ones: integers extended, and floats as their bits."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np

from ext import dtypes
from ext.compiler import opcodes
from ext.compiler.build import apply, cast, const, emit, unsigned
from ext.compiler.ir import Kernel, Node
from ext.compiler.passes import minifloat
from ext.compiler.passes.options import Lowering
from ext.compiler.rewrite import rewrite
from ext.dtypes import DType, float32, int32, uint32

_MAY_OVERFLOW = frozenset({"add", "sub", "mul", "neg", "abs", "not", "shl", "pow", "floordiv", "reduce"})


def stored_as(dtype: DType) -> DType:
    """The element type of memory that holds `dtype`, once lowered."""
    return dtypes.integer(dtype.bits, signed=False) if dtype is dtypes.bool or dtype.is_narrow_float else dtype


def _is_narrow(dtype: DType) -> bool:
    return dtype.bits < 32 and (dtype.is_integer or dtype.is_float)


def _carrier(dtype: DType) -> DType:
    return dtype if not _is_narrow(dtype) else int32 if dtype.category == "int" else uint32


def wrap(value: Node, dtype: DType) -> Node:
    """The low bits of an integer, sign- or zero-extended to 32 according to the narrow `dtype`."""
    spare = 32 - dtype.bits
    value = cast(value, _carrier(dtype))
    return value << spare >> spare if dtype.category == "int" else value & (1 << dtype.bits) - 1


def lower_narrow(kernel: Kernel, options: Lowering) -> Kernel:
    """Leave narrow dtypes only as the element types of memory, and there only as integers."""

    def convert(value: Node, source: DType, target: DType) -> Node:
        if source is dtypes.float8_e4m3fn and options.has("from_e4m3", float32):
            value = emit("from_e4m3", value, dtype=float32, width=value.width)
        elif source.is_narrow_float and source is not dtypes.bfloat16 and options.has("from_half", float32):
            value = minifloat.decode_through_half(value, source)
        elif source.is_narrow_float:
            value = minifloat.decode(value, source)
        if target.is_narrow_float:
            value = minifloat.round_to_odd(value) if source is dtypes.float64 else cast(value, float32)
            op = {dtypes.float16: "to_half", dtypes.bfloat16: "to_bfloat"}.get(target)
            if op and options.has(op, float32):
                return emit(op, value, dtype=uint32, width=value.width)
            return minifloat.encode(value, target)
        if not _is_narrow(target):
            return cast(value, target)
        if source.is_float:
            low, high = dtypes.int_range(target)
            return apply("min", apply("max", cast(value, _carrier(target)), low), high)
        return wrap(value, target)

    def rule(old: Node, args: Sequence[Node]) -> Node | None:
        op, dtype = old.op, old.dtype
        if op in opcodes.MEMORIES:
            return Node(op, stored_as(dtype), attr=old.attr)
        if op == "cast":
            return convert(args[0], old.args[0].dtype, dtype)
        if op == "load" and dtype is dtypes.bool:
            return emit(op, *args, dtype=uint32, width=old.width, attr=old.attr).ne(0)
        if op == "store" and args[1].dtype is dtypes.bool:
            return emit(op, args[0], cast(args[1], uint32), *args[2:])
        if op == "view" or not _is_narrow(dtype):
            return None
        if op == "const":
            code = np.asarray(old.attr, dtype.dtype).view(stored_as(dtype).dtype)
            return const(int(code), _carrier(dtype), old.width)
        if op == "bitcast":
            return wrap(args[0], dtype)
        if op in ("popcount", "clz"):
            count = apply(op, unsigned(args[0]) & (1 << dtype.bits) - 1)
            return cast(count - (32 - dtype.bits if op == "clz" else 0), _carrier(dtype))
        wide = emit(op, *args, dtype=_carrier(dtype), width=old.width, attr=old.attr)
        return wrap(wide, dtype) if op in _MAY_OVERFLOW else wide

    return rewrite(kernel, rule)
