"""The tile product into a subgroup's registers, whose layout the partitioning has named, so no result is moved."""

from __future__ import annotations

import itertools
from collections.abc import Sequence
from typing import Any

from ext import dtypes
from ext.compiler import Node, build
from ext.compiler.build import bitcast, cast, lane
from ext.dtypes import DType, uint32
from ext.lang.frontend import values
from ext.lang.frontend.context import current
from ext.lang.threads import groups
from ext.tiles.box import Box, digit, index
from ext.tiles.runs import OUTSIDE, TRUE, both, masked, spread, within
from ext.tiles.sources import Source, Window
from ext.tiles.space import Cut
from ext.tiles.tile import Holding, Tile

_RUN = 32  # values of a row that one lane takes at once: 16 bytes of four bits each
# The bits of 2^k + 8 with k such that the last bit counts one, and those of its negative.
_BIASED = {dtypes.float16: (0x6408, 0xE408), dtypes.bfloat16: (0x4308, 0xC308)}


class Fragments:
    """A subgroup's sums: lane `l` holds rows `l // 4 + 8i` and the two columns from `2 * (l % 4) + 8j`.

    A partitioning may give it eight columns from `8 * (l % 4) + 32j` instead, which it can store as 16 bytes.
    """

    def __init__(self, rows: str, columns: str, shape: tuple[int, int], lanes: tuple[Cut, Cut]) -> None:
        self.rows, self.columns, self.shape, self.lanes = rows, columns, shape, lanes

    @classmethod
    def matching(cls, top: Box, result: Holding, rows: str, columns: str, dtype: DType) -> Fragments | None:
        """The fragments, if the device has them and the threads hold the result as they do."""
        plan = top.plan
        level = next((n for n in range(top.depth, len(plan.levels)) if plan.levels[n].kind == "subgroups"), None)
        if "fragments" not in current().properties.intrinsics or dtype not in _BIASED or level is None:
            return None
        lanes = [cut for axis in (rows, columns) for cut in top.parallel([axis]) if cut.level > level]
        height, width = (plan.size(axis, level + 1) or 0 for axis in (rows, columns))
        each = 8 if result.along == columns and result.width == 8 else 2
        offsets = [n + k for n in range(0, width, 4 * each) for k in range(each)]
        wanted = {rows: list(range(0, height, 8)), columns: offsets}
        held = all(share.offsets == wanted.get(axis, [0]) for axis, share in zip(result.axes, result.shares))
        shaped = plan.thread_count(level) == 32 and [cut[1:] for cut in lanes] == [(1, 8, 4), (each, 4, 1)]
        others = [axis for axis in result.axes if axis not in wanted]
        if not (held and shaped) or height % 16 or top.parallel(others):
            return None
        return cls(rows, columns, (height, width), (lanes[0], lanes[1]))

    def zeros(self) -> Node:
        """New sums."""
        return build.emit("fragments", dtype=dtypes.float32, attr=self.shape)

    def corner(self, top: Box, axis: str) -> Node:
        """Where this subgroup's block starts within the box."""
        return sum((digit(cut) * cut.size for cut in top.parallel([axis]) if cut not in self.lanes), index(0))

    def tile(self, result: Holding, element: Any) -> Tile:
        """The tile whose values `element(row, column)` gives."""

        def vector(position: dict[str, int]) -> Node:
            if self.lanes[1].size == 8:
                row, first = position[self.rows], position[self.columns]
                return _transposed([[element(row, first + 8 * j + k) for k in (0, 1)] for j in range(4)])
            places = ({**position, result.along: position[result.along or ""] + k} for k in range(result.width))
            return build.pack([element(at[self.rows], at[self.columns]) for at in places])

        return Tile._of(result, vector)


def _transposed(pairs: list[list[Node]]) -> Node:
    """Four lanes swap their four pairs, so that lane `q` gets pair `q` of each."""
    own = values.bare(groups.subgroup_lane())
    for bit in (1, 2):
        upper = (own & bit).ne(0)
        for j, k in itertools.product((0, 3 - bit), (0, 1)):
            low, high = pairs[j][k], pairs[j | bit][k]
            other = groups.subgroup_shuffle(build.where(upper, low, high), own ^ bit)
            pairs[j][k], pairs[j | bit][k] = build.where(upper, other, low), build.where(upper, high, other)
    return build.pack([value for pair in pairs for value in pair])


def element(fragments: Node, row: int, column: int) -> Node:
    """This lane's sum at an offset from its first."""
    return build.emit("fragments_get", fragments, dtype=dtypes.float32, attr=(row, column))


class StreamedSums:
    """Few rows of `x` times weights that go from memory to the matrix units through registers alone.

    A dot product takes its terms in any order, so each of four lanes reads a quarter of the summed part, whole.
    """

    def __init__(self, top: Box, fragments: Fragments, k: str, dtype: DType) -> None:
        self._top, self._fragments, self._k, self._dtype = top, fragments, k, dtype
        height, width = fragments.shape
        places = [(row, n + k) for row in range(0, height, 8) for n in range(0, width, 8) for k in (0, 1)]
        self._totals = {place: build.emit("var", dtype=dtypes.float32) for place in places}

    @classmethod
    def if_possible(
        cls, top: Box, x: Source, w: Source, over: Sequence[str], result: Holding, dtype: DType
    ) -> StreamedSums | None:
        """The sums, if both factors lie along the summed axis, whose finest part gives each lane one run."""
        if not (isinstance(x, Window) and isinstance(w, Window) and x.array(dtype) and len(over) == 1):
            return None
        if min(len(x.axes), len(w.axes)) < 2 or (x.axes[-1], w.axes[-1]) != (*over, *over):
            return None
        tokens, outputs = x.axes[-2], w.axes[-2]
        if tokens in w.axes or outputs in x.axes or top.plan.size(over[0], len(top.plan.levels)) != 4 * _RUN:
            return None
        fragments = Fragments.matching(top, result, outputs, tokens, dtype)
        return cls(top, fragments, over[0], dtype) if fragments else None

    def add(self, leaf: Box, factors: Sequence[Any]) -> None:
        """Add the products of one finest part."""
        (x, w), own, k = factors, self._fragments, self._k
        (height, width), (line, quarter) = own.shape, map(digit, own.lanes)
        first = leaf.origin[k] + quarter * _RUN
        mask = leaf.inside({k: first}, k, _RUN)

        def at(axis: str, offset: int) -> dict[str, Node]:
            return {**leaf.origin, axis: leaf.origin[axis] + own.corner(self._top, axis) + line + offset, k: first}

        runs = {row: w.read(at(own.rows, row), k, _RUN, mask) for row in range(0, height, 8)}
        sample = runs[0]
        # Codes are exact in 16 bits, and a scale that all four lanes share can multiply their sum.
        exact = bool(sample.int4 and sample.scale and not sample.offsets)
        exact = exact and w.view.steady(k) % (4 * _RUN) == 0
        pairs = [
            (word + n, word + n + 4) if exact else (word + 2 * n, word + 2 * n + 1)
            for word in range(0, _RUN, 8)
            for n in range(4)
        ]
        weights = {row: self._codes(run) if exact else self._values(run, pairs) for row, run in runs.items()}
        sums = own.zeros()
        if exact:  # codes beyond the end of the weights may be anything, so they meet zeros
            mask = both(mask, within(first, w.view.shape[-1], _RUN))
        for column in range(0, width, 8):
            view = x.array(self._dtype)
            place = [at(own.columns, column)[axis] for axis in x.axes]
            place[-1] = first if mask.width > 1 else build.where(mask, first, OUTSIDE)
            raw = build.emit("load", view._checked(), *place, dtype=self._dtype, width=_RUN, attr=True)
            bits = masked(mask if mask.width > 1 else TRUE, cast(bitcast(raw, dtypes.uint16), uint32))
            words = [lane(bits, low) | lane(bits, high) << 16 for low, high in pairs]
            for n in range(0, len(pairs), 2):
                for row in range(0, height, 16):
                    left = [weights[row + half][n + step] for step in (0, 1) for half in (0, 8)]
                    build.emit("fragments_add", sums, *left, *words[n : n + 2], attr=(self._dtype.name, row, column))
        starts = {
            row: w.read({**at(own.rows, row), k: leaf.origin[k]}, k, 1, leaf.inside({k: leaf.origin[k]}, k, 1))
            for row in runs
        }
        for (row, column), total in self._totals.items():
            part, start = element(sums, row, column), starts[row]
            scale = cast(start.scale, dtypes.float32) * start.factor if exact else 1
            build.assign(total, build.apply("fma", part, scale, build.get(total)))

    def _codes(self, run: Any) -> list[Node]:
        """A word's values `n` and `n + 4` become a pair of floats by taking an exponent, and losing their bias."""
        biased, bias = (half * 0x10001 for half in _BIASED[self._dtype])
        words = run.int4
        found = ((lane(words, word) >> 4 * n & 0x000F000F) ^ biased for word in range(words.width) for n in range(4))
        return [
            build.emit("pair_add", each, build.const(bias, uint32), dtype=uint32, attr=self._dtype.name)
            for each in found
        ]

    def _values(self, run: Any, pairs: Sequence[tuple[int, int]]) -> list[Node]:
        decoded = spread(run.value(dtypes.float32), _RUN)
        return [
            build.emit("pair", *(lane(decoded, n) for n in pair), dtype=uint32, attr=self._dtype.name) for pair in pairs
        ]

    def finish(self, result: Holding) -> list[Node]:
        """This thread's vectors of the result."""
        return list(self._fragments.tile(result, lambda *place: build.get(self._totals[place]))[1])
