"""The IR's matrix instructions as `simdgroup_matrix`, whose only shape is 8x8."""

from __future__ import annotations

from collections.abc import Sequence

from ext import dtypes
from ext.compiler import CPrinter, MatrixInstruction, Node

_SIDE = 8


def statement(printer: CPrinter, node: Node, instructions: Sequence[MatrixInstruction]) -> list[str]:
    """The lines of `matrix`, `matrix_add` or `matrix_store`. An accumulator is a variable for each fragment."""
    if node.op == "matrix":
        printer.names[node] = name = f"v{len(printer.names)}"
        return [
            f"simdgroup_float8x8 {name}_{m}_{n} = make_filled_simdgroup_matrix<float, 8, 8>(0.0f);"
            for m in range(0, node.attr[0], _SIDE)
            for n in range(0, node.attr[1], _SIDE)
        ]
    total, *places = map(printer.value, node.args)
    starts = [f"{memory} + {offset}" for memory, offset in zip(places[::2], places[1::2])]
    rows, columns, which = node.args[0].attr
    if node.op == "matrix_store":
        first, count, stride, _ = node.attr
        return [
            f"simdgroup_store({total}_{first + m}_{n}, {starts[0]} + {m * stride + n}, {stride});"
            for m in range(0, count, _SIDE)
            for n in range(0, columns, _SIDE)
        ]
    element = "half" if instructions[which].input is dtypes.float16 else "float"
    return ["{", *printer.indent(_add(total, rows, columns, element, starts, node.attr)), "}"]


def _load(name: str, element: str, start: str, corner: tuple[int, int], strides: Sequence[int]) -> list[str]:
    """Read the fragment at a row and a column. A column-major one is read transposed."""
    offset = corner[0] * strides[0] + corner[1] * strides[1]
    transposed = "" if strides[1] == 1 else ", ulong2(0, 0), true"
    return [
        f"simdgroup_{element}8x8 {name};",
        f"simdgroup_load({name}, {start} + {offset}, {max(strides)}{transposed});",
    ]


def _add(total: str, rows: int, columns: int, element: str, starts: list[str], attr: tuple[int, ...]) -> list[str]:
    depth, *strides = attr
    pointer = f"const threadgroup {element}*"
    lines = [f"{pointer} {name} = reinterpret_cast<{pointer}>({start});" for name, start in zip("ab", starts)]
    for k in range(0, depth, _SIDE):
        for n in range(0, columns, _SIDE):
            lines += _load(f"right{k}_{n}", element, "b", (k, n), strides[2:])
        for m in range(0, rows, _SIDE):
            lines += _load(f"left{k}_{m}", element, "a", (m, k), strides[:2])
            lines += [
                f"simdgroup_multiply_accumulate({total}_{m}_{n}, left{k}_{m}, right{k}_{n}, {total}_{m}_{n});"
                for n in range(0, columns, _SIDE)
            ]
    return lines
