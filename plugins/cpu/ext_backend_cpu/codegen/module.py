"""A kernel's whole module: the entry points of `abi`, and the loops over its share of the grid."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager
from typing import NamedTuple

from ext.compiler import ENTRY_POINT, Kernel, Properties, walk
from ext_backend_cpu import abi
from ext_backend_cpu.codegen.access import Accesses
from ext_backend_cpu.codegen.barriers import FRAME, Turns
from ext_backend_cpu.codegen.gang import Gang, Start
from ext_backend_cpu.codegen.schedule import Schedule, schedule
from ext_backend_cpu.codegen.strides import Strides
from ext_backend_cpu.codegen.text import (
    I8,
    I32,
    I64,
    METADATA,
    POINTER,
    Function,
    Type,
    Value,
    constant,
    constants,
)
from ext_backend_cpu.targets import Target

# Arrays beyond this go to scratch memory: a thread's stack may be as small as 128 KiB.
_STACK_BYTES = 1 << 14

_BUFFERS, _PARAMETERS = Value(POINTER, "%buffers"), Value(POINTER, "%parameters")
_PART, _PARTS, _THREAD = (Value(I64, name) for name in ("%part", "%parts", "%thread"))


class Module(NamedTuple):
    """LLVM text, and whether it is too large to optimise fully."""

    text: str
    huge: bool


def generate(kernel: Kernel, properties: Properties, target: Target) -> Module:
    """The module for an unlowered kernel."""
    plan = schedule(kernel, properties, target)
    share = _Share(plan, target)
    entry, scratch_bytes = _entry(plan.kernel, share.array_bytes)
    pointers = ", ".join(f"ptr noalias {pointer.name}" for pointer in share.pointers)
    bits = 8 * target.vector_bytes
    text = (
        share.f.text(f"internal void @share({pointers}, {_PART}, {_PARTS}) alwaysinline #0"),
        entry.text(
            f"void @{ENTRY_POINT}({_BUFFERS}, {_PARAMETERS}, {_PART}, {_PARTS}, {_THREAD}) noinline #0"
        ),
        f"define void @{abi.WHOLE}({_BUFFERS}, {_PARAMETERS}) #0 {{",
        f"  call void @{ENTRY_POINT}({_BUFFERS}, {_PARAMETERS}, i64 0, i64 1, i64 0)\n  ret void\n}}",
        f"@{abi.FACTS} = constant [2 x i64] [i64 {scratch_bytes}, i64 {0 if plan.loops else plan.instructions + 1}]",
        *share.f.globals,
        # Without these, LLVM splits 512-bit vectors on the processors where they lower the clock.
        f'attributes #0 = {{nounwind "prefer-vector-width"="{bits}" "min-legal-vector-width"="{bits}"}}',
        METADATA,
    )
    return Module("\n".join(text), plan.huge)


def _entry(kernel: Kernel, array_bytes: list[int]) -> tuple[Function, int]:
    """The function that finds all memory and calls `share`, and the scratch bytes that it needs."""
    f = Function()
    items = f.load(POINTER, f.offset(_BUFFERS, I8, abi.LIST_ITEMS))

    def data(position: int) -> Value:
        return f.load(
            POINTER, f.offset(f.load(POINTER, f.offset(items, POINTER, position)), I8, abi.ARRAY_DATA)
        )

    on_stack, in_scratch, stack_bytes, scratch_bytes = {}, {}, 0, 0
    for position, size in sorted(enumerate(array_bytes), key=lambda item: item[1]):
        size += -size % abi.ALIGNMENT
        if stack_bytes + size <= _STACK_BYTES:
            on_stack[position] = f.slot(f"[{size} x i8]", abi.ALIGNMENT)
            stack_bytes += size
        else:
            in_scratch[position] = scratch_bytes
            scratch_bytes += size
    arrays = on_stack
    if scratch_bytes:
        start = data(len(kernel.buffers))
        negated = f.binary("sub", constant(I64, 0), f.convert("ptrtoint", start, I64))
        start = f.offset(start, I8, f.binary("and", negated, abi.ALIGNMENT - 1))
        own = f.offset(start, I8, f.binary("mul", _THREAD, scratch_bytes))
        arrays = on_stack | {position: f.offset(own, I8, offset) for position, offset in in_scratch.items()}
    pointers = [_PARAMETERS, *map(data, range(len(kernel.buffers))), *(arrays[key] for key in sorted(arrays))]
    f.do(f"call void @share({', '.join(map(str, pointers))}, {_PART}, {_PARTS})")
    return f, scratch_bytes


class _Share:
    """The function that runs one part of a launch.

    The grid is rows along its last axis. A row is cut into steps, each one group or one of the widest gangs,
    and a part is a run of consecutive steps.
    """

    def __init__(self, plan: Schedule, target: Target) -> None:
        self.f = f = Function()
        self._plan = plan
        self._kernel = kernel = plan.kernel
        self._accesses = Accesses(f, target, compact=plan.huge)
        memories = {
            node: Value(POINTER, f"%m{k}") for k, node in enumerate((*kernel.buffers, *kernel.arrays))
        }
        self._leaves = memories | {
            scalar: f.load(Type.of(scalar.dtype), f.offset(_PARAMETERS, I8, offset))
            for scalar, offset in zip(kernel.scalars, kernel.scalar_offsets)
        }
        barriers = any(node.op == "barrier" for node in walk(kernel.body))
        self._turns = turns = Turns(f, -(-kernel.group_size(1) // plan.widest), barriers)
        self._rows()
        copies = {"shared": 1, "local": plan.widest * (turns.gangs if turns.takes_turns else 1)}
        #: Its parameters before `part`, and the sizes of those that come after the buffers.
        self.pointers = [_PARAMETERS, *memories.values(), FRAME]
        self.array_bytes = [array.attr * array.dtype.itemsize * copies[array.op] for array in kernel.arrays]
        self.array_bytes.append(turns.frame_bytes)

    def _rows(self) -> None:
        f, kernel = self.f, self._kernel
        step = 1 if kernel.group else self._plan.widest
        *outer, length = (f.convert("zext", self._leaves[extent], I64) for extent in kernel.extents)
        steps = total = f.binary("udiv", f.binary("add", length, step - 1), step)
        for extent in outer:
            total = f.binary("mul", total, extent)
        each, extra = f.binary("udiv", total, _PARTS), f.binary("urem", total, _PARTS)
        first = f.binary("add", f.binary("mul", each, _PART), f.intrinsic("umin", _PART, extra))
        left = f.variable(f.binary("add", each, f.convert("zext", f.binary("icmp ult", _PART, extra), I64)))
        position = []
        for extent in (steps, *reversed(outer)):
            position.append(f.variable(f.binary("urem", first, extent)))
            first = f.binary("udiv", first, extent)
        column, *row = position

        with f.loop(lambda: f.binary("icmp ne", f.load(I64, left), 0)):
            begin, remaining = f.load(I64, column), f.load(I64, left)
            count = f.intrinsic("umin", remaining, f.binary("sub", steps, begin))
            stop = f.intrinsic("umin", f.binary("mul", f.binary("add", begin, count), step), length)
            bounds = (f.binary("mul", begin, step), stop, *(f.load(I64, slot) for slot in reversed(row)))
            start, stop, *ids = (f.convert("trunc", bound, Type.of(kernel.index)) for bound in bounds)
            self._row(ids, f.variable(start), stop)
            f.store(f.binary("sub", remaining, count), left)
            f.store(constant(I64, 0), column)
            carry = constant(I64, 1)
            for slot, extent in zip(row, reversed(outer)):
                following = f.binary("add", f.load(I64, slot), carry)
                wraps = f.binary("icmp eq", following, extent)
                f.store(f.select(wraps, constant(I64, 0), following), slot)
                carry = f.convert("zext", wraps, I64)

    def _row(self, ids: list[Value], cursor: Value, stop: Value) -> None:
        f, plan = self.f, self._plan
        if self._kernel.group:
            with self._along(cursor, stop, 1, 1) as group:
                self._group([*ids, group])
            return
        if plan.full:
            with self._along(cursor, stop, plan.full.gang, plan.full.gang) as thread:
                self._gang(plan.full, [*ids, thread], constant(I32, 0), None)
        if plan.partial:
            with self._along(cursor, stop, plan.partial.gang, 1) as thread:
                self._gang(plan.partial, [*ids, thread], constant(I32, 0), f.binary("sub", stop, thread))

    @contextmanager
    def _along(self, cursor: Value, stop: Value, step: int, least: int) -> Iterator[Value]:
        """A loop that moves the cursor by `step`, while at least `least` positions lie before `stop`."""
        f = self.f
        last = f.binary("sub nsw", stop, least)
        with f.loop(lambda: f.binary("icmp sle", f.load(stop.type, cursor), last)):
            here = f.load(stop.type, cursor)
            yield here
            f.store(f.binary("add nuw nsw", here, step), cursor)

    def _group(self, ids: list[Value]) -> None:
        f, plan = self.f, self._plan
        with self._turns.loop():
            first = f.binary("mul nuw nsw", self._turns.gang, plan.widest)
            if plan.full:
                self._gang(plan.full, ids, first, None)
            elif plan.partial:
                threads = constant(I32, self._kernel.group_size(1))
                self._gang(plan.partial, ids, first, f.binary("sub", threads, first))

    def _gang(self, strides: Strides, ids: list[Value], local_index: Value, threads: Value | None) -> None:
        """One gang, with a thread in each lane or only in the first `threads`."""
        f, mask = self.f, None
        if threads:
            count = f.convert(
                "trunc", f.intrinsic("umin", threads, constant(threads.type, strides.gang)), I32
            )
            mask = f.binary("icmp slt", constants(I32, range(strides.gang)), f.splat(count, strides.gang))
        self._turns.begin()
        start = Start(self._leaves, ids, local_index, mask)
        Gang(f, self._kernel, strides, self._accesses, start, self._turns).emit()
