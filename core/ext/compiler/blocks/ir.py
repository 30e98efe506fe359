"""The block IR: thread IR whose values may be tiles.

One block runs the whole body once for each point of its `grid`. A scalar is an ordinary node, the same for the whole
block. A tile is a `TileNode`. Lane-wise instructions, `var`, `get` and `set` take tiles of the result's shape, or
scalars. `if`, `loop`, `break` and `report` take scalars only. These are new, or differ:

    grid(*bounds)               attr: a dim for each pair of bounds. Its block runs for each piece of each, in any order
    for(start, stop)            attr: a dim. Its block runs for each piece, in order. `break` leaves it
    start, stop                 attr: a dim. The bounds of its current piece
    iota                        0, 1, 2... along its one axis
    arrange(x)                  attr: for each axis, the axis of x that it is, or None. Transposes and broadcasts
    load(*index)                attr: an `Access`. Each index is a scalar, or a tile of the result's shape
    store(value, *index), atomic(value, *index)     attr: an `Access`. Their shape is that of the elements written
    dot(a, b, [c])              a @ b + c. attr: a `MatrixInstruction`, a `Thin`, or the reason for neither
    reduce(*tiles, *scalars)    attr: a `Fold`, whose combiner reads the scalars. Its shape is its results'
    scan(*tiles, *scalars)      the same; inclusive
    result(fold)                attr: which of the fold's results
    yield(x)                    hands x to the thread kernel around the program. attr: see `embed_product`
    sort(x)                     attr: the axis. x is unsigned

A `var` with an attr is an array of that many tiles: its `get` and `set` take a position as their last operand.

An axis holds `size` elements at most, and fewer in a last piece. What lies beyond its extent is padding, which has any
value. Lowering keeps it out of matmuls, reductions, sorts and stores.
"""

from __future__ import annotations

from collections.abc import Callable, Hashable, Sequence
from typing import Any, NamedTuple, TypeAlias

import attrs

from ext import dtypes
from ext.compiler import opcodes
from ext.compiler.arguments import View
from ext.compiler.ir import Block, Node, Trace, cursor, walk
from ext.compiler.rewrite import Rewriter
from ext.dtypes import DType

#: The longest whole axis that a matmul takes. Up to here, an axis's exact length is compiled in.
SHORT_AXIS = 512
MAX_PIECE = 1 << 16

FOLDS = frozenset({"reduce", "scan"})
WRITES = frozenset({"store", "atomic"})
ACCESSES = WRITES | {"load"}
#: Instructions that can be computed again anywhere, given the same operands.
PURE = opcodes.LANEWISE | {"iota", "arrange"}
INSTRUCTIONS = PURE | FOLDS | ACCESSES | {"dot", "result", "sort", "grid", "for", "start", "stop"}
INSTRUCTIONS |= {"var", "get", "set", "if", "loop", "break", "report"}


@attrs.define(eq=False)
class Dim:
    """An axis of tiles: the pieces of one loop, or a whole axis."""

    name: str
    #: The maximum length; None where the schedule picks it.
    size: int | None
    #: A whole axis's length, which the host knows. None for pieces.
    extent: Node | None = None
    #: The minimum length.
    least: int = 1
    #: Where `kl.tiles` was called. None for a `range`.
    site: Hashable = None

    def __repr__(self) -> str:
        return self.name


ONE = Dim("1", 1, Node("const", dtypes.int32, attr=1))
Shape: TypeAlias = tuple[Dim, ...]


class TileNode(Node):
    """An instruction on tiles."""

    __slots__ = ("shape",)
    shape: Shape


def shape_of(node: Node) -> Shape:
    """A node's shape, which for a scalar is empty."""
    return node.shape if isinstance(node, TileNode) else ()


def emit(op: str, *args: Node, dtype: DType = dtypes.void, shape: Sequence[Dim] = (), attr: Any = None) -> Node:
    """Append one instruction at the cursor."""
    node = (TileNode if shape else Node)(op, dtype, 1, args, attr, (), cursor.trace)
    if isinstance(node, TileNode):
        node.shape = tuple(shape)
    cursor.block.append(node)
    return node


def arrange(node: Node, axes: Sequence[int | None], shape: Sequence[Dim]) -> Node:
    """See the instruction."""
    if tuple(axes) == tuple(range(len(shape_of(node)))):
        return node
    return emit("arrange", node, dtype=node.dtype, shape=shape, attr=tuple(axes))


def filled(node: Node, shape: Shape) -> Node:
    """A scalar broadcast to a tile. A tile is returned unchanged."""
    return node if shape_of(node) else arrange(node, [None] * len(shape), shape)


def is_transposition(node: Node) -> bool:
    """Whether this is an `arrange` that repeats no element."""
    if node.op != "arrange" or not shape_of(node.args[0]):
        return False
    return all(axis is not None or dim is ONE for axis, dim in zip(node.attr, shape_of(node)))


def on_tiles(block: Block, known: dict[Node, Node]) -> Callable[[Node], Node]:
    """Emit straight-line scalar code on tiles of one shape.

    `known` replaces inputs. Returns a mapping of its values.
    """

    def value(node: Node) -> Node:
        return known.get(node, node)

    for node in block:
        args = [value(arg) for arg in node.args]
        shape = max(map(shape_of, args), key=len, default=())
        known[node] = emit(node.op, *args, dtype=node.dtype, shape=shape, attr=node.attr)
    return value


def lanewise(function: Callable[..., Node], *operands: Node) -> Node:
    """Apply a function that emits scalar code to tiles of one shape."""
    parameters = [Node("parameter", operand.dtype) for operand in operands]
    outer, cursor.block = cursor.block, []
    try:
        result, block = function(*parameters), cursor.block
    finally:
        cursor.block = outer
    return on_tiles(block, dict(zip(parameters, operands)))(result)


@attrs.frozen
class Access:
    """The target of a load, a store or an atomic."""

    view: View
    #: A load's out-of-bounds value, or an atomic's kind. It is never -0.0, so `== 0` means the hardware's zero fill.
    detail: Any = 0


@attrs.frozen(eq=False)
class Fold:
    """A reduction or a scan along an axis, with an associative combiner in straight-line scalar code."""

    axis: int
    #: The left values, the right values, then the scalars that the instruction passes.
    parameters: tuple[Node, ...]
    body: Block
    results: tuple[Node, ...]
    #: Given only if the combiner commutes too.
    identity: tuple[Any, ...] | None = None
    #: A cheaper combiner, for a right operand that lies after the left one.
    ordered: Fold | None = None

    def combine(self, left: Sequence[Node], right: Sequence[Node], scalars: Sequence[Node]) -> list[Node]:
        """Emit the combiner on scalars, or on tiles."""
        value = on_tiles(self.body, dict(zip(self.parameters, (*left, *right, *scalars))))
        return [value(result) for result in self.results]

    def split(self, args: Sequence[Node]) -> tuple[Sequence[Node], Sequence[Node]]:
        """An instruction's tiles, and its scalars."""
        return args[: len(self.results)], args[len(self.results) :]


def results_of(fold: Node) -> list[Node]:
    """Emit a `result` for each of a fold's tiles."""
    tiles, _ = fold.attr.split(fold.args)
    return [emit("result", fold, dtype=tile.dtype, shape=shape_of(fold), attr=k) for k, tile in enumerate(tiles)]


@attrs.frozen(cache_hash=True)
class Schedule:
    """A user's choices. Tile sizes are keyed by the name of their loop variable."""

    sizes: tuple[tuple[str, int], ...] = ()
    subgroups: int | None = None
    stages: int | None = None


class Fit(NamedTuple):
    """A launch-time check: the range from `start` to `stop` must be empty, or lie within the extent."""

    start: Node
    stop: Node
    extent: Node
    piece: str
    place: str
    trace: Trace


@attrs.frozen(eq=False)
class Program:
    """One traced block kernel."""

    name: str
    body: Block
    index: DType
    fits: tuple[Fit, ...] = ()

    @property
    def grid(self) -> Node:
        """The one `grid` instruction, which ends the body."""
        return self.body[-1]

    def dims(self) -> list[Dim]:
        """Every dim in use, in order of appearance."""
        found: dict[Dim, None] = {}
        for node in walk(self.body):
            own = node.attr if node.op == "grid" else (node.attr,) if node.op == "for" else shape_of(node)
            found |= dict.fromkeys(own)
        return list(found)


class TileRewriter(Rewriter):
    """A `Rewriter` that keeps shapes."""

    def copy(self, old: Node, args: Sequence[Node]) -> Node:
        if not isinstance(old, TileNode):
            return super().copy(old, args)
        return emit(old.op, *args, dtype=old.dtype, shape=old.shape, attr=old.attr)

    def value(self, old: Node) -> Node:
        return self.new.get(old, old)
