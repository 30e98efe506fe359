"""`Operand`: values and all that they are read through, as one launch argument."""

from __future__ import annotations

import operator
from collections.abc import Iterable, Iterator, Sequence
from numbers import Real
from typing import Any, Literal

from ext.compiler.arguments import Binding
from ext.dispatch.tensor import DispatchTensor
from ext.dtypes import DType, uint32
from ext.errors import DTypeError, InvalidArgument, KindMismatch
from ext.tiles import packing as packings
from ext.tiles.projection import Projection, parse
from ext.tiles.refusals import refuse
from ext.tiles.spec import OperandSpec, Placing, changed, size_class

_BLANK = OperandSpec(projection=Projection((), ()), element=uint32)


class Operand:
    """A tensor with named axes. Its value at some coordinates is `code * scales + offsets`. It never changes.

    `projection` gives each index of `values`, such as "n, k // 32" or "m, n -> n"; each `?` in it takes the next of
    `numbers`. `packing` names the format of uint32 words, whose last index then counts values, not words. `shape`
    ends some of the axes early. Outside the buffer, a read gives 0 or with `boundary="clamp"` the nearest element.
    `width` states that the last axis lies in whole vectors of this many elements.

    >>> @kl.kernel
    ... def copy(x: kl.In, out: kl.Out):
    ...     out[kl.global_id()] = x[kl.global_id()]
    >>> words, out = ext.asarray([0xE2F1], dtype=ext.uint32), ext.zeros(4)
    >>> copy.launch(ext.tiles.Operand(words, "k", packing="int4"), out, threads=4)
    >>> out.tolist()
    [1.0, -1.0, 2.0, -2.0]
    """

    __slots__ = ("values", "spec", "_numbers", "_scales", "_offsets", "_table", "_codebook", "_binding")

    def __init__(
        self,
        values: DispatchTensor,
        projection: str,
        *,
        packing: str | None = None,
        shape: Sequence[int | None] | None = None,
        numbers: Sequence[int] = (),
        boundary: Literal["zero", "clamp"] = "zero",
        width: int = 1,
    ) -> None:
        if not isinstance(values, DispatchTensor) or not isinstance(projection, str):
            got = f"{type(values).__name__} and {type(projection).__name__}"
            raise KindMismatch(f"Operand takes a tensor and a projection such as 'm, k', got {got}")
        if values.dtype.is_complex:
            raise DTypeError(f"an operand cannot hold {values.dtype}; make one of ext.real and one of ext.imag")
        if boundary not in ("zero", "clamp"):
            raise InvalidArgument(f"Operand: boundary={boundary!r} is unknown; use 'zero' or 'clamp'")
        mapped = parse(projection)
        if len(mapped.dimensions) != values.ndim:
            raise refuse("projection_rank", dimensions=len(mapped.dimensions), rank=values.ndim)
        field = None if packing is None else _field(packing, values)
        if width != 1:
            _check_width(width, values)
        extents = () if shape is None else _stated_extents(shape, mapped, values, field)
        self.values = values
        self.spec = changed(
            _BLANK,
            projection=mapped,
            element=values.dtype,
            packing=field,
            quantized=values.kind == "quantized",
            width=width,
            boundary=boundary,
            bounds=tuple(n if n is None else size_class(n) for n in extents),
        )
        self._numbers = _given_numbers(numbers, mapped) + tuple(n for n in extents if n is not None)
        self._scales: tuple[Operand, ...] = ()
        self._offsets: tuple[Operand, ...] = ()
        self._table: Operand | None = None
        self._codebook: Operand | None = None
        self._binding: Binding | None = None

    @property
    def axes(self) -> tuple[str, ...]:
        """The names of a subscript's indices, in order."""
        return self.spec.axes

    @property
    def element(self) -> DType:
        """What the buffer holds."""
        return self.spec.element

    @property
    def width(self) -> int:
        """The stated vector width."""
        return self.spec.width

    def scaled(self, by: Operand | float) -> Operand:
        """Under one more level of scales, coarser than those so far, or times a compile-time number."""
        if not isinstance(by, Operand) and isinstance(by, Real):
            return self._with(changed(self.spec, factor=self.spec.factor * float(by)))
        spec = changed(self.spec, scales=(*self.spec.scales, _operand("scaled", by).spec))
        return self._with(spec, _scales=(*self._scales, by))

    def offset(self, by: Operand) -> Operand:
        """With one more level of offsets, which are added after all scaling."""
        spec = changed(self.spec, offsets=(*self.spec.offsets, _operand("offset", by).spec))
        return self._with(spec, _offsets=(*self._offsets, by))

    def codebook(self, table: Operand | DispatchTensor) -> Operand:
        """Packed indices, read as the entries that they name in a table with one axis."""
        if isinstance(table, DispatchTensor):
            if table.ndim != 1:
                raise refuse("codebook_not_plain")
            table = Operand(table, "entry")
        spec = changed(self.spec, codebook=_operand("codebook", table).spec)
        assert spec.packing
        if table.values.size < 1 << spec.packing.bits:
            raise refuse("codebook_short", entries=table.values.size, bits=spec.packing.bits)
        return self._with(spec, _codebook=table)

    def indexed(self, table: Operand, *, coordinate: str | None = None, run: str | None = None) -> Operand:
        """Placed by a uint32 table, whose axes are its keys.

        With `coordinate=`, an entry is the coordinate on that axis, and the keys take the axis's place in a subscript.
        With `run=`, entries are the cumulative ends of ragged groups along that axis, which then counts from the
        start of the group that the keys name.
        """
        if (coordinate is None) == (run is None):
            raise InvalidArgument("Operand.indexed: name the placed axis with either coordinate= or run=")
        kind: Literal["run", "coordinate"] = "coordinate" if run is None else "run"
        return self._placed(table, Placing(kind, str(coordinate or run), _operand("indexed", table).spec))

    def paged(self, table: Operand, *, covering: bool = False) -> Operand:
        """A pool of pages: with a table over "b, s", (b, s) lies at `pool[table[b, s // page], s % page]`.

        A page's size is the pool's extent along `s`. `covering` promises that the table reaches every (b, s) that is
        read: past its end the last entries are then used again. No entry reads outside the pool.
        """
        position = (_operand("paged", table).spec.projection.axes or ("",))[-1]
        spans = zip(self.spec.projection.dimensions, self.values.shape)
        page = next((n * each.divisor.factor for each, n in spans if each.sole_axis == position), 1)
        placed = self._placed(table, Placing("pages", position, table.spec, bool(covering), page.bit_count() == 1))
        placed._numbers += (page.bit_length() - 1 if page.bit_count() == 1 else page,)
        return placed

    def tensor_map(self) -> Operand:
        """Declared as a tensor map: moved in whole boxes as it lies, and so never indexed, paged or rebound."""
        layout, lanes = self.values._layout, 16 // self.element.itemsize
        whole = all(each.sole_axis and each.divisor.factor == 1 for each in self.spec.projection.dimensions)
        steps = [stride for n, stride in zip(layout.shape[:-1], layout.strides) if n > 1]
        aligned = layout.strides[-1:] == (1,) and not any(n % lanes for n in (layout.offset, *steps))
        aligned = aligned and min(layout.size, *steps, 1) > 0
        spec = changed(self.spec, tensor_map=True)
        if not (whole and aligned and self.values.ndim <= 5) or spec.quantized or spec.boundary != "zero":
            raise refuse("tensor_map_layout", strides=layout.strides, offset=layout.offset)
        return self._with(spec)

    def rebound(self, buffers: Iterable[DispatchTensor]) -> Operand:
        """The same layout over other tensors: the values, then the scales', offsets', table's and codebook's."""
        given, held = list(buffers), list(self._levels())
        if any(level.spec.tensor_map for level in held):
            raise refuse("rebound_tensor_map")
        if len(given) != len(held):
            raise refuse("rebound_count", expected=len(held), given=len(given))
        for position, (new, level) in enumerate(zip(given, held)):
            if _describe(new) != _describe(level.values):
                raise refuse(
                    "rebound_layout", position=position, given=_describe(new), expected=_describe(level.values)
                )
        return self._over(iter(given))

    def __kernel_binding__(self, written: bool) -> Binding:
        if written and self.spec.encoded:
            raise refuse("written_encoded")
        if self._binding is None:
            levels = list(self._levels())
            numbers = tuple(number for level in levels for number in level._numbers)
            self._binding = Binding(self.spec, tuple(level.values for level in levels), numbers)
        return self._binding

    def __repr__(self) -> str:
        levels = ", ".join(_describe(level.values) for level in self._levels())
        return f"<Operand over ({', '.join(self.axes)}) of {levels}>"

    def _levels(self) -> Iterator[Operand]:
        yield self
        for inner in (*self._scales, *self._offsets, self._table, self._codebook):
            if inner:
                yield from inner._levels()

    def _over(self, tensors: Iterator[DispatchTensor]) -> Operand:
        return self._with(
            self.spec,
            values=next(tensors),
            _scales=tuple(level._over(tensors) for level in self._scales),
            _offsets=tuple(level._over(tensors) for level in self._offsets),
            _table=self._table and self._table._over(tensors),
            _codebook=self._codebook and self._codebook._over(tensors),
        )

    def _placed(self, table: Operand, placing: Placing) -> Operand:
        if self.spec.placing:
            if (self.spec.placing.kind, placing.kind) == ("run", "pages"):
                raise refuse("paging_moved_by_runs")
            raise refuse("placed_twice", kind=self.spec.placing.kind)
        return self._with(changed(self.spec, placing=placing), _table=table)

    def _with(self, spec: OperandSpec, **changes: Any) -> Operand:
        copy = object.__new__(Operand)
        for name in self.__slots__:
            setattr(copy, name, changes[name] if name in changes else getattr(self, name))
        copy.spec, copy._binding = spec, None
        return copy


def _operand(method: str, given: Any) -> Operand:
    if not isinstance(given, Operand):
        raise KindMismatch(f"Operand.{method} takes an Operand, which names its axes, got {type(given).__name__}")
    return given


def _describe(values: Any) -> str:
    if not isinstance(values, DispatchTensor):
        return type(values).__name__
    held = values.scheme if values.kind == "quantized" else values.dtype
    strides = "" if values._layout.contiguous else f" with strides {values.strides}"
    return f"{held}{list(values.shape)}{strides}"


def _field(packing: str, values: DispatchTensor) -> packings.Field:
    if not isinstance(packing, str) or packing not in packings.FIELDS:
        raise refuse("packing_unknown", packing=packing, known=packings.KNOWN)
    if values.dtype is not uint32 or not values.ndim:
        raise refuse("packed_not_u32", dtype=values.dtype, rank=values.ndim)
    return packings.FIELDS[packing]


def _check_width(width: Any, values: DispatchTensor) -> None:
    extent, stride = (values.shape or (1,))[-1], (values.strides or (1,))[-1]
    if type(width) is not int or width not in (2, 4, 8, 16, 32, 64) or extent % width or stride != 1:
        raise refuse("width_unfit", width=width, extent=extent, stride=stride)


def _integers(what: str, given: Any) -> tuple[Any, ...]:
    try:
        return tuple(n if n is None and what == "shape" else operator.index(n) for n in given)
    except TypeError:
        raise KindMismatch(f"Operand: {what} must be a sequence of integers, got {given!r}") from None


def _given_numbers(numbers: Sequence[int], mapped: Projection) -> tuple[int, ...]:
    given = _integers("numbers", numbers)
    if len(given) != mapped.slots:
        raise refuse("runtime_count", expected=mapped.slots, given=len(given))
    divisors = {dimension.divisor.slot for dimension in mapped.dimensions}
    for position, value in enumerate(given):
        if not (1 if position in divisors else 1 - (1 << 31)) <= value < 1 << 31:
            raise refuse("runtime_number", position=position, value=value)
    return given


def _stated_extents(
    shape: Sequence[int | None], mapped: Projection, values: DispatchTensor, field: packings.Field | None
) -> tuple[int | None, ...]:
    extents, counts = _integers("shape", shape), list(values.shape)
    if field:
        counts[-1] *= field.per_word
    held = dict.fromkeys(mapped.axes, 1 << 62)
    for dimension, count in zip(mapped.dimensions, counts):
        if axis := dimension.sole_axis:
            held[axis] = min(held[axis], count * dimension.divisor.factor)
    fits = all(n is None or 0 <= n <= most for n, most in zip(extents, held.values()))
    if len(extents) != len(mapped.axes) or not fits:
        most = tuple(None if n >> 62 else n for n in held.values())
        raise refuse("shape_unfit", shape=tuple(extents), axes=mapped.axes, held=most)
    return extents
