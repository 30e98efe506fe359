"""The IR's `pair` and `fragments` intrinsics, as `mma.sync.m16n8k16` on registers."""

from __future__ import annotations

from collections.abc import Sequence

from ext.compiler import CPrinter, Node

KINDS = {"float16": "f16", "bfloat16": "bf16"}
_ONES = {"float16": 0x3C003C00, "bfloat16": 0x3F803F80}


def multiply_add(kind: str, sums: str, factors: Sequence[str]) -> str:
    """The statement that adds the product of 4 and 2 pairs to an array of 4 sums."""
    code = f"mma.sync.aligned.m16n8k16.row.col.f32.{kind}.{kind}.f32"
    code += " {%0, %1, %2, %3}, {%4, %5, %6, %7}, {%8, %9}, {%0, %1, %2, %3};"
    outputs, inputs = (f'"+f"({sums}[{i}])' for i in range(4)), (f'"r"({each})' for each in factors)
    return f'asm volatile("{code}" : {", ".join(outputs)} : {", ".join(inputs)});'


def statement(printer: CPrinter, node: Node) -> list[str]:
    """The lines of one of them. Sums are an array of 16x8 fragments."""
    args = [printer.value(arg) for arg in node.args]
    if node.op == "fragments_add":
        dtype, row, column = node.attr
        return [multiply_add(KINDS[dtype], f"{args[0]}[{row // 16}][{column // 8}]", args[1:])]
    printer.names[node] = name = f"v{len(printer.names)}"
    if node.op == "fragments":
        return [f"float {name}[{node.attr[0] // 16}][{node.attr[1] // 8}][4] = {{}};"]
    if node.op == "fragments_get":
        row, column = node.attr
        return [f"float {name} = {args[0]}[{row // 16}][{column // 8}][{row % 16 // 4 + column % 8}];"]
    if node.op == "pair":
        code, inputs = f"cvt.rn.{KINDS[node.attr]}x2.f32 %0, %2, %1;", [f'"f"({arg})' for arg in args]
    else:  # before Hopper, bfloat16 has no addition of its own
        code = f"fma.rn.{KINDS[node.attr]}x2 %0, %1, %3, %2;"
        inputs = [f'"r"({arg})' for arg in (*args, f"{_ONES[node.attr]}u")]
    return [f'unsigned {name}; asm("{code}" : "=r"({name}) : {", ".join(inputs)});']
