"""Writes one LLVM function as text, which is many times quicker than building it from objects."""

from __future__ import annotations

import struct
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from typing import Any, NamedTuple

from ext.dtypes import DType

_BITS = {"half": 16, "float": 32, "double": 64, "ptr": 64}

# LLVM schedules a basic block in time that grows with the square of its length.
_LONGEST_BLOCK = 400


class Globals(dict[str, None]):
    """The declarations and metadata that a module's functions share, each once."""

    def __init__(self) -> None:
        self['!0 = !{!"branch_weights", i32 2000, i32 1}'] = None
        self['!1 = !{!"llvm.loop.unroll.disable"}'] = None
        self['!2 = !{!"llvm.loop.unroll.runtime.disable"}'] = None


class Type(NamedTuple):
    """A scalar type, or a vector of it."""

    element: str
    lanes: int = 1

    @classmethod
    def of(cls, dtype: DType, lanes: int = 1) -> Type:
        """The type of lowered values or memory elements."""
        if dtype.is_float:
            return cls("float" if dtype.bits == 32 else "double", lanes)
        return cls(f"i{dtype.bits}" if dtype.is_integer else "i1", lanes)

    def times(self, lanes: int) -> Type:
        """The same element, in another number of lanes."""
        return Type(self.element, lanes)

    @property
    def bits(self) -> int:
        """The size of one element."""
        return _BITS.get(self.element) or int(self.element[1:])

    @property
    def is_float(self) -> bool:
        return self.element in ("float", "double")

    @property
    def mangled(self) -> str:
        """As it appears in the name of an intrinsic."""
        element = "p0" if self.element == "ptr" else f"f{self.bits}" if self.is_float else self.element
        return element if self.lanes == 1 else f"v{self.lanes}{element}"

    def __str__(self) -> str:
        return self.element if self.lanes == 1 else f"<{self.lanes} x {self.element}>"


VOID, BOOL, I8, I32, I64, POINTER = map(Type, ("void", "i1", "i8", "i32", "i64", "ptr"))


class Value(NamedTuple):
    """A register or a constant. It prints with its type."""

    type: Type
    name: str

    def __str__(self) -> str:
        return f"{self.type} {self.name}"


def constant(type: Type, number: Any) -> Value:
    """A number in every lane."""
    if type.is_float:
        name = "0x" + struct.pack(">d", number).hex()
    elif type.element == "i1":
        name = "true" if number else "false"
    else:
        half = 1 << type.bits - 1
        name = str((number + half) % (2 * half) - half)
    return Value(type, name if type.lanes == 1 else f"splat ({type.element} {name})")


def constants(element: Type, numbers: Iterable[Any]) -> Value:
    """A vector of these numbers."""
    lanes = [str(constant(element.times(1), number)) for number in numbers]
    return Value(element.times(len(lanes)), f"<{', '.join(lanes)}>")


TRUE, FALSE = constant(BOOL, True), constant(BOOL, False)
NOTHING = Value(VOID, "")


class Function:
    """The instructions so far. Whatever changes lives in a `slot`, which LLVM turns into registers."""

    def __init__(self, shared: Globals) -> None:
        self.globals = shared
        self._slots: list[str] = []
        self._lines: list[str] = []
        self._count = self._block_start = 0
        self._block = "entry"
        self._splats: dict[tuple[Value, int], Value] = {}

    def text(self, name: str, parameters: list[Value], inlining: str, internal: bool = False) -> str:
        """The finished definition. The pointers that an internal function gets do not overlap."""
        listed = ", ".join(map(str, parameters)).replace("ptr ", "ptr noalias " if internal else "ptr ")
        header = f"define {'internal ' * internal}void @{name}({listed}) {inlining} #0 {{"
        return "\n".join([header, "entry:", *self._slots, *self._lines, "  ret void", "}"])

    def run(self, name: str, args: list[Value]) -> None:
        """Call another function of the module."""
        self.do(f"call void @{name}({', '.join(map(str, args))})")

    def do(self, instruction: str) -> None:
        """Append an instruction that yields nothing."""
        self._lines.append(f"  {instruction}")

    def let(self, type: Type, instruction: str) -> Value:
        """Append an instruction, and name its result."""
        self._count += 1
        self._lines.append(f"  %v{self._count} = {instruction}")
        return Value(type, f"%v{self._count}")

    def slot(self, type: Type | str, alignment: int | None = None) -> Value:
        """Stack memory."""
        self._count += 1
        self._slots.append(f"  %v{self._count} = alloca {type}" + f", align {alignment}" * bool(alignment))
        return Value(POINTER, f"%v{self._count}")

    def variable(self, initial: Value) -> Value:
        """A slot that holds `initial` from here on."""
        slot = self.slot(initial.type)
        self.store(initial, slot)
        return slot

    def load(self, type: Type, pointer: Value) -> Value:
        """Read memory that is aligned only to an element."""
        return self.let(type, f"load {type}, {pointer}, align {max(type.bits // 8, 1)}")

    def store(self, value: Value, pointer: Value) -> None:
        """Write memory that is aligned only to an element."""
        self.do(f"store {value}, {pointer}, align {max(value.type.bits // 8, 1)}")

    def offset(self, pointer: Value, element: Type, index: Value | int) -> Value:
        """The address of an element, or a vector of addresses."""
        index = constant(I64, index) if isinstance(index, int) else index
        return self.let(POINTER.times(index.type.lanes), f"getelementptr {element.element}, {pointer}, {index}")

    def binary(self, op: str, a: Value, b: Value | int) -> Value:
        """An instruction on two operands of one type. `op` may be a comparison, such as "icmp ult"."""
        b = constant(a.type, b) if isinstance(b, int) else b
        return self.let(BOOL.times(a.type.lanes) if "cmp" in op else a.type, f"{op} {a}, {b.name}")

    def convert(self, op: str, value: Value, element: Type) -> Value:
        """A lane-wise conversion; the value itself if it already has that element type."""
        type = element.times(value.type.lanes)
        return value if type == value.type else self.let(type, f"{op} {value} to {type}")

    def select(self, condition: Value, a: Value, b: Value) -> Value:
        return self.let(a.type, f"select {condition}, {a}, {b}")

    def call(self, result: Type, name: str, *args: Value) -> Value:
        """Call an intrinsic by its full name."""
        self.globals[f"declare {result} @{name}({', '.join(str(arg.type) for arg in args)})"] = None
        instruction = f"call {result} @{name}({', '.join(map(str, args))})"
        if result != VOID:
            return self.let(result, instruction)
        self.do(instruction)
        return NOTHING

    def intrinsic(self, name: str, *args: Value) -> Value:
        """Call an intrinsic whose result has the type of its first operand."""
        return self.call(args[0].type, f"llvm.{name}.{args[0].type.mangled}", *args)

    def splat(self, value: Value, lanes: int) -> Value:
        """A scalar in every lane."""
        if value.type.lanes == lanes:
            return value
        type = value.type.times(lanes)
        if not value.name.startswith("%"):
            return Value(type, f"splat ({value})")
        if (value, lanes) not in self._splats:
            first = self.let(type, f"insertelement {type} poison, {value}, i32 0")
            spread = f"shufflevector {first}, {type} poison, {I32.times(lanes)} zeroinitializer"
            self._splats[value, lanes] = self.let(type, spread)
        return self._splats[value, lanes]

    def pack(self, lanes: list[Value]) -> Value:
        """A vector of scalars."""
        vector = Value(lanes[0].type.times(len(lanes)), "poison")
        for position, lane in enumerate(lanes):
            vector = self.let(vector.type, f"insertelement {vector}, {lane}, i32 {position}")
        return vector

    def lane(self, vector: Value, position: Value | int) -> Value:
        """One lane of a vector. A scalar is its own every lane."""
        if vector.type.lanes == 1:
            return vector
        position = constant(I32, position) if isinstance(position, int) else position
        return self.let(vector.type.times(1), f"extractelement {vector}, {position}")

    def shuffle(self, vector: Value, positions: Iterable[int]) -> Value:
        """Lanes picked from a vector. The positions after its last hold zeros."""
        picks = list(positions)
        if len(picks) == 1:
            return self.lane(vector, picks[0])
        instruction = f"shufflevector {vector}, {vector.type} zeroinitializer, {constants(I32, picks)}"
        return self.let(vector.type.times(len(picks)), instruction)

    def join(self, a: Value, b: Value) -> Value:
        """Two vectors of one type, end to end."""
        lanes = 2 * a.type.lanes
        return self.let(a.type.times(lanes), f"shufflevector {a}, {b}, {constants(I32, range(lanes))}")

    def bits(self, mask: Value) -> Value:
        """A vector of booleans as one integer."""
        type = Type(f"i{mask.type.lanes}")
        return mask if mask.type.lanes == 1 else self.let(type, f"bitcast {mask} to {type}")

    def any(self, mask: Value) -> Value:
        return self.binary("icmp ne", self.bits(mask), 0)

    def all(self, mask: Value) -> Value:
        return self.binary("icmp eq", self.bits(mask), -1)

    def both(self, a: Value | None, b: Value) -> Value:
        """The conjunction of two masks, where None is all true."""
        return b if a is None else self.binary("and", a, b)

    def label(self) -> str:
        """A name for a block that `begin` starts later."""
        self._count += 1
        return f"b{self._count}"

    def begin(self, label: str) -> None:
        """Start a block. The one before it must have ended."""
        self._lines.append(f"{label}:")
        self._block, self._block_start = label, len(self._lines)
        self._splats.clear()

    def limit_block(self, always: Callable[[], Value]) -> None:
        """End a block that has grown long, on a condition that holds although LLVM cannot tell."""
        if len(self._lines) - self._block_start > _LONGEST_BLOCK:
            self.either(always(), lambda: NOTHING, lambda: self.call(VOID, "llvm.trap"))

    def jump(self, label: str) -> None:
        self.do(f"br label %{label}")

    def enter(self, label: str) -> None:
        """Fall through into a new block."""
        self.jump(label)
        self.begin(label)

    def repeat(self, label: str, unroll: bool = False) -> None:
        """Jump back to a loop's head. With `unroll`, LLVM may unroll it if its length is a constant."""
        number = len(self.globals)
        self.globals[f"!{number} = distinct !{{!{number}, !{1 + unroll}}}"] = None
        self.do(f"br label %{label}, !llvm.loop !{number}")

    def branch(self, condition: Value, yes: str, no: str, likely: bool = False) -> None:
        self.do(f"br {condition}, label %{yes}, label %{no}" + ", !prof !0" * likely)

    def unless(self, condition: Value, label: str) -> None:
        """Go on if the condition holds, and else jump."""
        rest = self.label()
        self.branch(condition, rest, label)
        self.begin(rest)

    def either(self, condition: Value, usual: Callable[[], Value], rare: Callable[[], Value]) -> Value:
        """The result of one of two pieces of code, of which the first runs if the condition holds."""
        if condition == TRUE:
            return usual()
        labels, end, sources = (self.label(), self.label()), self.label(), []
        self.branch(condition, *labels, likely=True)
        for label, side in zip(labels, (usual, rare)):
            self.begin(label)
            value = side()
            sources.append(f"[{value.name}, %{self._block}]")
            self.jump(end)
        self.begin(end)
        return value if value.type == VOID else self.let(value.type, f"phi {value.type} {', '.join(sources)}")

    @contextmanager
    def loop(self) -> Iterator[str]:
        """Repeat the context's code until it jumps to the label that this yields."""
        head, end = self.label(), self.label()
        self.enter(head)
        yield end
        self.repeat(head)
        self.begin(end)

    @contextmanager
    def count(self, start: Value, stop: Value, step: int) -> Iterator[Value]:
        """A loop over a range of integers that are not negative."""
        cursor = self.variable(start)
        with self.loop() as end:
            here = self.load(start.type, cursor)
            self.unless(self.binary("icmp slt", here, stop), end)
            yield here
            self.store(self.binary("add nuw nsw", here, step), cursor)

    @contextmanager
    def each_lane(self, mask: Value) -> Iterator[Value]:
        """A loop over the positions of a mask's true lanes, in order."""
        bits = self.convert("zext", self.bits(mask), I64)
        left = self.variable(bits)
        with self.loop() as end:
            bits = self.load(I64, left)
            self.unless(self.binary("icmp ne", bits, 0), end)
            self.store(self.binary("and", bits, self.binary("sub", bits, 1)), left)
            yield self.intrinsic("cttz", bits, TRUE)
