"""Runs a block kernel as Python on NumPy arrays, one block after another. This defines its meaning, and debugs it.

Matmuls, reductions and sorts are NumPy's own. Elementwise arithmetic and tensor accesses use the instructions of a
thread kernel, which the interpreter runs with a thread for each element.
"""

from __future__ import annotations

import functools
import itertools
import math
import operator
import sys
import types
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import numpy as np

from ext import dtypes
from ext.compiler import Kernel, Node, Properties, build, opcodes
from ext.compiler.arguments import View
from ext.compiler.evaluate import Array, evaluate
from ext.compiler.ir import cursor
from ext.errors import AssertionFailed, ShapeError, show_lines
from ext.lang.blocks import tiles
from ext.lang.blocks.specialise import PythonBody
from ext.lang.blocks.tensors import wrapped
from ext.lang.blocks.tiles import Piece, Tile, TileOps
from ext.lang.frontend import flow, statements, values
from ext.lang.frontend.context import NeedsNumber, compiling, current
from ext.lang.frontend.functions import Func
from ext.lang.frontend.values import Weak
from ext.reference.arrays import Counting, NumPyTensor, NumPyTile, counter
from ext.reference.races import Races
from ext.reference.threads import InterpretedThreads

_MARK = "__ext_block__"  # in the globals of the kernel's own functions


class _BlockRaces(Races):
    """A block's accesses are ordered, so the race detector treats a block as one thread."""

    def access(self, node: Node, kind: str, memory: Node, data: Array, threads: Array, *rest: Any, **more: Any) -> None:
        super().access(node, kind, memory, data, 0 * threads, *rest, **more)

    def _thread(self, stamp: int) -> str:
        return super()._thread(stamp).replace("thread 0 of group", "block")


def run_script(kernel: Kernel, properties: Properties, known: dict[Node, Array]) -> None:
    """Run a kernel that ends in a `python` instruction, given its scalars and buffers."""
    script: PythonBody = kernel.body[-1].attr
    context = statements.new_context(properties, kernel.index, script.real)
    with compiling(context), np.errstate(all="ignore"):
        context.level = level = _NumPy(kernel, script, known)
        given = {name: level.argument(value, name) for name, value in script.arguments.items()}
        named = {name for name, each in script.function.signature.parameters.items() if each.kind is each.KEYWORD_ONLY}
        try:
            level.call(
                script.function,
                [v for name, v in given.items() if name not in named],
                {n: given[n] for n in named},
                print,
            )
        except AssertionError as failure:
            frames = [(frame.f_code.co_filename, line) for frame, line in _frames(failure) if _MARK in frame.f_globals]
            message = f"{kernel.name}: an assertion failed" + f": {failure}" * bool(failure.args)
            raise AssertionFailed(message + show_lines(tuple(frames))) from failure


def _frames(failure: BaseException) -> Iterator[tuple[types.FrameType, int]]:
    link = failure.__traceback__
    while link:
        yield link.tb_frame, link.tb_lineno
        link = link.tb_next


def _users_frame() -> types.FrameType:
    frame = sys._getframe(1)
    while _MARK not in frame.f_globals and frame.f_back:
        frame = frame.f_back
    return frame


@functools.lru_cache(maxsize=1024)
def _site(code: types.CodeType, instruction: int) -> tuple[str, int | None, int | None]:
    _, line, _, column = next(itertools.islice(code.co_positions(), instruction // 2, None))
    return code.co_filename, line, column


class _NumPy(TileOps):
    unit = 1

    def __init__(self, kernel: Kernel, script: PythonBody, known: dict[Node, Array]) -> None:
        self._kernel, self._script, self._known = kernel, script, known
        self._functions: dict[Func, Callable[..., Any]] = {}
        self._races, self._in_grid = _BlockRaces(kernel, [1 << 30]), False
        self._races.start(0, 1)
        self._known = self._interpreted(kernel.body[:-1], {}, 1)

    def argument(self, value: Any, name: str) -> Any:
        """What the function gets for an argument."""
        return tiles.mapped(self.settled, wrapped(value, name, functools.partial(NumPyTensor, self)))

    def settled(self, value: Any, weak: bool = False) -> Any:
        """A number whose value is now known, as a tile with no axes. Anything else is returned unchanged."""
        if not isinstance(value, Node | Weak):
            return value
        node = values.bare(value)
        number = np.asarray(node.attr, node.dtype.dtype) if node.op == "const" else self._known[node][0, 0]
        return NumPyTile(number, weak or isinstance(value, Weak))

    def _interpreted(self, block: list[Node], inputs: dict[Node, Array], count: int) -> dict[Node, Array]:
        ids = [np.zeros(count, np.int64)]
        threads = InterpretedThreads(self._kernel, current().properties, self._known | inputs, ids, 1, self._races)
        threads.block(block, np.ones((count, 1), bool))
        return threads.values

    def lift(self, function: Callable[..., Any], operands: Sequence[Any]) -> Any:
        inputs: dict[Node, Array] = {}

        def parameter(operand: Any) -> Any:
            if not isinstance(operand, NumPyTile):
                return operand._view if isinstance(operand, NumPyTensor) else values.adopt(operand)
            inputs[node := Node("parameter", operand.dtype)] = operand.array
            return Weak(node) if operand._weak else node

        context, frame, given = current(), _users_frame(), tiles.mapped(parameter, tuple(operands))
        shape, context.level = np.broadcast_shapes(*(array.shape for array in inputs.values())), None
        context.steps = 0  # the limit is on one function's size, and not on how often a run calls it
        try:
            with build.into([]) as block:
                cursor.trace = ((frame.f_code.co_filename, frame.f_lineno),)
                result = function(*given)
        finally:
            context.level = self
        plain = all(node.op in opcodes.LANEWISE for node in block)
        if not plain:
            columns = {node: np.broadcast_to(array, shape).reshape(-1, 1) for node, array in inputs.items()}
            if not math.prod(shape):
                return tiles.mapped(
                    lambda each: each and NumPyTile(np.empty(shape, values.dtype_of(each).dtype)), result
                )
            inputs = self._interpreted(flow.structured(block), columns, math.prod(shape))

        def array(node: Node) -> Array:
            return np.asarray(node.attr, node.dtype.dtype) if node.op == "const" else inputs[node]

        for node in block if plain else ():
            inputs[node] = evaluate(node, [array(arg) for arg in node.args])

        def tile(each: Any) -> Any:
            if not isinstance(each, Node | Weak):
                return tiles.broadcast(each, shape) if shape and values.is_real(each) else each
            own = array(values.bare(each))
            own = np.broadcast_to(own, shape) if plain else np.broadcast_to(own, (math.prod(shape), 1)).reshape(shape)
            return NumPyTile(own, isinstance(each, Weak))

        return tiles.mapped(tile, result)

    def call(self, function: Any, args: Sequence[Any], kwargs: Mapping[str, Any], proceed: Callable[..., Any]) -> Any:
        if function in self._script.by_element:
            return self._by_element(function, args, kwargs)
        if isinstance(function, Func):
            return self._plain(function)(*args, **kwargs)
        args = [each.range if isinstance(each, Counting) else each for each in args]
        if function.__name__ == "unroll":
            return args[0] if not hasattr(args[0], "__index__") else range(*args, *kwargs.values())
        with build.into([]):
            result = proceed(function, args, kwargs)
        # A function of literals alone has emitted IR, which only `lift` runs.
        return self.lift(lambda: proceed(function, args, kwargs), ()) if isinstance(result, Node | Weak) else result

    def _by_element(self, function: Func, args: Sequence[Any], kwargs: Mapping[str, Any]) -> Any:
        given = tuple(args), tuple(kwargs.values())
        return self.lift(lambda own, named: statements.call(function, own, dict(zip(kwargs, named))), given)

    def _plain(self, function: Func) -> Callable[..., Any]:
        """The Python function, with `range` replaced by the kernel language's."""
        if function not in self._functions:
            own = function.function
            names = {"range": Counting, **own.__globals__, _MARK: True}
            self._functions[function] = twin = types.FunctionType(
                own.__code__, names, None, own.__defaults__, own.__closure__
            )
            twin.__kwdefaults__ = own.__kwdefaults__
        return self._functions[function]

    def counting(self, count: Node, item: Callable[[Node], Any]) -> Any:
        raise NotImplementedError("Python runs the loops")

    def whole(self, extent: Any) -> int:
        return operator.index(extent)

    def length(self, axis: int) -> NumPyTile:
        return counter(axis)

    def mismatch(self, what: str, *shapes: Sequence[int]) -> Exception:
        return ShapeError(f"tiles of the shapes {' and '.join(str(list(shape)) for shape in shapes)} {what}")

    def positions(self, axis: int) -> Tile:
        return NumPyTile(np.arange(axis, dtype=current().index.dtype), weak=True)

    def arrange(self, value: Any, sources: Sequence[int | None], axes: Sequence[int]) -> Any:
        if not isinstance(value, NumPyTile):
            value = self.lift(lambda: values.common([value]).wrap(values.node_of(value)), ())
        named = [k for k in sources if k is not None]
        moved = value.array.transpose(*named, *(k for k in range(value.ndim) if k not in named))
        kept = moved.reshape([1 if k is None else value.array.shape[k] for k in sources])
        return NumPyTile(np.broadcast_to(kept, tuple(axes)), value._weak)

    def load(self, view: View, index: Sequence[Any], default: Any) -> Any:
        return self.lift(lambda *at: view.load(list(map(values.bare, at)), 1, default), index)

    def write(self, view: View, index: Sequence[Any], value: Any, how: str) -> None:
        def each(own: Node, *given: Any) -> None:
            at = list(map(values.bare, given))
            view.store(at, own, how == "intended") if how in ("store", "intended") else view.atomic(how, at, own)

        self.lift(each, (value, *index))

    def dot(self, a: Any, b: Any) -> Any:
        return NumPyTile(a.array @ b.array)

    def reduce(self, name: str, tile: Any, axis: int) -> Any:
        array, dtype = tile.array, tile.dtype
        if name in ("sum", "cumsum"):
            return NumPyTile(getattr(array, name)(axis, dtype=array.dtype))
        if name.startswith("arg"):
            return NumPyTile(getattr(array, name)(axis).astype(current().index.dtype))
        ends = (-math.inf, math.inf) if dtype.is_float else dtypes.int_range(dtype)
        return NumPyTile(getattr(array, name)(axis, initial=ends[name == "min"]))

    def _combined(self, function: Any, left: Sequence[Array], right: Sequence[Array]) -> list[Array]:
        sides = [tuple(map(NumPyTile, side)) for side in (left, right)]
        try:
            results = self._by_element(function, sides, {}) if isinstance(function, Func) else function(*sides)
        except NeedsNumber:
            places = list(np.ndindex(left[0].shape))
            each = [self._combined(function, *([a[at] for a in side] for side in (left, right))) for at in places]
            return [np.array(column, own.dtype).reshape(own.shape) for column, own in zip(zip(*each), left)]
        cast = (tiles.broadcast(values.cast(result, own.dtype), own._axes) for result, own in zip(results, sides[0]))
        return [each.array for each in cast]

    def fold(self, name: str, function: Any, tiles: Sequence[Any], axis: int) -> tuple[Any, ...]:
        arrays, reach = [np.moveaxis(tile.array, axis, 0) for tile in tiles], 1
        while reach < len(arrays[0]):
            joined = self._combined(function, [a[:-reach] for a in arrays], [a[reach:] for a in arrays])
            arrays, reach = [np.concatenate([a[:reach], b]) for a, b in zip(arrays, joined)], 2 * reach
        return tuple(NumPyTile(a[-1] if name == "reduce" else np.moveaxis(a, 0, axis)) for a in arrays)

    def sort(self, tile: Any, axis: int) -> Any:
        return NumPyTile(np.sort(tile.array.astype(dtypes.widened(tile.dtype).dtype), axis).astype(tile.array.dtype))

    def pieces(self, start: Any, stop: Any, size: int | None) -> list[Piece]:
        frame, end = _users_frame(), operator.index(stop)
        step = size or self._script.sizes.get(_site(frame.f_code, frame.f_lasti), 64)
        bounds = ((first, min(first + step, end)) for first in range(start, end, step))
        return [Piece(last - first, counter(first), counter(last)) for first, last in bounds]

    def grid(self, axes: Sequence[Any]) -> Iterator[Any]:
        nested, self._in_grid = self._in_grid, True
        items = (map(counter, axis) if isinstance(axis, range) else axis for axis in axes)
        for number, each in enumerate(itertools.product(*items)):
            if not nested:
                self._races.start(number, 1)
            yield each if len(axes) > 1 else each[0]
