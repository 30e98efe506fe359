"""Indexed accesses to views become masked accesses at flat offsets, as wide as alignment allows."""

from __future__ import annotations

from collections.abc import Sequence
from functools import reduce

import attrs

from ext import dtypes
from ext.compiler.alignment import Multiples, constant_apart
from ext.compiler.build import (
    apply,
    assign,
    bitcast,
    cast,
    const,
    emit,
    get,
    if_,
    if_else,
    lane,
    pack,
    splat,
    unsigned,
    var,
    where,
)
from ext.compiler.ir import Kernel, Node
from ext.compiler.passes.narrow import wrap
from ext.compiler.passes.options import Lowering
from ext.compiler.rewrite import DONE, Rewriter, rewrite
from ext.dtypes import DType, int64, uint32, uint64

_TRUE = const(True, dtypes.bool)


def lower_memory(kernel: Kernel, options: Lowering) -> Kernel:
    """Replace load, store, inside and atomic on views."""
    return _Memory(options).kernel(kernel)


def remove_masks(kernel: Kernel) -> Kernel:
    """Put each masked access under an `if`."""

    def rule(old: Node, args: Sequence[Node]) -> Node | None:
        if old.op not in ("read", "read_words", "write", "write_words", "atomic"):
            return None
        memory, offset, mask, *values = args
        if mask.op == "const" and mask.attr:
            return None
        result = None if old.dtype is dtypes.void else emit("var", dtype=old.dtype, width=old.width)
        if mask.op != "const":
            with if_(mask):
                value = emit(old.op, memory, offset, _TRUE, *values, dtype=old.dtype, width=old.width, attr=old.attr)
                if result:
                    assign(result, value)
        return get(result) if result else DONE

    return rewrite(kernel, rule)


@attrs.frozen
class _Element:
    """An index into a view. Lane `k` of a vector lies `k` further along the last axis."""

    view: Node
    index: Sequence[Node]

    @property
    def memory(self) -> Node:
        return self.view.args[0]

    @property
    def shape(self) -> Sequence[Node]:
        return self.view.args[2 : 2 + len(self.index)]

    @property
    def strides(self) -> Sequence[Node]:
        return self.view.args[2 + len(self.index) :]

    def offset(self, step: int = 0) -> Node:
        start = reduce(lambda total, axis: total + axis[0] * axis[1], zip(self.index, self.strides), self.view.args[1])
        return start + self.strides[-1] * step if step else start

    def long_offset(self) -> Node:
        """As an int64, which a loop can turn into a pointer that it increments. An index in use is not negative."""
        total = cast(self.view.args[1], int64)
        for index, stride in zip(self.index, self.strides):
            rest, added = constant_apart(index, emits=True)
            # With a small constant the rest has not wrapped either, and an instruction can hold that constant.
            own = cast(rest, int64) + added if 0 < added < 1 << 30 else cast(index, int64)
            total += own * cast(stride, int64)
        return total

    def inside(self, steps: Sequence[int] = (0,)) -> Node:
        """One lane for each of `steps`. Compared as unsigned, a negative index is too large."""
        if not self.index:
            return _TRUE
        last = self.index[-1] + pack([const(step, self.index[-1].dtype) for step in steps])
        tests = (unsigned(i) < unsigned(n) for i, n in zip([*self.index[:-1], last], self.shape))
        return reduce(Node.__and__, tests)

    def mask(self, steps: Sequence[int] = (0,)) -> Node:
        return self.inside(steps) if self.view.attr else _TRUE


class _Memory(Rewriter):
    def __init__(self, options: Lowering) -> None:
        super().__init__()
        self._options = options
        self._multiple = Multiples()  # asked about the old kernel's nodes

    def rule(self, old: Node, args: Sequence[Node]) -> Node | None:
        if old.op == "cp_async":
            return _copy(args[:2], args[2], _Element(args[3], args[4:]))
        if old.op == "amx_dot":
            starts = [k for k, arg in enumerate(args) if arg.op == "view"]
            places = [_Element(args[k], args[k + 1 : end]) for k, end in zip(starts, [*starts[1:], None])]
            return emit(old.op, *(part for each in places for part in (each.memory, self._offset(each))), attr=old.attr)
        if old.op not in ("load", "store", "inside", "atomic", "prefetch"):
            return None
        first = len(args) - (len(args[0].args) // 2 - 1)
        values = args[1:first]
        place, known = _Element(args[0], args[first:]), _Element(old.args[0], old.args[first:])
        width = values[0].width if values else old.width
        if old.op == "atomic":
            return emit("atomic", place.memory, place.offset(), place.mask(), *values, dtype=old.dtype, attr=old.attr)
        if old.op == "prefetch":
            kept = self._options.vectors and "prefetch" in self._options.native
            return emit("prefetch", place.memory, self._offset(place), _TRUE) if kept else DONE
        if old.op == "inside":
            return self._inside(place, known, width)
        unit = width > 1 and place.strides[-1].op == "const" and place.strides[-1].attr == 1
        if (unit or width == 1) and self._options.vectors:
            mask = place.mask((0,) if self._all_or_none(known, width) else range(width))
            if values:
                return emit("write", place.memory, self._offset(place), mask, values[0])
            return emit("read", place.memory, self._offset(place), mask, dtype=old.dtype, width=width)
        chunk = self._aligned_chunk(known, width) if unit else 1
        lanes: list[Node] = []
        for start in range(0, width, chunk):
            steps = range(start, start + chunk)
            stored = [lane(values[0], step) for step in steps] if values else None
            if chunk == 1:
                lanes += _by_element(place, steps, old.dtype, stored)
            elif self._all_or_none(known, chunk) or not place.view.attr:
                lanes += _by_words(place, steps, place.mask(steps[:1]), stored)
            else:
                lanes += _by_words_or_element(place, steps, old.dtype, stored)
        return DONE if values else pack(lanes)

    def _offset(self, place: _Element) -> Node:
        return place.long_offset() if "int64_offsets" in self._options.native else place.offset()

    def _inside(self, place: _Element, known: _Element, width: int) -> Node:
        run = width
        while not self._all_or_none(known, run):
            run //= 2
        if run == width:
            return splat(place.inside(), width)
        return place.inside([step - step % run for step in range(width)])

    def _all_or_none(self, place: _Element, lanes: int) -> bool:
        """Whether no run of this many lanes can straddle the view's edge."""
        return lanes == 1 or min(self._multiple(place.index[-1]), self._multiple(place.shape[-1])) >= lanes

    def _aligned_chunk(self, place: _Element, width: int) -> int:
        """How many lanes one aligned access of 4 to 16 bytes can move; 1 if there is none."""
        spaces = ("buffer", "shared") if self._options.has("shared_words", place.memory.dtype) else ("buffer",)
        if not self._options.words or place.memory.op not in spaces:
            return 1
        terms = (self._multiple(i) * self._multiple(stride) for i, stride in zip(place.index, place.strides))
        itemsize = place.memory.dtype.itemsize
        chunk = min(width, 16 // itemsize, self._multiple(place.view.args[1]), *terms)
        return chunk if chunk * itemsize >= 4 else 1


def _copy(target: Sequence[Node], count: Node, source: _Element) -> Node:
    """A `cp_async` as (place, memory, offset, bytes). One that copies nothing still names a valid address."""
    inside, count = source.inside(), apply("min", count, source.shape[-1] - source.index[-1])
    size = where(inside, count * source.memory.dtype.itemsize, 0)
    return emit("cp_async", *target, source.memory, where(inside, source.offset(), 0), size)


def _by_element(place: _Element, steps: range, dtype: DType, stored: list[Node] | None) -> list[Node]:
    results = []
    for position, step in enumerate(steps):
        where = (place.memory, place.offset(step), place.mask((step,)))
        results.append(emit("write", *where, stored[position]) if stored else emit("read", *where, dtype=dtype))
    return results


def _by_words(place: _Element, steps: range, mask: Node, stored: list[Node] | None) -> list[Node]:
    element = place.memory.dtype
    where = (place.memory, place.offset(steps[0]), mask)
    if stored:
        emit("write_words", *where, pack(_to_words(stored, element)))
        return []
    count = len(steps) * element.itemsize // 4
    words = emit("read_words", *where, dtype=uint32, width=count)
    return _from_words([lane(words, k) for k in range(count)], element)


def _by_words_or_element(place: _Element, steps: range, dtype: DType, stored: list[Node] | None) -> list[Node]:
    result = None if stored else var(const(0, dtype, len(steps)))
    whole, edge = if_else(place.inside(steps[:1]) & place.inside(steps[-1:]))
    with whole:
        lanes = _by_words(place, steps, _TRUE, stored)
        if result:
            assign(result, pack(lanes))
    with edge:
        lanes = _by_element(place, steps, dtype, stored)
        if result:
            assign(result, pack(lanes))
    if not result:
        return []
    vector = get(result)
    return [lane(vector, k) for k in range(len(steps))]


def _from_words(words: list[Node], element: DType) -> list[Node]:
    if element.bits < 32:
        return [wrap(word >> shift, element) for word in words for shift in range(0, 32, element.bits)]
    if element.bits == 64:
        words = [cast(high, uint64) << 32 | cast(low, uint64) for low, high in zip(words[::2], words[1::2])]
    return [bitcast(word, element) if element.is_float else cast(word, element) for word in words]


def _to_words(lanes: list[Node], element: DType) -> list[Node]:
    bits = [unsigned(value) for value in lanes]
    if element.bits == 64:
        return [cast(value >> shift, uint32) for value in bits for shift in (0, 32)]
    each = 32 // element.bits
    if each > 1:
        bits = [(value & (1 << element.bits) - 1) << k % each * element.bits for k, value in enumerate(bits)]
    return [reduce(Node.__or__, bits[start : start + each]) for start in range(0, len(bits), each)]
