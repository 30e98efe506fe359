"""A kernel's whole module: the entry points of `abi`, and the loops over its part of the grid."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, nullcontext
from typing import NamedTuple

from ext.compiler import ENTRY_POINT, Kernel, Node, Properties, walk
from ext_backend_cpu import abi
from ext_backend_cpu.codegen import amx
from ext_backend_cpu.codegen.access import Accesses
from ext_backend_cpu.codegen.barriers import FRAME, GangLoop
from ext_backend_cpu.codegen.gang import Gang, Start
from ext_backend_cpu.codegen.schedule import Schedule, schedule
from ext_backend_cpu.codegen.text import (
    I8,
    I32,
    I64,
    POINTER,
    Function,
    Globals,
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
    plan, shared = schedule(kernel, properties, target), Globals()
    steps = [_Step(plan, target, shared, number) for number in range(len(plan.versions))]
    partition, entry = _Partition(plan, shared, steps), Function(shared)
    uses_amx = any(node.op == "amx_dot" for node in walk(plan.kernel.body))
    with amx.configured(entry) if uses_amx else nullcontext():
        scratch_bytes = _enter(entry, plan.kernel, _array_bytes(plan, steps[0].gangs))
    facts = f"[i64 {scratch_bytes}, i64 {0 if plan.loops else plan.instructions + 1}, i64 {int(uses_amx)}]"
    bits = 8 * target.vector_bytes
    text = (
        *(step.text for step in steps),
        partition.text,
        entry.text(ENTRY_POINT, [_BUFFERS, _PARAMETERS, _PART, _PARTS, _THREAD], "noinline"),
        f"define void @{abi.WHOLE}({_BUFFERS}, {_PARAMETERS}) #0 {{",
        f"  call void @{ENTRY_POINT}({_BUFFERS}, {_PARAMETERS}, i64 0, i64 1, i64 0)\n  ret void\n}}",
        f"@{abi.FACTS} = constant [3 x i64] {facts}",
        *shared,
        # Without these, LLVM splits 512-bit vectors on the processors where they lower the clock.
        f'attributes #0 = {{nounwind "prefer-vector-width"="{bits}" "min-legal-vector-width"="{bits}"}}',
    )
    return Module("\n".join(text), plan.huge)


def _memories(kernel: Kernel) -> dict[Node, Value]:
    return {node: Value(POINTER, f"%m{k}") for k, node in enumerate((*kernel.buffers, *kernel.arrays))}


def _pointers(kernel: Kernel) -> list[Value]:
    """The first parameters of the inner functions. No two of them overlap."""
    return [_PARAMETERS, *_memories(kernel).values(), FRAME]


def _scalars(f: Function, kernel: Kernel) -> dict[Node, Value]:
    return {
        scalar: f.load(Type.of(scalar.dtype), f.offset(_PARAMETERS, I8, offset))
        for scalar, offset in zip(kernel.scalars, kernel.scalar_offsets)
    }


def _array_bytes(plan: Schedule, gangs: GangLoop) -> list[int]:
    """The size of each of the kernel's arrays, and of the frame."""
    copies = {"shared": 1, "local": plan.versions[0].strides.gang * (gangs.count if gangs.interleaved else 1)}
    sizes = (array.attr * array.dtype.itemsize * copies[array.op] for array in plan.kernel.arrays)
    return [*sizes, gangs.frame_bytes]


def _enter(f: Function, kernel: Kernel, array_bytes: list[int]) -> int:
    """Find all memory, and call `partition`. Returns the scratch bytes that this takes."""
    items = f.load(POINTER, f.offset(_BUFFERS, I8, abi.LIST_ITEMS))

    def data(position: int) -> Value:
        return f.load(POINTER, f.offset(f.load(POINTER, f.offset(items, POINTER, position)), I8, abi.ARRAY_DATA))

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
    f.run("partition", [*pointers, _PART, _PARTS])
    return scratch_bytes


class _Step:
    """The function in which one version runs one group or, in a launch without groups, one gang."""

    def __init__(self, plan: Schedule, target: Target, shared: Globals, number: int) -> None:
        strides, masked, *_ = plan.versions[number]
        f, kernel, gang = Function(shared), plan.kernel, strides.gang
        self.name = f"step{number}"
        #: How far it goes along the row.
        self.length = 1 if kernel.group else gang
        barriers = any(node.op == "barrier" for node in walk(kernel.body))
        self.gangs = GangLoop(f, -(-kernel.group_size(1) // gang), barriers)

        index = Type.of(kernel.index)
        ids, left = [Value(index, f"%id{axis}") for axis in range(len(kernel.extents))], Value(index, "%left")
        leaves = _memories(kernel) | _scalars(f, kernel)
        with self.gangs.loop():
            first, mask = f.binary("mul nuw nsw", self.gangs.gang, gang), None
            if masked:
                count = f.binary("sub", constant(I32, kernel.group_size(1)), first) if kernel.group else left
                count = f.convert("trunc", f.intrinsic("umin", count, constant(count.type, gang)), I32)
                mask = f.binary("icmp slt", constants(I32, range(gang)), f.splat(count, gang))
            self.gangs.begin()
            accesses = Accesses(f, target, compact=plan.huge)
            Gang(f, kernel, strides, accesses, Start(leaves, ids, first, mask), self.gangs).emit()
        # Inside the grid's loop, LLVM would hoist each of a huge kernel's constants, in quadratic time.
        inlining = "noinline" if plan.huge else "alwaysinline"
        self.text = f.text(self.name, [*_pointers(kernel), *ids, left], inlining, internal=True)


class _Partition:
    """The function that runs one part of a launch.

    The grid is rows along its last axis. A band of rows is cut into steps, each as wide as one group or one of
    the widest gangs, and a part is a run of consecutive steps.
    """

    def __init__(self, plan: Schedule, shared: Globals, steps: list[_Step]) -> None:
        self._f = Function(shared)
        self._plan = plan
        self._scalars = _scalars(self._f, plan.kernel)
        self._steps = steps
        self._rows(plan.merged * plan.band)
        self.text = self._f.text("partition", [*_pointers(plan.kernel), _PART, _PARTS], "alwaysinline", internal=True)

    def _rows(self, together: int) -> None:
        f, kernel, step = self._f, self._plan.kernel, self._steps[0].length
        *outer, length = (f.convert("zext", self._scalars[extent], I64) for extent in kernel.extents)
        if together > 1:
            outer[-1] = f.binary("udiv", f.binary("add", outer[-1], together - 1), together)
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

        with f.loop() as end:
            begin, remaining = f.load(I64, column), f.load(I64, left)
            f.unless(f.binary("icmp ne", remaining, 0), end)
            count = f.intrinsic("umin", remaining, f.binary("sub", steps, begin))
            stop = f.intrinsic("umin", f.binary("mul", f.binary("add", begin, count), step), length)
            bounds = (f.binary("mul", begin, step), stop, *(f.load(I64, slot) for slot in reversed(row)))
            start, stop, *ids = (f.convert("trunc", bound, Type.of(kernel.index)) for bound in bounds)
            self._row(ids, start, stop)
            f.store(f.binary("sub", remaining, count), left)
            f.store(constant(I64, 0), column)
            carry = constant(I64, 1)
            for slot, extent in zip(row, reversed(outer)):
                following = f.binary("add", f.load(I64, slot), carry)
                wraps = f.binary("icmp eq", following, extent)
                f.store(f.select(wraps, constant(I64, 0), following), slot)
                carry = f.convert("zext", wraps, I64)

    def _row(self, ids: list[Value], start: Value, stop: Value) -> None:
        f, pointers = self._f, _pointers(self._plan.kernel)
        for step, version in zip(self._steps, self._plan.versions):
            ahead = f.intrinsic("smax", f.binary("sub", stop, start), constant(stop.type, 0))
            count = f.binary("udiv", f.binary("add", ahead, step.length - version.least), step.length)
            end = f.binary("add nuw nsw", start, f.binary("mul nuw nsw", count, step.length))
            skipped = f.label()
            f.unless(f.binary("icmp slt", start, end), skipped)
            with ExitStack() as loops:
                along = f.count(start, end, step.length)
                if version.downwards:
                    here, own = loops.enter_context(along), loops.enter_context(self._band(ids))
                else:
                    own, here = loops.enter_context(self._band(ids)), loops.enter_context(along)
                f.run(step.name, [*pointers, *own, here, f.binary("sub", stop, here)])
            f.enter(skipped)
            start = end

    @contextmanager
    def _band(self, ids: list[Value]) -> Iterator[list[Value]]:
        """A loop over the rows of a band."""
        f, band = self._f, self._plan.band
        if band == 1:
            yield ids
            return
        first = f.binary("mul nuw nsw", ids[-1], band)
        stop = f.intrinsic("smin", f.binary("add", first, band), self._scalars[self._plan.kernel.extents[-2]])
        with f.count(first, stop, 1) as row:
            yield [*ids[:-1], row]
