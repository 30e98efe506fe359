"""A run: consecutive quantized values as a kernel reads them, with their scales not yet applied.

A mask, a scale or an offset is often the same for many lanes, so each may be narrower than the run. For example, a
vector of 2 in a run of 32 has one lane for each 16 values.
"""

from __future__ import annotations

import functools
import itertools
from collections.abc import Callable, Iterable, Sequence
from typing import Any, NamedTuple

from ext import dtypes
from ext.compiler import Node
from ext.compiler.build import apply, cast, const, lane, pack, pick, where
from ext.dtypes import DType

TRUE = const(True, dtypes.bool)
OUTSIDE = -(1 << 16)  # out of bounds for every buffer, and aligned so that alignment proofs still hold


def spread(value: Node, width: int) -> Node:
    """A narrow vector, with its lanes repeated up to this width."""
    return pick(value, (k * value.width // width for k in range(width)))


def combine(op: str, a: Node, b: Node) -> Node:
    """Arithmetic on two vectors that describe the same run."""
    width = max(a.width, b.width)
    return apply(op, spread(a, width), spread(b, width))


def both(a: Node, b: Node) -> Node:
    """The conjunction of two masks."""
    return b if a is TRUE else a if b is TRUE else combine("and", a, b)


def masked(mask: Node, value: Node, otherwise: float = 0) -> Node:
    """`value` where the mask holds."""
    if mask is TRUE:
        return value
    if mask.width == 1 and value.op == "pick":  # keep the decoder's lane order visible
        return pick(where(mask, value.args[0], otherwise), value.attr)
    width = max(mask.width, value.width)
    return where(mask if mask.width == 1 else spread(mask, width), spread(value, width), otherwise)


def part_of(value: Node, start: int, count: int, width: int) -> Node:
    """The part of a vector that covers `count` values from `start`, in a run of `width`."""
    each = width // value.width
    return pick(value, range(start // each, max((start + count) // each, start // each + 1)))


def joined(pieces: Sequence[Node]) -> Node:
    """Concatenate vectors that cover equally long runs."""
    width = max(piece.width for piece in pieces)
    return pack([lane(spread(piece, width), k) for piece in pieces for k in range(width)])


class Run(NamedTuple):
    """The values `codes * factor * scale`, plus each offset in order. They are 0 where `inside` is false."""

    codes: Node
    inside: Node = TRUE
    factor: float = 1.0
    scale: Node | None = None
    offsets: tuple[Node, ...] = ()
    #: Whether float16 and bfloat16 hold every code exactly.
    short: bool = False
    #: The words that hold the codes, and their packing's name, if those are "int4", "uint4" or "e2m1".
    nibbles: tuple[Node, str] | None = None
    #: If the finest scale is an e4m3: that scale, and the product of the others.
    levels: tuple[Node, Node | None] | None = None
    #: With `nibbles`: a function that decodes the same number of other words.
    decode: Callable[[Node], Node] | None = None

    def value(self, dtype: DType | None = None) -> Node:
        """The values, computed in a dtype that is at least as wide as any of their parts."""
        parts = [part for part in (self.codes, self.scale, *self.offsets) if part]
        if len(parts) == 1 and self.factor == 1:
            return self.codes if dtype is None else cast(self.codes, dtype)
        real = dtypes.float64 if dtypes.float64 in (dtype, *(part.dtype for part in parts)) else dtypes.float32
        value = cast(self.codes, real) * self.factor
        for op, level in (("mul", self.scale), *(("add", offset) for offset in self.offsets)):
            value = combine(op, value, cast(level, real)) if level else value
        return cast(value, dtype or real)

    def within(self, mask: Node) -> Run:
        """The run, zeroed where a mask is false. The mask has one lane for each value."""

        def cut(part: Node) -> Node:
            return where(pick(mask, range(0, mask.width, mask.width // part.width)), part, 0)

        codes, offsets = cut(spread(self.codes, mask.width)), tuple(map(cut, self.offsets))
        scale, levels = self.scale and cut(self.scale), self.levels and (cut(self.levels[0]), self.levels[1])
        return self._replace(codes=codes, scale=scale, offsets=offsets, nibbles=None, levels=levels)


def in_pieces(read: Callable[[int, Node], Run], mask: Node, step: int, width: int) -> Run:
    """Read a run in pieces of `step` values. `read` takes a piece's start and its mask."""
    masks = [mask if mask.width == 1 else part_of(mask, start, step, width) for start in range(0, width, step)]
    pieces = [read(position * step, own) for position, own in enumerate(masks)]
    everywhere = all(piece.inside is TRUE for piece in pieces)
    return Run(
        joined([each.value() for each in pieces]), TRUE if everywhere else joined([each.inside for each in pieces])
    )


def decoded_order(run: Run, width: int) -> list[int]:
    """A run's positions, in the order in which its decoder yields them."""
    order = list(range(width))
    permuted = run.codes.op == "pick" and sorted(run.codes.attr) == order
    return sorted(order, key=run.codes.attr.__getitem__) if permuted else order


def multiply_add(a: Node, b: Node, total: Node | None) -> Node:
    """`a * b + total`, in one rounding if they are floats."""
    return a * b if total is None else apply("fma", a, b, total) if a.dtype.is_float else a * b + total


class Dots:
    """Dot products in pieces of `lanes`. One operand is a run like `sample`, which is reused in `uses` products."""

    def __init__(self, sample: Run, width: int, lanes: int, dtype: DType, uses: int) -> None:
        self._width, self._lanes, self._dtype = width, lanes, dtype
        order = decoded_order(sample, width)  # any order will do
        self._pieces = [order[start : start + lanes] for start in range(0, width, lanes)]
        # A scale that many pieces share is applied once to their sum, unless the scaled values are reused often enough.
        self._factored = sample.scale is not None and len(self._pieces) // len(self._blocks(sample.scale)) > uses
        self._values = functools.cache(self._values_of)

    def _take(self, vector: Node, piece: list[int]) -> Node:
        """The part of a vector that covers a piece. A piece shorter than the accumulator is padded with zeros."""
        found = cast(pick(vector, (k * vector.width // self._width for k in piece)), self._dtype)
        if len(piece) == self._lanes:
            return found
        zero = const(0, self._dtype)
        return pack([lane(found, k) if k < len(piece) else zero for k in range(self._lanes)])

    def _blocks(self, level: Node) -> list[list[int]]:
        """The numbers of the pieces, in blocks that have the same part of a scale or an offset in each lane."""
        keys = [[k * level.width // self._width for k in piece] for piece in self._pieces]
        return [list(block) for _, block in itertools.groupby(range(len(keys)), keys.__getitem__)]

    def _values_of(self, run: Run) -> list[Node]:
        def piece(own: list[int]) -> Run:
            scale, offsets = run.scale and self._take(run.scale, own), (self._take(each, own) for each in run.offsets)
            return Run(self._take(run.codes, own), factor=run.factor, scale=scale, offsets=tuple(offsets))

        return [piece(own).value(self._dtype) for own in self._pieces]

    def add(self, x: Run, w: Run, total: Node) -> Node:
        """Add the products of two runs to an accumulator of `lanes`. `w` is the run that is like `sample`."""
        xs, ws = self._values(x), self._values(Run(w.codes) if self._factored else w)

        def summed(block: Iterable[int], start: Node | None) -> Any:
            return functools.reduce(lambda so_far, k: multiply_add(xs[k], ws[k], so_far), block, start)

        if not (self._factored and w.scale):
            return cast(summed(range(len(xs)), total), self._dtype)
        for block in self._blocks(w.scale):
            total = multiply_add(summed(block, None) * w.factor, self._take(w.scale, self._pieces[block[0]]), total)
        for offset in w.offsets:
            for block in self._blocks(offset):
                together = functools.reduce(Node.__add__, (xs[k] for k in block))
                total = multiply_add(together, self._take(offset, self._pieces[block[0]]), total)
        return total
