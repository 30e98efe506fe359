"""Lowers a kernel, and chooses how its threads map to vector lanes."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from typing import NamedTuple

import attrs

from ext.compiler import Kernel, Lowering, Node, Properties, lower, opcodes, walk
from ext.compiler.build import const, emit
from ext.compiler.ir import runs_once
from ext.compiler.rewrite import DONE, rewrite
from ext_backend_cpu.codegen.rows import merge_rows, own_to_each_row
from ext_backend_cpu.codegen.strides import Strides
from ext_backend_cpu.targets import Target

_NATIVE = frozenset({"copysign", "atomic_add", "subgroup_add", "subgroup_min", "subgroup_max"})
# Vectors under this width are complex pairs and the like, which fill no register.
_WIDE = 4
# Sizes in instructions. A small kernel can afford gangs of several registers, and a large one only one copy.
_TINY, _SMALL, _LARGE, _HUGE = 40, 300, 1000, 4000
_MAX_MERGED = 4
_BAND = 16


class Version(NamedTuple):
    """One copy of the kernel's code."""

    strides: Strides
    #: Whether some of a gang's lanes may have no thread.
    masked: bool = False
    #: The fewest positions of a row that it takes on.
    least: int = 1
    #: Whether it goes down a band's rows before it moves along. That suits short rows and transposed accesses.
    downwards: bool = True


class Schedule(NamedTuple):
    """A lowered kernel, and how it covers the grid."""

    kernel: Kernel
    #: Widest first. Each goes along a row for as far as it can, and leaves the rest to the next.
    versions: list[Version]
    instructions: int
    loops: bool
    #: The rows of the grid that each thread does at once.
    merged: int = 1
    #: The rows that are handed out together.
    band: int = 1

    @property
    def huge(self) -> bool:
        """Whether the time to compile matters more than the last of the speed."""
        return self.instructions > _HUGE


def schedule(kernel: Kernel, properties: Properties, target: Target) -> Schedule:
    """Threads run one at a time if they bring their own vectors, and else in gangs."""
    nodes, threads, register = list(walk(kernel.body)), kernel.group_size(0), target.vector_bytes // 4
    if threads == 1:
        properties = attrs.evolve(properties, subgroup_size=1)
    subgroups = threads > 1 and any(node.op in opcodes.SUBGROUP for node in nodes)
    # A lone thread with loops or arrays works on data of its own, which a gang of them would have to gather.
    serial = threads == 1 and (bool(kernel.arrays) or _loops(nodes))
    serial |= not subgroups and any(node.width >= _WIDE for node in nodes)
    native = _NATIVE | {"from_half", "to_half"} if target.converts_halves else _NATIVE
    native |= {"pick", "prefetch", "int64_offsets", *["lookup"] * target.has("avx2"), *properties.intrinsics}
    kernel = lower(kernel, properties, Lowering(native=native, vectors=serial, masks=True, grid=True))
    if threads == 1 and not serial:
        kernel = _as_threads(kernel)
    nodes = list(walk(kernel.body))
    plain = Strides(kernel, 1 if serial else register)
    plan = Schedule(kernel, [Version(plain, masked=not serial)], len(nodes), _loops(nodes))
    if serial:
        return plan
    budget = target.registers // 2  # for accumulators
    best = plain if subgroups or len(nodes) > _LARGE else _best_gang(kernel, nodes, plain, budget)
    if kernel.group:
        return plan._replace(versions=[Version(best, masked=threads % best.gang != 0)])
    return plan if len(nodes) > _LARGE else _along_rows(plan, nodes, best, budget)


def _along_rows(plan: Schedule, nodes: list[Node], best: Strides, budget: int) -> Schedule:
    """For a launch without groups: full gangs, then masked ones, then single threads where those are quicker."""
    kernel, plain, small = plan.kernel, plan.versions[0].strides, len(nodes) <= _SMALL
    merged = min(budget // max(_accumulators(nodes, best) * best.gang // plain.gang, 1), _MAX_MERGED)
    if merged > 1 and small and (own := own_to_each_row(kernel, best)):
        kernel = merge_rows(kernel, own, merged)
        best, plain = Strides(kernel, best.gang), Strides(kernel, plain.gang)
        plan = plan._replace(kernel=kernel, merged=merged)
    has_rows = len(kernel.extents) > 1
    scattered = has_rows and _scattered(nodes, plan.versions[0].strides)
    transposed = scattered and _transposes(kernel, plain)
    versions = [Version(best, least=best.gang, downwards=transposed), Version(plain, masked=True)]
    if (scattered and small) or (has_rows and len(nodes) <= _TINY and not plan.loops):
        # A masked access, and a gather even more, costs as much for one lane as several plain ones do.
        least = plain.gang // (2 if scattered else 4)
        versions[1:] = [Version(plain, masked=True, least=least), Version(Strides(kernel, 1))]
    return plan._replace(versions=versions, band=_BAND if has_rows and not plan.loops else 1)


def _best_gang(kernel: Kernel, nodes: list[Node], plain: Strides, budget: int) -> Strides:
    """Several registers hide the latency of a loop's accumulators, and share the cost of bounds checks."""
    threads, register = kernel.group_size(0), plain.gang
    if _scattered(nodes, plain):
        # In a group with short rows, a gang of one row reads consecutive memory.
        row = kernel.group[-1] if kernel.group else 0
        narrow = Strides(kernel, row) if row in (4, 8) and row < register else plain
        return plain if _scattered(nodes, narrow) else narrow
    if len(nodes) > _SMALL or _loops(plain.divergent) or kernel.array_bytes("local"):
        return plain
    for registers in (4, 2) if _loops(nodes) else (2,):
        if threads % (registers * register) == 0 and registers * _accumulators(nodes, plain) <= budget:
            wide = Strides(kernel, registers * register)
            if not _scattered(nodes, wide) and wide.divergent == plain.divergent:
                return wide
    return plain


def _accumulators(nodes: list[Node], strides: Strides) -> int:
    """The registers that loops carry round, in a gang of one register's width."""
    inside = [node for loop in nodes if _loops([loop]) for node in walk(loop.blocks[0])]
    read, written = ({node.args[0] for node in inside if node.op == op} for op in ("get", "set"))
    return sum(max(node.dtype.bits // 32, 1) for node in read & written if strides.of(node) is None)


def _loops(nodes: Iterable[Node]) -> bool:
    return any(node.op == "loop" and not runs_once(node) for node in nodes)


def _scattered(nodes: list[Node], strides: Strides) -> bool:
    return any(
        node.op == "atomic" or (node.op in ("read", "write") and strides.of(node.args[1]) not in (0, 1))
        for node in nodes
    )


def _transposes(kernel: Kernel, along: Strides) -> bool:
    """Whether some access jumps along a row of the grid, and is consecutive from one row to the next."""
    down = Strides(kernel, along.gang, axis=-2)
    offsets = (node.args[1] for node in walk(kernel.body) if node.op in ("read", "write"))
    return any(along.of(offset) is None and down.of(offset) in (1, 2) for offset in offsets)


def _as_threads(kernel: Kernel) -> Kernel:
    """Groups of one thread, as a launch without groups."""

    def rule(old: Node, args: Sequence[Node]) -> Node | None:
        if old.op == "group_id":
            return emit("thread_id", dtype=old.dtype, attr=old.attr)
        return const(0, old.dtype) if old.op == "local_index" else DONE if old.op == "barrier" else None

    return attrs.evolve(rewrite(kernel, rule), group=None)
