"""Consecutive values as a kernel reads them, with their scales still apart.

A mask, a scale or an offset is often the same for many lanes, so each may be narrower than the run: a vector of 2 in
a run of 32 has one lane for each 16 values.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import NamedTuple

from ext import dtypes
from ext.compiler import Node
from ext.compiler.build import apply, cast, const, lane, pack, pick, unsigned, where
from ext.dtypes import DType
from ext.lang.frontend.context import current

TRUE = const(True, dtypes.bool)
OUTSIDE = -(1 << 16)  # an index that no buffer has, and that spoils no proof of alignment


def spread(value: Node, width: int) -> Node:
    """A narrow vector at this width."""
    return pick(value, (k * value.width // width for k in range(width)))


def combine(op: str, a: Node, b: Node) -> Node:
    """Arithmetic on two vectors that stand for the same run."""
    width = max(a.width, b.width)
    return apply(op, spread(a, width), spread(b, width))


def both(a: Node, b: Node) -> Node:
    """Where two masks hold."""
    return b if a is TRUE else a if b is TRUE else combine("and", a, b)


def masked(mask: Node, value: Node, otherwise: float = 0) -> Node:
    """`value` where the mask holds."""
    if mask is TRUE:
        return value
    if mask.width == 1 and value.op == "pick":  # the order in which it was decoded stays in sight
        return pick(where(mask, value.args[0], otherwise), value.attr)
    width = max(mask.width, value.width)
    return where(mask if mask.width == 1 else spread(mask, width), spread(value, width), otherwise)


def part_of(value: Node, start: int, count: int, width: int) -> Node:
    """What stands for `count` values from `start` on, in a run of `width`."""
    each = width // value.width
    return pick(value, range(start // each, max((start + count) // each, start // each + 1)))


def joined(pieces: Sequence[Node]) -> Node:
    """Vectors that stand for equally long runs, end to end."""
    width = max(piece.width for piece in pieces)
    return pack([lane(spread(piece, width), k) for piece in pieces for k in range(width)])


def within(first: Node, extent: Node, width: int = 1) -> Node:
    """Which of `width` coordinates from `first` on lie in [0, extent)."""
    multiple = current().multiple
    step = min(width, multiple(first), multiple(extent))
    return unsigned(first + pack([const(k, first.dtype) for k in range(0, width, step)])) < unsigned(extent)


class Run(NamedTuple):
    """The values `codes * factor * scale`, plus each offset in turn, which are 0 wherever `inside` does not hold."""

    codes: Node
    inside: Node = TRUE
    factor: float = 1.0
    scale: Node | None = None
    offsets: tuple[Node, ...] = ()
    #: The words that hold the codes, if those are int4.
    int4: Node | None = None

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


def in_pieces(read: Callable[[int, Node], Run], mask: Node, step: int, width: int) -> Run:
    """A run that cannot be read at once. `read` takes the start of a piece of `step` values, and its mask."""
    masks = [mask if mask.width == 1 else part_of(mask, start, step, width) for start in range(0, width, step)]
    pieces = [read(position * step, own) for position, own in enumerate(masks)]
    everywhere = all(piece.inside is TRUE for piece in pieces)
    return Run(
        joined([each.value() for each in pieces]), TRUE if everywhere else joined([each.inside for each in pieces])
    )
