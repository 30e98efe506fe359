"""The IR's `mma`, `ldmatrix`, `wgmma` and pairs of halves, as PTX."""

from __future__ import annotations

from collections.abc import Sequence

from ext.compiler import CPrinter, Node
from ext_backend_cuda.mma import INSTRUCTIONS, TYPES, multiply_add
from ext_backend_cuda.pipelines import address, asm

OPS = frozenset({"mma", "ldmatrix", "pair", "pair_fma", "pair_bytes"}) | {
    f"wgmma{suffix}" for suffix in ("", "_fence", "_commit", "_wait", "_word")
}
_SWIZZLES = {128: 1, 64: 2, 32: 3}
_PERMUTE = "prmt.b32 %0, %1, %2, %3;"
#: A copy that ptxas cannot remove. It adds a zero that is known only at launch.
_OPAQUE_MOVE = "{.reg .b32 z; mov.u32 z, %%dynamic_smem_size; shr.u32 z, z, 31; add.u32 %0, %1, z;}"
#: ptxas folds these forms into the operand of a packed instruction.
_REPEATED_HALVES = {
    choice: f"{{.reg .b16 l, h; mov.b32 {{l, h}}, %1; mov.b32 %0, {{{half}, {half}}};}}"
    for choice, half in ((0x1010, "l"), (0x3232, "h"))
}


def _registers(first: int, count: int) -> str:
    return f"{{{', '.join(f'%{k}' for k in range(first, first + count))}}}"


def _operands(printer: CPrinter, nodes: Sequence[Node], access: str = "") -> list[str]:
    return [f'"{access}{"f" if node.dtype.is_float else "r"}"({printer.value(node)})' for node in nodes]


def statement(printer: CPrinter, node: Node, capability: int) -> list[str]:
    """The lines of one of `OPS`."""
    match node.op:
        case "mma":
            names = list(map(printer.value, node.args))
            return multiply_add(capability, node.attr, names[:4], names[4:])
        case "pair" | "pair_fma":
            printer.names[node] = name = f"v{len(printer.names)}"
            code = "cvt.rn.{}x2.f32 %0, %2, %1;" if node.op == "pair" else "fma.rn.{}x2 %0, %1, %2, %3;"
            inputs = ", ".join(_operands(printer, node.args))
            return [f'unsigned {name}; asm("{code.format(TYPES[node.attr])}" : "=r"({name}) : {inputs});']
        case "pair_bytes":
            printer.names[node] = name = f"v{len(printer.names)}"
            inputs = ", ".join(_operands(printer, node.args))
            code = _REPEATED_HALVES.get(node.args[2].attr if node.args[2].op == "const" else 0, _PERMUTE)
            return [f'unsigned {name}; asm("{code}" : "=r"({name}) : {inputs});']
        case "wgmma_word":
            printer.names[node] = name = f"v{len(printer.names)}"
            code = _OPAQUE_MOVE if node.attr else "mov.b32 %0, %1;"
            return [f"unsigned {name};", asm(code, *_operands(printer, node.args), outputs=[f'"=r"({name})'])]
        case "ldmatrix":
            printer.names[node] = name = f"v{len(printer.names)}"
            code = f"ldmatrix.sync.aligned.m8n8.x4{'.trans' * node.attr}.shared.b16 {_registers(0, 4)}, [%4];"
            outputs = [f'"=r"({name}.{part})' for part in "xyzw"]
            return [f"uint4 {name};", asm(code, f'"r"({address(printer, node.args)})', outputs=outputs)]
        case "wgmma_fence":  # naming the registers keeps their assignments before the fence
            sums = _operands(printer, [arg for arg in node.args if arg.op == "var"], "+")
            words = _operands(printer, [arg for arg in node.args if arg.op not in ("var", "const")])
            return [asm("wgmma.fence.sync.aligned;", *words, outputs=sums)]
        case "wgmma_commit":
            return [asm("wgmma.commit_group.sync.aligned;")]
        case "wgmma_wait":
            return [asm(f"wgmma.wait_group.sync.aligned {node.attr};", outputs=_operands(printer, node.args, "+"))]
    return [_wgmma(printer, node)]


def _descriptor(printer: CPrinter, place: Sequence[Node], swizzle: int, panel: int, offset: int) -> str:
    """The start and the strides of panels and of 8-row groups, all in 16-byte units; and the swizzle."""
    low = f"(({address(printer, place)} & 0x3FFFF) >> 4) + {(offset >> 4) + (panel >> 4 << 16)}u"
    return f'"l"({(swizzle >> 1 | _SWIZZLES[swizzle] << 30) << 32}ull | ({low}))'


def _wgmma(printer: CPrinter, node: Node) -> str:
    dtype, fresh, a_swizzle, a_down, a_panel, a_offset, b_swizzle, b_down, b_panel, b_offset = node.attr
    sums = node.args[4 if a_swizzle else 6 :]
    unit = next(each for each in INSTRUCTIONS if each.input.name == dtype)
    count, kind, total = len(sums), TYPES[dtype], TYPES[unit.accumulator.name]
    if a_swizzle:
        left, named = [_descriptor(printer, node.args[2:], a_swizzle, a_panel, a_offset)], f"%{count}"
    else:
        left, named = _operands(printer, node.args[2:6]), _registers(count, 4)
    code = f"{{ .reg .pred p; setp.eq.b32 p, {int(fresh)}, 0; "
    signs, transposed = [1, 1] * unit.input.is_float, [a_down] * bool(a_swizzle) + [b_down]
    flags = "".join(f", {int(flag)}" for flag in (*signs, *transposed * (unit.input.bits == 16)))
    code += f"wgmma.mma_async.sync.aligned.m64n{2 * count}k{unit.k}.{total}.{kind}.{kind} {_registers(0, count)}, "
    code += f"{named}, %{count + len(left)}, p{flags}; }}"
    right = _descriptor(printer, node.args, b_swizzle, b_panel, b_offset)
    return asm(code, *left, right, outputs=_operands(printer, sums, "=" if fresh else "+"))
