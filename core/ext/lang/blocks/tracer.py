"""The `TileOps` that emits block IR."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any

import attrs
import numpy as np

from ext import dtypes
from ext.compiler import build, opcodes
from ext.compiler.arguments import View
from ext.compiler.blocks import ir
from ext.compiler.blocks.host import Facts
from ext.compiler.blocks.ir import ONE, Access, Dim, Fit, Fold, shape_of
from ext.compiler.blocks.linear import power_above
from ext.compiler.ir import Node, cursor
from ext.dtypes import DType
from ext.errors import CompileError, ShapeError, show_lines
from ext.lang.blocks import tiles
from ext.lang.blocks.tiles import Piece, Tile, TileOps
from ext.lang.blocks.traced import Counted, GridLoop, Length, TracedTile, node_of, traced
from ext.lang.frontend import flow, statements, values, views
from ext.lang.frontend.context import NeedsNumber, current, error, needs_number
from ext.lang.frontend.expressions import Range
from ext.lang.frontend.functions import Builtin, Closure, Func, Method
from ext.lang.frontend.operators import operate
from ext.lang.frontend.values import Weak

# Python's built-ins that accept a tile, as they accept a NumPy array.
_ON_ARRAYS = (abs, pow, divmod, print, tuple, list, zip, enumerate, reversed)
_LONGEST_EXACT, _WIDEST_VECTOR = 1 << 16, 16


def _bucket(length: int) -> tuple[int, int]:
    """The longest and the shortest whole axis that share their compiled code with one of this length."""
    grain = power_above(length) // 8
    if length <= ir.SHORT_AXIS or (length % grain == 0 and length <= _LONGEST_EXACT):
        return length, length
    return length + -length % grain, length + -length % grain - grain + 1


def _alignment(start: int) -> int:
    return math.gcd(start, _WIDEST_VECTOR)


def _detached(node: Node) -> Node:
    """A scalar that depends only on launch parameters, as an expression outside any block of code."""
    return node if node.op in opcodes.LEAVES else Node(node.op, node.dtype, args=tuple(map(_detached, node.args)))


class BlockTracer(TileOps):
    """One trace. Its queries about the launch's sizes go through `facts`, which guards them."""

    unit = ONE

    def __init__(self, facts: Facts) -> None:
        self._facts = facts
        self._exact: dict[int, Dim] = {1: ONE}
        self._long: list[Dim] = []
        self._lengths: dict[Dim, Any] = {}
        self._fits: list[Fit] = []
        #: The launch-time bounds checks of each access.
        self.fits: dict[Node, list[Fit]] = {}
        #: Every loop's dim, and the bounds of the loops that enclose the cursor.
        self.dims: list[Dim] = []
        self.open: dict[Dim, tuple[Node, Node]] = {}
        self.in_grid = False
        #: The `kl.func`s that were applied element by element.
        self.by_element: set[Func] = set()

    # Axes

    def whole(self, extent: Any) -> Dim:
        if isinstance(extent, Length):
            return extent.dim
        node = views.coordinate(extent) if values.is_real(extent) and values.dtype_of(extent).is_integer else None
        length = node and self._facts.host(node)
        if node is None or length is None:
            raise error(
                f"a tile's length must be a piece, or an integer that is known at launch, got {values.describe(extent)}"
            )
        if length < 0:
            raise ShapeError(f"a tile cannot have the length {length}{show_lines(cursor.trace)}")
        most, least = self._facts.ask(_bucket, node) or (0, 0)
        if most == least:
            return self._exact.setdefault(most, Dim(str(most), max(most, 1), build.const(most, node.dtype), most))
        if known := next((dim for dim in self._long if dim.extent and self._facts.same(dim.extent, node)), None):
            return known
        self._long.append(Dim(str(length), most, _detached(node), least))
        return self._long[-1]

    def aligned(self, start: Any) -> Any:
        multiple = self._facts.ask(_alignment, views.coordinate(start))
        return operate("and", start, -multiple) if multiple else start

    def length(self, axis: Dim) -> Length:
        if axis.extent is None:
            start, stop = self._lengths[axis]
            return Length(stop - start, axis)

        def emitted(node: Node) -> Node:
            return (
                node if node.op in opcodes.LEAVES else build.emit(node.op, *map(emitted, node.args), dtype=node.dtype)
            )

        return Length(build.cast(emitted(axis.extent), current().index), axis)

    def mismatch(self, what: str, *shapes: Sequence[Dim]) -> Exception:
        message = f"tiles of the shapes {' and '.join(str(list(shape)) for shape in shapes)} {what}"
        if (
            all(dim.extent for shape in shapes for dim in shape)
            or len({d for s in shapes for d in s if d.extent} - {ONE}) > 1
        ):
            return ShapeError(message + show_lines(cursor.trace))
        return error(f"{message}; a piece only matches itself, since the compiler picks each one's size")

    def positions(self, axis: Dim) -> Tile:
        return TracedTile(ir.emit("iota", dtype=current().index, shape=(axis,)), weak=True)

    def arrange(self, value: Any, sources: Sequence[int | None], axes: Sequence[Dim]) -> Any:
        weak = value._weak if isinstance(value, Tile) else values.common([value]).weak
        node = node_of(value)
        if shape_of(node) and not axes:  # its one element
            return value.max()
        same = shape_of(node) == tuple(axes) and list(sources) == list(range(len(axes)))
        return traced(
            node if same else ir.emit("arrange", node, dtype=node.dtype, shape=axes, attr=tuple(sources)), weak
        )

    # Element by element

    @contextmanager
    def _on_numbers(self) -> Iterator[list[Node]]:
        context = current()
        context.level = None
        try:
            with build.into([]) as block:
                yield block
        finally:
            context.level = self

    def _straight(self, function: Callable[..., Any], operands: Any) -> tuple[list[Node], Any]:
        """Trace a scalar function to straight-line code, and return that with its result."""
        with self._on_numbers() as block:
            result = function(*operands)
            if all(node.op in opcodes.LANEWISE for node in block):
                return block, result
            finished = flow.structured(block)
        with build.into([]) as straight:
            value = flow.without_branches(finished)
        if value is None:
            raise error("a function that is applied to each element of a tile can have no run-time loop or side effect")
        return straight, tiles.mapped(
            lambda each: _rewrapped(each, value, lambda node, weak: Weak(node) if weak else node), result
        )

    def lift(self, function: Callable[..., Any], operands: Sequence[Any]) -> Any:
        axes, known = tiles.common_axes(*map(tiles.axes_of, tiles.tiles_in(operands))), {}

        def parameter(operand: Any) -> Any:
            if not isinstance(operand, Tile):
                return operand
            known[node := Node("parameter", operand.dtype)] = node_of(tiles.broadcast(operand, axes))
            return Weak(node) if operand._weak else node

        block, result = self._straight(function, tiles.mapped(parameter, tuple(operands)))
        value = ir.on_tiles(block, known)

        def tile(each: Any) -> Any:
            if isinstance(each, values.Complex):
                raise error("a block kernel has no complex numbers")
            each = _rewrapped(each, value, traced)
            return tiles.broadcast(each, axes) if values.is_real(each) and axes else each

        return tile(result) if isinstance(result, values.Complex) else tiles.mapped(tile, result)

    def call(self, function: Any, args: Sequence[Any], kwargs: Mapping[str, Any], proceed: Callable[..., Any]) -> Any:
        if not isinstance(function, Func):
            ours = isinstance(function, Builtin | Closure | Method) or any(function is each for each in _ON_ARRAYS)
            converts = isinstance(function, DType) or (isinstance(function, type) and issubclass(function, np.number))
            adds = function is sum and args and isinstance(args[0], tuple)
            is_record = isinstance(function, type) and issubclass(function, tuple)
            if converts or not (
                ours
                or adds
                or is_record
                or (function is len and isinstance(args[0], tuple))
                or not any(tiles.tiles_in(args))
            ):
                name = getattr(function, "__name__", function)
                raise needs_number(
                    f"{name} cannot be called here in a block kernel; use kl's functions, or a tile's methods"
                )
            return proceed(function, args, kwargs)
        block, start = cursor.block, len(cursor.block)
        trace = cursor.trace
        try:
            return proceed(function, args, kwargs)
        except NeedsNumber as problem:
            del block[start:]
            cursor.trace, given = trace, (tuple(args), tuple(kwargs.values()))
            try:
                result = self.lift(lambda own, named: proceed(function, own, dict(zip(kwargs, named))), given)
            except CompileError:
                raise problem from None
            self.by_element.add(function)
            return result

    # Memory

    def fit(self, piece: Piece, extent: Node, place: str) -> None:
        ends = list(self.open[piece._axis])
        for side, op in enumerate(("start", "stop")):
            while ends[side].op == op:
                ends[side] = self.open[ends[side].attr][side]
        if self._facts.host(ends[1]) is not None and self._facts.host(extent) is not None:
            self._fits.append(Fit(ends[0], ends[1], extent, piece._axis.name, place, cursor.trace))

    def _accessed(self, node: Node) -> Node:
        self.fits[node], self._fits = self._fits, []
        return node

    def load(self, view: View, index: Sequence[Any], default: Any) -> Any:
        with self._on_numbers():  # the view checks the access, and gives the result's dtype
            own = view.load([build.const(0, current().index)] * len(index), 1, default)
        exact = view.dtype.is_narrow_float and own.dtype is dtypes.float32
        exact = exact and (not default or build.const(default, view.dtype).attr == default)
        nodes, dtype = list(map(node_of, index)), view.dtype if exact else values.dtype_of(own)
        shape = max(map(shape_of, nodes), key=len, default=())
        detail = default or 0
        load = self._accessed(ir.emit("load", *nodes, dtype=dtype, shape=shape, attr=Access(view, detail)))
        return values.cast(traced(load), dtypes.widened(dtype))

    def write(self, view: View, index: Sequence[Any], value: Any, how: str) -> None:
        node, plain = node_of(value), how in ("store", "intended")
        with self._on_numbers():
            at, zero = [build.const(0, current().index)] * len(index), build.const(0, view.dtype)
            view.store(at, zero, True) if plain else view.atomic(how, at, zero)
        op, access = "store" if plain else "atomic", Access(view, how)
        self._accessed(ir.emit(op, node, *map(node_of, index), shape=shape_of(node), attr=access))

    # Across elements

    def dot(self, a: Tile, b: Tile) -> Any:
        for dim in (*a._axes, *b._axes):
            if dim.extent and (dim.size or 0) > ir.SHORT_AXIS:
                raise error(
                    f"@ takes a whole axis of up to {ir.SHORT_AXIS} elements, and this one has {dim}; "
                    "loop over it with kl.tiles"
                )
        return traced(ir.emit("dot", node_of(a), node_of(b), dtype=a.dtype, shape=(a._axes[0], b._axes[1])))

    def _combiner(
        self, op: str, function: Any, operands: Sequence[Any], axis: int, identity: Any = None
    ) -> tuple[Fold, list[Node]]:
        """Trace the function of a reduction or a scan. Returns it with the scalars that it reads."""
        left, right = (tuple(Node("parameter", node_of(each).dtype) for each in operands) for _ in range(2))
        body, results = self._straight(lambda: _checked(function(left, right), left), ())
        inputs = dict.fromkeys((*(arg for node in body for arg in node.args), *results))
        scalars = [node for node in inputs if node.op != "const" and node not in {*body, *left, *right}]
        if any(map(shape_of, scalars)):
            raise error(f"the function of kl.{op} cannot use another tile; put that in the tuple")
        own = {node: Node("parameter", node.dtype) for node in scalars}
        for node in body:
            node.args = tuple(own.get(arg, arg) for arg in node.args)
        parameters = (*left, *right, *own.values())
        return Fold(axis, parameters, body, tuple(own.get(each, each) for each in results), identity), scalars

    def _folded(
        self, op: str, function: Any, operands: Sequence[Any], axis: int, identity: Any = None, ordered: Any = None
    ) -> tuple[Any, ...]:
        (fold, scalars), shape = self._combiner(op, function, operands, axis, identity), operands[0]._axes
        if ordered:
            fold = attrs.evolve(fold, ordered=self._combiner(op, ordered, operands, axis)[0])
        kept = shape if op == "scan" else (*shape[:axis], *shape[axis + 1 :])
        return tuple(map(traced, ir.results_of(ir.emit(op, *map(node_of, operands), *scalars, shape=kept, attr=fold))))

    def reduce(self, name: str, tile: Tile, axis: int) -> Any:
        if name.startswith("arg"):
            return self.extreme(name.removeprefix("arg"), tile, axis)[1]
        op, kind = "add" if "sum" in name else name, "scan" if name == "cumsum" else "reduce"
        return self._folded(kind, lambda a, b: (build.apply(op, *a, *b),), [tile], axis, (_identity(op, tile),))[0]

    def extreme(self, name: str, tile: Tile, axis: int) -> tuple[Any, Any]:
        def beats(new: Node, best: Node) -> Node:
            """NaN is the most extreme of all."""
            if not tile.dtype.is_float:
                return new > best if name == "max" else new < best
            return ~(new <= best if name == "max" else new >= best) & best.eq(best)

        def chosen(taken: Node, a: Sequence[Node], b: Sequence[Node]) -> tuple[Node, ...]:
            return build.where(taken, b[0], a[0]), build.where(taken, b[1], a[1])

        places = tiles.placed(self.positions(tile._axes[axis]), axis, tile._axes)
        nowhere = dtypes.int_range(current().index)[1]
        best, position = self._folded(
            "reduce",
            lambda a, b: chosen(beats(b[0], a[0]) | ~beats(a[0], b[0]) & (b[1] < a[1]), a, b),
            [tile, places],
            axis,
            (_identity(name, tile), nowhere),
            lambda a, b: chosen(beats(b[0], a[0]), a, b),
        )
        # Where nothing beat the identity, all the elements equal it.
        return best, self.lift(lambda at: build.where(at.eq(nowhere), 0, at), [position])

    def fold(self, name: str, function: Any, tiles: Sequence[Tile], axis: int) -> tuple[Any, ...]:
        return self._folded(name, lambda left, right: statements.call(function, (left, right), {}), tiles, axis)

    def sort(self, tile: Tile, axis: int) -> Any:
        wide = tiles.summed_in(tile.dtype)
        word, top = dtypes.integer(wide.bits, signed=False), 1 << wide.bits - 1

        def encoded(value: Any) -> Node:
            """An unsigned integer that sorts as the value does."""
            node = values.convert(value, wide)
            bits = build.unsigned(node)
            if not wide.is_float:
                return bits ^ top if wide.category == "int" else bits
            return build.where(node.ne(node), -1, build.where(bits >= top, ~bits, bits | top))

        def decoded(bits: Node) -> Node:
            if wide.is_float:
                return build.cast(build.bitcast(build.where(bits >= top, bits ^ top, ~bits), wide), tile.dtype)
            return build.cast(build.cast(bits ^ top if wide.category == "int" else bits, wide), tile.dtype)

        keys = node_of(self.lift(encoded, [tile]))
        return self.lift(decoded, [traced(ir.emit("sort", keys, dtype=word, shape=tile._axes, attr=axis))])

    # Loops

    def counting(self, count: Node, item: Callable[[Node], Any]) -> Counted:
        index = current().index
        stop = views.coordinate(count) if count.dtype.bits > index.bits else build.cast(count, index)
        return Counted(
            build.const(0, index), stop, 1, None, lambda dim: item(build.emit("start", dtype=index, attr=dim))
        )

    def pieces(self, start: Any, stop: Any, size: int | None) -> Counted:
        for bound in (start, stop):
            if not (values.is_real(bound) and values.dtype_of(bound).is_integer):
                raise error(f"kl.tiles needs integers, got {values.describe(bound)}")
        weak = values.common([start, 0]).weak

        def piece(dim: Dim) -> Piece:
            self._lengths[dim] = ends = [build.emit(op, dtype=current().index, attr=dim) for op in ("start", "stop")]
            return Piece(dim, *(traced(end, weak) for end in ends))

        return Counted(views.coordinate(start), views.coordinate(stop), size, current().site, piece)

    def grid(self, axes: Sequence[Any]) -> GridLoop:
        for axis in axes:
            if not isinstance(axis, Range | Counted):
                raise error(f"kl.grid takes ranges and kl.tiles, got {values.describe(axis)}")
        return GridLoop(
            [self.counting(*statements.numbered(axis)) if isinstance(axis, Range) else axis for axis in axes]
        )


def _identity(op: str, tile: Tile) -> float:
    low, high = (-math.inf, math.inf) if tile.dtype.is_float else dtypes.int_range(tile.dtype)
    return 0 if op == "add" else low if op == "max" else high


def _rewrapped(value: Any, mapping: Callable[[Node], Node], wrap: Callable[[Node, bool], Any]) -> Any:
    return wrap(mapping(values.bare(value)), isinstance(value, Weak)) if isinstance(value, Node | Weak) else value


def _checked(result: Any, given: Sequence[Node]) -> tuple[Node, ...]:
    """A combiner's results, cast to the dtypes of its operands."""
    if not isinstance(result, tuple) or len(result) != len(given):
        raise error(
            f"the function must return a tuple of {len(given)}, as it is given, and returns {values.describe(result)}"
        )
    for value, node in zip(result, given):
        if values.common([value, node]).dtype.is_float != node.dtype.is_float:
            raise error(
                f"the function returns {values.describe(value)} for a tile of {node.dtype}; cast the tile first"
            )
    return tuple(values.convert(value, node.dtype) for value, node in zip(result, given))
