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
_SMALL, _LARGE, _HUGE = 300, 1000, 4000
_MAX_ROWS = 4


class Schedule(NamedTuple):
    """A lowered kernel, and the gangs that run it."""

    kernel: Kernel
    #: For gangs that have a thread in every lane; None if it is not worth a copy of the code.
    full: Strides | None
    #: For gangs that may have idle lanes; None if there are none.
    partial: Strides | None
    instructions: int
    loops: bool
    #: How many rows of the grid each thread does.
    rows: int = 1

    @property
    def widest(self) -> int:
        """The most threads in any gang."""
        return max(strides.gang for strides in (self.full, self.partial) if strides)

    @property
    def huge(self) -> bool:
        """Whether the time to compile matters more than the last of the speed."""
        return self.instructions > _HUGE


def schedule(kernel: Kernel, properties: Properties, target: Target) -> Schedule:
    """Threads run one at a time if they bring their own vectors, and else in gangs."""
    nodes, threads = list(walk(kernel.body)), kernel.group_size(0)
    if threads == 1:
        properties = attrs.evolve(properties, subgroup_size=1)
    register = properties.subgroup_size
    subgroups = threads > 1 and any(node.op in opcodes.SUBGROUP for node in nodes)
    # A lone thread with loops or arrays works on data of its own, which a gang of them would have to gather.
    serial = threads == 1 and (bool(kernel.arrays) or _loops(nodes))
    serial |= not subgroups and any(node.width >= _WIDE for node in nodes)
    native = _NATIVE | {"from_half", "to_half"} if target.converts_halves else _NATIVE
    kernel = lower(kernel, properties, Lowering(native=native, vectors=serial, masks=True, grid=True))
    if threads == 1 and not serial:
        kernel, threads, register = _as_threads(kernel), 0, target.vector_bytes // 4
    nodes = list(walk(kernel.body))
    size, loops = len(nodes), _loops(nodes)
    if serial:
        return Schedule(kernel, Strides(kernel, 1), None, size, loops)
    plain = Strides(kernel, register)
    if not threads and size > _LARGE:
        return Schedule(kernel, None, plain, size, loops)
    budget = target.registers // 2  # for running sums
    best = plain if subgroups or size > _LARGE else _best_gang(kernel, nodes, plain, budget)
    if threads:
        full, partial = (None, best) if threads % best.gang else (best, None)
        return Schedule(kernel, full, partial, size, loops)
    rows = min(budget // max(_running_sums(nodes, best) * best.gang // register, 1), _MAX_ROWS)
    if rows > 1 and size <= _SMALL and (own := own_to_each_row(kernel, best)):
        kernel = merge_rows(kernel, own, rows)
        return Schedule(kernel, Strides(kernel, best.gang), Strides(kernel, register), size, loops, rows)
    return Schedule(kernel, best, plain, size, loops)


def _best_gang(kernel: Kernel, nodes: list[Node], plain: Strides, budget: int) -> Strides:
    """Several registers hide the latency of a loop's running sums, and share the cost of bounds checks."""
    threads, register = kernel.group_size(0), plain.gang
    if _scattered(nodes, plain):
        # In a group with short rows, a gang of one row reads consecutive memory.
        row = kernel.group[-1] if kernel.group else 0
        narrow = Strides(kernel, row) if row in (4, 8) and row < register else plain
        return plain if _scattered(nodes, narrow) else narrow
    if len(nodes) > _SMALL or _loops(plain.ragged) or kernel.array_bytes("local"):
        return plain
    for registers in (4, 2) if _loops(nodes) else (2,):
        if threads % (registers * register) == 0 and registers * _running_sums(nodes, plain) <= budget:
            wide = Strides(kernel, registers * register)
            if not _scattered(nodes, wide) and wide.ragged == plain.ragged:
                return wide
    return plain


def _running_sums(nodes: list[Node], strides: Strides) -> int:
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


def _as_threads(kernel: Kernel) -> Kernel:
    """Groups of one thread, as a launch without groups."""

    def rule(old: Node, args: Sequence[Node]) -> Node | None:
        if old.op == "group_id":
            return emit("thread_id", dtype=old.dtype, attr=old.attr)
        return const(0, old.dtype) if old.op == "local_index" else DONE if old.op == "barrier" else None

    return attrs.evolve(rewrite(kernel, rule), group=None)
