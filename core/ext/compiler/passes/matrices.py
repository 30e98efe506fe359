"""Lowers a subgroup's matrix accumulators to the target's tensor cores where they fit, and else emulates them."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Sequence

from ext.compiler.build import apply, assign, cast, const, counting, emit, get, if_, unsigned
from ext.compiler.ir import Kernel, Node, walk
from ext.compiler.passes.options import Lowering
from ext.compiler.properties import MatrixInstruction, Properties
from ext.compiler.rewrite import DONE, rewrite
from ext.dtypes import float32, int32


def lower_matrices(kernel: Kernel, properties: Properties, options: Lowering) -> Kernel:
    """Leave `matrix` only in its flat form, with the position of a suitable instruction in `Properties.matrix`."""
    uses: dict[Node, list[Node]] = defaultdict(list)
    for node in walk(kernel.body):
        if node.op in ("matrix_add", "matrix_store"):
            uses[node.args[0]].append(node)
    if not uses:
        return kernel
    size, threads = properties.subgroup_size, kernel.group_size(0)
    offered = properties.matrix if "matrix" in options.native and threads % size == 0 else ()
    held: dict[Node, list[Node]] = {}

    def elements(matrix: Node) -> list[tuple[Node, Node, Node]]:
        """Each of this lane's variables, with its row and column."""
        lane = cast(emit("local_index", dtype=int32) & size - 1, kernel.index)
        places = (lane + step * size for step in range(len(held[matrix])))
        return [(each, at // matrix.attr[1], at % matrix.attr[1]) for each, at in zip(held[matrix], places)]

    def rule(old: Node, args: Sequence[Node]) -> Node | None:
        if old.op == "matrix":
            for position, instruction in enumerate(offered):
                if _serves(instruction, old, uses[old]):
                    return emit("matrix", dtype=float32, attr=(*old.attr, position))
            held[old] = [emit("var", dtype=float32) for _ in range(-(-old.attr[0] * old.attr[1] // size))]
            return DONE
        if old.op not in ("matrix_add", "matrix_store"):
            return None
        windows = list(zip(args[1::2], args[2::2]))
        if old.args[0] not in held:
            flat = [node for view, block in windows for node in (view.args[0], _start(view, block))]
            strides = [stride for view, _ in windows for stride in _strides(view)]
            first = (_shape(args[1])[1],) if old.op == "matrix_add" else (old.attr, _shape(args[1])[0])
            return emit(old.op, args[0], *flat, attr=(*first, *strides))
        windows = [(view, _clamped(view, block)) for view, block in windows]
        if old.op == "matrix_add":
            _emulate_product(elements(old.args[0]), windows, kernel)
        else:
            for variable, row, column in elements(old.args[0]):
                with if_((row >= old.attr) & (row < old.attr + _shape(args[1])[0])):
                    emit("store", args[1], get(variable), windows[0][1], row - old.attr, column)
        return DONE

    return rewrite(kernel, rule)


def _shape(view: Node) -> list[int]:
    return [extent.attr for extent in view.args[3:5]]


def _strides(view: Node) -> list[int]:
    return [stride.attr for stride in view.args[6:8]]


def _clamped(view: Node, block: Node) -> Node:
    return cast(apply("min", unsigned(block), view.args[2].attr - 1), block.dtype)


def _start(view: Node, block: Node) -> Node:
    return _clamped(view, block) * view.args[5] + view.args[1]


def _serves(instruction: MatrixInstruction, matrix: Node, uses: Sequence[Node]) -> bool:
    rows, columns = matrix.attr
    if instruction.accumulator is not float32 or instruction.input.bits < 16:
        return False
    if rows % instruction.m or columns % instruction.n:
        return False
    for use in uses:
        views = use.args[1::2]
        for view in views:
            unit, other = sorted(_strides(view))
            if unit != 1 or any(n * view.dtype.itemsize % 16 for n in (other, view.args[1].attr, view.args[5].attr)):
                return False
        if use.op == "matrix_add":
            if views[0].dtype is not instruction.input or _shape(views[0])[1] % instruction.k:
                return False
        elif use.attr % instruction.m or _shape(views[0])[0] % instruction.m or _strides(views[0])[1] != 1:
            return False
    return True


def _emulate_product(
    elements: Sequence[tuple[Node, Node, Node]], windows: Sequence[tuple[Node, Node]], kernel: Kernel
) -> None:
    (a, i), (b, j) = windows
    with counting(const(_shape(a)[1], kernel.index)) as k:
        for variable, row, column in elements:
            left = emit("load", a, i, apply("min", row, _shape(a)[0] - 1), k, dtype=a.dtype, attr=True)
            right = emit("load", b, j, k, column, dtype=b.dtype, attr=True)
            assign(variable, apply("fma", cast(left, float32), cast(right, float32), get(variable)))
