"""An operand as a kernel sees it: each read emits the projection, the decoding and the scaling."""

from __future__ import annotations

import functools
import itertools
import math
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from ext import dtypes
from ext.compiler import Node, build
from ext.compiler.arguments import View
from ext.compiler.build import apply, cast, const, lane, pack, where
from ext.compiler.runs import OUTSIDE, TRUE, Run, both, combine, in_pieces, masked, spread
from ext.dtypes import DType
from ext.lang.frontend import operators, values
from ext.lang.frontend.context import current, error
from ext.lang.frontend.functions import Builtin
from ext.lang.frontend.views import Array, is_zero
from ext.tiles import packing
from ext.tiles.index_tables import place
from ext.tiles.projection import ONE, Coefficient, Dimension, within
from ext.tiles.refusals import refuse
from ext.tiles.structure import Structure

Coordinates = Mapping[str, Node]


class OperandView(View):
    """Consumes its own buffers and numbers, then those of its scales, offsets, table and codebook."""

    def __init__(self, spec: Structure, parts: Iterator[Any], numbers: Iterator[Node]) -> None:
        self.spec = spec
        self.axes = spec.axes
        self.stored: Any = next(parts)
        self._given = [next(numbers) for _ in range(spec.projection.slots)]
        self._bounds: dict[str, Node] = {}
        for axis, multiple in zip(spec.projection.axes, spec.bounds):
            if multiple:
                self._bounds[axis] = current().multiple.assume(next(numbers), multiple)
        self._page = next(numbers) if spec.placing and spec.placing.kind == "pages" else None
        self._scales = [OperandView(level, parts, numbers) for level in spec.scales]
        self._offsets = [OperandView(level, parts, numbers) for level in spec.offsets]
        self._table = OperandView(spec.placing.table, parts, numbers) if spec.placing else None
        self._codebook = OperandView(spec.codebook, parts, numbers) if spec.codebook else None
        self._held = list(self.stored.shape)
        if spec.packing:
            self._held[-1] *= spec.packing.per_word
        if spec.width > 1:
            current().multiple.assume(self.stored.shape[-1], spec.width)
        inner = [self.stored, *self._scales, *self._offsets, *filter(None, [self._codebook])]
        real = dtypes.float64 if any(each.dtype is dtypes.float64 for each in inner) else dtypes.float32
        self.dtype = real if spec.encoded else spec.element
        self.shape = tuple(map(self._extent, self.axes))
        self._run_length = (
            self.stored._run_length if spec.quantized else min(4 * spec.packing.per_word, 32) if spec.packing else 8
        )
        self._run_length = 1 << self._run_length.bit_length() - 1

    def _extent(self, axis: str) -> Node | None:
        placing = self.spec.placing
        if placing and self._table and axis in placing.keys:
            extent = self._table._extent(axis)
            if extent and self._page and axis == placing.axis:
                return extent << self._page if placing.shifts else extent * self._page
            return extent
        return self._bounds.get(axis) or self._held_extent(axis)

    def _held_extent(self, axis: str) -> Node | None:
        spans = zip(self.spec.projection.dimensions, self._held)
        return next((n * d.divisor.factor for d, n in spans if d.sole_axis == axis), None)

    # Subscripts

    def load(self, index: Sequence[Node], width: int, default: Any, dtype: DType | None = None) -> Any:
        run = self.read(*self._named(index), width, TRUE, intended=default is not None)
        return finish(run, width, default, dtype)

    def _run(self, index: Sequence[Node], width: int) -> Run:
        return self.read(*self._named(index), width, TRUE)

    def _prefetch(self, index: Sequence[Node]) -> None:
        self.prefetch(self._named(index)[0])

    def store(self, index: Sequence[Node], value: Any, intended: bool) -> None:
        self.write(*self._named(index), values.convert(value, self.spec.element), TRUE)

    def atomic(self, kind: str, index: Sequence[Node], *operands: Any) -> Node:
        self._require_plain()
        at, mask = self._placed(self._named(index)[0], None, 1, TRUE)
        result = build.emit("var", dtype=self.spec.element)
        with build.if_(mask):
            build.assign(result, self.stored.atomic(kind, self._project(at), *operands))
        return build.get(result)

    def _named(self, index: Sequence[Node]) -> tuple[Coordinates, str | None]:
        if self.spec.tensor_map:
            raise refuse("tensor_map_read_directly")
        return dict(zip(self.axes, index)), self.axes[-1] if self.axes else None

    # Coordinates

    def _placed(self, at: Coordinates, along: str | None, width: int, mask: Node) -> tuple[Coordinates, Node]:
        """The physical coordinates, and the mask restricted to the coordinates that are mapped and inside the shape."""
        placing = self.spec.placing
        if placing and self._table:
            moved = place(placing, self._table.stored, self._page, at)
            at = {**at, **moved}
            # If an index is just the indexed axis, the buffer's bounds check catches unmapped coordinates.
            alone = {dimension.sole_axis for dimension in self.spec.projection.dimensions}
            if self.spec.boundary == "clamp" or not alone >= moved.keys():
                place_at, extent = moved[placing.moved[0]], self._held_extent(placing.moved[0])
                mask = both(mask, place_at >= 0 if extent is None else within(place_at, extent))
        for axis, extent in self._bounds.items():
            mask = both(mask, within(at[axis], extent, width if axis == along else 1))
        return at, mask

    def _is_gathered(self, along: str | None) -> bool:
        placing = self.spec.placing
        return placing is not None and (along in placing.keys or along == placing.axis)

    def _project(self, at: Coordinates) -> list[Node]:
        dimensions = self.spec.projection.dimensions
        return [each.numerator(at, self._given) // each.divisor.node(self._given) for each in dimensions]

    def _reach(self, at: Coordinates, along: str | None, width: int) -> tuple[int, int]:
        """How many values one access can move, and how many elements or fields of the buffer those are."""
        dimensions = self.spec.projection.dimensions
        moving = [(each, number) for each in dimensions for axis, number in each.terms if axis and axis == along]
        if width == 1 or not moving:
            return width, 1
        last = dimensions[-1]

        def stays(each: Dimension, number: Coefficient) -> bool:
            """Whether an outer index is the same for the whole run."""
            whole = number == ONE and each.divisor.slot is None and each.divisor.factor % width == 0
            return each is not last and whole and current().multiple(each.numerator(at, self._given)) % width == 0

        moving = [pair for pair in moving if not stays(*pair)] or moving
        simple = len(moving) == 1 and moving[0][0] is last and moving[0][1] == ONE and last.divisor.slot is None
        if not simple or self.spec.boundary == "clamp":
            return 1, 1
        divisor, multiple = last.divisor.factor, current().multiple(last.numerator(at, self._given))
        shared = math.gcd(width, divisor, multiple)
        if shared < divisor:
            return shared, 1
        count = width // divisor
        if self.spec.packing:
            per_word, aligned = self.spec.packing.per_word, multiple // divisor
            count = 1 if per_word.bit_count() > 1 else count if aligned >= per_word else min(count, aligned)
        return count * divisor, count

    # Reading

    def read(self, at: Coordinates, along: str | None, width: int, mask: Node, intended: bool = True) -> Run:
        """`width` values along an axis, which are 0 outside `mask`."""
        if along and width > 1 and self._is_gathered(along):
            return in_pieces(lambda k, own: self.read({**at, along: at[along] + k}, along, 1, own), mask, 1, width)
        spec = self.spec
        placed, mask = self._placed(at, along, width, mask)
        # Scales that are zeroed outside the mask zero finite codes too.
        lazy = bool(self._scales and spec.packing and spec.packing.finite and not spec.codebook)
        run = self._stored_run(placed, along, width, TRUE if lazy else mask, intended or spec.placing is not None)
        inside = both(mask, run.inside) if lazy else run.inside
        if self._page:
            placed = at  # a pool's scales go through tables of their own

        def level(each: OperandView) -> Node:
            return each.read(placed, along, width, TRUE).value(self.dtype)

        # The coarsest scales come first, since their products are the fewest.
        scales = [level(each) for each in reversed(self._scales)]
        products = list(itertools.accumulate(scales, functools.partial(combine, "mul")))
        scale = masked(inside, products[-1]) if scales else None
        offsets = tuple(masked(inside, level(each)) for each in self._offsets)
        if spec.quantized and (scale or spec.factor != 1):
            run = Run(run.value())
        factor, offsets = run.factor * spec.factor, run.offsets + offsets
        if scales and spec.scales[0].is_e4m3:
            run = run._replace(levels=(masked(inside, scales[-1]), products[-2] if len(scales) > 1 else None))
        return run._replace(inside=inside, factor=factor, scale=scale or run.scale, offsets=offsets)

    def _stored_run(self, at: Coordinates, along: str | None, width: int, mask: Node, intended: bool) -> Run:
        step, count = self._reach(at, along, width)
        if along and step < width:

            def piece(start: int, own: Node) -> Run:
                return self._stored_run({**at, along: at[along] + start}, along, step, own, intended)

            return in_pieces(piece, mask, step, width)
        index, inside = self._project(at), mask
        if self.spec.boundary == "clamp":
            index = [apply("max", apply("min", each, extent - 1), 0) for each, extent in zip(index, self._held)]
        if self.spec.quantized:
            inner: OperandView = self.stored
            if mask.width <= count:
                return inner.read(*inner._named(index), count, mask, intended)
            run = inner.read(*inner._named(index), count, TRUE, intended)
            return Run(masked(mask, run.value()), both(mask, run.inside))
        for position, (dimension, extent) in enumerate(zip(self.spec.projection.dimensions, self._held)):
            if dimension.sole_axis not in self._bounds:
                inside = both(inside, within(index[position], extent, count if position == len(index) - 1 else 1))
        skipped = mask is not TRUE and mask.width == 1 and bool(index) and intended
        default = 0 if intended else None
        if self.spec.packing:
            return self._unpacked(index, count, mask, inside, default)
        if skipped:
            index[-1] = where(mask, index[-1], OUTSIDE)
        elements = self.stored.load(index, count, default)
        return Run(elements if skipped else masked(mask, elements), inside, short=self.spec.element.bits == 8)

    def _unpacked(self, index: list[Node], count: int, mask: Node, inside: Node, default: int | None) -> Run:
        field, first = self.spec.packing, index[-1]
        assert field
        words = self.stored.load([*index[:-1], first // field.per_word], -(-count // field.per_word), default)
        if count < field.per_word:
            words >>= cast(first % field.per_word * field.bits, dtypes.uint32)
        if self._codebook:
            return Run(masked(inside, self._codebook._entries(words, field, count)), inside)
        if field.name == "ue8m0":  # its code 0 is not zero
            return Run(masked(inside, packing.decode(words, field, count)[0]), inside)
        by_word = mask.width <= words.width
        words = masked(mask, words) if by_word else words
        codes, factor = packing.decode(words, field, count)
        nibbles = (words, field.name) if by_word and field.bits == 4 and count >= field.per_word else None
        run = Run(codes if by_word else masked(mask, codes), inside, factor, short=field.bits <= 8, nibbles=nibbles)
        return run._replace(decode=lambda others: packing.decode(others, field, count)[0])

    def _entries(self, words: Node, field: packing.Field, count: int) -> Node:
        """This codebook's entries for some packed indices. The host has checked that it has them all."""
        table: Array = self.stored.trusted()
        real, index = dtypes.promote(dtypes.widened(table.dtype), dtypes.float32), current().index
        if packing.in_vectors(count) and field.bits <= 4 and real is dtypes.float32:
            return packing.look_up(table.load([const(0, index)], 1 << field.bits, None, real), words, field, count)
        codes = cast(packing.codes(words, field, count), index)
        return pack([table.load([lane(codes, k)], 1, None, real) for k in range(count)])

    def prefetch(self, at: Coordinates) -> None:
        """Hint that the values here will soon be read."""
        index = self._project(self._placed(at, None, 1, TRUE)[0])
        index[-1] //= self.spec.packing.per_word if self.spec.packing else 1
        self.stored._prefetch(index)

    # Writing

    def _require_plain(self) -> None:
        if self.spec.encoded:
            raise error("a kl.In parameter cannot be written, nor can packed or scaled values")

    def write(self, at: Coordinates, along: str | None, value: Node, mask: Node) -> None:
        """Store a vector along an axis, where `mask` holds. What falls outside the buffer is dropped."""
        self._require_plain()
        width = value.width

        def by_lane() -> None:
            assert along
            for k in range(width):
                own = mask if mask.width == 1 else lane(mask, k * mask.width // width)
                self.write({**at, along: at[along] + k}, along, lane(value, k), own)

        if width > 1 and (self._is_gathered(along) or self._reach(at, along, width) != (width, width)):
            return by_lane()
        placed, narrowed = self._placed(at, along, width, mask)
        whole, edge = build.if_else(build.reduce("and", narrowed))
        with whole:
            self.stored.store(self._project(placed), value, True)
        if narrowed.width > 1:
            with edge, build.if_(build.reduce("or", narrowed)):
                by_lane()


def finish(run: Run, width: int, default: Any, dtype: DType | None) -> Any:
    """Convert a run to `width` values, with `default` where it is masked."""
    value: Any = spread(run.value(dtype), width)
    if not is_zero(default):
        value = operators.select(spread(run.inside, width), value, default)
    return value if dtype is None else values.cast(value, dtype)


class _Vectors(View):
    def __init__(self, array: Array, width: int) -> None:
        self._array, self._width = array, width
        self.dtype = array.dtype
        self.shape = (*array.shape[:-1], *(extent // width for extent in array.shape[-1:]))

    def _first(self, index: Sequence[Node]) -> list[Node]:
        ends = (
            where(within(each, extent), each * self._width, OUTSIDE)
            for each, extent in zip(index[-1:], self.shape[-1:])
        )
        return [*index[:-1], *ends]

    def load(self, index: Sequence[Node], width: int, default: Any, dtype: DType | None = None) -> Any:
        if width > 1:
            raise error("each item of tiles.vectors is a vector already, so it takes no width")
        return self._array.load(self._first(index), self._width, default, dtype)

    def store(self, index: Sequence[Node], value: Any, intended: bool) -> None:
        self._array.store(self._first(index), values.convert(value, self.dtype, self._width), intended)

    def atomic(self, kind: str, index: Sequence[Node], *operands: Any) -> Node:
        raise error("an atomic updates one element, not a vector; apply it to the operand itself")


@Builtin
def vectors(operand: Any, dtype: DType, width: int) -> Any:
    """An operand's raw buffer as an array of vectors, of the element type and width that it is bound at.

    >>> @kl.kernel
    ... def sums(x: kl.In, out: kl.Out):
    ...     out[kl.global_id()] = sum(ext.tiles.vectors(x, ext.float32, 4)[kl.global_id()])
    >>> out = ext.zeros(2)
    >>> sums.launch(ext.tiles.Operand(ext.arange(8.0), "k", width=4), out, threads=2)
    >>> out.tolist()
    [6.0, 22.0]
    """
    if not isinstance(operand, OperandView) or operand.spec.quantized:
        raise error(f"tiles.vectors needs an Operand over a dense tensor, got {values.describe(operand)}")
    spec, asked = operand.spec, dtypes.as_dtype(dtype)
    if spec.tensor_map:
        raise refuse("tensor_map_read_directly")
    if asked is not spec.element:
        raise refuse("vectors_element", bound=spec.element, asked=asked)
    if values.static_int(width, "a vector's width") != spec.width:
        raise refuse("vectors_width", bound=spec.width, asked=width)
    return _Vectors(operand.stored, spec.width)
