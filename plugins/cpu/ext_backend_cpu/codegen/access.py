"""Reads, writes and atomics: one instruction for consecutive lanes, gathers or lane loops for the rest."""

from __future__ import annotations

from collections.abc import Callable
from typing import NamedTuple

from ext.dtypes import DType
from ext_backend_cpu.codegen.text import (
    BOOL,
    I32,
    NOTHING,
    TRUE,
    VOID,
    Function,
    Type,
    Value,
    constant,
    constants,
)
from ext_backend_cpu.targets import Target

# Up to this stride, moving the whole span and shuffling beats a gather.
_MAX_SPREAD = 4
# Gathers and scatters in one kernel that may be written out lane by lane.
_MAX_UNROLLED = 16


class Place(NamedTuple):
    """The elements that an access touches."""

    memory: Value
    #: The memory's element, in as many lanes as the access has.
    type: Type
    #: Lane 0's offset if there is a `stride`, else a vector of every lane's.
    offset: Value
    stride: int | None


class Mask(NamedTuple):
    """The lanes that take part."""

    #: Emits the mask, which the usual path of an access does without.
    lanes: Callable[[], Value]
    #: A scalar that is true only if every lane is, where one is cheap to compute.
    full: Value | None
    #: Whether no lane takes part unless all do.
    whole: bool


class Accesses:
    """Emits accesses for one target. With `compact`, it prefers less code to faster code."""

    def __init__(self, f: Function, target: Target, compact: bool) -> None:
        self._f = f
        self.target = target
        self.compact = compact
        self._unrolled_count = 0
        self._spills: dict[tuple[Type, int], Value] = {}

    def read(self, place: Place, mask: Mask) -> Value:
        """The elements, with 0 in the lanes that are masked off."""
        f, zeros = self._f, constant(place.type, 0)
        if mask.whole and mask.full:
            if self.compact and mask.full != TRUE and (place.type.lanes == 1 or place.stride == 1):
                f.globals["@zeros = private constant [512 x i8] zeroinitializer, align 64"] = None
                first = self._first(place)
                return f.load(place.type, f.select(mask.full, first, first._replace(name="@zeros")))
            return f.either(mask.full, lambda: self._read(place, None), lambda: zeros)
        if place.stride == 0:
            lanes = mask.lanes()
            return f.either(f.any(lanes), lambda: f.select(lanes, self._read(place, None), zeros), lambda: zeros)
        return self._masked(place, mask, lambda lanes: self._read(place, lanes))

    def write(self, place: Place, mask: Mask, value: Value) -> None:
        """Store the lanes that are not masked off."""
        if mask.whole and mask.full:
            self._f.either(mask.full, lambda: self._write(place, None, value), lambda: NOTHING)
        else:
            self._masked(place, mask, lambda lanes: self._write(place, lanes, value))

    def prefetch(self, place: Place) -> None:
        """Ask for an element's cache line. No address makes that fault."""
        self._f.call(VOID, "llvm.prefetch.p0", self._first(place), *(constant(I32, n) for n in (0, 3, 1)))

    def atomic(self, place: Place, mask: Value, kind: str, dtype: DType, operands: list[Value]) -> Value:
        """Update one element for each lane in turn, and yield what they held."""
        f, type = self._f, operands[0].type
        if type.lanes == 1:
            return f.either(
                mask,
                lambda: self._update(self._first(place), kind, dtype, operands),
                lambda: constant(type, 0),
            )
        pointer = self._pointers(place)
        sources = [self._spill(operand, number) for number, operand in enumerate(operands)]
        results = self._spill(constant(type, 0), len(operands))
        with f.each_lane(mask) as lane:
            own = [f.load(type.times(1), f.offset(source, type, lane)) for source in sources]
            f.store(self._update(pointer(lane), kind, dtype, own), f.offset(results, type, lane))
        return f.load(type, results)

    def _update(self, pointer: Value, kind: str, dtype: DType, operands: list[Value]) -> Value:
        f, value = self._f, operands[0]
        if kind == "compare_exchange":
            pair = f.let(value.type, f"cmpxchg {pointer}, {operands[1]}, {value} acq_rel acquire")
            return f.let(value.type, f"extractvalue {{{value.type}, i1}} {pair.name}, 0")
        if dtype.is_float:
            kind = "fadd"
        elif kind in ("min", "max") and dtype.category == "uint":
            kind = f"u{kind}"
        return f.let(value.type, f"atomicrmw {kind.replace('exchange', 'xchg')} {pointer}, {value} acq_rel")

    def _masked(self, place: Place, mask: Mask, move: Callable[[Value | None], Value]) -> Value:
        """`move` under a mask, with a path round the mask wherever that is faster."""
        f, target, bits = self._f, self.target, place.type.bits
        spanned = place.stride == 1 or self._spreads(place)
        native = target.masks(bits) if spanned else target.gathers(bits)
        if native and (self.compact or not (place.stride == 1 or (not spanned and self._unrolls()))):
            return move(mask.lanes())
        if mask.full:
            return f.either(mask.full, lambda: move(None), lambda: move(mask.lanes()))
        lanes = mask.lanes()
        if native and spanned and target.has("avx512bw"):
            return move(lanes)
        return f.either(f.all(lanes), lambda: move(None), lambda: move(lanes))

    def _read(self, place: Place, mask: Value | None) -> Value:
        f, type, stride = self._f, place.type, place.stride
        if mask is None and stride in (0, 1):
            return f.splat(f.load(type if stride else type.times(1), self._first(place)), type.lanes)
        if stride == -1 and mask is None:
            last = f.offset(self._first(place), type, 1 - type.lanes)
            return f.shuffle(f.load(type, last), reversed(range(type.lanes)))
        if stride and self._spreads(place):
            span = type.times(type.lanes * stride)
            operands = (self._first(place), _alignment(type), self._spread(mask, place), constant(span, 0))
            loaded = f.call(span, f"llvm.masked.load.{span.mangled}.p0", *operands)
            return f.shuffle(loaded, range(0, span.lanes, stride)) if stride > 1 else loaded
        if mask is None and self._unrolls():
            return f.pack([f.load(type.times(1), pointer) for pointer in self._unrolled(place)])
        if mask is None or self.target.gathers(type.bits):
            pointers = f.offset(place.memory, type, self._offsets(place))
            operands = (pointers, _alignment(type), mask or f.splat(TRUE, type.lanes), constant(type, 0))
            return f.call(type, f"llvm.masked.gather.{type.mangled}.{pointers.type.mangled}", *operands)
        pointer, results = self._pointers(place), self._spill(constant(type, 0), 0)
        with f.each_lane(mask) as lane:
            f.store(f.load(type.times(1), pointer(lane)), f.offset(results, type, lane))
        return f.load(type, results)

    def _write(self, place: Place, mask: Value | None, value: Value) -> Value:
        f, type, stride = self._f, place.type, place.stride
        if mask is None and stride in (0, 1):
            f.store(value if stride else f.lane(value, type.lanes - 1), self._first(place))
        elif stride and self._spreads(place):
            span = f.shuffle(value, (k // stride for k in range(type.lanes * stride))) if stride > 1 else value
            operands = (span, self._first(place), _alignment(type), self._spread(mask, place))
            f.call(VOID, f"llvm.masked.store.{span.type.mangled}.p0", *operands)
        elif mask is None and self._unrolls():
            for position, address in enumerate(self._unrolled(place)):
                f.store(f.lane(value, position), address)
        elif mask is None or (stride != 0 and self.target.gathers(type.bits)):
            pointers = f.offset(place.memory, type, self._offsets(place))
            operands = (value, pointers, _alignment(type), mask or f.splat(TRUE, type.lanes))
            f.call(VOID, f"llvm.masked.scatter.{type.mangled}.{pointers.type.mangled}", *operands)
        else:
            pointer, source = self._pointers(place), self._spill(value, 0)
            with f.each_lane(mask) as lane:
                f.store(f.load(type.times(1), f.offset(source, type, lane)), pointer(lane))
        return NOTHING

    def _unrolls(self) -> bool:
        """Whether a full gather or scatter should be one plain access for each lane."""
        return self.target.gathers_slowly and not self.compact and self._unrolled_count < _MAX_UNROLLED

    def _unrolled(self, place: Place) -> list[Value]:
        self._unrolled_count += 1
        f, offsets = self._f, self._offsets(place)
        return [f.offset(place.memory, place.type, f.lane(offsets, k)) for k in range(place.type.lanes)]

    def _spreads(self, place: Place) -> bool:
        """Whether one masked instruction can cover all the lanes."""
        return place.stride in (1, 2, _MAX_SPREAD) and self.target.masks(place.type.bits)

    def _spread(self, mask: Value | None, place: Place) -> Value:
        """A mask with the gaps between the lanes switched off."""
        lanes, stride = place.type.lanes, place.stride or 1
        if mask is None:
            return constants(BOOL, (k % stride == 0 for k in range(lanes * stride)))
        if stride == 1:
            return mask
        return self._f.shuffle(mask, (lanes if k % stride else k // stride for k in range(lanes * stride)))

    def _first(self, place: Place) -> Value:
        return self._f.offset(place.memory, place.type, place.offset)

    def _offsets(self, place: Place) -> Value:
        if place.stride is None:
            return place.offset
        return sequence(self._f, place.offset, place.stride, place.type.lanes)

    def _pointers(self, place: Place) -> Callable[[Value], Value]:
        """What emits the address of a lane that is known only at run time."""
        f, stride = self._f, place.stride
        if stride is not None:
            first = self._first(place)
            return lambda lane: f.offset(first, place.type, f.binary("mul", lane, stride))
        index, offsets = place.offset.type.times(1), self._spill(place.offset, -1)
        return lambda lane: f.offset(place.memory, place.type, f.load(index, f.offset(offsets, index, lane)))

    def _spill(self, vector: Value, number: int) -> Value:
        """A vector in memory, where a loop can index it. Accesses share the slots, to save stack."""
        if (vector.type, number) not in self._spills:
            self._spills[vector.type, number] = self._f.slot(vector.type)
        self._f.store(vector, self._spills[vector.type, number])
        return self._spills[vector.type, number]


def sequence(f: Function, first: Value, stride: int, lanes: int) -> Value:
    """The vector that starts at a scalar, and goes up by `stride` in each lane."""
    same = f.splat(first, lanes)
    if not stride or lanes == 1:
        return same
    return f.binary("add", same, constants(first.type, range(0, stride * lanes, stride)))


def _alignment(type: Type) -> Value:
    return constant(I32, type.bits // 8)
