"""Lane-wise instructions and reductions, on scalars or vectors."""

from __future__ import annotations

import functools
import math

from ext import dtypes
from ext.compiler import Node
from ext.dtypes import DType
from ext_backend_cpu.codegen.text import FALSE, I32, Function, Type, Value, constant
from ext_backend_cpu.targets import Target

_INTEGER = {
    **{op: op for op in ("add", "sub", "mul", "and", "or", "xor", "shl", "udiv", "urem")},
    "eq": "icmp eq",
    "ne": "icmp ne",
}
_SIGNED = {**_INTEGER, "shr": "ashr", "lt": "icmp slt", "le": "icmp sle"}
_UNSIGNED = {**_INTEGER, "shr": "lshr", "lt": "icmp ult", "le": "icmp ule"}
_FLOAT = {
    **{op: f"f{op} contract" for op in ("add", "sub", "mul")},
    **{op: f"fcmp o{op}" for op in ("eq", "lt", "le")},
    "ne": "fcmp une",
    "div": "fdiv",
}
_BINARY = {"int": _SIGNED, "uint": _UNSIGNED, "bool": _UNSIGNED, "float": _FLOAT}
_INTRINSICS = {
    **{op: op for op in ("sqrt", "floor", "ceil", "trunc", "fma", "copysign")},
    "abs": "fabs",
    "round": "roundeven",
    "popcount": "ctpop",
}
_I16, _HALF, _SINGLE, _DOUBLE = map(Type, ("i16", "half", "float", "double"))


def lanewise(f: Function, node: Node, args: list[Value]) -> Value:
    """One of `opcodes.LANEWISE`, as lowering leaves them."""
    op, source, first = node.op, node.args[0].dtype, args[0]
    if op == "udiv" and first.type.lanes > 1 and source.bits == 32 and node.args[1].op != "const":
        # Neither x86 nor NEON divides integer vectors. A double's quotient is close enough to truncate.
        a, b = (f.convert("uitofp", arg, _DOUBLE) for arg in args)
        return f.convert("fptoui", f.binary("fdiv", a, b), I32)
    if op in _BINARY[source.category]:
        return f.binary(_BINARY[source.category][op], *args)
    if op in _INTRINSICS:
        return f.intrinsic(_INTRINSICS[op], *args)
    match op:
        case "select":
            return f.select(*args)
        case "not":
            return f.binary("xor", first, -1)
        case "neg":
            return f.let(first.type, f"fneg {first}")
        case "clz":
            return f.intrinsic("ctlz", first, FALSE)
        case "from_half":
            return f.convert("fpext", f.convert("bitcast", f.convert("trunc", first, _I16), _HALF), _SINGLE)
        case "to_half":
            return f.convert("zext", f.convert("bitcast", f.convert("fptrunc", first, _HALF), _I16), I32)
    return f.convert(op if op == "bitcast" else conversion(source, node.dtype), first, Type.of(node.dtype))


def lookup(f: Function, target: Target, table: Value, index: Value) -> Value:
    """A table's entries by x86's permute, which reads one register and ignores the index's higher bits."""
    lanes, count, entries = target.vector_bytes // 4, index.type.lanes, table.type.lanes
    name = "llvm.x86.avx512.permvar.sf.512" if lanes == 16 else "llvm.x86.avx2.permps"
    parts = [f.shuffle(table, ((at + k) % entries for k in range(lanes))) for at in range(0, entries, lanes)]
    pieces = []
    for start in range(0, count, lanes):
        own = f.shuffle(index, ((start + k) % count for k in range(lanes))) if count > 1 else f.splat(index, lanes)
        found, bit = [f.call(_SINGLE.times(lanes), name, part, own) for part in parts], lanes
        while len(found) > 1:
            odd = f.binary("icmp ne", f.binary("and", own, bit), 0)
            found, bit = [f.select(odd, b, a) for a, b in zip(found[::2], found[1::2])], 2 * bit
        pieces += found
    while len(pieces) > 1:
        pieces = [f.join(a, b) for a, b in zip(pieces[::2], pieces[1::2])]
    return f.shuffle(pieces[0], range(count))


def dot4(f: Function, target: Target, kind: str, *args: Value) -> Value:
    """The IR's `dot4`, a register at a time."""
    lanes, count = target.vector_bytes // 4, args[0].type.lanes

    def piece(value: Value, start: int) -> Value:
        return f.shuffle(value, ((start + k) % count for k in range(lanes))) if count > 1 else f.splat(value, lanes)

    pieces = [_dot4(f, target, kind, *(piece(each, at) for each in args)) for at in range(0, count, lanes)]
    while len(pieces) > 1:
        pieces = [f.join(low, high) for low, high in zip(pieces[::2], pieces[1::2])]
    return f.shuffle(pieces[0], range(count))


def _dot4(f: Function, target: Target, kind: str, total: Value, *operands: Value) -> Value:
    words, bits, pairs = total.type, 8 * target.vector_bytes, list(zip(operands[::2], operands[1::2]))

    def as_bytes(value: Value) -> Value:
        return f.let(type := Type("i8").times(4 * words.lanes), f"bitcast {value} to {type}")

    if target.architecture == "aarch64" or target.has_vnni:
        for pair in pairs:
            if target.has_vnni:
                total = f.call(words, f"llvm.x86.avx512.vpdpbusd.{bits}", total, *pair)
            else:
                total = f.call(words, "llvm.aarch64.neon.sdot.v4i32.v16i8", total, *map(as_bytes, pair))
        return total
    # Sums of two products have 16 bits. The narrower the bytes, the more of those can be added before widening.
    shorts, together = _I16.times(2 * words.lanes), 128 >> int(kind.removeprefix("uint"))
    twos = "avx512.pmaddubs.w.512" if bits == 512 else "avx2.pmadd.ub.sw"
    fours = "avx512.pmaddw.d.512" if bits == 512 else "avx2.pmadd.wd"
    for first in range(0, len(pairs), together):
        terms = (f.call(shorts, f"llvm.x86.{twos}", *map(as_bytes, pair)) for pair in pairs[first : first + together])
        sums = functools.reduce(functools.partial(f.binary, "add"), terms)
        total = f.binary("add", total, f.call(words, f"llvm.x86.{fours}", sums, constant(shorts, 1)))
    return total


def conversion(source: DType, target: DType) -> str:
    """The instruction that casts between two dtypes."""
    wider = target.bits > source.bits
    if source.is_float:
        if target.is_float:
            return "fpext" if wider else "fptrunc"
        return "fptosi" if target.category == "int" else "fptoui"
    signed = source.category == "int"
    if target.is_float:
        return "sitofp" if signed else "uitofp"
    return "trunc" if not wider else "sext" if signed else "zext"


def reduce(f: Function, op: str, dtype: DType, vector: Value) -> Value:
    """Combine a vector's lanes, half with half, which is the order that the language defines."""
    if dtype is dtypes.bool:
        return f.all(vector) if op in ("and", "min") else f.any(vector)
    while (lanes := vector.type.lanes) > 1:
        a, b = f.shuffle(vector, range(lanes // 2)), f.shuffle(vector, range(lanes // 2, lanes))
        if op not in ("min", "max"):
            vector = f.binary(_BINARY[dtype.category][op], a, b)
            continue
        first = f.binary(_BINARY[dtype.category]["lt"], *((a, b) if op == "min" else (b, a)))
        if dtype.is_float:
            first = f.binary("or", first, f.binary("fcmp uno", a, a))
        vector = f.select(first, a, b)
    return vector


def neutral(op: str, dtype: DType) -> float:
    """What an idle lane adds to a reduction."""
    low, high = (-math.inf, math.inf) if dtype.is_float else dtypes.int_range(dtype)
    return {"add": -0.0 if dtype.is_float else 0, "min": high, "max": low}[op]
