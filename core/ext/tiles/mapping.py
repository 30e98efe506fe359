"""`tiles.map` applies a scalar function to each element of some tiles. Its writes happen once per element."""

from __future__ import annotations

import functools
from collections.abc import Sequence
from typing import Any

from ext import dtypes
from ext.compiler import Node, build, opcodes, walk
from ext.compiler.ir import cursor
from ext.compiler.runs import TRUE, both
from ext.lang.frontend import flow, statements, values
from ext.lang.frontend.context import error
from ext.lang.frontend.functions import Builtin
from ext.tiles.box import Position, RegisterLayout, across, digit
from ext.tiles.tile import Tile, broadcast_layout

_VISIBLE = opcodes.EFFECTS - {"break", "loop", "prefetch", "barrier"}


@Builtin
def map(function: Any, *operands: Any) -> Any:
    """Apply a function of numbers, which may branch and loop, to each element of some tiles and numbers.

    A function that writes to memory runs once for each element in the space, and may return nothing.

    >>> from ext import tiles
    >>> @kl.kernel
    ... def fill(block: tiles.Region, out: kl.Out):
    ...     block.store(out, tiles.map(lambda i: i if i % 2 else -1, block.coordinates("n")))
    >>> out = ext.zeros(4)
    >>> tiles.Space(n=4).partition(tiles.groups(n=2), tiles.threads(n=1)).launch(fill, tiles.Operand(out, "n"))
    >>> out.tolist()
    [-1.0, 1.0, -1.0, 3.0]
    """
    holdings = [each._register_layout for each in operands if isinstance(each, Tile)]
    if not holdings:
        raise error("tiles.map needs at least one tile")
    register_layout = broadcast_layout(holdings)
    calls = _Calls(function, operands, register_layout)
    results = {corner: calls.vector(dict(zip(register_layout.axes, corner))) for corner in register_layout.numbering}
    if all(each is None for lanes in results.values() for each in lanes):
        return None
    dtype = values.common([each for lanes in results.values() for each in lanes]).dtype
    vectors = [build.pack([values.convert(each, dtype, 1) for each in lanes]) for lanes in results.values()]
    return Tile._make(
        (register_layout, tuple(_from_first_copy(vectors, register_layout) if calls.only_first_knows else vectors))
    )


class _Calls:
    def __init__(self, function: Any, operands: Sequence[Any], register_layout: RegisterLayout) -> None:
        self._function, self._operands, self._register_layout = function, operands, register_layout
        #: Whether a result was computed by only the first of the threads that hold its element.
        self.only_first_knows = False

    def vector(self, position: Position) -> list[Any]:
        """The function's result for each lane of the vector at a position."""
        along, width = self._register_layout.along, self._register_layout.width
        given = [x._at(position, along, width) if isinstance(x, Tile) else x for x in self._operands]
        return [
            self._element(
                [build.lane(x, k) if isinstance(x, Node) else x for x in given],
                {axis: offset + k * (axis == along) for axis, offset in position.items()},
            )
            for k in range(width)
        ]

    def _element(self, arguments: Sequence[Any], position: Position) -> Any:
        with build.into([]) as body:
            result = statements.call(self._function, arguments, {})
        nodes = set(walk(body))
        if not any(_is_visible(node) for node in nodes):
            cursor.block += body
            return result
        computed = result is not None and values.bare(result) in nodes
        variable = flow.Variable(values.common([result]) if computed else flow.Fixed(result))
        with build.if_(both(_is_first_copy(self._register_layout), self._inside(position))):
            cursor.block += body
            variable.set(result)
        self.only_first_knows |= computed
        return variable.get()

    def _inside(self, position: Position) -> Node:
        mask = TRUE
        for axis, share in zip(self._register_layout.axes, self._register_layout.shares):
            mask = both(mask, share.box.inside({axis: share.box.corner(axis) + position[axis]}, None, 1))
        return mask


def _is_visible(node: Node) -> bool:
    """Whether an instruction has a side effect that another thread can see."""
    return node.op in _VISIBLE and not (node.op == "store" and node.args[0].args[0].op == "local")


def _is_first_copy(register_layout: RegisterLayout) -> Node:
    return functools.reduce(both, (digit(cut).eq(0) for cut in register_layout.copies), TRUE)


def _from_first_copy(vectors: list[Node], register_layout: RegisterLayout) -> list[Node]:
    """Broadcast the first thread's values to those that hold copies. It sums raw bits with zeros, which is exact."""
    if not register_layout.copies:
        return vectors
    dtype = vectors[0].dtype
    bits = dtype if dtype is dtypes.bool else dtypes.integer(dtype.bits, signed=False)
    word, first = dtypes.integer(max(dtype.bits, 32), signed=False), _is_first_copy(register_layout)
    own = [build.where(first, build.cast(build.bitcast(each, bits), word), 0) for each in vectors]
    return [build.bitcast(build.cast(each, bits), dtype) for each in across("add", own, register_layout.copies)]
