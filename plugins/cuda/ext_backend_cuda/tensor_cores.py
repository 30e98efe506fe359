"""The IR's `mma`, `ldmatrix` and `wgmma`, as PTX."""

from __future__ import annotations

from collections.abc import Sequence

from ext.compiler import CPrinter, Node
from ext_backend_cuda.mma import INSTRUCTIONS
from ext_backend_cuda.pipelines import address, asm

OPS = frozenset({"mma", "ldmatrix", "wgmma", "wgmma_fence", "wgmma_commit", "wgmma_wait"})
_TYPES = {"float16": "f16", "bfloat16": "bf16", "int8": "s8", "uint8": "u8", "float32": "f32", "int32": "s32"}
_SWIZZLES = {128: 1, 64: 2, 32: 3}


def _registers(first: int, count: int) -> str:
    return f"{{{', '.join(f'%{k}' for k in range(first, first + count))}}}"


def _operands(printer: CPrinter, nodes: Sequence[Node], access: str = "") -> list[str]:
    return [f'"{access}{"f" if node.dtype.is_float else "r"}"({printer.value(node)})' for node in nodes]


def statement(printer: CPrinter, node: Node) -> list[str]:
    """The lines of one of `OPS`."""
    match node.op:
        case "mma":
            unit = INSTRUCTIONS[node.attr]
            total, kind = _TYPES[unit.accumulator.name], _TYPES[unit.input.name]
            code = f"mma.sync.aligned.m16n8k{unit.k}.row.col.{total}.{kind}.{kind}.{total}"
            code += f" {_registers(0, 4)}, {_registers(4, 4)}, {_registers(8, 2)}, {_registers(0, 4)};"
            sums, words = _operands(printer, node.args[:4], "+"), _operands(printer, node.args[4:])
            return [f'asm volatile("{code}" : {", ".join(sums)} : {", ".join(words)});']
        case "ldmatrix":
            printer.names[node] = name = f"v{len(printer.names)}"
            code = f"ldmatrix.sync.aligned.m8n8.x4{'.trans' * node.attr}.shared.b16 {_registers(0, 4)}, [%4];"
            outputs = [f'"=r"({name}.{part})' for part in "xyzw"]
            return [f"uint4 {name};", asm(code, f'"r"({address(printer, node.args)})', outputs=outputs)]
        case "wgmma_fence":  # naming the registers keeps the code that sets them before it
            sums = _operands(printer, [arg for arg in node.args if arg.op == "var"], "+")
            words = _operands(printer, [arg for arg in node.args if arg.op not in ("var", "const")])
            return [asm("wgmma.fence.sync.aligned;", *words, outputs=sums)]
        case "wgmma_commit":
            return [asm("wgmma.commit_group.sync.aligned;")]
        case "wgmma_wait":
            return [asm(f"wgmma.wait_group.sync.aligned {node.attr};", outputs=_operands(printer, node.args, "+"))]
    return [_wgmma(printer, node)]


def _descriptor(printer: CPrinter, place: Sequence[Node], swizzle: int, panel: int, offset: int) -> str:
    """The start, the bytes between panels and between groups of 8 rows, all in units of 16 bytes; and the swizzle."""
    low = f"(({address(printer, place)} & 0x3FFFF) >> 4) + {(offset >> 4) + (panel >> 4 << 16)}u"
    return f'"l"({(swizzle >> 1 | _SWIZZLES[swizzle] << 30) << 32}ull | ({low}))'


def _wgmma(printer: CPrinter, node: Node) -> str:
    dtype, fresh, a_swizzle, a_down, a_panel, a_offset, b_swizzle, b_down, b_panel, b_offset = node.attr
    sums = node.args[4 if a_swizzle else 6 :]
    count, kind = len(sums), _TYPES[dtype]
    if a_swizzle:
        left, named = [_descriptor(printer, node.args[2:], a_swizzle, a_panel, a_offset)], f"%{count}"
    else:
        left, named = _operands(printer, node.args[2:6]), _registers(count, 4)
    code = f"{{ .reg .pred p; setp.eq.b32 p, {int(fresh)}, 0; "
    code += f"wgmma.mma_async.sync.aligned.m64n{2 * count}k16.f32.{kind}.{kind} {_registers(0, count)}, {named}, "
    code += f"%{count + len(left)}, p, 1, 1, {f'{int(a_down)}, ' * bool(a_swizzle)}{int(b_down)}; }}"
    right = _descriptor(printer, node.args, b_swizzle, b_panel, b_offset)
    return asm(code, *left, right, outputs=_operands(printer, sums, "=" if fresh else "+"))
