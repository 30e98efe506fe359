"""The IR's `ring` intrinsics: `cp.async` or TMA into shared memory, and `mma.sync` or `wgmma` from there.

A block is cut into panels of 64 columns, whose rows of 128 bytes have their 16-byte chunks swizzled by the row's
last three bits. TMA writes that layout, `wgmma` reads it, and `ldmatrix` finds it free of bank conflicts.
"""

from __future__ import annotations

import math
from typing import NamedTuple

from ext.compiler import CPrinter, Kernel, Node, walk
from ext_backend_cuda.fragments import KINDS, multiply_add

PANEL = 64

PRELUDE = """\
struct alignas(128) TensorMap { unsigned char bytes[128]; };
__device__ inline unsigned swizzled(unsigned block, int rows, int row, int column) {
  return block + ((column >> 6) * rows + row) * 128 + (((column >> 3 ^ row) & 7) << 4);
}
__device__ inline unsigned long long descriptor(unsigned address, unsigned panel_bytes) {
  return (address & 0x3FFFF) >> 4 | (unsigned long long)(panel_bytes >> 4) << 16 | 64ull << 32 | 1ull << 62;
}
__device__ inline void await_phase(unsigned barrier, unsigned phase) {
  unsigned done;
  do {
    asm volatile("{ .reg .pred p; mbarrier.try_wait.parity.shared::cta.b64 p, [%1], %2; selp.u32 %0, 1, 0, p; }"
                 : "=r"(done) : "r"(barrier), "r"(phase) : "memory");
  } while (!done);
}"""


class Ring(NamedTuple):
    """A `ring` instruction, taken apart."""

    dtype: str
    blocks: int
    rows: int
    columns: int
    axis: int
    mapped: bool
    limit: Node
    buffer: Node
    offset: Node
    shape: tuple[Node, ...]
    strides: tuple[Node, ...]

    @classmethod
    def of(cls, node: Node) -> Ring:
        _, limit, buffer, offset, *rest = node.args
        return cls._make(
            (*node.attr, limit, buffer, offset, tuple(rest[: len(rest) // 2]), tuple(rest[len(rest) // 2 :]))
        )

    @property
    def block_bytes(self) -> int:
        return 2 * self.rows * self.columns


def mapped_rings(kernel: Kernel) -> list[Node]:
    """The rings that need a tensor map, in the order in which those follow the parameters."""
    return [node for node in walk(kernel.body) if node.op == "ring" and Ring.of(node).mapped]


class RingPrinter:
    """A ring's name holds the shared address of its first block. Its barriers follow its last."""

    def __init__(self, printer: CPrinter, hopper: bool) -> None:
        self._printer, self._hopper = printer, hopper
        self._threads = printer.kernel.group_size(0)
        self._maps = mapped_rings(printer.kernel)
        self._wide: set[Node] = set()

    def statement(self, node: Node) -> list[str]:
        """The lines of one of them, or of `fragments_wait`."""
        if node.op == "ring":
            return self._declare(node)
        method = {"ring_fill": self._fill, "ring_wait": self._wait, "ring_multiply": self._multiply}
        return ["{", *self._printer.indent(method.get(node.op, self._finish)(node)), "}"]

    def _block(self, ring: Node, block: Node) -> str:
        return f"{self._printer.value(ring)} + (int){self._printer.value(block)} * {Ring.of(ring).block_bytes}"

    def _barrier(self, node: Node, block: str) -> str:
        ring = Ring.of(node)
        return f"{self._printer.value(node)} + {ring.blocks * ring.block_bytes} + 8 * (int){block}"

    def _declare(self, node: Node) -> list[str]:
        names, ring = self._printer.names, Ring.of(node)
        names[node] = name = f"v{len(names)}"
        lines = [f"const unsigned {name} = (unsigned)__cvta_generic_to_shared({names[node.args[0]]}) + 1023 & ~1023u;"]
        if not ring.mapped:
            return lines
        return [
            *lines,
            f"unsigned {name}_phases = 0;",
            f"if (threadIdx.x < {ring.blocks}) {{",
            f'  asm volatile("mbarrier.init.shared::cta.b64 [%0], 1;" :: "r"({self._barrier(node, "threadIdx.x")}));',
            '  asm volatile("fence.proxy.async.shared::cta;" ::: "memory");',
            "}",
            "__syncthreads();",
        ]

    def _fill(self, node: Node) -> list[str]:
        owner, block, *index = node.args
        ring, value = Ring.of(owner), self._printer.value
        at = list(map(value, index))
        if ring.mapped:
            return self._fill_from_map(owner, block, at)
        shape = [
            f"min({value(n)}, {value(ring.limit)})" if k == ring.axis else value(n) for k, n in enumerate(ring.shape)
        ]
        at[-2:] = f"({at[-2]} + row)", f"({at[-1]} + column)"
        inside = " && ".join(f"{i} < {n}" for i, n in zip(at, shape))
        place = " + ".join([value(ring.offset), *(f"{i} * {value(stride)}" for i, stride in zip(at, ring.strides))])
        across, chunks = ring.columns // 8, ring.rows * ring.columns // 8
        return [
            "#pragma unroll",
            f"for (unsigned turn = 0; turn < {math.ceil(chunks / self._threads)}; turn++) {{",
            f"  const unsigned chunk = turn * {self._threads} + threadIdx.x;",
            *[f"  if (chunk >= {chunks}) break;"] * bool(chunks % self._threads),
            f"  const int row = chunk / {across}, column = chunk % {across} * 8;",
            f"  const bool inside = {inside};",
            f"  const int bytes = inside ? 2 * (int)min({shape[-1]} - {at[-1]}, ({self._printer.type(block)})8) : 0;",
            '  asm volatile("cp.async.cg.shared.global [%0], [%1], 16, %2;"',
            f'    :: "r"(swizzled({self._block(owner, block)}, {ring.rows}, row, column)),',
            f'       "l"({value(ring.buffer)} + (inside ? {place} : 0)), "r"(bytes) : "memory");',
            "}",
            'asm volatile("cp.async.commit_group;" ::: "memory");',
        ]

    def _fill_from_map(self, owner: Node, block: Node, at: list[str]) -> list[str]:
        ring, rank = Ring.of(owner), len(at)
        code = f"cp.async.bulk.tensor.{rank}d.shared::cluster.global.mbarrier::complete_tx::bytes"
        code += f" [%0], [%1, {{{', '.join(f'%{3 + k}' for k in range(rank))}}}], [%2];"
        lines = [
            f"const unsigned barrier = {self._barrier(owner, self._printer.value(block))};",
            'asm volatile("mbarrier.arrive.expect_tx.shared::cta.b64 _, [%0], %1;"'
            f' :: "r"(barrier), "r"({ring.block_bytes}) : "memory");',
        ]
        for first in range(0, ring.columns, PANEL):
            corner = ", ".join(f'"r"((int){each})' for each in (f"{at[-1]} + {first}", *at[-2::-1]))
            target = f"{self._block(owner, block)} + {2 * first * ring.rows}"
            operands = f'"r"({target}), "l"(&p.maps[{self._maps.index(owner)}]), "r"(barrier), {corner}'
            lines.append(f'asm volatile("{code}" :: {operands} : "memory");')
        return ["if (threadIdx.x == 0) {", *self._printer.indent(lines), "}"]

    def _wait(self, node: Node) -> list[str]:
        block, mapped = self._printer.value(node.args[0]), [each for each in node.args[1:] if Ring.of(each).mapped]
        lines = []
        for ring in mapped:
            phases = f"{self._printer.value(ring)}_phases"
            lines += [
                f"await_phase({self._barrier(ring, block)}, {phases} >> {block} & 1);",
                f"{phases} ^= 1 << {block};",
            ]
        if others := len(node.args) - 1 - len(mapped):
            lines.append(f'asm volatile("cp.async.wait_group {node.attr * others};" ::: "memory");')
            lines += ['asm volatile("fence.proxy.async.shared::cta;" ::: "memory");'] * self._hopper
            lines.append("__syncthreads();")
        return lines

    def _multiply(self, node: Node) -> list[str]:
        total, a, b, block, row, column = node.args
        value, (height, width), (a_down, b_down) = self._printer.value, total.attr, node.attr
        left, right = Ring.of(a), Ring.of(b)
        depth, m = (left.rows, left.columns)[:: 1 if a_down else -1]
        lines = [f"const unsigned a = {self._block(a, block)}, b = {self._block(b, block)};"]
        lines.append(f"const int row = {value(row)}, column = {value(column)}, lane = threadIdx.x & 31;")
        kind, whole = KINDS[left.dtype], width == (right.columns if b_down else right.rows)
        if self._hopper and whole and height == 16 and m % 64 == 0 and width <= 256:
            self._wide.add(total)
            return lines + self._by_warpgroups(node, kind, depth)

        def load(name: str, ring: str, rows: int, down: bool, line: str, k: str) -> str:
            """Four 8x8 matrices, of which each lane names one run of 8 along a row of the block."""
            place = f"{k} + (lane & 7), {line}" if down else f"{line} + (lane & 7), {k}"
            code = f"ldmatrix.sync.aligned.m8n8.x4{'.trans' * down}.shared.b16 {{%0, %1, %2, %3}}, [%4];"
            outputs = ", ".join(f'"=r"({name}[{i}])' for i in range(4))
            source = f'"r"(swizzled({ring}, {rows}, {place}))'
            return f'unsigned {name}[4]; asm volatile("{code}" : {outputs} : {source} : "memory");'

        odd, late = "(lane & 8)", "(lane >> 1 & 8)"
        for k in range(0, depth, 16):
            for n in range(0, width, 16):
                lines.append(load(f"b{k}_{n}", "b", right.rows, b_down, f"column + {n} + {late}", f"{k} + {odd}"))
            for r in range(0, height, 16):
                lines.append(load(f"a{k}_{r}", "a", left.rows, a_down, f"row + {r} + {odd}", f"{k} + {late}"))
                for n in range(0, width, 8):
                    factors = [f"a{k}_{r}[{i}]" for i in range(4)]
                    factors += [f"b{k}_{n - n % 16}[{n % 16 // 4 + i}]" for i in range(2)]
                    lines.append(multiply_add(kind, f"{value(total)}[{r // 16}][{n // 8}]", factors))
        return lines

    def _by_warpgroups(self, node: Node, kind: str, depth: int) -> list[str]:
        """Four subgroups multiply their 64 rows together. The wait is for the batch before this one."""
        total, (a_down, b_down) = node.args[0], node.attr
        left, right, count = Ring.of(node.args[1]), Ring.of(node.args[2]), total.attr[1] // 2
        code = (
            f"{{ .reg .pred p; setp.eq.b32 p, 0, 0; wgmma.mma_async.sync.aligned.m64n{2 * count}k16.f32.{kind}.{kind}"
        )
        code += f" {{{', '.join(f'%{i}' for i in range(count))}}}, %{count}, %{count + 1}, p, 1, 1,"
        code += f" {int(a_down)}, {int(b_down)}; }}"

        def factor(name: str, ring: Ring, down: bool, line: str, k: int) -> str:
            start = (
                f"({line} >> 6) * {128 * ring.rows} + {128 * k}"
                if down
                else f"{line} * 128 + {k // 64 * 128 * ring.rows + k % 64 * 2}"
            )
            return f'"l"(descriptor({name} + {start}, {128 * ring.rows}))'

        lines = ['asm volatile("wgmma.fence.sync.aligned;" ::: "memory");']
        for k in range(0, depth, 16):
            factors = factor("a", left, a_down, "(row & ~63)", k), factor("b", right, b_down, "0", k)
            lines.append(f'asm volatile("{code}" : {self._registers(total)} : {", ".join(factors)} : "memory");')
        return [
            *lines,
            'asm volatile("wgmma.commit_group.sync.aligned;" ::: "memory");',
            'asm volatile("wgmma.wait_group.sync.aligned 1;" ::: "memory");',
        ]

    def _registers(self, total: Node) -> str:
        name = self._printer.value(total)
        return ", ".join(f'"+f"({name}[0][{n}][{i}])' for n in range(total.attr[1] // 8) for i in range(4))

    def _finish(self, node: Node) -> list[str]:
        if node.args[0] not in self._wide:
            return []
        return [f'asm volatile("wgmma.wait_group.sync.aligned 0;" : {self._registers(node.args[0])} :: "memory");']
