"""The IR's asynchronous copies and mbarriers, as PTX."""

from __future__ import annotations

from collections.abc import Container, Sequence

from ext.compiler import CPrinter, Kernel, Node, opcodes, walk

OPS = frozenset({"fence_async", *(op for op, family in opcodes.FAMILIES.items() if family in ("async_copy", "tma"))})
_EVICT_FIRST = ".reg .b64 policy; createpolicy.fractional.L2::evict_first.b64 policy;"


def swizzled_memory(kernel: Kernel) -> Node | None:
    """The shared array that TMA or `wgmma` uses. Swizzles depend on the address, so it must be 1,024-byte aligned."""
    users = (node for node in walk(kernel.body) if node.op in ("tma_load", "wgmma"))
    return next((node.args[0].args[0] for node in users), None)


def address(printer: CPrinter, place: Sequence[Node]) -> str:
    """The address in shared memory of a view's word."""
    (memory, offset, *_), index = place[0].args, printer.value(place[1])
    return f"((unsigned)__cvta_generic_to_shared({printer.value(memory)}) + {4 * offset.attr}u + 4 * (unsigned){index})"


def asm(code: str, *inputs: str, outputs: Sequence[str] = ()) -> str:
    """One statement of inline PTX, which no access to memory may cross."""
    return f'asm volatile("{code}" : {", ".join(outputs)} : {", ".join(inputs)} : "memory");'


def _once(code: str) -> str:
    """An instruction that one lane issues. With `elect`, ptxas knows that its operands are warp-uniform."""
    return f"{{ .reg .pred p; elect.sync _|p, 0xffffffff; @p {code} }}"


def statement(printer: CPrinter, node: Node, hopper: bool, streamed: Container[Node]) -> list[str]:
    """The lines of one of `OPS`. The L2 cache evicts the `streamed` buffers first."""
    if node.op == "fence_async":
        return [asm("fence.proxy.async.shared::cta;")]
    place, rest = f'"r"({address(printer, node.args)})', node.args[2:]
    match node.op:
        case "mbarrier_init":
            return [asm(f"mbarrier.init.shared.b64 [%0], {node.attr};", place)]
        case "mbarrier_arrive":
            code = "{ .reg .pred p; .reg .b64 s; setp.eq.u32 p, %1, 0; @p mbarrier.arrive.shared.b64 s, [%0]; }"
            return ["__syncwarp();", asm(code, place, '"r"(threadIdx.x & 31)')]
        case "mbarrier_expect":
            return [asm(_once(f"mbarrier.arrive.expect_tx.shared.b64 _, [%0], {node.attr};"), place)]
        case "mbarrier_track":
            return [asm("cp.async.mbarrier.arrive.noinc.shared.b64 [%0];", place)]
        case "mbarrier_wait":
            test = f"mbarrier.{'try' if hopper else 'test'}_wait.parity.shared.b64 p, [%0], %1;"
            return [asm(f"{{ .reg .pred p; AGAIN: {test} @!p bra AGAIN; }}", place, f'"r"({printer.value(rest[0])})')]
        case "cp_async":
            memory, offset, size = map(printer.value, rest)
            return [
                asm(
                    "cp.async.cg.shared.global [%0], [%1], 16, %2;",
                    place,
                    f'"l"({memory} + {offset})',
                    f'"r"((int){size})',
                )
            ]
    corner = [f'"r"((int){printer.value(each)})' for each in rest[:2:-1]]
    code = f"cp.async.bulk.tensor.{len(corner)}d.shared::cluster.global.mbarrier::complete_tx::bytes"
    operands = f"[%0], [%1, {{{', '.join(f'%{3 + k}' for k in range(len(corner)))}}}], [%2]"
    if rest[2].args[0] in streamed:
        code = f"{{ {_EVICT_FIRST} {_once(f'{code}.L2::cache_hint {operands}, policy;')} }}"
    else:
        code = _once(f"{code} {operands};")
    return [asm(code, place, f'"l"(&p.maps[{node.attr[0]}])', f'"r"({address(printer, rest)})', *corner)]
