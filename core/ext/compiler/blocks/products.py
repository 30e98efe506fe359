"""Chooses each matmul's instruction, and makes it accumulate in place."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import NamedTuple

from ext import dtypes
from ext.compiler import opcodes
from ext.compiler.blocks import ir
from ext.compiler.blocks.analysis import Analysis, viewed
from ext.compiler.blocks.flipping import flip_products
from ext.compiler.blocks.ir import Program, TileRewriter, shape_of
from ext.compiler.blocks.simplify import rewritten, simplify
from ext.compiler.blocks.tiling import Tiling
from ext.compiler.build import into
from ext.compiler.ir import Node
from ext.compiler.properties import MatrixInstruction, Properties
from ext.dtypes import DType

#: The most rows or columns of a thin matmul (a GEMV), and of one whose long operand is decoded for tensor cores.
THIN, THIN_DECODED = 8, 16
_KEPT_DEPTH = 128  # the total k of the operands that a loop keeps in registers


class Thin(NamedTuple):
    """The attr of a memory-bound matmul. The operand on this side is streamed: it is used as it is loaded."""

    side: int


def streamed(operand: Node) -> tuple[Node, DType | None] | None:
    """The load behind an operand, and the dtype that it is rounded to; None if the operand does anything else."""
    base, rounding = viewed(operand), None
    if base.op == "cast":
        base, rounding = viewed(base.args[0]), base.dtype
    return (base, rounding) if base.op == "load" and base.attr.detail == 0 else None


def uncast(node: Node) -> Node:
    """The source of a chain of casts."""
    return uncast(node.args[0]) if node.op == "cast" else node


def has_pairs(dtype: DType, properties: Properties) -> bool:
    """Whether a thin matmul whose short operand has this dtype can use tensor cores."""
    return {"pair", "mma"} <= properties.intrinsics and dtype in (dtypes.float16, dtypes.bfloat16)


def holds(wide: DType, narrow: DType) -> bool:
    """Whether every value of one dtype is a value of another."""
    if wide is narrow or narrow is dtypes.bool:
        return True
    if wide.is_float:
        return wide.bits > narrow.bits and (narrow.is_float or narrow.bits < 32)
    return wide.is_integer and narrow.is_integer and all(dtypes.fits(n, wide) for n in dtypes.int_range(narrow))


def source_of(node: Node) -> Node:
    """An operand before the casts that only widened it."""
    if node.op == "arrange":
        inner = source_of(node.args[0])
        return node if inner is node.args[0] else ir.arrange(inner, node.attr, shape_of(node))
    return source_of(node.args[0]) if node.op == "cast" and holds(node.dtype, node.args[0].dtype) else node


def choose_products(program: Program, sizes: Mapping[str, int], properties: Properties) -> Program:
    """Give each `dot` its attr and its narrowest operands, and merge it with the addition that follows."""
    program = simplify(rewritten(program, _Chooser(Analysis(program), sizes, properties)))
    if "wgmma" in properties.intrinsics:
        program = flip_products(program, sizes)
    analysis = Analysis(program)
    for dot in analysis.nodes:
        user, *others = analysis.users[dot] or [dot]
        if dot.op == "dot" and user.op == "set" and not others and analysis.parent[user] is analysis.parent[dot]:
            (block,) = (block for block in analysis.parent[dot].blocks if dot in block)
            between = analysis.nodes[analysis.position[dot] : analysis.position[user]]
            if not any(node.op == "break" or user.args[0] in node.args for node in between):
                block.remove(user)
                block.insert(block.index(dot) + 1, user)
    return program


def updated_by(dot: Node, analysis: Analysis) -> Node | None:
    """The `set` that directly stores a matmul's result, if that is the result's only use."""
    following = analysis.nodes[analysis.position[dot] + 1 :][:1]
    taken = analysis.users[dot] == following and following[0].op == "set" and following[0].args[0].attr is None
    return following[0] if taken and analysis.parent[following[0]] is analysis.parent[dot] else None


def by_outer_products(dot: Node, tiling: Tiling) -> bool:
    """Whether the tile is large enough for register tiling: each step along k is an outer product of two vectors."""
    return dot.op == "dot" and isinstance(dot.attr, str) and tiling.box(shape_of(dot)).count >= 64 * 128


class _Chooser(TileRewriter):
    def __init__(self, analysis: Analysis, sizes: Mapping[str, int], properties: Properties) -> None:
        super().__init__()
        self._analysis, self._sizes, self._properties = analysis, sizes, properties

    def rule(self, old: Node, args: Sequence[Node]) -> Node | None:
        if old.op == "dot":
            a, b = map(source_of, args)
            choice = self._thin(old, a, b) or self._instruction(old, a, b)
            if self._properties.kind == "cpu" and not isinstance(choice, Thin):
                a, b = args
            if isinstance(choice, MatrixInstruction):
                a, b = (ir.emit("cast", each, dtype=choice.input, shape=shape_of(each)) for each in (a, b))
            return ir.emit("dot", a, b, dtype=old.dtype, shape=shape_of(old), attr=choice)
        for side in (1, 0) if old.op == "add" else ():
            product, analysis = old.args[side], self._analysis
            alone = analysis.users[product] == [old] and old.args[1 - side] is not product
            # Tensor cores accumulate fp8 products with less precision than float32.
            alone &= not (isinstance(unit := args[side].attr, MatrixInstruction) and _is_fp8(unit.input))
            if product.op == "dot" and alone and analysis.parent.get(product) is analysis.parent.get(old):
                addend = ir.filled(args[1 - side], shape_of(old))
                return ir.emit(
                    "dot", *args[side].args, addend, dtype=old.dtype, shape=shape_of(old), attr=args[side].attr
                )
        return None

    def _thin(self, dot: Node, a: Node, b: Node) -> Thin | None:
        lengths = [dim.size or (self._sizes.get(dim.name) if dim.site else 0) or ir.MAX_PIECE for dim in shape_of(dot)]
        summed = shape_of(a)[1]
        for side in sorted((1, 0), key=lambda each: -lengths[each]):
            with into([]):
                found = streamed(source_of(dot.args[side]))
            if found is None or summed in shape_of(dot) or (summed.size or 32) < 32:
                continue
            load, (short, other) = found[0], (lengths[1 - side], (a, b)[1 - side])
            port, axis = self._analysis.port(load), Tiling(self._analysis, {}).pattern(load).axis
            decoded = not port.raw and has_pairs(other.dtype, self._properties)
            along = axis is not None and shape_of(load)[axis] is summed and not port.written
            if along and short <= (THIN_DECODED if decoded else THIN) and len(shape_of(load)) == 2:
                return Thin(side)
        return None

    def _instruction(self, dot: Node, a: Node, b: Node) -> MatrixInstruction | str:
        properties = self._properties
        if properties.kind == "cpu":
            return "this device is a CPU"
        # A float32 instruction is TF32 on some devices, which do not report that. TF32 still holds every narrower
        # float.
        narrow = a.dtype is b.dtype and a.dtype.is_narrow_float
        offered = [
            each
            for each in properties.matrix
            if each.input.bits < 32 or (narrow and not has_fragments(each, properties))
        ]
        opaque = [each for each in offered if each.accumulator is dtypes.float32 and not _is_fp8(each.input)]
        offered = [each for each in offered if each in opaque or has_fragments(each, properties)]
        if not offered:
            return "this device has none"
        if ir.ONE in (*shape_of(a), *shape_of(b)):
            return "an operand has only one row or column"
        serving = [
            each
            for each in offered
            if each.accumulator is dot.dtype and holds(each.input, a.dtype) and holds(each.input, b.dtype)
        ]
        if serving:
            return min(serving, key=lambda each: (-(a.dtype, b.dtype).count(each.input), each.input.bits >= 32))
        taken = " or ".join(dict.fromkeys(str(each.input) for each in offered))
        return f"its operands are {a.dtype} and {b.dtype}; load both from {taken}, or cast them with .astype"


def _is_fp8(dtype: DType) -> bool:
    return dtype.is_float and dtype.bits == 8


def has_fragments(instruction: MatrixInstruction, properties: Properties) -> bool:
    """Whether an instruction takes its operands in registers, with known fragment layouts."""
    loads = not opcodes.FRAGMENT_LOADS.isdisjoint(properties.intrinsics)
    return loads and "mma" in properties.intrinsics and instruction.c_layout is not None


def uses_fragments(dot: Node, properties: Properties) -> bool:
    """Whether this is a matmul on such an instruction."""
    return isinstance(dot.attr, MatrixInstruction) and has_fragments(dot.attr, properties)


def _is_kept(dot: Node, tiling: Tiling, properties: Properties) -> bool:
    """Whether a loop keeps this matmul's loop-invariant left operand in registers, as fragments.

    That pays where shared memory is scarce, and where a chain of matmuls gives each subgroup whole rows.
    """
    analysis, loop = tiling.analysis, tiling.analysis.loop_of(dot)
    dots = [node for node in analysis.nodes if node.op == "dot" and analysis.loop_of(node) is loop]
    steady = [each for each in dots if analysis.loop_of(viewed(each.args[0])) is not loop]
    depth = sum(tiling.size(shape_of(each.args[0])[1]) for each in steady)
    scarce = "async_copy" not in properties.intrinsics
    return scarce and uses_fragments(dot, properties) and dot in steady and len(dots) > 1 and depth <= _KEPT_DEPTH


def decoded_run(dot: Node, tiling: Tiling, properties: Properties) -> int:
    """How many values of a `wgmma`'s left operand each thread decodes, and then shuffles into fragments. 0 if none."""
    load, unit, (rows, depth) = uncast(dot.args[0]), dot.attr, map(tiling.size, shape_of(dot.args[0]))
    halves = "wgmma" in properties.intrinsics and isinstance(unit, MatrixInstruction) and unit.input.bits == 16
    if not halves or rows < 64 or load.op != "load" or load.dtype.bits < 32 or tiling.analysis.port(load).raw:
        return 0
    run = min(tiling.pattern(load).width, depth // 4)  # four lanes share a row
    return run if run >= 8 and tiling.pattern(load).axis == 1 else 0


def _is_computed(dot: Node, tiling: Tiling, properties: Properties) -> bool:
    """Whether a `wgmma`'s left operand is elementwise work on dense tiles, which threads can read as fragments."""
    base, analysis = viewed(dot.args[0]), tiling.analysis
    units = "wgmma" in properties.intrinsics and isinstance(dot.attr, MatrixInstruction)
    cone = analysis.cone([base], lambda node: bool(shape_of(node)))
    loads = [node for node in cone if node.op == "load" and len(shape_of(node)) > 1]
    dense = all(analysis.port(each).raw and tiling.pattern(each).aligned * each.dtype.itemsize == 16 for each in loads)
    inside = analysis.loop_of(base) is analysis.loop_of(dot) and tiling.size(shape_of(dot)[0]) >= 64
    plain = all(node.op in ir.PURE or node.op == "load" for node in cone)
    return units and base.op != "load" and bool(loads) and dense and inside and plain


def is_held(dot: Node, tiling: Tiling, properties: Properties) -> bool:
    """Whether a left operand goes from global memory to its fragments without passing through shared memory."""
    return any(test(dot, tiling, properties) for test in (decoded_run, _is_kept, _is_computed))
