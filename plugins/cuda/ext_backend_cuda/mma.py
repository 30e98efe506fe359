"""The IR's matrix instructions on tensor cores: `ldmatrix` from shared memory, and `mma.sync.m16n8k16`."""

from __future__ import annotations

import itertools
from collections.abc import Callable, Sequence
from functools import partial
from typing import NamedTuple

import ext
from ext.compiler import CPrinter, MatrixInstruction, Node

#: PTX's names.
TYPES = {
    "float16": "f16",
    "bfloat16": "bf16",
    "float8_e4m3fn": "e4m3",
    "float8_e5m2": "e5m2",
    "float32": "f32",
    "int8": "s8",
    "uint8": "u8",
    "int32": "s32",
}
TURING = 75
_LANE = "(int)(threadIdx.x & 31)"


def _instruction(dtype: ext.DType) -> MatrixInstruction:
    """Each quad of lanes shares a row of A and C, and a column of B. A lane holds a word of A and B, or two of C."""
    each = 4 // dtype.itemsize
    lanes, half, items = [divmod(lane, 4) for lane in range(32)], 4 * each, range(each)
    return MatrixInstruction(
        m=16,
        n=8,
        k=2 * half,
        input=dtype,
        accumulator=ext.float32 if dtype.is_float else ext.int32,
        a_layout=tuple(
            tuple((line + row, k + word * each + i) for k in (0, half) for row in (0, 8) for i in items)
            for line, word in lanes
        ),
        b_layout=tuple(tuple((k + word * each + i, line) for k in (0, half) for i in items) for line, word in lanes),
        c_layout=tuple(tuple((line + 8 * (i // 2), 2 * word + i % 2) for i in range(4)) for line, word in lanes),
    )


INSTRUCTIONS = tuple(
    map(_instruction, (ext.float16, ext.bfloat16, ext.int8, ext.uint8, ext.float8_e4m3fn, ext.float8_e5m2))
)


def instructions(capability: int) -> tuple[MatrixInstruction, ...]:
    """An architecture's instructions. Turing has no bfloat16, and builds each of the others from smaller ones."""
    if capability == TURING:
        return tuple(each for each in INSTRUCTIONS[:4] if each.input is not ext.bfloat16)
    return INSTRUCTIONS[: 6 if capability >= 89 else 4 if capability >= 80 else 0]


class Piece(NamedTuple):
    """One `mma.sync`: its shape, and which of a lane's 4 accumulators, 4 words of A and 2 words of B it takes."""

    shape: str
    sums: Sequence[int]
    a: Sequence[int]
    b: Sequence[int]


def pieces(unit: MatrixInstruction, capability: int) -> list[Piece]:
    """What an architecture runs for an instruction. Turing's take half the k, and for integers half the rows."""
    if capability != TURING:
        return [Piece(f"m16n8k{unit.k}", range(4), range(4), range(2))]
    if unit.input.is_float:
        return [Piece("m16n8k8", range(4), (2 * k, 2 * k + 1), (k,)) for k in (0, 1)]
    return [Piece("m8n8k16", (2 * m, 2 * m + 1), (2 * k + m,), (k,)) for k in (0, 1) for m in (0, 1)]


def multiply_add(capability: int, which: int, sums: Sequence[str], words: Sequence[str]) -> list[str]:
    """The statements that add the product of 4 and 2 words to 4 accumulators, with one of `instructions`."""
    unit, lines = instructions(capability)[which], []
    total, kind = TYPES[unit.accumulator.name], TYPES[unit.input.name]
    for shape, own, a, b in pieces(unit, capability):
        numbers = itertools.count()
        lists = [f"{{{', '.join(f'%{next(numbers)}' for _ in each)}}}" for each in (own, a, b)]
        code = f"mma.sync.aligned.{shape}.row.col.{total}.{kind}.{kind}.{total} {', '.join([*lists, lists[0]])};"
        outputs = (f'"+{"f" if unit.accumulator.is_float else "r"}"({sums[k]})' for k in own)
        inputs = (f'"r"({words[k]})' for k in (*a, *(4 + k for k in b)))
        lines.append(f'asm volatile("{code}" : {", ".join(outputs)} : {", ".join(inputs)});')
    return lines


def statement(printer: CPrinter, node: Node, capability: int) -> list[str]:
    """The lines of `matrix`, `matrix_add` or `matrix_store`. An accumulator is an array of 16x8 fragments."""
    if node.op == "matrix":
        printer.names[node] = name = f"v{len(printer.names)}"
        return [f"float {name}[{node.attr[0] // 16}][{node.attr[1] // 8}][4] = {{}};"]
    total, *places = map(printer.value, node.args)
    starts = [f"{memory} + {offset}" for memory, offset in zip(places[::2], places[1::2])]
    rows, columns, which = node.args[0].attr
    if node.op == "matrix_add":
        lines = _add(total, rows, columns, partial(multiply_add, capability, which), starts, node.attr)
    else:
        lines = _store(total, starts[0], columns, node.attr)
    return ["{", *printer.indent(lines), "}"]


def _load(name: str, start: str, line_stride: int, depth_stride: int, corners: list[tuple[int, int]]) -> str:
    """Read 8x8 blocks at these (line, k) corners into registers, in which a lane holds a pair along k.

    Each eight lanes give the addresses of one block's 16-byte rows.
    """
    count, transposed = len(corners), depth_stride != 1
    first, second, *rest = (line * line_stride + depth * depth_stride for line, depth in corners)
    block = f"({_LANE} >> 3 & 1) * {second - first}" + (f" + ({_LANE} >> 4) * {rest[0] - first}" if rest else "")
    address = f"{start} + {first} + {block} + ({_LANE} & 7) * {depth_stride if transposed else line_stride}"
    registers = ", ".join(f"%{k}" for k in range(count))
    outputs = ", ".join(f'"=r"({name}[{k}])' for k in range(count))
    code = f"ldmatrix.sync.aligned.m8n8.x{count}{'.trans' * transposed}.shared.b16 {{{registers}}}, [%{count}];"
    source = f'"r"((unsigned)__cvta_generic_to_shared({address}))'
    return f'unsigned {name}[{count}]; asm volatile("{code}" : {outputs} : {source} : "memory");'


def _add(
    total: str, rows: int, columns: int, add: Callable[..., list[str]], starts: list[str], attr: tuple[int, ...]
) -> list[str]:
    depth, a_row, a_depth, b_depth, b_column = attr
    lines = []
    for k in range(0, depth, 16):
        for n in range(0, columns, 16):
            corners = [(column, k + half) for column in range(n, min(n + 16, columns), 8) for half in (0, 8)]
            lines.append(_load(f"right{k}_{n}", starts[1], b_column, b_depth, corners))
        for m in range(0, rows, 16):
            corners = [(m + row, k + half) for half in (0, 8) for row in (0, 8)]
            lines.append(_load(f"left{k}_{m}", starts[0], a_row, a_depth, corners))
            for n in range(0, columns, 8):
                factors = [f"left{k}_{m}[{i}]" for i in range(4)]
                factors += [f"right{k}_{n - n % 16}[{n % 16 // 4 + i}]" for i in range(2)]
                lines += add([f"{total}[{m // 16}][{n // 8}][{i}]" for i in range(4)], factors)
    return lines


def _store(total: str, start: str, columns: int, attr: tuple[int, ...]) -> list[str]:
    first, count, stride, _ = attr
    lines = [f"float* own = {start} + ({_LANE} >> 2) * {stride} + ({_LANE} & 3) * 2;"]
    for row in range(0, count, 8):
        for n in range(0, columns, 8):
            pair = ", ".join(f"{total}[{(first + row) // 16}][{n // 8}][{row % 16 // 4 + i}]" for i in range(2))
            lines.append(f"*(float2*)(own + {row * stride + n}) = float2{{{pair}}};")
    return lines
