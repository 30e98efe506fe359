"""Loop interchange: a gradient that sums matmuls over the grid gets its own kernel, with its loops reordered.

The gradient of `b[n, k]` in a matmul is written in the loop over k, by the blocks of every m. In the new kernel n and k
are the grid, and m is the loop. What that needs from outside the loop over k is read from scratch tensors.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Callable, Sequence

import attrs

from ext.compiler.blocks import ir
from ext.compiler.blocks.ir import Dim, Program, shape_of
from ext.compiler.blocks.lowering import count_pieces
from ext.compiler.blocks.simplify import simplify
from ext.compiler.build import apply, assign, const, emit, get, into, var, where
from ext.compiler.derivatives import control, dataflow, pieces, scratch
from ext.compiler.derivatives.control import Copier
from ext.compiler.derivatives.dataflow import CodeStructure
from ext.compiler.derivatives.memories import Temp
from ext.compiler.derivatives.orientation import orient, shown
from ext.compiler.derivatives.partials import elementwise
from ext.compiler.derivatives.scratch import ScratchTensor, Setting
from ext.compiler.ir import Block, Node, cursor, walk

_CHEAP = ir.PURE | {"start", "stop", "load"}
_MOVABLE = _CHEAP | ir.FOLDS | {"dot", "result"}


def is_site(node: Node) -> bool:
    """Whether an instruction is a site: one that adds to a gradient."""
    return node.op == "atomic" and isinstance(node.attr.view, Temp) and node.attr.view.kind == "share"


def hoist(block: Block, worth: Callable[[Node], bool]) -> None:
    """Hoist the loop-invariant instructions that pass a test out of counted loops."""
    for loop in list(block):
        for inner in loop.blocks:
            hoist(inner, worth)
        if loop.op == "for":
            staying, moved = set(walk(loop.blocks[0])), []
            for node in loop.blocks[0]:
                steady = staying.isdisjoint(node.args) and loop.attr not in (node.attr, *shape_of(node))
                if steady and node.op in _MOVABLE and worth(node):
                    staying.remove(node)
                    moved.append(node)
            loop.blocks[0][:] = [node for node in loop.blocks[0] if node in staying]
            block[block.index(loop) : block.index(loop)] = moved


def separated(body: Block, setting: Setting) -> list[Block]:
    """The kernels that together do what a backward program does, in order."""
    hoist(body, lambda node: node.op == "cast" and node.dtype.is_narrow_float)
    structure, groups = CodeStructure(body), defaultdict(list)
    for site in filter(is_site, structure.nodes):
        if owned := _owned_if_worth_moving(site, structure):
            groups[structure.parent[site], frozenset(owned)].append(site)
    places: dict[Node, ScratchTensor] = {}
    kernels, moved = [], set()
    for (loop, _), sites in groups.items():
        if kernel := _Nest(body, structure, loop, sites, setting).interchanged(places):
            kernels.append(kernel)
            moved.update(sites)
    stores = set()
    for value, place in places.items():
        with into([]) as code:
            cursor.trace = value.trace
            stores.add(place.store(Copier(), value))
        block = structure.block_of(value)
        at = block.index(value) + 1
        block[at:at] = code
    dataflow.pruned(body, setting.tensors, lambda node: node in stores or (is_site(node) and node not in moved))
    if body:
        orient(body, everywhere=False)
    return [body, *kernels] if body else kernels


def _owned_if_worth_moving(site: Node, structure: CodeStructure) -> list[Dim]:
    around, found = structure.around(site), pieces.footprint(site, structure)
    if any(loop.op not in ("for", "grid") for loop in around) or found.gathers or not found.injective:
        return []
    dims, parallel = list(pieces.dims_around(site, structure)), around[-1].attr
    first = next((k for k, dim in enumerate(dims) if dim not in found.owned), len(dims))
    if not any(dim in found.owned and dim not in parallel for dim in dims[first:]):
        return []
    multiplies = any(node.op == "dot" for node in walk(around[0].blocks[0]))
    return list(found.owned) if multiplies else []


class _Nest:
    """The loop nest around some sites, which are all in the body of `loop`."""

    def __init__(
        self, body: Block, structure: CodeStructure, loop: Node, sites: Sequence[Node], setting: Setting
    ) -> None:
        self._body, self._structure, self._loop, self._sites, self._setting = body, structure, loop, sites, setting
        self._dims = pieces.dims_around(sites[0], structure)
        self._prints = [pieces.footprint(site, structure) for site in sites]
        self._owned = self._prints[0].owned
        self._new, self._narrowing = Copier(), set[Node]()
        self._written = {node.attr.view for node in structure.nodes if node.op == "store"}

    def _is_cheap(self, node: Node) -> bool:
        cone = self._structure.cone([node])
        if not all(each.op in _CHEAP and not (each.op == "load" and each.attr.view in self._written) for each in cone):
            return False
        return node.op == "load" or not (shape_of(node) and node.dtype.is_float and any(n.op == "load" for n in cone))

    def _slice(self) -> tuple[Block, list[Node]] | None:
        """The part of the loop's body that the sites need, and the values from outside it that are best stored."""
        structure, code = self._structure, self._loop.blocks[0]
        live = dataflow.live_in(code, self._setting.tensors, self._sites.__contains__)
        inside = set(walk(code))
        nodes = [node for node in walk(code) if node in live]
        given = {arg: None for node in nodes for arg in node.args if arg not in inside and arg in structure.position}
        if any(node.op == "load" and node.attr.view in self._written for node in nodes):
            return None
        if any(node.op == "var" for node in given):
            return None
        return nodes, [node for node in dict.fromkeys(map(shown, given)) if not self._is_cheap(node)]

    def interchanged(self, places: dict[Node, ScratchTensor]) -> Block | None:
        """The new kernel, or None if there is none. What the old kernel must now store is added to `places`."""
        setting, structure, last = self._setting, self._structure, self._loop.attr
        found = self._slice()
        clipped = last in self._owned and not setting.knows(*self._dims[last])
        fixed = (dim for dim in self._dims if dim in self._owned and dim is not last)
        if found is None or not all(setting.knows(*self._dims[dim]) for dim in fixed):
            return None
        bounds = structure.cone(end for ends in self._dims.values() for end in ends)
        if not all(node.op in _CHEAP and not shape_of(node) for node in bounds):
            return None
        if clipped and not all(last in each.exact for each in self._prints):
            return None
        needed = {
            value: places.get(value) or scratch.place_to_keep(value, self._body, structure, setting)
            for value in found[1]
        }
        if None in needed.values():
            return None
        with into([]) as kernel:
            cursor.trace = self._loop.trace
            self._emit(found[0], needed, clipped)  # type: ignore[arg-type]
        dataflow.pruned(kernel, setting.tensors, is_site)
        if clipped and self._new[last] in pieces.rigid_dims(CodeStructure(kernel), self._narrowing):
            return None
        places.update(needed)  # type: ignore[arg-type]
        orient(kernel, everywhere=True)
        kernel = simplify(Program("", kernel, setting.index)).body
        hoist(kernel, lambda node: True)
        return dataflow.pruned(kernel, setting.tensors, is_site)

    def _again(self, values: Sequence[Node], new: Copier) -> list[Node]:
        """Recompute some values and their operands, except those already in `new`."""
        new.emit(self._structure.cone(values, lambda node: node not in new))
        return [new[value] for value in values]

    def _emit(self, nodes: Block, places: dict[Node, ScratchTensor], clipped: bool) -> None:
        index, last, shape = self._setting.index, self._loop.attr, shape_of(self._sites[0])
        dims = self._new
        dims.update({dim: attrs.evolve(dim) for dim in self._dims})
        parallel = sorted(self._owned, key=lambda dim: shape.index(dim) if dim in shape else -1)
        ends = []
        for dim in parallel:
            if clipped and dim is last:
                arrays = (self._setting.tensors.arrays[site.attr.view.tensor] for site in self._sites)
                stop, *others = (array.shape[each.exact.index(dim)] for array, each in zip(arrays, self._prints))
                for other in others:
                    stop = apply("max", stop, other)
                ends += [const(0, index), stop]
            else:
                ends += map(scratch.emitted, self._dims[dim])
        block = emit("grid", *ends, attr=tuple(dims[dim] for dim in parallel), blocks=([],)).blocks[0]
        serial = [dim for dim in self._dims if dim not in self._owned]
        for dim in serial:
            with into(block):
                low, high = self._again(self._dims[dim], Copier(dims))
                if clipped and dim is serial[-1]:
                    with into([]) as code:
                        low, high = self._narrowed(dim, low, high)
                    self._narrowing = set(walk(code))
                    block += code
                block = emit("for", low, high, attr=dims[dim], blocks=([],)).blocks[0]
        with into(block):
            new, own = Copier(dims), set(nodes)
            for value, place in places.items():
                new[value] = place.load(dims)
            self._again([arg for node in nodes for arg in node.args if arg not in own], new)
            _emit_some(self._loop.blocks[0], own - set(self._sites), new)
            for site in self._sites:
                value = new[site.args[0]]
                if clipped:
                    value = _masked(value, dims[last], *self._again(self._dims[last], new))
                new.head(site).args = (value, *(new[arg] for arg in site.args[1:]))

    def _narrowed(self, dim: Dim, low: Node, high: Node) -> tuple[Node, Node]:
        """The part of a loop's range in which the clipped loop overlaps the block's piece."""
        index, last = self._setting.index, self._loop.attr
        first, final = (emit(op, dtype=index, attr=self._new[last]) for op in ("start", "stop"))
        cone = self._structure.cone(self._dims[last])
        own = [node for node in cone if node.op in ("start", "stop") and node.attr is dim]

        def meets(new: Copier) -> Node:
            start, stop = self._again(self._dims[last], new)
            return (start < final) & (first < stop) & (start < stop)

        if not own:
            return low, where(meets(Copier(self._new)), high, low)
        size = self._new[dim].size = self._setting.pin(dim)
        count = count_pieces(low, high, size)
        since, until, step = var(count), var(const(0, index)), Dim("_", 1)
        with into(emit("for", const(0, index), count, attr=step, blocks=([],)).blocks[0]):
            number = scratch.start_of(step, index)
            start = low + number * size
            stop = where(high - start > size, start + size, high)
            found = meets(Copier({**self._new, **{node: start if node.op == "start" else stop for node in own}}))
            assign(since, where(found, apply("min", get(since), number), get(since)))
            assign(until, where(found, number + 1, get(until)))
        return low + get(since) * size, where(get(until) < count, low + get(until) * size, high)


def _emit_some(block: Block, chosen: set[Node], new: Copier) -> None:
    for node in filter(chosen.__contains__, block):
        for source, target in zip(node.blocks, new.head(node).blocks):
            with into(target):
                _emit_some(source, chosen, new)


def _masked(value: Node, dim: Dim, low: Node, high: Node) -> Node:
    """A tile, zeroed where the position along a dim is outside a range. A matmul is masked through one operand."""
    op, args, shape = value.op, list(value.args), shape_of(value)
    if op in ("add", "cast", "dot") or ir.is_transposition(value):
        chosen = [int(dim in shape and shape[0] is not dim)] if op == "dot" else range(len(args))
        if all(shape_of(args[k]) for k in chosen):
            for k in chosen:
                args[k] = _masked(args[k], dim, low, high)
            return Copier().like(value, op, *args, attr=value.attr)

    def inside(at: Node, first: Node, last: Node) -> Node:
        return at < last if control.is_zero(low) else (first <= at) & (at < last)

    position = scratch.start_of(dim, low.dtype)
    if dim in shape:
        position = scratch.along(shape, shape.index(dim), low.dtype, Node.__add__, position)
    return elementwise(lambda at, first, last, own: where(inside(at, first, last), own, 0), position, low, high, value)
