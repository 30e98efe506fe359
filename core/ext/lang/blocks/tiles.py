"""A tile's methods, built on the primitives of a `TileOps`, which either emits block IR or computes with NumPy."""

from __future__ import annotations

import functools
import operator
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Sequence
from typing import Any

from ext import dtypes
from ext.compiler.arguments import View
from ext.compiler.ir import Node
from ext.dtypes import DType
from ext.lang.frontend import operators, values
from ext.lang.frontend.context import current, error
from ext.lang.frontend.operators import operate
from ext.lang.frontend.values import Handle, Indexed, Lifted, Weak

#: An axis of a tile: a `Dim` while tracing, and a length when the kernel runs as Python.
Axis = Any


class Piece(Handle):
    """One piece of `kl.tiles`: the positions from `start` to `stop`."""

    def __init__(self, axis: Axis, start: Any, stop: Any) -> None:
        self._axis, self.start, self.stop = axis, start, stop

    @property
    def index(self) -> Any:
        """The positions, as a tile."""
        return operate("add", active().positions(self._axis), self.start)

    def _describe(self) -> str:
        return f"the piece {self._axis}"

    def __repr__(self) -> str:
        return f"piece({self.start}, {self.stop})"


class TileOps(ABC):
    """The primitive operations on tiles. Their operands already have equal axes and the right dtypes."""

    #: The axis of length 1, which broadcasts.
    unit: Axis

    @abstractmethod
    def whole(self, extent: Any) -> Axis:
        """The axis of a length that is known at launch."""

    def aligned(self, start: Any) -> Any:
        """A slice's start, in a form that shows its alignment."""
        return start

    @abstractmethod
    def length(self, axis: Axis) -> Any:
        """An axis's length in this iteration, which can be used in a shape."""

    @abstractmethod
    def mismatch(self, what: str, *shapes: Sequence[Axis]) -> Exception:
        """The error for incompatible shapes."""

    @abstractmethod
    def positions(self, axis: Axis) -> Tile:
        """0, 1, 2..."""

    @abstractmethod
    def arrange(self, value: Any, sources: Sequence[int | None], axes: Sequence[Axis]) -> Any:
        """Transpose and broadcast. `sources` gives the old axis of each new one, or None to broadcast along it."""

    @abstractmethod
    def lift(self, function: Callable[..., Any], operands: Sequence[Any]) -> Any:
        """Apply a scalar function elementwise. Operands may be nested in tuples, and are not yet broadcast."""

    @abstractmethod
    def load(self, view: View, index: Sequence[Any], default: Any) -> Any:
        """The elements at an index, or a literal `default` out of bounds. With None, out of bounds is a mistake."""

    @abstractmethod
    def write(self, view: View, index: Sequence[Any], value: Any, how: str) -> None:
        """See `Indexed._assign`."""

    def fit(self, piece: Piece, extent: Node, place: str) -> None:
        """Attach a launch-time check to the next access: the piece must not run past the extent."""

    @abstractmethod
    def dot(self, a: Tile, b: Tile) -> Any:
        """A matmul."""

    @abstractmethod
    def reduce(self, name: str, tile: Tile, axis: int) -> Any:
        """NumPy's "sum", "max", "min", "argmax", "argmin" or "cumsum"."""

    def extreme(self, name: str, tile: Tile, axis: int) -> tuple[Any, Any]:
        """The "max" or the "min" along an axis, and its first position."""
        return self.reduce(name, tile, axis), self.reduce(f"arg{name}", tile, axis)

    @abstractmethod
    def fold(self, name: str, function: Any, tiles: Sequence[Tile], axis: int) -> tuple[Any, ...]:
        """`kl.reduce` or `kl.scan`."""

    @abstractmethod
    def sort(self, tile: Tile, axis: int) -> Any:
        """`kl.sort`."""

    @abstractmethod
    def pieces(self, start: Any, stop: Any, size: int | None) -> Any:
        """`kl.tiles`."""

    @abstractmethod
    def grid(self, axes: Sequence[Any]) -> Any:
        """`kl.grid`."""


def active() -> TileOps:
    """The `TileOps` of the block kernel that is being compiled or run."""
    level: object = current().level
    if not isinstance(level, TileOps):
        raise error("tiles exist only in a block kernel; decorate the kernel with @kl.block")
    return level


def axes_of(value: Any) -> tuple[Axis, ...]:
    """A value's axes. A number has none."""
    return value._axes if isinstance(value, Tile) else ()


def tiles_in(operands: Any) -> Iterator[Tile]:
    """The tiles among some operands, including those in nested tuples."""
    for operand in operands:
        if isinstance(operand, Tile):
            yield operand
        elif isinstance(operand, tuple | list):
            yield from tiles_in(operand)


def mapped(function: Callable[[Any], Any], tree: Any) -> Any:
    """Map a function over the leaves of nested tuples."""
    nested = isinstance(tree, tuple | list) and not isinstance(tree, values.Table)
    return values.retuple(tree, [mapped(function, item) for item in tree]) if nested else function(tree)


def common_axes(*shapes: Sequence[Axis]) -> tuple[Axis, ...]:
    """The broadcast of some shapes."""
    level, found = active(), []
    for back in range(max(map(len, shapes), default=0), 0, -1):
        own = {shape[-back] for shape in shapes if back <= len(shape)} - {level.unit}
        if len(own) > 1:
            raise level.mismatch("cannot be broadcast together", *filter(None, shapes))
        found.append(own.pop() if own else level.unit)
    return tuple(found)


def placed(value: Any, first: int, axes: Sequence[Axis]) -> Any:
    """A value broadcast to `axes`, with its own axes starting at position `first`."""
    own = axes_of(value)
    sources = [
        k - first if 0 <= k - first < len(own) and own[k - first] == axis else None for k, axis in enumerate(axes)
    ]
    return active().arrange(value, sources, axes)


def broadcast(value: Any, axes: Sequence[Axis]) -> Any:
    """A value broadcast as NumPy does it."""
    return placed(value, len(axes) - len(axes_of(value)), axes)


def position_of(axis: Any, rank: int) -> int:
    """An `axis=` argument as a non-negative position."""
    number = operator.index(axis) if hasattr(axis, "__index__") else values.static_int(axis, "an axis")
    if not -rank <= number < rank:
        raise error(f"axis {number} is outside a tile of {rank} axes")
    return number % rank


def expanded(items: Sequence[Any], rank: int, what: str) -> list[Any]:
    """A subscript with `...` and omitted trailing axes expanded to `:`."""
    given = sum(item is not None and item is not Ellipsis for item in items)
    dots = [k for k, item in enumerate(items) if item is Ellipsis] or [len(items)]
    if given > rank or len(dots) > 1:
        raise error(f"{what} has {rank} axes, and this subscript names {given}" + ", with two `...`" * (len(dots) > 1))
    return [*items[: dots[0]], *[slice(None)] * (rank - given), *items[dots[0] + 1 :]]


def is_whole(item: Any) -> bool:
    """Whether an item of a subscript is `:`."""
    return isinstance(item, slice) and item.start is item.stop is item.step is None


def summed_in(dtype: DType) -> DType:
    """The accumulator dtype of a sum."""
    return dtypes.widened(dtype) if dtype.is_float or dtype.bits >= 32 else dtypes.int32


class Tile(Indexed, Lifted):
    """An immutable array that one block holds. `+=` makes a new tile."""

    def __init__(self, axes: Sequence[Axis], dtype: DType, weak: bool) -> None:
        self._axes, self.dtype, self._weak = tuple(axes), dtype, weak

    def _describe(self) -> str:
        return f"a tile of {self.dtype}{list(self._axes)}"

    def lift(self, function: Callable[..., Any], operands: Sequence[Any]) -> Any:
        return active().lift(function, operands)

    @property
    def shape(self) -> tuple[Any, ...]:
        """Its extents."""
        return tuple(map(active().length, self._axes))

    @property
    def ndim(self) -> int:
        """The number of its axes."""
        return len(self._axes)

    @property
    def T(self) -> Any:
        """With its axes reversed."""
        return self.transpose()

    def transpose(self, *axes: Any) -> Any:
        """With its axes in this order, or reversed."""
        given = axes[0] if len(axes) == 1 and isinstance(axes[0], tuple | list) else axes
        order = [position_of(axis, self.ndim) for axis in given] or list(range(self.ndim))[::-1]
        if sorted(order) != list(range(self.ndim)):
            raise error(f"{tuple(order)} is no order of {self.ndim} axes")
        return active().arrange(self, order, [self._axes[axis] for axis in order])

    def astype(self, dtype: DType) -> Any:
        """`kl.cast`."""
        return values.cast(self, dtypes.as_dtype(dtype))

    def _subscript(self, key: Any, default: Any = None) -> Any:
        level, items = active(), expanded(key if type(key) is tuple else (key,), self.ndim, self._describe())
        tile: Any = self
        for axis, item in reversed(list(enumerate(item for item in items if item is not None))):
            tile = tile if is_whole(item) else tile._element(axis, item)
        kept = iter(range(self.ndim))
        sources = [None if item is None else next(kept) for item in items if item is None or is_whole(item)]
        return level.arrange(tile, sources, [level.unit if k is None else axes_of(tile)[k] for k in sources])

    def _element(self, axis: int, position: Any) -> Any:
        """The elements at one position of an axis. It zeroes the other positions, and sums the bits."""
        if not isinstance(position, int | Node | Weak | Tile) or axes_of(position):
            raise error(f"a tile's subscript takes `:`, None and integers, got {values.describe(position)}")
        level, own = active(), self._axes[axis]
        if isinstance(position, int) and position < 0:
            position = operate("add", level.length(own), position)
        word, change = (
            dtypes.integer(self.dtype.bits, signed=False),
            operators.bitcast if self.dtype.is_float else values.cast,
        )
        chosen = placed(operate("eq", level.positions(own), position), axis, self._axes)
        bits = operators.select(chosen, change(self, word), 0).sum(axis)
        return change(values.cast(bits, word), self.dtype)

    def _reduced(self, name: str, dtype: DType, axis: Any, keepdims: bool) -> Any:
        level, given = active(), range(self.ndim) if axis is None else axis if isinstance(axis, tuple) else (axis,)
        gone = sorted(position_of(each, self.ndim) for each in given)
        if len(set(gone)) < len(gone):
            raise error(f"axis={axis} names an axis twice")
        result = values.cast(self, dtype)
        for each in reversed(gone):
            result = level.reduce(name, result, each)
        if not keepdims:
            return result
        sources = [None if k in gone else k - sum(each < k for each in gone) for k in range(self.ndim)]
        return level.arrange(result, sources, [level.unit if k in gone else own for k, own in enumerate(self._axes)])

    def sum(self, axis: Any = None, keepdims: bool = False) -> Any:
        """The sum along some axes, or all. Types under 32 bits are summed in 32."""
        return self._reduced("sum", summed_in(self.dtype), axis, keepdims)

    def mean(self, axis: Any = None, keepdims: bool = False) -> Any:
        """The mean along some axes, or all."""
        given = range(self.ndim) if axis is None else axis if isinstance(axis, tuple) else (axis,)
        count = functools.reduce(
            functools.partial(operate, "mul"), (self.shape[position_of(k, self.ndim)] for k in given), 1
        )
        return operate(
            "div",
            self._reduced("sum", summed_in(self.dtype) if self.dtype.is_float else current().real, axis, keepdims),
            count,
        )

    def max(self, axis: Any = None, keepdims: bool = False) -> Any:
        """The maximum along some axes, or all. NaN propagates."""
        return values.cast(self._reduced("max", summed_in(self.dtype), axis, keepdims), self.dtype)

    def min(self, axis: Any = None, keepdims: bool = False) -> Any:
        """The minimum along some axes, or all. NaN propagates."""
        return values.cast(self._reduced("min", summed_in(self.dtype), axis, keepdims), self.dtype)

    def any(self, axis: Any = None, keepdims: bool = False) -> Any:
        """Whether any element is true."""
        return operate("lt", 0, self.astype(dtypes.bool).max(axis, keepdims))

    def all(self, axis: Any = None, keepdims: bool = False) -> Any:
        """Whether every element is true."""
        return operate("not", operate("not", self.astype(dtypes.bool)).any(axis, keepdims))

    def _one_axis(self, name: str, axis: Any) -> int:
        if isinstance(axis, tuple) or (axis is None and self.ndim != 1):
            raise error(f"{name} of {self._describe()} needs one axis=")
        return position_of(0 if axis is None else axis, self.ndim)

    def argmax(self, axis: Any = None, keepdims: bool = False) -> Any:
        """The position within the tile of the first maximum, or first NaN, along an axis."""
        return self._reduced("argmax", summed_in(self.dtype), self._one_axis("argmax", axis), keepdims)

    def argmin(self, axis: Any = None, keepdims: bool = False) -> Any:
        """The position within the tile of the first minimum, or first NaN, along an axis."""
        return self._reduced("argmin", summed_in(self.dtype), self._one_axis("argmin", axis), keepdims)

    def cumsum(self, axis: Any = None) -> Any:
        """The running sums along an axis."""
        return active().reduce("cumsum", self.astype(summed_in(self.dtype)), self._one_axis("cumsum", axis))

    def _matmul(self, a: Any, b: Any) -> Any:
        level, left, right = active(), axes_of(a), axes_of(b)
        if not (left and right):
            raise error(f"@ multiplies two tiles, got {values.describe(a)} and {values.describe(b)}")
        if left[-1] != right[max(len(right) - 2, 0)]:
            raise level.mismatch("cannot be multiplied with @", left, right)
        dtype = summed_in(dtypes.promote(a.dtype, b.dtype))
        a, b = a.astype(dtype), b.astype(dtype)
        if len(left) == len(right) == 2:
            return level.dot(a, b)
        if len(right) == 1:
            return operate("mul", a, b).sum(-1)
        b = b if len(left) == 1 else b._subscript((..., None, slice(None), slice(None)))
        return operate("mul", a._subscript((..., None)), b).sum(-2)
