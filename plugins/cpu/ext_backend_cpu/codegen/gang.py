"""A kernel's body for one gang: threads that run in step, one in each lane of the vector registers.

A value with a stride is held as lane 0's scalar. A branch on which the lanes agree is a real one; any other
narrows a mask. Code is skipped when its mask is empty, so scalar instructions need no mask at all.
"""

from __future__ import annotations

import itertools
from collections.abc import Mapping, Sequence
from typing import NamedTuple

from ext import dtypes
from ext.compiler import Kernel, Node, opcodes, walk
from ext.compiler.ir import Block, runs_once
from ext_backend_cpu.codegen import amx, arithmetic
from ext_backend_cpu.codegen.access import Accesses, Mask, Place, sequence
from ext_backend_cpu.codegen.barriers import GangLoop, live_across_barriers
from ext_backend_cpu.codegen.strides import Strides
from ext_backend_cpu.codegen.text import BOOL, I32, TRUE, Function, Type, Value, constant, constants

# A side of a branch this short costs less to run for nobody than to test for.
_SHORT_SIDE = 16
_HARMLESS = opcodes.PURE | {"var", "get", "set", "break"}


class Start(NamedTuple):
    """What a gang starts from."""

    #: The launch's scalars and memories.
    leaves: Mapping[Node, Value]
    #: Lane 0's thread or group id, on each axis.
    ids: Sequence[Value]
    #: Lane 0's position in its group.
    local_index: Value
    #: The lanes that have a thread; None if all do.
    mask: Value | None


class _Loop(NamedTuple):
    end: str
    #: The slot with the lanes that are still inside, if they leave at different times.
    live: Value | None


class Gang:
    """Emits the body once, at the function's present position."""

    def __init__(
        self, f: Function, kernel: Kernel, strides: Strides, accesses: Accesses, start: Start, gangs: GangLoop
    ) -> None:
        self._f = f
        self._kernel = kernel
        self._strides = strides
        self._accesses = accesses
        self._start = start
        self._gangs = gangs
        self._values = dict(start.leaves)
        # For a vector of booleans, a scalar that is true only if every lane is.
        self._full: dict[Node, Value] = {}
        self._declared_under: dict[Node, Value | None] = {}
        self._spilled = live_across_barriers(kernel) if gangs.count > 1 else set()
        self._used = {arg for node in walk(kernel.body) for arg in node.args}
        self._mask = start.mask
        self._loops: list[_Loop] = []
        self._amx_dots = itertools.count()

    def emit(self) -> None:
        self._block(self._kernel.body, "")

    # Values

    def _type(self, node: Node) -> Type:
        return Type.of(node.dtype, self._strides.lanes(node) if self._strides.of(node) is None else 1)

    def _held(self, node: Node) -> Value:
        """A value as it is held: a vector, or lane 0 if it has a stride."""
        if node.op == "const":
            return constant(Type.of(node.dtype), node.attr)
        if node.op in opcodes.IDENTITIES:
            return self._start.local_index if node.op == "local_index" else self._start.ids[node.attr]
        if node in self._spilled:
            return self._f.load(self._type(node), self._slot(node))
        return self._values[node]

    def _vector(self, node: Node) -> Value:
        """A value in all its lanes."""
        held, stride = self._held(node), self._strides.of(node)
        return held if stride is None else sequence(self._f, held, stride, self._strides.lanes(node))

    def _slot(self, node: Node) -> Value:
        return self._gangs.home(node, self._type(node)) if node in self._spilled else self._values[node]

    def _all(self, node: Node) -> Value | None:
        return self._held(node) if self._strides.of(node) == 0 else self._full.get(node)

    # Control flow

    def _block(self, block: Block, done: str) -> None:
        """Emit a block. `done` is where to go when all the lanes that entered it have left their loop."""
        f = self._f
        for node in block:
            if self._accesses.compact:
                f.limit_block(lambda: f.binary("icmp sge", self._start.ids[-1], 0))
            match node.op:
                case "if":
                    self._if(node, done)
                case "loop":
                    self._loop(node)
                case "break":
                    self._break(done)
                case "barrier":
                    self._barrier()
                case "var":
                    self._values[node], self._declared_under[node] = f.slot(self._type(node)), self._mask
                    f.store(constant(self._type(node), 0), self._slot(node))
                case "set":
                    self._set(*node.args)
                case "prefetch":
                    self._accesses.prefetch(self._place(node, 1))
                case "amx_dot":
                    places = zip(node.args[::2], node.args[1::2])
                    out, a, b = (f.offset(self._values[memory], I32, self._held(at)) for memory, at in places)
                    amx.dot(f, next(self._amx_dots), out, a, b, node.attr)
                case "write":
                    self._write(node)
                case op if op not in opcodes.IDENTITIES:
                    self._values[node] = self._value(node)
                    if node in self._spilled:
                        f.store(self._values[node], self._slot(node))

    def _if(self, node: Node, done: str) -> None:
        f, outer, condition = self._f, self._mask, self._held(node.args[0])
        if condition.type.lanes == 1:
            labels, end = (f.label(), f.label()), f.label()
            f.branch(condition, *labels)
            for label, side in zip(labels, node.blocks):
                f.begin(label)
                self._block(side, done)
                self._mask = outer
                f.jump(end)
            f.begin(end)
        else:
            for side, negated in zip(node.blocks, (False, True)):
                if side:
                    self._side(side, f.both(outer, f.binary("xor", condition, -1) if negated else condition))
            self._mask = outer
        if node in self._strides.divergent and (live := self._loops[-1].live):
            self._mask = f.both(outer, f.load(BOOL.times(self._strides.gang), live))
            f.unless(f.any(self._mask), done)

    def _side(self, side: Block, mask: Value) -> None:
        f, self._mask = self._f, mask
        if len(side) <= _SHORT_SIDE and all(map(self._needs_no_lane, side)):
            self._block([node for node in side if node.op != "break"], "")
            if side[-1].op == "break":
                self._retire()
            return
        end = f.label()
        f.unless(f.any(mask), end)
        self._block(side, end)
        f.enter(end)

    def _needs_no_lane(self, node: Node) -> bool:
        """Whether an instruction does no harm, and takes little time, under an empty mask."""
        if node.op in ("read", "write"):
            return node.args[0].op != "local" and self._strides.of(node.args[1]) == 1
        return node.op in _HARMLESS

    def _loop(self, node: Node) -> None:
        f, outer, head, end = self._f, self._mask, self._f.label(), self._f.label()
        everyone = f.splat(TRUE, self._strides.gang)
        live = f.variable(outer or everyone) if node in self._strides.divergent else None
        f.enter(head)
        if live and not runs_once(node):
            self._mask = f.load(everyone.type, live)
        self._loops.append(_Loop(end, live))
        self._block(node.blocks[0], end)
        self._loops.pop()
        if runs_once(node):
            f.jump(end)
        else:
            f.repeat(head, unroll=True)
        f.begin(end)
        self._mask = outer

    def _break(self, done: str) -> None:
        if done != self._loops[-1].end:
            self._retire()
        self._f.jump(done)
        self._f.begin(self._f.label())

    def _retire(self) -> None:
        """Take the active lanes out of the innermost loop."""
        f, live, mask = self._f, self._loops[-1].live, self._mask
        if live and mask:
            f.store(f.binary("and", f.load(mask.type, live), f.binary("xor", mask, -1)), live)

    def _barrier(self) -> None:
        self._gangs.barrier()
        # Every thread reaches a barrier, so none has left a loop yet; the slots are those of another gang.
        for loop in self._loops:
            if loop.live:
                self._f.store(self._start.mask or self._f.splat(TRUE, self._strides.gang), loop.live)

    def _set(self, variable: Node, node: Node) -> None:
        f, slot = self._f, self._slot(variable)
        if self._strides.of(variable) is not None:
            f.store(self._held(node), slot)
            return
        value = self._vector(node)
        if self._mask and self._mask != self._declared_under[variable]:
            value = f.select(self._mask, value, f.load(value.type, slot))
        f.store(value, slot)

    # Instructions with a result

    def _value(self, node: Node) -> Value:
        f, args, strided = self._f, node.args, self._strides.of(node) is not None
        match node.op:
            case "get":
                return f.load(self._type(node), self._slot(args[0]))
            case "read":
                return self._read(node)
            case "atomic":
                return self._atomic(node)
            case "splat" | "pack":
                return self._held(args[0]) if strided else f.pack([self._held(arg) for arg in args])
            case "extract":
                return f.lane(self._vector(args[0]), node.attr)
            case "pick":
                return f.shuffle(self._vector(args[0]), node.attr)
            case "lookup":
                return arithmetic.lookup(f, self._accesses.target, *map(self._vector, args))
            case "dot4":
                return arithmetic.dot4(f, self._accesses.target, node.attr, *map(self._vector, args))
            case "reduce" | "subgroup_reduce":
                return self._reduce(node.attr, args[0], self._mask)
            case "shuffle":
                value, lane = self._vector(args[0]), self._held(args[1])
                if strided:
                    return f.lane(value, f.binary("and", f.lane(lane, 0), value.type.lanes - 1))
                lane = f.binary("and", self._vector(args[1]), value.type.lanes - 1)
                return f.pack([f.lane(value, f.lane(lane, k)) for k in range(value.type.lanes)])
        if strided:
            return arithmetic.lanewise(f, node, [self._held(arg) for arg in args])
        if node.op == "select":
            return self._select(node)
        if node.dtype is dtypes.bool and node not in self._spilled and (full := self._every_lane(node)):
            self._full[node] = full
        return arithmetic.lanewise(f, node, [self._vector(arg) for arg in args])

    def _select(self, node: Node) -> Value:
        f, (condition, a, b) = self._f, node.args
        yes, no = self._vector(a), self._vector(b)
        if condition in self._full and a.op == "read":  # a load with a default: LLVM merges the two branches
            return f.either(self._full[condition], lambda: yes, lambda: f.select(self._held(condition), yes, no))
        return f.select(self._held(condition), yes, no)

    def _every_lane(self, node: Node) -> Value | None:
        """A bounds check of a sequence, or a conjunction of them, as one scalar test."""
        f = self._f
        if node.op == "and":
            a, b = map(self._all, node.args)
            return f.binary("and", a, b) if a and b else None
        if node.op != "lt":
            return None
        index, limit = node.args
        stride = self._strides.of(index)
        if not stride or stride < 0 or self._strides.of(limit) != 0:
            return None
        sign, first = "s" if index.dtype.category == "int" else "u", self._held(index)
        reach = constant(first.type, stride * (self._strides.lanes(node) - 1))
        return f.binary(f"icmp {sign}lt", first, f.intrinsic(f"{sign}sub.sat", self._held(limit), reach))

    def _reduce(self, op: str, node: Node, mask: Value | None) -> Value:
        vector = self._vector(node)
        if mask:
            vector = self._f.select(mask, vector, constant(vector.type, arithmetic.neutral(op, node.dtype)))
        return arithmetic.reduce(self._f, op, node.dtype, vector)

    # Memory

    def _place(self, node: Node, lanes: int) -> Place:
        f, gang, (memory, offset) = self._f, self._strides.gang, node.args[:2]
        pointer, type = self._values[memory], Type.of(memory.dtype, lanes)
        stride = self._strides.of(offset) if gang > 1 else int(lanes > 1)
        if memory.op != "local":
            return Place(pointer, type, self._held(offset), stride)
        if self._gangs.interleaved:
            pointer = f.offset(pointer, type, f.binary("mul", self._gangs.gang, memory.attr * gang))
        # The lanes' arrays are interleaved, so that the same element of each makes one vector.
        first = f.binary("mul", self._held(offset), gang)
        if stride is None:
            return Place(pointer, type, f.binary("add", first, constants(first.type, range(gang))), None)
        return Place(pointer, type, first, stride * gang + 1 if gang > 1 else stride)

    def _taking_part(self, node: Node, lanes: int, active: Value | None) -> Mask:
        f, own = self._f, node.args[2]
        if lanes == 1:
            return Mask(lambda: self._held(own), self._held(own), whole=True)
        return Mask(
            lambda: f.both(active, f.splat(self._held(own), lanes)),
            None if active else self._all(own),
            whole=not active and self._strides.of(own) == 0,
        )

    def _is_private(self, node: Node) -> bool:
        """Whether an access is to one element of a local array in every lane, which idle lanes have too."""
        return node.args[0].op == "local" and all(self._strides.of(arg) == 0 for arg in node.args[1:3])

    def _read(self, node: Node) -> Value:
        lanes, element = self._type(node).lanes, node.args[0].dtype
        mask = self._taking_part(node, lanes, None if self._is_private(node) else self._mask)
        value = self._accesses.read(self._place(node, lanes), mask)
        return self._f.convert(arithmetic.conversion(element, node.dtype), value, Type.of(node.dtype))

    def _write(self, node: Node) -> None:
        f, (memory, _, _, source), active = self._f, node.args, self._mask
        once = memory.op != "local" and source.width == 1 and all(self._strides.of(arg) == 0 for arg in node.args)
        value = f.convert("trunc", self._held(source) if once else self._vector(source), Type.of(memory.dtype))
        place = self._place(node, value.type.lanes)
        if active and self._is_private(node):
            mask = self._taking_part(node, value.type.lanes, None)
            value, active = f.select(active, value, self._accesses.read(place, mask)), None
        self._accesses.write(place, self._taking_part(node, value.type.lanes, active), value)

    def _atomic(self, node: Node) -> Value:
        f, gang, (_, offset, own, *operands) = self._f, self._strides.gang, node.args
        mask = f.both(self._mask, f.splat(self._held(own), gang))
        if node.attr in ("add", "min", "max") and self._strides.of(offset) == 0 and node not in self._used:
            total = self._reduce(node.attr, operands[0], mask)
            return self._accesses.atomic(self._place(node, 1), f.any(mask), node.attr, node.dtype, [total])
        values = [self._vector(operand) for operand in operands]
        return self._accesses.atomic(self._place(node, gang), mask, node.attr, node.dtype, values)
