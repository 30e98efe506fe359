"""Forward mode for thread and block kernels: each active value, variable and memory gets a tangent."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any

from ext import dtypes
from ext.compiler import opcodes
from ext.compiler.blocks import ir
from ext.compiler.blocks.ir import Access, Fold, shape_of
from ext.compiler.build import cast, const, emit, into, splat, where
from ext.compiler.derivatives import dataflow, partials
from ext.compiler.derivatives.control import Copier
from ext.compiler.derivatives.memories import Tensors, index_of, is_tiled, written_value
from ext.compiler.derivatives.partials import elementwise
from ext.compiler.ir import Block, Node, cursor


def with_tangents(body: Block, tensors: Tensors, twins: Mapping[int, Any]) -> Block:
    """A body that also computes the tangents of the tensors that it writes. `twins` has the arrays for the tangents."""
    with into([]) as result:
        _Tangents(tensors, twins, dataflow.active_in(body, tensors, twins)).block(body)
    return result


def sum_along(tile: Node, axis: int) -> Node:
    """Emit a sum."""
    parameters = tuple(Node("parameter", tile.dtype) for _ in range(2))
    with into([]) as body:
        fold = Fold(axis, parameters, body, (parameters[0] + parameters[1],), (0,))
    shape = shape_of(tile)
    return ir.results_of(ir.emit("reduce", tile, shape=(*shape[:axis], *shape[axis + 1 :]), attr=fold))[0]


def spread_along(value: Node, axis: int, shape: ir.Shape) -> Node:
    """Emit the broadcast of a reduction's result to its operand's shape."""
    return ir.arrange(value, [None if k == axis else k - (k > axis) for k in range(len(shape))], shape)


def plain_kind(fold: Fold) -> str | None:
    """ "add", "min" or "max", for a reduction that is only that."""
    (first, *_), op = fold.results, fold.results[0].op
    plain = len(fold.results) == 1 and op in ("add", "min", "max") and set(first.args) == set(fold.parameters[:2])
    return op if plain else None


def shares_of_ties(tile: Node, best: Node, axis: int) -> tuple[Node, Node]:
    """Which elements equal a row's extreme, and how many do."""
    chosen = elementwise(lambda x, y: x.eq(y) | x.ne(x), tile, spread_along(best, axis, shape_of(tile)))
    return chosen, sum_along(elementwise(lambda each: cast(each, dtypes.widened(tile.dtype)), chosen), axis)


def combined(
    fold: Fold, values: Sequence[Node], changes: Sequence[Node | None]
) -> tuple[list[Node], list[Node | None]]:
    """Emit a combiner on some values. Returns its results, and their tangents given the values' tangents."""
    known = dict(zip(fold.parameters, values))
    value = ir.on_tiles(fold.body, known)
    tangents = {parameter: change for parameter, change in zip(fold.parameters, changes) if change}
    for node in fold.body:
        if change := _lanewise(node, value(node), [value(arg) for arg in node.args], tangents):
            tangents[node] = change
    return [value(each) for each in fold.results], [tangents.get(each) for each in fold.results]


def _lanewise(old: Node, node: Node, args: Sequence[Node], tangents: Mapping[Node, Node]) -> Node | None:
    total = None
    if old.op == "bitcast" and old.args[0] in tangents:
        raise dataflow.bits_refusal(old)
    for position, arg in enumerate(old.args if old.dtype.is_float else ()):
        if arg in tangents and (term := partials.scaled(node, args, position, tangents[arg])):
            total = partials.plus(total, partials.widen(term, old))
    return total and ir.filled(total, shape_of(node))


class _Tangents:
    def __init__(self, tensors: Tensors, twins: Mapping[int, Any], active: set[Any]) -> None:
        self._tensors, self._twins, self._active = tensors, twins, active
        self._new = Copier()
        #: By old value, variable or memory. A missing one is zero.
        self._tangents: dict[Node, Node] = {}
        self._results: dict[Node, Sequence[Node | None]] = {}

    def block(self, block: Block) -> None:
        """Emit a block with its tangents."""
        for old in block:
            node = self._new.head(old)
            for source, target in zip(old.blocks, node.blocks):
                with into(target):
                    self.block(source)
            cursor.trace = old.trace
            if tangent := self._derive(old, node):
                self._tangents[old] = tangent

    def _of(self, old: Node) -> Node:
        zero = const(0, dtypes.widened(old.dtype), old.width)
        return self._tangents.get(old) or ir.filled(zero, self._new.shape(old))

    def _derive(self, old: Node, node: Node) -> Node | None:
        op, dtype = old.op, dtypes.widened(old.dtype)
        if op in ir.ACCESSES:
            return self._access(old, node)
        if op == "set" and old.args[0] in self._tangents:
            self._new.like(old, op, *map(self._of, old.args[:2]), *node.args[2:])
        if old not in self._active or not (old.dtype.is_float or (shape_of(old.args[0]) and op in ir.FOLDS)):
            return None
        if op in opcodes.LANEWISE:
            return _lanewise(old, node, node.args, self._tangents)
        if op == "result":
            return self._results[old.args[0]][int(old.attr)]
        if op == "dot":
            return self._product(old, node)
        if isinstance(old.attr, Fold):
            self._results[old] = self._fold(old, node)
            return None
        if op in ("reduce", "subgroup_reduce") and old.attr != "add":
            chosen = cast(node.args[0], dtype).eq(splat(cast(node, dtype), node.args[0].width))
            parts = where(chosen, self._of(old.args[0]), 0), cast(chosen, dtype)
            return Node.__truediv__(*(emit(op, each, dtype=dtype, attr="add") for each in parts))
        args = (self._of(arg) if arg.dtype.is_float else self._new[arg] for arg in old.args)
        return self._new.like(old, op, *args, dtype=dtype, attr=old.attr)

    def _product(self, old: Node, node: Node) -> Node | None:
        total = None
        for side in (0, 1):
            if old.args[side] in self._tangents:
                operands = list(node.args)
                operands[side] = partials.rounded(self._tangents[old.args[side]], partials.factor_dtype(old))
                total = partials.plus(total, self._new.like(old, "dot", *operands))
        return total

    def _fold(self, old: Node, node: Node) -> Sequence[Node | None]:
        fold, kind = old.attr, plain_kind(old.attr)
        if kind == "add" or (kind and old.op == "reduce"):
            change = self._of(old.args[0])
            if kind == "add":
                return ir.results_of(self._new.like(old, old.op, change, attr=fold))
            chosen, ties = shares_of_ties(node.args[0], ir.results_of(node)[0], fold.axis)
            total = sum_along(elementwise(lambda c, d: where(c, d, 0), chosen, change), fold.axis)
            return [elementwise(Node.__truediv__, total, ties)]
        count = len(fold.results)
        floats = [k for k, each in enumerate(fold.parameters) if each.dtype.is_float]
        twins = {k: Node("parameter", dtypes.widened(fold.parameters[k].dtype)) for k in floats}
        own = [Node("parameter", each.dtype) for each in fold.parameters]
        with into([]) as body:
            results, changes = combined(fold, own, [twins.get(k) for k in range(len(own))])
        carried = [k for k in floats if k < count]
        results += (changes[k] or const(0, twins[k].dtype) for k in carried)
        parts = (range(count), range(count, 2 * count), range(2 * count, len(own)))
        parameters = [
            each for part in parts for each in (*(own[k] for k in part), *(twins[k] for k in part if k in twins))
        ]
        operands = []
        for part in fold.split(old.args):
            operands += [*(self._new[arg] for arg in part), *(self._of(arg) for arg in part if arg.dtype.is_float)]
        wider = Fold(fold.axis, tuple(parameters), body, tuple(results))
        found = dict(zip(carried, ir.results_of(self._new.like(old, old.op, *operands, attr=wider))[count:]))
        return [found.get(k) for k in range(count)]

    def _access(self, old: Node, node: Node) -> Node | None:
        memory, index = self._tensors.of(old), index_of(node)
        view: Any
        if isinstance(memory, Node) and memory in self._active:
            twin = self._tangents.setdefault(memory, Node(memory.op, dtypes.widened(memory.dtype), attr=memory.attr))
            view = Node("view", twin.dtype, args=(twin, *old.args[0].args[1:]), attr=old.args[0].attr)
        elif memory in self._twins and (old in self._active or old.op != "load"):
            view = self._twins[memory] if is_tiled(old) else self._twins[memory].node
        else:
            return None
        values = []
        if old.op != "load":
            values.append(elementwise(lambda each: cast(each, view.dtype), self._of(written_value(old))))
        if is_tiled(old):
            attr = Access(view, 0 if old.op == "load" else old.attr.detail)
            made = self._new.like(old, old.op, *values, *index, attr=attr)
        else:
            dtype = dtypes.void if old.op == "store" else view.dtype
            made = self._new.like(old, old.op, view, *values, *index, dtype=dtype, attr=old.attr)
        return partials.widen(made, old) if old.op == "load" else None
