"""The tiles and loops of a block kernel while it is traced. Each wraps block IR."""

from __future__ import annotations

import ast
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from typing import Any

import attrs

from ext.compiler import build
from ext.compiler.blocks import ir
from ext.compiler.blocks.ir import Dim, Shape, shape_of
from ext.compiler.ir import Node
from ext.errors import CompileError, DTypeError
from ext.lang.blocks.tiles import Tile, broadcast
from ext.lang.frontend import flow, values
from ext.lang.frontend.context import current
from ext.lang.frontend.expressions import Iteration
from ext.lang.frontend.values import Carrier, Form, Weak


class Length(Weak):
    """The length of a tile's axis. In a shape, it means that axis."""

    __slots__ = ("dim",)

    def __init__(self, node: Node, dim: Dim) -> None:
        super().__init__(node)
        self.dim = dim


class TracedTile(Tile, Carrier):
    """A tile that is the result of an instruction."""

    def __init__(self, node: Node, weak: bool) -> None:
        super().__init__(shape_of(node), node.dtype, weak)
        self._node = node

    def _joined(self, options: Sequence[Any]) -> Carrier | str:
        return _joined(options)


def traced(node: Node, weak: bool = False) -> Any:
    """The kernel value for a node: a tile, or a number."""
    return TracedTile(node, weak) if shape_of(node) else Weak(node) if weak else node


def node_of(value: Any) -> Node:
    """The node of a tile or a number."""
    return value._node if isinstance(value, TracedTile) else values.node_of(value)


@attrs.frozen
class _TileForm(Carrier):
    element: Form
    axes: Shape

    def _joined(self, options: Sequence[Any]) -> Carrier | str:
        return _joined(options)

    def _declared(self) -> _TileVariable:
        return _TileVariable(self)


def _joined(options: Sequence[Any]) -> _TileForm | str:
    """Where a number and a tile meet in one variable, the number is broadcast to the tile's shape."""
    forms = [_TileForm(Form(o.dtype, 1, o._weak), o._axes) if isinstance(o, TracedTile) else o for o in options]
    shapes = list(dict.fromkeys(form.axes for form in forms if isinstance(form, _TileForm)))
    if problem := _outlasting([dim for shape in shapes for dim in shape]):
        return problem
    if len(shapes) > 1:
        return f"has the shape {' or '.join(str(list(shape)) for shape in shapes)}, depending on run-time control flow"
    try:
        return _TileForm(
            values.common([form.element if isinstance(form, _TileForm) else form for form in forms]), shapes[0]
        )
    except (CompileError, DTypeError):
        return "is a tile or something else, depending on run-time control flow; give it one type"


def _outlasting(dims: Sequence[Dim]) -> str | None:
    level: Any = current().level
    gone = next((dim for dim in dims if dim.site and dim not in level.open), None)
    return f"is a tile over the piece {gone}, and cannot outlast that iteration" if gone else None


class _TileVariable:
    def __init__(self, form: _TileForm) -> None:
        self._form, self._problem = form, _outlasting(form.axes)
        if not self._problem:
            self._node = ir.emit("var", dtype=form.element.dtype, shape=form.axes)

    def set(self, value: Any) -> None:
        if not self._problem:
            filled = broadcast(values.cast(value, self._node.dtype), self._form.axes)
            ir.emit("set", self._node, node_of(filled), shape=self._form.axes)

    def get(self) -> Any:
        if self._problem:
            return flow.Unusable(self._problem)
        node = ir.emit("get", self._node, dtype=self._node.dtype, shape=self._form.axes)
        return traced(node, self._form.element.weak)


@attrs.frozen(eq=False)
class Counted(Iteration):
    """A range or `kl.tiles`. `item` emits the loop variable's value, given the loop's dim."""

    _start: Node
    _stop: Node
    _size: int | None
    _site: Any
    _item: Callable[[Dim], Any]

    def _describe(self) -> str:
        return "kl.tiles, which only a for statement or kl.grid takes"

    def _dim(self, target: ast.expr | None) -> Dim:
        return Dim(target.id if isinstance(target, ast.Name) else "_", self._size, site=self._site)

    @contextmanager
    def _entered(self, dim: Dim) -> Iterator[Any]:
        level: Any = current().level
        level.open[dim] = self._start, self._stop
        level.dims.append(dim)
        try:
            yield self._item(dim)
        finally:
            del level.open[dim]

    @contextmanager
    def _opened(self, target: ast.expr | None) -> Iterator[Any]:
        loop = build.emit("for", self._start, self._stop, attr=self._dim(target), blocks=([],))
        with build.into(loop.blocks[0]), self._entered(loop.attr) as item:
            yield item


@attrs.frozen(eq=False)
class GridLoop(Iteration):
    """`kl.grid`. A grid nested in another runs sequentially, within its block."""

    _axes: Sequence[Counted]
    _parallel = True

    def _describe(self) -> str:
        return "kl.grid, which only a for statement takes"

    @contextmanager
    def _opened(self, target: ast.expr) -> Iterator[Any]:
        level: Any = current().level
        axes, targets = self._axes, [target]
        if len(axes) > 1:
            matched = isinstance(target, ast.Tuple | ast.List) and len(target.elts) == len(axes)
            targets = getattr(target, "elts", []) if matched else [target] * len(axes)
        with ExitStack() as loops:
            if level.in_grid:
                items = [loops.enter_context(axis._opened(own)) for axis, own in zip(axes, targets)]
            else:
                dims = tuple(axis._dim(own) for axis, own in zip(axes, targets))
                grid = build.emit("grid", *(end for a in axes for end in (a._start, a._stop)), attr=dims, blocks=([],))
                loops.enter_context(build.into(grid.blocks[0]))
                loops.callback(setattr, level, "in_grid", False)
                level.in_grid = True
                items = [loops.enter_context(axis._entered(dim)) for axis, dim in zip(axes, dims)]
            yield items[0] if len(axes) == 1 else tuple(items)
